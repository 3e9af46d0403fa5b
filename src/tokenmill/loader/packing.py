"""The plan of packed batches: an epoch's documents end to end, cut into rows of one length."""

from collections.abc import Iterator

import numpy as np

from tokenmill.dataset.documents import Documents, eos_to_add
from tokenmill.dataset.shuffling import indices, permutation
from tokenmill.loader.options import Options
from tokenmill.loader.rows import Counts, Pieces
from tokenmill.loader.steps import even_bounds, feed_every_rank


class Packing:
    def __init__(self, documents: Documents, options: Options) -> None:
        assert options.max_length
        self._options = options
        self.longest = width = options.max_length
        self.batch_rows = options.batch_size or (options.max_tokens or 0) // width
        lengths = documents.lengths + len(eos_to_add(documents.info) if options.add_eos else [])
        long_documents, uncut = int(np.count_nonzero(lengths > width)), int(lengths.sum(dtype=np.int64))
        self._lengths = np.minimum(lengths, width, out=lengths) if options.truncate else lengths
        tokens = int(self._lengths.sum(dtype=np.int64))
        rows = tokens // width if options.shuffle else -(-tokens // width)
        useful = self._useful_rows(rows) if options.objective == "causal" else rows
        self.counts = Counts(len(documents), useful, rows - useful, long_documents, uncut - tokens)

    def bounds(self, first_row: int, step_rows: int, world_size: int) -> np.ndarray:
        """Shuffled epochs leave out the last partial step. Unshuffled ones lose nothing."""
        rows = self.counts.rows - first_row
        bounds = even_bounds(rows - rows % step_rows if self._options.shuffle else rows, step_rows)
        fed = feed_every_rank(bounds, world_size)
        return first_row + (bounds if fed is None else fed)

    def stream(self, epoch: int) -> "Stream":
        count = len(self._lengths)
        order = permutation(count, self._options.seed, epoch, "packed") if self._options.shuffle else indices(count)
        return Stream(order, self._lengths, self.longest)

    def _useful_rows(self, rows: int) -> int:
        """Without the rows at the end that have no two tokens of one document, and so nothing to predict."""
        if self._lengths.max(initial=0) < 2:
            return 0
        if not self._options.shuffle:
            stream = self.stream(0)
            while rows and stream.pieces(rows - 1, rows).sizes.max() < 2:
                rows -= 1
        return rows


class Stream:
    """The documents in one epoch's order."""

    def __init__(self, order: np.ndarray, lengths: np.ndarray, width: int) -> None:
        self._order, self._width = order, width
        self._offsets = np.zeros(len(order) + 1, np.int64)
        for block in _blocks(len(order)):
            self._offsets[1:][block] = lengths[order[block]]
        np.cumsum(self._offsets, out=self._offsets)

    def pieces(self, first_row: int, stop_row: int) -> Pieces:
        """What these rows hold, in order. A piece ends with its document or its row."""
        start, stop = first_row * self._width, min(stop_row * self._width, int(self._offsets[-1]))
        inside = self._offsets[self._offsets.searchsorted(start) : self._offsets.searchsorted(stop)]
        starts = np.union1d(inside, np.arange(start, stop, self._width))
        places = self._offsets.searchsorted(starts, "right") - 1
        return Pieces(self._order[places], starts - self._offsets[places], np.diff(starts, append=stop))


def _blocks(count: int, size: int = 1 << 18) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
