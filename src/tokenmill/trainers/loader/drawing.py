"""The first step of a plan: which rows an epoch of a mix draws. The exports draw with this too.

The draw is a pure function of the rows' lengths, the mix, the seed and the epoch. A number of rows has the right number
of tokens because each pass is balanced: any run of its rows has close to the source's mean length.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tokenmill.tokens.dataset.mixing import Mix, check_rows, drawn_tokens, source_tokens
from tokenmill.tokens.dataset.shuffling import index_type, indices, random_stream
from tokenmill.trainers.loader.options import Options
from tokenmill.trainers.loader.schedule import (
    Owed,
    Passes,
    Schedule,
    Sequel,
    apportion,
    pass_key,
    places_of_items,
    turns_between,
)

MOST_STRICT_PASSES = 256  # over one source in one phase. Keeping each pass apart costs up to one loose step
_BALANCED_ROWS = 1 << 20  # a larger source is balanced in blocks, to bound the memory
_SWAP_REACH = 128
_SWAPS = 64


class Draws:
    def __init__(
        self, mix: Mix, lengths: np.ndarray, bounds: np.ndarray, options: Options, sequel: Sequel | None = None
    ) -> None:
        """`bounds` are the first row of each source, and the end of the last."""
        self.mix, self.lengths, self.bounds, self.sequel, self._options = mix, lengths, bounds, sequel, options
        tokens, sizes = source_tokens(lengths, bounds), np.diff(bounds)
        self.parts = mix.parts(tokens)
        passes = np.array([[part.epochs for part in parts] for parts in self.parts])
        check_rows((passes * sizes).sum())
        self._regular = np.maximum(np.round(passes * sizes), passes > 0).astype(np.int64)
        mix.check(self.parts, self._regular, np.array(tokens) / np.maximum(sizes, 1))
        self.rows = int(self._regular.sum())
        self._sources = [
            EndlessRows(lengths, range(*span), number, options, sequel)
            for number, span in enumerate(pairwise(bounds.tolist()))
        ]
        self._schedule = Schedule(self._regular, *((sequel.epoch, self._opening(sequel)) if sequel else ()))

    def continued(self, sequel: Sequel) -> "Draws":
        return Draws(self.mix, self.lengths, self.bounds, self._options, sequel)

    def epoch(self, epoch: int) -> "DrawnRows":
        return DrawnRows(self._sources, self._schedule, 0 if self._options.same_epochs else epoch, self.mix.strict)

    def _opening(self, sequel: Sequel) -> Iterator[np.ndarray]:
        """The rows that a source owes may be longer or shorter than its mean, so they are counted by their tokens."""
        places, done = np.zeros(len(self._sources), np.int64), sequel.done
        owed = np.array([source.owed for source in self._sources]) * self._regular.any(axis=0)
        fixed_rows = bool(self._options.batch_size and not self._options.pack)  # or the epoch would get another length
        rows, tokens = self._regular.sum(axis=1), np.array([drawn_tokens(parts) for parts in self.parts])
        sizes = rows if fixed_rows else tokens
        while done or (places < owed).any():
            table = np.zeros_like(self._regular)
            for phase, left in enumerate(((sizes.cumsum() - done * sizes.sum()) / sizes).clip(0, 1)):
                wanted = np.array([part.epochs * part.tokens * left for part in self.parts[phase]])
                table[phase] = self._rows_for(places, wanted, round(rows[phase] * left) if fixed_rows else None)
                places += table[phase]
            yield table
            done = 0

    def _rows_for(self, places: np.ndarray, tokens: np.ndarray, total: int | None) -> np.ndarray:
        """How many rows from `places` on have these tokens, or which `total` rows have tokens in their proportions."""

        def rows(scale: float) -> np.ndarray:
            return np.array(list(map(EndlessRows.rows_with, self._sources, places, tokens * scale)))

        if not total:
            return np.maximum(np.round(rows(1)), tokens > 0) * (total is None)
        low, high = 0.0, float(2 * total * int(self.lengths.max()) / tokens.sum())
        for _ in range(64):
            middle = (low + high) / 2
            low, high = (middle, high) if rows(middle).sum() < total else (low, middle)
        return apportion(rows(low), total)


class DrawnRows:
    """One epoch's rows, with the sources taking turns evenly. It is sliced like an array, and made as it is sliced."""

    def __init__(self, sources: Sequence["EndlessRows"], schedule: Schedule, epoch: int, strict: bool) -> None:
        self._sources, self._counts, self._firsts = sources, schedule.counts(epoch), schedule.firsts(epoch)
        self._around = np.concatenate([schedule.counts(epoch - 1), self._counts, schedule.counts(epoch + 1)])
        self.phase_bounds = np.append(0, self._counts.sum(axis=1).cumsum())
        self.breaks = self._breaks() if strict else None  # no row may be moved past one of these places

    def __len__(self) -> int:
        return int(self.phase_bounds[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        parts = [indices(0)]
        for phase, ranges, order in turns_between(self._counts, span.start, span.stop):
            parts.append(np.concatenate([self._take(phase, n, *own) for n, own in enumerate(ranges)])[order])
        return np.concatenate(parts)

    def restarts(self, least_gap: int) -> np.ndarray:
        """About where a source starts a new pass. One that does so more than once in `least_gap` rows is ignored."""
        places: list[np.ndarray] = [np.empty(0)]
        for source, first, count in zip(self._sources, self._firsts[0].tolist(), self._counts[0].tolist(), strict=True):
            if count and source.size * (spacing := len(self) / count) >= least_gap:
                places.append(source.pass_starts(first, count) * spacing)
        return np.sort(np.concatenate(places))

    def rest_of_passes(self) -> np.ndarray:
        """The rows that follow this epoch's, until each source has given all its rows equally often."""
        ends, parts = (self._firsts + self._counts)[-1].tolist(), []
        for number, (source, end) in enumerate(zip(self._sources, ends, strict=True)):
            parts.append(source.take(end, source.end_of_pass(end), [self._seam(len(self._counts), number, end)]))
        return np.concatenate(parts)

    def _take(self, phase: int, number: int, start: int, stop: int) -> np.ndarray:
        first, count = int(self._firsts[phase, number]), int(self._counts[phase, number])
        seams = [self._seam(phase, number, first), self._seam(phase + 1, number, first + count)]
        return self._sources[number].take(first + start, first + stop, seams if start < stop else [])

    def _seam(self, phase: int, number: int, place: int) -> tuple[int, int]:
        """The place at which a source's rows for `phase` start, and the size of the smaller run that meets there."""
        counts, at = self._around[:, number], len(self._counts) + phase
        before, after = counts[:at][counts[:at] > 0], counts[at:][counts[at:] > 0]
        return place, int(min(before[-1], after[0])) if len(before) and len(after) else 0

    def _breaks(self) -> np.ndarray:
        places = [self.phase_bounds]
        for origin, firsts, counts in zip(self.phase_bounds, self._firsts, self._counts, strict=False):
            for number, source in enumerate(self._sources):
                if 0 < counts[number] <= MOST_STRICT_PASSES * source.size:
                    starts = source.pass_starts(int(firsts[number]), int(counts[number]))
                    places.append(origin + places_of_items(counts, number, starts))
        return np.unique(np.concatenate(places))


class EndlessRows:
    """One source's endless sequence of rows: those that it owes from an earlier mix, and then pass after pass."""

    def __init__(self, lengths: np.ndarray, rows: range, number: int, options: Options, sequel: Sequel | None) -> None:
        self.size, self._lengths = len(rows), lengths
        key = pass_key(options.seed, number, "mix", sequel) if options.shuffle else None
        # Each order, and its blocks that are balanced
        self._passes: Passes[tuple[np.ndarray, set[int]]] = Passes(rows, key, lambda order: (order, set()))
        self._block_rows = -(-self.size // -(-self.size // _BALANCED_ROWS)) if rows else 1
        self._last_seam: tuple[tuple[int, int], int, np.ndarray] | None = None
        self._owed_blocks: list[np.ndarray] = []
        self._owed_passes: list[int] = []  # where each starts
        if sequel and rows:
            self._lay_out_owed(sequel.owed[number], rows, key(-1) if key else None)
        self._owed_edges = np.cumsum([0, *map(len, self._owed_blocks)])
        self.owed = int(self._owed_edges[-1])
        tokens = [int(lengths[block].sum(dtype=np.int64)) for block in self._owed_blocks]
        self._owed_tokens = np.cumsum([0, *tokens])
        self._mean = float(lengths[rows.start : rows.stop].mean()) if sequel and rows else 1

    def take(self, start: int, stop: int, seams: Sequence[tuple[int, int]]) -> np.ndarray:
        """Rows `start` to `stop` of the sequence. `seams` are where phases or epochs meet, on either side of them."""
        parts, place = [np.empty(0, index_type(len(self._lengths)))], start
        while place < stop:
            origin, block = self._block_at(place)
            parts.append(block[place - origin : stop - origin])
            place += len(parts[-1])
        rows = np.concatenate(parts)
        for seam in seams:
            if seam[1] and start - _SWAP_REACH < seam[0] < stop + _SWAP_REACH:
                origin, swapped = self._around_seam(*seam)
                low, high = max(start, origin), min(stop, origin + len(swapped))
                if low < high:
                    rows[low - start : high - start] = swapped[low - origin : high - origin]
        return rows

    def pass_starts(self, first: int, count: int) -> np.ndarray:
        """Which of the `count` rows from `first` on start a pass."""
        owed = [place - first for place in self._owed_passes if first <= place < first + count]
        return np.append(np.array(owed, np.int64), np.arange(self.end_of_pass(first) - first, count, self.size))

    def end_of_pass(self, place: int) -> int:
        """The first place from `place` on before which all rows have come equally often."""
        return self.owed if place <= self.owed else place + (self.owed - place) % self.size

    def rows_with(self, place: int, tokens: float) -> float:
        """How many rows from `place` on have this many tokens, taking each at the mean of its block."""
        if place >= self.owed or not tokens:
            return tokens / self._mean
        end = np.interp(place, self._owed_edges, self._owed_tokens) + tokens
        beyond = max(end - self._owed_tokens[-1], 0) / self._mean
        return float(np.interp(end, self._owed_tokens, self._owed_edges) + beyond - place)

    def _lay_out_owed(self, owed: Owed, rows: range, key: tuple[int | str, ...] | None) -> None:
        """The rows that are furthest behind come first."""
        behind = np.bincount(owed.rows - rows.start, minlength=self.size)
        for level in range(behind.max(), behind.min(), -1):
            order = (np.flatnonzero(behind >= level) + rows.start).astype(index_type(rows.stop))
            if key:
                random_stream(*key, level).shuffle(order)
            self._owed_passes.append(sum(map(len, self._owed_blocks)))
            blocks = np.array_split(order, -(-len(order) // _BALANCED_ROWS))
            self._owed_blocks += [block[balanced(self._lengths[block])] for block in blocks]

    def _block_at(self, place: int) -> tuple[int, np.ndarray]:
        """The balanced block that holds `place`, and where in the sequence it starts."""
        if place < self.owed:
            number = int(self._owed_edges.searchsorted(place, "right")) - 1
            return int(self._owed_edges[number]), self._owed_blocks[number]
        number, within = divmod(place - self.owed, self.size)
        start = within - within % self._block_rows
        order, done = self._passes[number]
        block = order[start : start + self._block_rows]
        if start not in done:
            block[:] = block[balanced(self._lengths[block])]
            done.add(start)
        return self.owed + number * self.size + start, block

    def _around_seam(self, seam: int, run: int) -> tuple[int, np.ndarray]:
        """The rows near `seam`, and where they start, after swaps across it that even out the tokens on its two sides.

        Balance alone can miss by half the longest row, which matters where a few rows are very long.
        """
        if seam >= self.owed and (seam - self.owed) % self.size % self._block_rows == 0:
            return seam, indices(0)
        if self._last_seam is None or self._last_seam[0] != (seam, run):
            origin, block = self._block_at(seam)
            at, reach, lengths = seam - origin, min(_SWAP_REACH, run // 2), self._lengths[block]
            rows, left = block[max(at - reach, 0) : at + reach].copy(), min(at, reach)
            mean = lengths.mean()
            excess = int(lengths[:at].sum(dtype=np.int64)) - at * mean
            for _ in range(_SWAPS if left else 0):
                if abs(excess) <= mean * run / 2000:
                    break
                near = self._lengths[rows].astype(np.int64)
                outcomes = excess - near[:left, None] + near[left:]
                before, after = np.unravel_index(np.abs(outcomes).argmin(), outcomes.shape)
                if abs(outcomes[before, after]) >= abs(excess):
                    break
                excess, rows[[before, left + after]] = outcomes[before, after], rows[[left + after, before]]
            self._last_seam = (seam, run), seam - left, rows
        return self._last_seam[1:]


def owed_rows(rest: np.ndarray, bounds: np.ndarray, draws: Draws | None, epoch: int) -> list[Owed]:
    """What each source owes, when the rows `rest` are left of an epoch."""
    if draws:
        rest = np.append(rest, draws.epoch(epoch).rest_of_passes())
    return [Owed(rest[(start <= rest) & (rest < stop)]) for start, stop in pairwise(bounds)]


def balanced(lengths: np.ndarray) -> np.ndarray:
    """An order in which the tokens so far never stray from the mean's multiple by more than one row's worth.

    The rows above the mean have as many tokens too many as the others have too few. Each group keeps its order, and the
    two are merged so that they use up that amount at the same pace.
    """
    deviations = lengths - lengths.mean()
    groups = [np.flatnonzero(deviations > 0), np.flatnonzero(deviations <= 0)]
    weights = (np.abs(deviations[group]) for group in groups)
    times = np.concatenate([np.cumsum(weight) - weight / 2 for weight in weights])
    return np.concatenate(groups)[times.argsort(kind="stable")]


def spread(count: int, random: np.random.RandomState) -> np.ndarray:
    """An order of `count` sorted things in which any run is an even sample of all: by multiples of the golden ratio."""
    return ((np.arange(count) * 0.6180339887498949 + random.random_sample()) % 1).argsort(kind="stable")
