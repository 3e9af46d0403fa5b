"""The plan of packed batches for documents: they are laid end to end, and cut into rows of one length."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tokenmill.dataset.documents import Documents, eos_to_add
from tokenmill.dataset.mixing import Mix, SourceShare, source_tokens
from tokenmill.dataset.shuffling import indices, permutation
from tokenmill.loader.collating import PackedRows
from tokenmill.loader.drawing import SMALL_SOURCE, SMALL_SOURCE_ORDERS, take_turns
from tokenmill.loader.options import Options
from tokenmill.loader.rows import Counts, Spans

# Given the first row and the end, what those rows of an epoch hold.
RowReader = Callable[[int, int], PackedRows]

_PLANNED_TOKENS = 1 << 22  # a mix plans this many at a time, to pay NumPy's overhead once for many steps


class Packing:
    """Each epoch is one pass over all documents."""

    parts: list[SourceShare] = []

    def __init__(self, documents: Documents, options: Options) -> None:
        assert options.max_length
        self._options, self._width = options, options.max_length
        self.drops_last_step = options.shuffle
        self._lengths = documents.lengths
        if options.add_eos and eos_to_add(documents.info):
            self._lengths = self._lengths + 1
        long_documents = int(np.count_nonzero(self._lengths > self._width))
        uncut = int(self._lengths.sum(dtype=np.int64))
        if options.truncate:
            self._lengths = np.minimum(self._lengths, self._width)
        tokens = int(self._lengths.sum(dtype=np.int64))
        rows = tokens // self._width if options.shuffle else -(-tokens // self._width)
        useful = self._useful_rows(rows) if options.objective == "causal" else rows
        self.counts = Counts(len(documents), useful, rows - useful, long_documents, uncut - tokens)

    def rows(self, epoch: int, step_rows: int) -> int:
        return self.counts.rows

    def reader(self, epoch: int, step_rows: int) -> RowReader:
        count = len(self._lengths)
        order = permutation(count, self._options.seed, epoch, "packed") if self._options.shuffle else indices(count)
        return partial(self._read, Pass(order, self._lengths))

    def _read(self, documents: "Pass", first_row: int, stop_row: int) -> PackedRows:
        spans = documents.spans(first_row * self._width, min(stop_row * self._width, documents.tokens), self._width)
        return _end_to_end(spans, stop_row - first_row)

    def _useful_rows(self, rows: int) -> int:
        """Without the rows at the end that have no two tokens of one document, and so nothing to predict."""
        if self._lengths.max(initial=0) < 2:
            return 0
        if not self._options.shuffle:
            read = Packing.reader(self, 0, 1)
            while rows and read(rows - 1, rows).lengths.max() < 2:
                rows -= 1
        return rows


class MixedPacking(Packing):
    """Each source is an endless sequence of tokens, pass after pass, and each row is cut from one source.

    So the shares hold to a row in any run of steps, however long the documents are. An epoch is a whole number of
    steps, and the next one goes on at the next token of each source.
    """

    def __init__(self, documents: Documents, options: Options, mix: Mix) -> None:
        super().__init__(documents, options)
        self._bounds = documents.source_bounds
        self.parts = mix.parts(source_tokens(self._lengths, self._bounds))
        rows = round(sum(part.epochs * part.tokens for part in self.parts) / self._width) if self.counts.rows else 0
        self.counts = self.counts._replace(rows=rows, rows_left_out=0)
        if rows:
            mix.check(self.parts, self._source_rows(rows), self._source_rows(rows))
        self._passes: list[dict[int, Pass]] = [{} for _ in self.parts]

    def rows(self, epoch: int, step_rows: int) -> int:
        return round(self.counts.rows / step_rows) * step_rows

    def reader(self, epoch: int, step_rows: int) -> RowReader:
        total, width = self.rows(epoch, step_rows), self._width
        counts, epoch = self._source_rows(total), 0 if self._options.same_epochs else epoch
        planned, spans, firsts = range(0), Spans(*np.empty((3, 0))), np.empty(0)

        def read(first_row: int, stop_row: int) -> PackedRows:
            nonlocal planned, spans, firsts
            if first_row not in planned or stop_row > planned.stop:
                planned = range(first_row, min(max(stop_row, first_row + _PLANNED_TOKENS // width), total))
                spans, firsts = self._plan(counts, epoch, planned)
            ours = slice(firsts[first_row - planned.start], firsts[stop_row - planned.start])
            return _end_to_end(Spans(*(column[ours] for column in spans)), stop_row - first_row)

        return read

    def _source_rows(self, rows: int) -> list[int]:
        """By largest remainder. A source with a share gets at least one row, if there are enough."""
        exact = np.array([part.share for part in self.parts]) * rows
        counts = np.floor(exact).astype(np.int64)
        counts[(counts - exact).argsort(kind="stable")[: rows - counts.sum()]] += 1
        for starved in np.flatnonzero((counts == 0) & (exact > 0)):
            if counts.max() > 1:
                counts[[counts.argmax(), starved]] += (-1, 1)
        return counts.tolist()

    def _plan(self, counts: list[int], epoch: int, rows: range) -> tuple[Spans, np.ndarray]:
        """The spans of `rows`, in order, and each row's first span."""
        ranges, order = take_turns(counts, rows.start, rows.stop)
        parts = [
            spans
            for source, (start, stop) in enumerate(ranges)
            for spans in self._source_spans(source, epoch * counts[source] + start, epoch * counts[source] + stop)
        ]
        joined = Spans(*map(np.concatenate, zip(*parts, strict=True)))
        row_of_span = order.argsort()[(np.cumsum(joined.sizes) - joined.sizes) // self._width]
        by_row = row_of_span.argsort(kind="stable")
        firsts = row_of_span[by_row].searchsorted(np.arange(len(rows) + 1))
        return Spans(*(column[by_row] for column in joined)), firsts

    def _source_spans(self, source: int, first_row: int, stop_row: int) -> Iterator[Spans]:
        start, stop, tokens = first_row * self._width, stop_row * self._width, self.parts[source].tokens
        while start < stop:
            origin = start - start % tokens
            end = min(stop, origin + tokens)
            spans = self._pass(source, start // tokens).spans(start - origin, end - origin, self._width, origin)
            yield spans._replace(documents=spans.documents + self._bounds[source])
            start = end

    def _pass(self, source: int, number: int) -> "Pass":
        lengths, passes = self._lengths[self._bounds[source] : self._bounds[source + 1]], self._passes[source]
        shuffle, small = self._options.shuffle, len(lengths) <= SMALL_SOURCE
        number = 0 if not shuffle else number % SMALL_SOURCE_ORDERS if small else number
        if number not in passes:
            if not small:
                passes.clear()
            key = (self._options.seed, source, number, "packed mix")
            passes[number] = Pass(permutation(len(lengths), *key) if shuffle else indices(len(lengths)), lengths)
        return passes[number]


class Pass:
    """Documents end to end, in one order."""

    def __init__(self, order: np.ndarray, lengths: np.ndarray) -> None:
        self._order, self._offsets = order, np.zeros(len(order) + 1, np.int64)
        for start in range(0, len(order), 1 << 18):
            block = slice(start, start + (1 << 18))
            self._offsets[1:][block] = lengths[order[block]]
        np.cumsum(self._offsets, out=self._offsets)
        self.tokens = int(self._offsets[-1])

    def spans(self, start: int, stop: int, width: int, tokens_before: int = 0) -> Spans:
        """Tokens `start` to `stop`. A span ends with its document or its row."""
        inside = self._offsets[self._offsets.searchsorted(start) : self._offsets.searchsorted(stop)]
        row_starts = np.arange(start - (tokens_before + start) % width, stop, width)
        row_starts[0] = start
        starts = np.union1d(inside, row_starts)
        places = self._offsets.searchsorted(starts, "right") - 1
        return Spans(self._order[places], starts - self._offsets[places], np.diff(starts, append=stop))


def _end_to_end(spans: Spans, rows: int) -> PackedRows:
    return PackedRows(spans, np.cumsum(spans.sizes) - spans.sizes, spans.sizes, rows)
