"""One rank's batches of an epoch, as NumPy arrays. Nothing here remembers a position."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from tokenmill.dataset.documents import Documents
from tokenmill.loader.collating import Batch, Collator
from tokenmill.loader.options import Options
from tokenmill.loader.packing import Packing
from tokenmill.loader.plan import Plan
from tokenmill.loader.rows import Rows


class RankOfWorld(NamedTuple):
    """Where a process stands among those that share the data."""

    rank: int
    world_size: int


class EpochSegment(NamedTuple):
    """The steps of an epoch that were taken before the number of ranks changed."""

    world_size: int
    steps: int


class PaddedEpochs:
    def __init__(self, documents: Documents, options: Options) -> None:
        self._options, self._collator = options, Collator(documents, options)
        self._rows = Rows(documents, options)
        self.counts, self.longest = self._rows.counts, self._rows.longest
        self._plans: dict[int, Plan] = {}

    def step_size(self, world_size: int) -> str:
        if self._options.batch_size:
            return f"{self._options.batch_size * world_size} rows"
        return f"{(self._options.max_tokens or 0) * world_size} tokens"

    def bounds(self, world_size: int, epoch: int = 0, legs: Sequence[EpochSegment] = ()) -> np.ndarray:
        return self._plan(world_size, epoch, legs).bounds

    def same_steps(self, leg: EpochSegment, world_size: int) -> bool:
        """Whether `world_size` ranks would have taken the same rows in the steps of `leg`."""
        if self._options.max_tokens:
            return False
        return _agree(self.bounds(world_size), self._earlier_plan(leg.world_size, world_size, None).bounds, leg.steps)

    def batches(
        self, place: RankOfWorld, epoch: int, first: int, stride: int, legs: Sequence[EpochSegment]
    ) -> Iterator[Batch]:
        options, rows = self._options, self._rows
        steps = islice(self._plan(place.world_size, epoch, legs).steps(epoch, first), 0, None, stride)
        for count, step in enumerate(steps):
            if options.shuffle:  # dealt like cards, so that the ranks get similar lengths
                ours = step[rows.lengths[step].argsort(kind="stable")][place.rank :: place.world_size]
            else:
                ours = step[slice(*_share(len(step), place))]
            if len(ours):
                key = (options.seed, epoch if options.shuffle else 0, first + count * stride, place.rank)
                yield self._collator.padded(rows.pieces(ours), rows.prefix, rows.suffix, key)

    def _plan(self, world_size: int, epoch: int, legs: Sequence[EpochSegment]) -> Plan:
        if legs:
            unseen = None
            for leg in legs:
                unseen = self._earlier_plan(leg.world_size, world_size, unseen).rows_after(epoch, leg.steps)
            return Plan(self._rows.lengths, self._options, world_size, unseen)
        if world_size not in self._plans:
            self._plans = {world_size: Plan(self._rows.lengths, self._options, world_size)}
        return self._plans[world_size]

    def _earlier_plan(self, world_size: int, world_size_now: int, only: np.ndarray | None) -> Plan:
        """The plan of `world_size` ranks with the same global batch as ours."""
        return Plan(self._rows.lengths, self._options.shared_by(world_size, world_size_now), world_size, only)


class PackedEpochs:
    def __init__(self, documents: Documents, options: Options) -> None:
        self._collator = Collator(documents, options)
        self._packing = Packing(documents, options)
        self.counts, self.longest = self._packing.counts, self._packing.longest

    def step_size(self, world_size: int) -> str:
        return f"{self._packing.batch_rows * world_size} rows"

    def bounds(self, world_size: int, epoch: int = 0, legs: Sequence[EpochSegment] = ()) -> np.ndarray:
        step_rows, start = self._packing.batch_rows * world_size, 0
        for leg in legs:
            start = self._packing.bounds(start, step_rows, leg.world_size)[leg.steps]
        return self._packing.bounds(start, step_rows, world_size)

    def same_steps(self, leg: EpochSegment, world_size: int) -> bool:
        theirs = self._packing.bounds(0, self._packing.batch_rows * world_size, leg.world_size)
        return _agree(self.bounds(world_size), theirs, leg.steps)

    def batches(
        self, place: RankOfWorld, epoch: int, first: int, stride: int, legs: Sequence[EpochSegment]
    ) -> Iterator[Batch]:
        bounds, stream = self.bounds(place.world_size, epoch, legs), self._packing.stream(epoch)
        for step in range(first, len(bounds) - 1, stride):
            origin = int(bounds[step])
            start, stop = _share(int(bounds[step + 1]) - origin, place)
            if start < stop:
                yield self._collator.packed(stream.pieces(origin + start, origin + stop), self.longest)


def _agree(bounds: np.ndarray, others: np.ndarray, steps: int) -> bool:
    return steps < min(len(bounds), len(others)) and bounds[steps] == others[steps]


def _share(rows: int, place: RankOfWorld) -> tuple[int, int]:
    """A rank's range of a step's rows. The first ranks get one more."""
    each, over = divmod(rows, place.world_size)
    start = place.rank * each + min(place.rank, over)
    return start, start + each + (place.rank < over)
