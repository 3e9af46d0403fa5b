"""Which rows each epoch of a mix draws: a pure function of the rows' lengths, the mix, the seed and the epoch.

A source is an endless sequence of passes over its rows, each in a new order. Every epoch takes the same number of rows
from it, starting where the epoch before stopped, so all epochs are equally long. Those rows have the right number of
tokens because each pass is balanced: any run of its rows has close to the source's mean length.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.dataset.mixing import Mix, source_tokens
from tokenmill.dataset.shuffling import index_type, indices, permutation
from tokenmill.loader.options import Options

SMALL_SOURCE = 1024  # rows. Such a source may be passed over millions of times, so it reuses its orders
SMALL_SOURCE_ORDERS = 512
_BALANCED_ROWS = 1 << 20  # a larger source is balanced in blocks, to bound the memory
_SWAP_REACH = 128
_SWAPS = 64


class Draws:
    def __init__(self, mix: Mix, lengths: np.ndarray, bounds: np.ndarray, options: Options) -> None:
        """`bounds` are the first row of each source, and the end of the last."""
        self.parts, sizes = mix.parts(source_tokens(lengths, bounds)), np.diff(bounds).tolist()
        counts = [max(round(p.epochs * size), p.share > 0) for p, size in zip(self.parts, sizes, strict=True)]
        mix.check(
            self.parts, counts, [n * p.tokens / max(s, 1) for p, n, s in zip(self.parts, counts, sizes, strict=True)]
        )
        self.rows, self.lengths, self.bounds, self._options = sum(counts), lengths, bounds, options
        self._sources = [
            SourceRows(lengths, int(bounds[number]), sizes[number], count, (options.seed, number), options.shuffle)
            for number, count in enumerate(counts)
            if count
        ]

    def epoch(self, epoch: int) -> "DrawnRows":
        return DrawnRows(self._sources, 0 if self._options.same_epochs else epoch)


class DrawnRows:
    """One epoch's rows, with the sources taking turns evenly. It is sliced like an array, and made as it is sliced."""

    def __init__(self, sources: Sequence["SourceRows"], epoch: int) -> None:
        self._sources, self._epoch = sources, epoch
        self._counts = [source.epoch_rows for source in sources]

    def __len__(self) -> int:
        return sum(self._counts)

    def __getitem__(self, span: slice) -> np.ndarray:
        ranges, order = take_turns(self._counts, span.start, span.stop)
        first = [self._epoch * count for count in self._counts]
        parts = zip(self._sources, first, ranges, strict=True)
        return np.concatenate([source.take(at + start, at + stop) for source, at, (start, stop) in parts])[order]

    def restarts(self, least_gap: int) -> np.ndarray:
        """About where a source starts a new pass. One that does so more than once in `least_gap` rows is ignored."""
        places: list[np.ndarray] = [np.empty(0)]
        for source in self._sources:
            spacing = len(self) / source.epoch_rows
            if source.size * spacing >= least_gap:
                first = -self._epoch * source.epoch_rows % source.size
                places.append(np.arange(first, source.epoch_rows, source.size) * spacing)
        return np.sort(np.concatenate(places))


