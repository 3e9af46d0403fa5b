"""How much each source gives in each phase of each epoch, and how the sources take turns.

A source is an endless sequence of passes over its documents, each in a new order. Every epoch takes the same amount
from it, starting where the epoch before stopped, so all epochs are equally long. An item of that sequence is a row:
one that the source has, or for `pack=True` one that is cut from its tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tokenmill.tokens.dataset.shuffling import index_type, indices, permutation

_SMALL_SOURCE = 1024  # rows. Such a source may be passed over millions of times, so it reuses its orders
_SMALL_SOURCE_ORDERS = 512

Prepared = TypeVar("Prepared")


class Owed(NamedTuple):
    """What a source must give before it has given all its rows equally often."""

    rows: np.ndarray  # or documents, for `pack=True`. One that is two passes behind is here twice
    given_tokens: int = 0  # for `pack=True`: of the first document


class Sequel(NamedTuple):
    """How a mix goes on from another."""

    number: int  # 1 for the first change of the mix
    owed: list[Owed]  # by source
    epoch: int
    step: int
    done: float  # the share of that epoch which is over


class Passes(Generic[Prepared]):
    """One source's passes, by number. Each is what `prepare` makes of its order."""

    def __init__(
        self, rows: range, key: Callable[[int], tuple[int | str, ...]] | None, prepare: Callable[[np.ndarray], Prepared]
    ) -> None:
        """`key` seeds the order of a pass. Without it, none is shuffled."""
        self._rows, self._key, self._prepare = rows, key, prepare
        self._made: dict[int, Prepared] = {}

    def __getitem__(self, number: int) -> Prepared:
        size, small = len(self._rows), len(self._rows) <= _SMALL_SOURCE
        number = 0 if not self._key else number % _SMALL_SOURCE_ORDERS if small else number
        if number not in self._made:
            if not small and len(self._made) > 1:
                del self._made[next(iter(self._made))]
            order = permutation(size, *self._key(number)) if self._key else indices(size)
            order = order.astype(index_type(self._rows.stop), copy=False)
            order += self._rows.start
            self._made[number] = self._prepare(order)
        return self._made[number]


def pass_key(seed: int, source: int, name: str, sequel: Sequel | None) -> Callable[[int], tuple[int | str, ...]]:
    return lambda number: (seed, source, number, name, *([sequel.number] if sequel else []))


class Schedule:
    """The items of each epoch, as a table by phase and source."""

    def __init__(self, regular: np.ndarray, first_epoch: int = 0, opening: Iterator[np.ndarray] | None = None) -> None:
        """`opening` has the tables of those first epochs that differ from `regular`."""
        self._regular, self._first_epoch, self._opening = regular, first_epoch, opening or iter(())
        self._opened: list[np.ndarray] = []

    def counts(self, epoch: int) -> np.ndarray:
        number = epoch - self._first_epoch
        while number >= len(self._opened) and (table := next(self._opening, None)) is not None:
            self._opened.append(table)
        return (
            self._regular * 0 if number < 0 else self._opened[number] if number < len(self._opened) else self._regular
        )

    def firsts(self, epoch: int) -> np.ndarray:
        """Where in its source's sequence each run of the table starts."""
        counts, number = self.counts(epoch), epoch - self._first_epoch
        opened = self._opened[:number]
        before = sum(opened, self._regular * (number - len(opened))).sum(axis=0)
        return before + counts.cumsum(axis=0) - counts


def turns_between(counts: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, list[tuple[int, int]], np.ndarray]]:
    """For each phase that has some of an epoch's places `start` to `stop`: its number, and `take_turns` of them."""
    for phase, own in enumerate(counts.tolist()):
        if max(start, 0) < min(stop, sum(own)):
            yield phase, *take_turns(own, max(start, 0), min(stop, sum(own)))
        start, stop = start - sum(own), stop - sum(own)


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


def places_of_items(counts: np.ndarray, source: int, items: np.ndarray) -> np.ndarray:
    """Where `take_turns` puts these items of one source. Of two at the same time, the earlier source's comes first."""
    reaches = (2 * items[:, None] + 1) * counts - counts[source] - (np.arange(len(counts)) >= source)
    return (reaches // (2 * counts[source]) + 1).sum(axis=1)


def apportion(exact: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers that add up to `total`, by largest remainder. What is above 0 gets at least 1, if possible."""
    counts = np.floor(exact).astype(np.int64)
    counts[(counts - exact).argsort(kind="stable")[: total - counts.sum()]] += 1
    for starved in np.flatnonzero((counts == 0) & (exact > 0)):
        if counts.max() > 1:
            counts[[counts.argmax(), starved]] += (-1, 1)
    return counts
