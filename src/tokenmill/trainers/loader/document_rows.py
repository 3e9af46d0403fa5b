"""How documents and examples become rows: whole, split, cut or left out."""

from typing import NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.shuffling import index_type
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.loader.options import Options

_BLOCK = 1 << 16  # documents at a time, so that no temporary array is as long as the dataset


class Counts(NamedTuple):
    """What a loader makes of its split, over all ranks."""

    documents: int  # or examples
    rows: int  # in one epoch
    rows_left_out: int  # they have nothing to predict, or are examples that are too long
    long_documents: int  # split, cut or left out
    tokens_cut: int


class Spans(NamedTuple):
    """Ranges of documents' tokens. A range may end past the stored ids, on an added EOS.

    The ranges of one row follow each other, and each row has the same number of them.
    """

    documents: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


def spans_of(documents: np.ndarray, *ranges: tuple[np.ndarray | int, np.ndarray | int]) -> Spans:
    """One row for each of `documents`, made of these (start, size) ranges."""
    starts, sizes = np.empty((2, len(documents), len(ranges)), np.int64)
    for number, (start, size) in enumerate(ranges):
        starts[:, number], sizes[:, number] = start, size
    return Spans(documents.repeat(len(ranges)), starts.ravel(), sizes.ravel())


def check_room(limit: int | None, markers: int) -> None:
    if limit is not None and limit <= markers:
        raise TokenmillError(f"A row of {limit} tokens holds only the tokenizer's markers. Raise max_length.")


class DocumentRows:
    """A row is the tokenizer's prefix, a part of a document's body, and the suffix.

    An encoder expects its markers ([CLS], [SEP]) around every row. A causal model must not see an EOS where the
    document goes on, so there the markers are part of the body.
    """

    def __init__(self, documents: Documents, options: Options) -> None:
        info = documents.info
        eos = int(bool(options.add_eos))
        causal = options.objective == "causal"
        self.prefix, self.suffix = (0, 0) if causal else (len(info.prefix_ids), len(info.suffix_ids) + eos)
        self._markers, self._added = self.prefix + self.suffix, eos
        self._stored_lengths = documents.lengths
        self._least_body = 2 if causal else 0 if options.objective == "none" and self._markers else 1
        self._truncate = options.truncate
        longest_body = int(documents.lengths.max(initial=0)) + eos - self._markers
        limit = options.longest_row
        check_room(limit, self._markers)
        self._room = max(1, longest_body if limit is None else min(longest_body, limit - self._markers))
        self.longest = self._room + self._markers
        self.lengths, self._firsts, self.counts = self._lay_out()
        self.tokens = self.lengths  # of each row, as a mix counts them
        firsts = [self._firsts[n] if n < len(self._firsts) else len(self.lengths) for n in documents.source_bounds]
        self.source_bounds = np.array(firsts, np.int64)  # the first row of each source, and the end of the last

    def documents(self, rows: np.ndarray) -> np.ndarray:
        # A needle of another type would make NumPy convert the whole haystack.
        return self._firsts.searchsorted(rows.astype(self._firsts.dtype), "right") - 1

    def spans(self, rows: np.ndarray) -> Spans:
        lengths, documents = self.lengths[rows].astype(np.int64), self.documents(rows)
        starts = (rows.astype(np.int64) - self._firsts[documents]) * self._room
        if self._markers:
            whole = self._stored_lengths[documents].astype(np.int64) + self._added
            if (lengths != whole).any():
                body = (starts + self.prefix, lengths - self._markers)
                return spans_of(documents, (0, self.prefix), body, (whole - self.suffix, self.suffix))
        return Spans(documents, starts, lengths)

    def _lay_out(self) -> tuple[np.ndarray, np.ndarray, Counts]:
        """Each row's length and each document's first row."""
        total = len(self._stored_lengths)
        most_rows = total + (int(self._stored_lengths.sum(dtype=np.int64)) + total) // self._room
        firsts = np.empty(total, index_type(most_rows))
        blocks = [np.empty(0, np.min_scalar_type(self.longest))]
        rows = left_out = long_documents = cut = 0
        for start in range(0, total, _BLOCK):
            bodies = self._stored_lengths[start : start + _BLOCK].astype(np.int64) + (self._added - self._markers)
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