def take_turns(counts: Sequence[int], start: int, stop: int) -> tuple[list[tuple[int, int]], np.ndarray]:
    """Places `start` to `stop` of the sequence that spreads `counts[s]` items of each source s evenly.

    Returns the range of each source's items that lies there, and the order to put them in once they are joined.
    Item i of a source with n items stands (i + 0.5) / n of the way through the sequence.
    """
    sizes, margin = np.array(counts), len(counts) + 1
    total = int(sizes.sum())
    lows, highs = (
        np.ceil(place / total * sizes - 0.5).clip(0, sizes).astype(np.int64)
        for place in (start - margin, stop + margin)
    )
    times = np.concatenate([(np.arange(low, high) + 0.5) / n for low, high, n in zip(lows, highs, counts, strict=True)])
    owners = np.repeat(np.arange(len(counts)), highs - lows)[times.argsort(kind="stable")]
    before = start - int(lows.sum())
    lows += np.bincount(owners[:before], minlength=len(counts))
    owners = owners[before : before + stop - start]
    highs = lows + np.bincount(owners, minlength=len(counts))
    order = np.empty(len(owners), np.intp)
    order[owners.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")] = np.arange(len(owners))
    return list(zip(lows.tolist(), highs.tolist(), strict=True)), order


class SourceRows:
    """One source's endless sequence of rows."""

    def __init__(
        self, lengths: np.ndarray, first: int, size: int, epoch_rows: int, key: tuple[int, int], shuffle: bool
    ) -> None:
        self.size, self.epoch_rows = size, epoch_rows
        self._lengths, self._first, self._key, self._shuffle = lengths, first, key, shuffle
        self._block_rows = -(-size // -(-size // _BALANCED_ROWS))
        self._passes: dict[int, tuple[np.ndarray, set[int]]] = {}  # each order, and its blocks that are balanced
        self._last_end: tuple[int, int, np.ndarray] | None = None

    def take(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of the sequence, which lie in one epoch."""
        parts, place = [np.empty(0, index_type(len(self._lengths)))], start
        while place < stop:
            origin, block = self._block_at(place)
            parts.append(block[place - origin : stop - origin])
            place += len(parts[-1])
        rows = np.concatenate(parts)
        epoch_start = start - start % self.epoch_rows
        for end in (epoch_start, epoch_start + self.epoch_rows):
            if start - _SWAP_REACH < end < stop + _SWAP_REACH:
                origin, swapped = self._around_epoch_end(end)
                low, high = max(start, origin), min(stop, origin + len(swapped))
                if low < high:
                    rows[low - start : high - start] = swapped[low - origin : high - origin]
        return rows

    def _block_at(self, place: int) -> tuple[int, np.ndarray]:
        """The balanced block that holds `place`, and where in the sequence it starts."""
        number, within = divmod(place, self.size)
        start = within - within % self._block_rows
        order_number = 0 if not self._shuffle else number % SMALL_SOURCE_ORDERS if self.size <= SMALL_SOURCE else number
        if order_number not in self._passes:
            if self.size > SMALL_SOURCE:
                self._passes.clear()
            order = permutation(self.size, *self._key, order_number, "mix") if self._shuffle else indices(self.size)
            order = order.astype(index_type(len(self._lengths)), copy=False)
            order += self._first
            self._passes[order_number] = order, set()
        order, done = self._passes[order_number]
        block = order[start : start + self._block_rows]
        if start not in done:
            block[:] = block[balanced(self._lengths[block])]
            done.add(start)
        return number * self.size + start, block

    def _around_epoch_end(self, end: int) -> tuple[int, np.ndarray]:
        """The rows near `end`, and where they start, after swaps across it that even out the two epochs' tokens.

        Balance alone can miss by half the longest row, which matters where a few rows are very long.
        """
        if end % self.size % self._block_rows == 0:
            return end, indices(0)
        if self._last_end is None or self._last_end[0] != end:
            origin, block = self._block_at(end)
            at, reach, lengths = end - origin, min(_SWAP_REACH, self.epoch_rows // 2), self._lengths[block]
            rows, left = block[max(at - reach, 0) : at + reach].copy(), min(at, reach)
            mean = lengths.mean()
            excess = int(lengths[:at].sum(dtype=np.int64)) - at * mean
            for _ in range(_SWAPS if reach else 0):
                if abs(excess) <= mean * self.epoch_rows / 2000:
                    break
                near = self._lengths[rows].astype(np.int64)
                outcomes = excess - near[:left, None] + near[left:]
                before, after = np.unravel_index(np.abs(outcomes).argmin(), outcomes.shape)
                if abs(outcomes[before, after]) >= abs(excess):
                    break
                excess, rows[[before, left + after]] = outcomes[before, after], rows[[left + after, before]]
            self._last_end = end, end - left, rows
        return self._last_end[1:]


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
