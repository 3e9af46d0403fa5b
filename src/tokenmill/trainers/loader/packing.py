"""The plan of `pack=True`: documents are laid end to end, and cut into rows of one length."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from tokenmill.tokens.dataset.mixing import Mix, SourceShare, check_rows, drawn_tokens, source_tokens
from tokenmill.tokens.dataset.shuffling import indices, permutation
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.loader.collating import PackedRows
from tokenmill.trainers.loader.document_rows import Counts, Spans
from tokenmill.trainers.loader.options import Options
from tokenmill.trainers.loader.schedule import (
    Owed,
    Passes,
    Schedule,
    Sequel,
    apportion,
    pass_key,
    turns_between,
)

# Given the first row and the end, what those rows of an epoch hold.
RowReader = Callable[[int, int], PackedRows]

_PLANNED_TOKENS = 1 << 22  # a pass plans up to this many at a time, to pay NumPy's overhead once for many steps


class Packing:
    """Each epoch is one pass over all documents."""

    parts: list[list[SourceShare]] = []

    def __init__(self, documents: Documents, options: Options) -> None:
        assert options.max_length
        self._options, self._width, self._bounds = options, options.max_length, documents.source_bounds
        self.drops_last_step = options.shuffle
        self._lengths = documents.lengths + 1 if options.add_eos else documents.lengths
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
        documents, width = self._pass(epoch), self._width

        def plan(rows: range) -> tuple[Spans, np.ndarray]:
            spans = documents.spans(rows.start * width, min(rows.stop * width, documents.tokens), width)
            return spans, self._rows_of(spans)

        return self._reader(plan, self.counts.rows)

    def owed(self, epoch: int, step_rows: int, rows_given: int) -> list[Owed]:
        rest, given = self._pass(epoch).rest(rows_given * self._width)
        own = ((start <= rest) & (rest < stop) for start, stop in pairwise(self._bounds))
        return [Owed(rest[ours], given if ours[:1].any() else 0) for ours in own]

    def _pass(self, epoch: int) -> "Pass":
        count, options = len(self._lengths), self._options
        return Pass(
            permutation(count, options.seed, epoch, "packed") if options.shuffle else indices(count), self._lengths
        )

    def _reader(self, plan: Callable[[range], tuple[Spans, np.ndarray]], total: int) -> RowReader:
        """`plan` gives the spans of some rows, in order, and which of those rows each lies in."""
        planned, spans, firsts = range(0), Spans(*np.empty((3, 0))), indices(0)

        def read(first_row: int, stop_row: int) -> PackedRows:
            nonlocal planned, spans, firsts
            if first_row not in planned or stop_row > planned.stop:
                most = _PLANNED_TOKENS // self._width
                ahead = min(4 * len(planned), most) if planned.start <= first_row < planned.stop + most else 0
                planned = range(first_row, min(max(stop_row, first_row + ahead), total))
                spans, rows = plan(planned)
                firsts = rows.searchsorted(np.arange(len(planned) + 1))
            ours = slice(firsts[first_row - planned.start], firsts[stop_row - planned.start])
            sizes = spans.sizes[ours]
            own = Spans(spans.documents[ours], spans.starts[ours], sizes)
            return PackedRows(own, sizes.cumsum() - sizes, sizes, stop_row - first_row)

        return read

    def _rows_of(self, spans: Spans) -> np.ndarray:
        return (spans.sizes.cumsum() - spans.sizes) // self._width

    def _useful_rows(self, rows: int) -> int:
        """Without the rows at the end that have no two tokens of one document, and so nothing to predict."""
        if self._lengths.max(initial=0) < 2:
            return 0
        if not self._options.shuffle:
            documents, width = self._pass(0), self._width
            while (
                rows and documents.spans((rows - 1) * width, min(rows * width, documents.tokens), width).sizes.max() < 2
            ):
                rows -= 1
        return rows


class MixedPacking(Packing):
    """Each source is an endless sequence of tokens, pass after pass, and each row is cut from one source.

    So the shares hold to a row in any run of steps, however long the documents are. A phase is a whole number of
    steps, and the next one goes on at the next token of each source.
    """

    def __init__(self, documents: Documents, options: Options, mix: Mix) -> None:
        super().__init__(documents, options)
        self.parts = mix.parts(source_tokens(self._lengths, self._bounds))
        tokens = np.array([drawn_tokens(parts) for parts in self.parts])
        rows = round(tokens.sum() / self._width) if self.counts.rows else 0
        check_rows(rows)
        self.counts = self.counts._replace(rows=rows, rows_left_out=0)
        self._phase_shares = tokens / max(tokens.sum(), 1)
        if rows:
            mix.check(self.parts, self._table(apportion(self._phase_shares * rows, rows)), 1)
        self._start(None)

    def rows(self, epoch: int, step_rows: int) -> int:
        taken = self._sequel.step if self._sequel and epoch == self._sequel.epoch else 0
        return (round(self.counts.rows / step_rows) - taken) * step_rows

    def reader(self, epoch: int, step_rows: int) -> RowReader:
        counts, firsts = self._scheduled(epoch, step_rows)
        return self._reader(partial(self._plan, counts, firsts), int(counts.sum()))

    def owed(self, epoch: int, step_rows: int, rows_given: int) -> list[Owed]:
        counts, firsts = self._scheduled(epoch, step_rows)
        places = firsts[0]
        for phase, ranges, _ in turns_between(counts, rows_given - 1, rows_given):
            places = firsts[phase] + [stop for _, stop in ranges]
        return [source.owed(place * self._width) for source, place in zip(self._sources, places.tolist(), strict=True)]

    def continued(self, sequel: Sequel) -> "MixedPacking":
        other = copy.copy(self)
        other._start(sequel)
        return other

    def _start(self, sequel: Sequel | None) -> None:
        self._sequel = sequel
        self._sources = [
            SourceTokens(self._lengths, range(*span), number, self._options, sequel)
            for number, span in enumerate(pairwise(self._bounds.tolist()))
        ]

    def _table(self, phase_rows: np.ndarray) -> np.ndarray:
        phases = zip(self.parts, phase_rows.tolist(), strict=True)
        return np.array([apportion(np.array([part.share for part in parts]) * rows, rows) for parts, rows in phases])

    def _scheduled(self, epoch: int, step_rows: int) -> tuple[np.ndarray, np.ndarray]:
        total, sequel = round(self.counts.rows / step_rows), self._sequel
        steps = apportion(self._phase_shares * total, total)
        schedule = Schedule(regular := self._table(steps * step_rows))
        if sequel:
            left = (steps.cumsum() - sequel.step).clip(0, steps)
            schedule = Schedule(regular, sequel.epoch, iter([self._table(left * step_rows)]))
        epoch = 0 if self._options.same_epochs else epoch
        return schedule.counts(epoch), schedule.firsts(epoch)

    def _plan(self, counts: np.ndarray, firsts: np.ndarray, rows: range) -> tuple[Spans, np.ndarray]:
        parts: list[Spans] = []
        places = np.empty(0, np.intp)  # of the rows that `parts` hold, among `rows`
        for phase, ranges, order in turns_between(counts, rows.start, rows.stop):
            for source, first, (start, stop) in zip(self._sources, firsts[phase].tolist(), ranges, strict=True):
                parts += source.spans((first + start) * self._width, (first + stop) * self._width, self._width)
            places = np.append(places, len(places) + order.argsort())
        joined = Spans(*map(np.concatenate, zip(*parts, strict=True)))
        row_of_span = places[self._rows_of(joined)]
        by_row = row_of_span.argsort(kind="stable")
        return Spans(*(column[by_row] for column in joined)), row_of_span[by_row]


class SourceTokens:
    """One source's endless sequence of tokens: those that it owes from an earlier mix, and then pass after pass."""

    def __init__(self, lengths: np.ndarray, own: range, number: int, options: Options, sequel: Sequel | None) -> None:
        key = pass_key(options.seed, number, "packed mix", sequel) if options.shuffle else None
        self._passes = Passes(own, key, partial(Pass, lengths=lengths))
        self._tokens = int(lengths[own.start : own.stop].sum(dtype=np.int64))
        documents, self._given = sequel.owed[number] if sequel else Owed(indices(0))
        self._owed = Pass(documents, lengths)

    def spans(self, start: int, stop: int, width: int) -> Iterator[Spans]:
        while start < stop:
            origin, documents = self._pass_at(start)
            end = min(stop, origin + documents.tokens)
            yield documents.spans(start - origin, end - origin, width, origin)
            start = end

    def owed(self, place: int) -> Owed:
        if not self._tokens:
            return Owed(indices(0))
        origin, documents = self._pass_at(place)
        return documents.rest(place - origin)

    def _pass_at(self, place: int) -> tuple[int, "Pass"]:
        """The pass that holds `place`, and where in the sequence it starts."""
        number, within = divmod(place + self._given - self._owed.tokens, self._tokens)
        return (-self._given, self._owed) if number < 0 else (place - within, self._passes[number])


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

    def rest(self, start: int) -> Owed:
        """The documents that have tokens from `start` on."""
        first = int(self._offsets.searchsorted(start, "right")) - 1
        return Owed(self._order[first:], start - int(self._offsets[first]))
