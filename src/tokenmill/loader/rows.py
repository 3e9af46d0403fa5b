"""How documents become the rows of padded batches: whole, split or cut."""

from typing import NamedTuple

import numpy as np

from tokenmill.dataset.documents import Documents, eos_to_add
from tokenmill.dataset.shuffling import index_type
from tokenmill.errors import TokenmillError
from tokenmill.loader.options import Options

_BLOCK = 1 << 16  # documents at a time, so that no temporary array is as long as the dataset


class Counts(NamedTuple):
    """What a loader makes of its split, over all ranks."""

    documents: int
    rows: int
    rows_left_out: int  # they have nothing to predict
    long_documents: int  # split or cut
    tokens_cut: int


class Pieces(NamedTuple):
    """Ranges of documents. A range may end past the stored ids, on an added EOS."""

    documents: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


class Rows:
    """A row is `prefix`, a piece of a document's body, and `suffix`.

    An encoder expects its markers ([CLS], [SEP]) around every row. A causal model must not see an EOS where the
    document goes on, so there the markers are part of the body.
    """

    def __init__(self, documents: Documents, options: Options) -> None:
        info = documents.info
        eos = eos_to_add(info) if options.add_eos else []
        causal = options.objective == "causal"
        self.prefix, self.suffix = ([], []) if causal else (info.prefix_ids, info.suffix_ids + eos)
        self._markers = len(self.prefix) + len(self.suffix)
        self._stored_lengths = documents.lengths
        self._body_change = len(eos) - self._markers
        self._least_body = 2 if causal else 0 if options.objective == "none" and self._markers else 1
        self._truncate = options.truncate
        self._longest_body = int(documents.lengths.max(initial=0)) + self._body_change
        limit = options.longest_row
        if limit is not None and limit <= self._markers:
            raise TokenmillError(f"A row of {limit} tokens holds only the tokenizer's markers. Raise max_length.")
        self._room = max(1, self._longest_body if limit is None else min(self._longest_body, limit - self._markers))
        self.longest = self._room + self._markers
        self.lengths, self._firsts, self.counts = self._lay_out()

    def pieces(self, rows: np.ndarray) -> Pieces:
        sizes = self.lengths[rows].astype(np.int64) - self._markers
        # A needle of another type would make NumPy convert the whole haystack.
        documents = self._firsts.searchsorted(rows.astype(self._firsts.dtype), "right") - 1
        starts = (rows.astype(np.int64) - self._firsts[documents]) * self._room + len(self.prefix)
        return Pieces(documents, starts, sizes)

    def _lay_out(self) -> tuple[np.ndarray, np.ndarray, Counts]:
        """Each row's length and each document's first row."""
        total = len(self._stored_lengths)
        most_rows = total + (int(self._stored_lengths.sum(dtype=np.int64)) + total) // self._room
        firsts = np.empty(total, index_type(most_rows))
        blocks = [np.empty(0, np.min_scalar_type(self.longest))]
        rows = left_out = long_documents = cut = 0
        for start in range(0, total, _BLOCK):
            bodies = self._stored_lengths[start : start + _BLOCK].astype(np.int64) + self._body_change
            long_documents += int(np.count_nonzero(bodies > self._room))
            if self._truncate:
                cut += int(np.maximum(bodies - self._room, 0).sum())
                bodies = np.minimum(bodies, self._room)
            counts = np.maximum(-(-bodies // self._room), 1)
            ends = np.cumsum(counts)
            sizes = np.full(ends[-1], self._room)
            sizes[ends - 1] = bodies - (counts - 1) * self._room
            counts -= np.add.reduceat(sizes < self._least_body, ends - counts)
            blocks.append((sizes[sizes >= self._least_body] + self._markers).astype(blocks[0].dtype))
            firsts[start : start + _BLOCK] = rows + np.cumsum(counts) - counts
            rows += len(blocks[-1])
            left_out += len(sizes) - len(blocks[-1])
        return np.concatenate(blocks), firsts, Counts(total, rows, left_out, long_documents, cut)
