"""The plan of `pack="whole"`: each row holds several examples, and no example goes on in another row."""

import copy
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.tokens.dataset.mixing import SourceShare
from tokenmill.tokens.dataset.shuffling import indices, permutation, random_stream
from tokenmill.trainers.loader.collating import PackedRows
from tokenmill.trainers.loader.drawing import Draws, owed_rows, spread
from tokenmill.trainers.loader.example_rows import Rows
from tokenmill.trainers.loader.options import Options
from tokenmill.trainers.loader.packing import RowReader
from tokenmill.trainers.loader.schedule import Owed, Sequel

_ATTEMPTS = 4
_SAMPLED_SEQUENCES = 100_000


class Arrangement(NamedTuple):
    sequences: np.ndarray
    rows: np.ndarray  # of each sequence
    row_count: int
    sections: np.ndarray  # the first row of each run of rows that was packed on its own


class WholePacking:
    """Every epoch must have the same number of rows, though each is packed anew.

    The number is what a few trial epochs needed at most, and a little more. An epoch that needs fewer rows moves some
    examples into rows of their own. One that needs more tries other shuffles.
    """

    drops_last_step = False

    def __init__(self, sequences: Rows, draws: Draws | None, options: Options) -> None:
        assert options.max_length
        self._sequences, self._draws, self._options, self._width = sequences, draws, options, options.max_length
        self.parts: list[list[SourceShare]] = draws.parts if draws else []
        total = draws.rows if draws else len(sequences.lengths)
        self._latest: tuple[int, Arrangement] | None = None
        self._trials = 1 if options.same_epochs else int(np.clip(_SAMPLED_SEQUENCES // max(total, 1), 1, 8))
        needed = [self._packed(epoch, attempt=0).row_count for epoch in range(1, self._trials)]
        self._latest = 0, self._packed(0, attempt=0)
        needed.append(self._latest[1].row_count)
        spare = 0 if options.same_epochs else max(needed) // 1000
        if draws and not options.same_epochs:  # other epochs draw other examples
            spare = 2 * spare + max(needed) - min(needed)
            if draws.mix.strict:  # and are cut into other sections, each with a loose last row
                spare += len(draws.bounds) * len(draws.parts) + int(2 * len(self._latest[1].sections) ** 0.5)
        self.counts = sequences.counts._replace(rows=min(max(needed) + spare, total))

    def rows(self, epoch: int, step_rows: int) -> int:
        """Only a mix can need more than `counts.rows`, and rarely does. It gets them, so that nothing is lost."""
        if not self._draws or epoch < self._trials:
            return self.counts.rows
        sequel, layout = self._draws.sequel, self._layout(epoch)
        taken = sequel.step * step_rows if sequel and epoch == sequel.epoch else 0
        return max(min(self.counts.rows - taken, len(layout.sequences)), layout.row_count)

    def reader(self, epoch: int, step_rows: int) -> RowReader:
        return partial(self._read, *self._in_order(epoch, step_rows))

    def owed(self, epoch: int, step_rows: int, rows_given: int) -> list[Owed]:
        in_order, firsts = self._in_order(epoch, step_rows)
        return owed_rows(in_order[firsts[rows_given] :], self._sequences.source_bounds, self._draws, epoch)

    def continued(self, sequel: Sequel) -> "WholePacking":
        assert self._draws
        other = copy.copy(self)
        other._draws, other._trials, other._latest = self._draws.continued(sequel), 0, None
        return other

    def _in_order(self, epoch: int, step_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's sequences, row after row, and the first of each row."""
        epoch = 0 if self._options.same_epochs else epoch
        layout, count = self._layout(epoch), self.rows(epoch, step_rows)
        rows, sections = layout.rows.copy(), layout.sections.searchsorted(np.arange(count), "right")
        if extra := count - layout.row_count:
            movable = np.ones(len(rows), bool)
            movable[np.unique(rows, return_index=True)[1]] = False
            moved = np.flatnonzero(movable)
            moved = moved[:: len(moved) // extra if len(layout.sections) > 1 else 1][:extra]
            sections[layout.row_count :] = sections[rows[moved]]
            rows[moved] = np.arange(layout.row_count, count)
        rows = self._places(layout.sequences, rows, sections, epoch)[rows]
        return layout.sequences[rows.argsort(kind="stable")], np.append(0, np.bincount(rows, minlength=count).cumsum())

    def _read(self, in_order: np.ndarray, firsts: np.ndarray, first_row: int, stop_row: int) -> PackedRows:
        firsts = firsts[first_row : stop_row + 1]
        sequences = in_order[firsts[0] : firsts[-1]]
        lengths = self._sequences.lengths[sequences].astype(np.int64)
        starts = lengths.cumsum() - lengths
        gaps = np.arange(stop_row - first_row) * self._width - starts[firsts[:-1] - firsts[0]]
        starts += gaps.repeat(firsts[1:] - firsts[:-1])
        return PackedRows(self._sequences.spans(sequences), starts, lengths, stop_row - first_row)

    def _places(self, sequences: np.ndarray, rows: np.ndarray, sections: np.ndarray, epoch: int) -> np.ndarray:
        """Each row's place in the epoch. In a mix, rows that have much of one source are spread evenly."""
        key, count = (self._options.seed, epoch, "whole rows"), len(sections)
        order = permutation(count, *key)
        if self._draws and count:
            lengths, sources = self._sequences.lengths[sequences], self._draws.bounds.searchsorted(sequences, "right")
            by_source = np.bincount(rows, lengths * sources) / np.bincount(rows, lengths)
            order, random = order[np.lexsort((by_source[order], sections[order]))], random_stream(*key)
            for own in np.split(order, np.bincount(sections).cumsum()):
                own[:] = own[spread(len(own), random)] if len(own) else own
        places = np.empty(count, np.uint32)
        places[order] = indices(count)
        return places

    def _layout(self, epoch: int) -> Arrangement:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = None
            for attempt in range(_ATTEMPTS):
                if (layout := self._packed(epoch, attempt)).row_count <= self.counts.rows:
                    break
            else:
                if not self._draws:  # a trial epoch's rows are known to fit
                    layout = self._packed(epoch % self._trials, attempt=0)
            self._latest = epoch, layout
        return self._latest[1]

    def _packed(self, epoch: int, attempt: int) -> Arrangement:
        drawn = self._draws.epoch(epoch) if self._draws else None
        sequences = indices(len(self._sequences.lengths)) if drawn is None else drawn[0 : len(drawn)]
        breaks = [0, len(sequences)] if drawn is None or drawn.breaks is None else drawn.breaks
        random = random_stream(self._options.seed, epoch, attempt, "whole")
        rows, sections = np.empty(len(sequences), np.int32), [0]
        for start, stop in pairwise(breaks):
            random.shuffle(sequences[start:stop])
            own = assign_rows(self._sequences.lengths[sequences[start:stop]].astype(np.int32), self._width)
            rows[start:stop] = own + sections[-1]
            sections.append(sections[-1] + int(own.max(initial=-1)) + 1)
        return Arrangement(sequences, rows, sections[-1], np.array(sections[:-1]))


# Packing whole sequences into as few rows as possible, in compiled code.
# Rows are filled one at a time. A row starts with the longest sequence that is left, takes sequences in the given
# (shuffled) order while it has much room, and ends with the one or two that fit the rest of it best. Plain best fit
# decreasing would put sequences of one length together, and the same ones in every epoch.

_CANDIDATES = 16  # lengths that are tried for each place in a row


class Unpacked(NamedTuple):
    """The sequences that are in no row yet, as a linked list for each length."""

    heads: np.ndarray  # by length: the first sequence, or -1
    following: np.ndarray  # by sequence
    shorter: np.ndarray  # by length: itself if some sequence has it, else a shorter length to look at


def assign_rows(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each sequence. Every length is from 1 to `width`."""
    count = len(lengths)
    left = Unpacked(np.full(width + 1, -1, np.int64), np.empty(count, np.int32), np.arange(width + 1))
    rows = np.full(count, -1, np.int32)
    _assign(lengths, width, left, np.zeros(_CANDIDATES, np.int64), rows)
    return rows


@kernel
def _assign(lengths: np.ndarray, width: int, left: Unpacked, candidates: np.ndarray, rows: np.ndarray) -> None:
    count = len(lengths)
    for sequence in range(count - 1, -1, -1):
        left.following[sequence] = left.heads[lengths[sequence]]
        left.heads[lengths[sequence]] = sequence
    for length in range(1, width + 1):
        if left.heads[length] < 0:
            left.shorter[length] = length - 1
    row = drawn = 0
    room = width
    for _ in range(count):
        if _longest(left, room) == 0:
            row, room = row + 1, width
        drawn = _refill(candidates, left, lengths, rows, drawn)
        taken = _longest(left, room) if room == width else _best_length(candidates, left, room)
        rows[_take(left, taken)] = row
        room -= taken


@inlined
def _refill(candidates: np.ndarray, left: Unpacked, lengths: np.ndarray, rows: np.ndarray, drawn: int) -> int:
    """Replace the candidates that are used up by the lengths of the next sequences that have no row yet."""
    for place in range(len(candidates)):
        while left.heads[candidates[place]] < 0 and drawn < len(lengths):
            if rows[drawn] < 0:
                candidates[place] = lengths[drawn]
            drawn += 1
    return drawn


@inlined
def _best_length(candidates: np.ndarray, left: Unpacked, room: int) -> int:
    """The length to add next: one that fills the row alone or with a second, else one that leaves room for more."""
    longest = _longest(left, room)
    least_waste, chosen, roomy = room - longest, -1, -1
    for place in range(len(candidates)):
        length = candidates[place]
        if least_waste and length <= room and left.heads[length] >= 0:
            waste = room - length - _longest(left, room - length)
            if waste < least_waste:
                least_waste, chosen = waste, place
            if roomy < 0 and _longest(left, (room - length) // 2):
                roomy = place
    if least_waste and roomy >= 0:
        chosen = roomy
    if chosen < 0:
        return longest
    length, candidates[chosen] = candidates[chosen], 0
    return length


@inlined
def _longest(left: Unpacked, room: int) -> int:
    """The greatest length that is left and fits `room`, or 0."""
    length = room
    while left.shorter[length] != length:
        left.shorter[length] = left.shorter[left.shorter[length]]
        length = left.shorter[length]
    return length


@inlined
def _take(left: Unpacked, length: int) -> int:
    sequence = left.heads[length]
    left.heads[length] = left.following[sequence]
    if left.heads[length] < 0:
        left.shorter[length] = length - 1
    return sequence
