"""One rank's batches of an epoch, as NumPy arrays. Nothing here remembers a position."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenmill.dataset.documents import Documents
from tokenmill.dataset.mixing import Mix, SourceShare
from tokenmill.errors import TokenmillError
from tokenmill.loader.collating import Batch, Collator
from tokenmill.loader.drawing import Draws
from tokenmill.loader.examples import LABELS_PER_TOKEN, Rows, make_rows
from tokenmill.loader.mixed_plan import MixedPlan
from tokenmill.loader.options import Options
from tokenmill.loader.packing import MixedPacking, Packing
from tokenmill.loader.plan import Plan
from tokenmill.loader.steps import even_bounds, feed_every_rank

if TYPE_CHECKING:
    from tokenmill.loader.whole_packing import WholePacking


class RankOfWorld(NamedTuple):
    """Where a process stands among those that share the data."""

    rank: int
    world_size: int


class EpochSegment(NamedTuple):
    """The steps of an epoch that were taken before the number of ranks changed."""

    world_size: int
    steps: int


def make_epochs(documents: Documents, options: Options, mix: Mix | None) -> "PaddedEpochs | PackedEpochs":
    kind = documents.info.kind
    if options.pack and kind not in ("documents", *LABELS_PER_TOKEN) and options.objective != "causal":
        raise TokenmillError(
            f"{documents.name} cannot be packed: each of its examples has a pair, a target or a label, and needs a row "
            "of its own. Leave pack out; batches grouped by length have little padding."
        )
    collator = Collator(documents, options)
    if options.pack is True:
        packing = MixedPacking(documents, options, mix) if mix else Packing(documents, options)
        return PackedEpochs(packing, collator, options)
    rows = make_rows(documents, options)
    draws = None
    if mix and len(rows.lengths):
        draws = Draws(mix, rows.lengths, rows.first_rows(documents.source_bounds), options)
    if options.pack:
        from tokenmill.loader.whole_packing import WholePacking  # only this needs Numba

        return PackedEpochs(WholePacking(rows, draws, options), collator, options)
    return MixedEpochs(rows, collator, options, draws) if draws else PaddedEpochs(rows, collator, options)


class PaddedEpochs:
    parts: Sequence[SourceShare] = ()

    def __init__(self, rows: Rows, collator: Collator, options: Options) -> None:
        self._rows, self._collator, self._options = rows, collator, options
        self.counts, self.longest = rows.counts, rows.longest
        self._plans: dict[tuple[int, int], Plan | MixedPlan] = {}

    def step_size(self, world_size: int) -> str:
        if self._options.batch_size:
            return f"{self._options.batch_size * world_size} rows"
        return f"{(self._options.max_tokens or 0) * world_size} tokens"

    def bounds(self, world_size: int, epoch: int = 0, segments: Sequence[EpochSegment] = ()) -> np.ndarray:
        return self._plan(world_size, epoch, segments).bounds

    def same_steps(self, segment: EpochSegment, world_size: int, epoch: int) -> bool:
        """Whether `world_size` ranks would have taken the same rows in the steps of `segment`."""
        if self._options.max_tokens:
            return False
        theirs = self._earlier_plan(segment.world_size, world_size, epoch, None).bounds
        return _agree(self.bounds(world_size, epoch), theirs, segment.steps)

    def batches(
        self, place: RankOfWorld, epoch: int, first: int, stride: int, segments: Sequence[EpochSegment]
    ) -> Iterator[Batch]:
        options, rows = self._options, self._rows
        steps = islice(self._plan(place.world_size, epoch, segments).steps(epoch, first), 0, None, stride)
        for number, step in zip(count(first, stride), steps, strict=False):
            if options.shuffle:  # dealt like cards, so that the ranks get similar lengths
                ours = step[rows.lengths[step].argsort(kind="stable")][place.rank :: place.world_size]
            else:
                ours = step[slice(*_share(len(step), place))]
            if len(ours):
                key = (options.seed, epoch if options.shuffle else 0, number, place.rank)
                yield self._collator.padded(rows, ours, key)

    def _plan(self, world_size: int, epoch: int, segments: Sequence[EpochSegment]) -> Plan | MixedPlan:
        if not segments:
            return self._whole_plan(world_size, epoch)
        unseen = None
        for segment in segments:
            unseen = self._earlier_plan(segment.world_size, world_size, epoch, unseen).rows_after(epoch, segment.steps)
        return self._new_plan(self._options, world_size, epoch, unseen)

    def _whole_plan(self, world_size: int, epoch: int) -> Plan | MixedPlan:
        """One plan serves all epochs."""
        if (world_size, 0) not in self._plans:
            self._plans = {(world_size, 0): self._new_plan(self._options, world_size, 0, None)}
        return self._plans[world_size, 0]

    def _earlier_plan(
        self, world_size: int, world_size_now: int, epoch: int, only: np.ndarray | None
    ) -> Plan | MixedPlan:
        """The plan of `world_size` ranks with the same global batch as ours."""
        return self._new_plan(self._options.shared_by(world_size, world_size_now), world_size, epoch, only)

    def _new_plan(self, options: Options, world_size: int, epoch: int, only: np.ndarray | None) -> Plan | MixedPlan:
        return Plan(self._rows.lengths, options, world_size, only)


class MixedEpochs(PaddedEpochs):
    """Each epoch draws its own rows, and so has its own plan."""

    def __init__(self, rows: Rows, collator: Collator, options: Options, draws: Draws) -> None:
        super().__init__(rows, collator, options)
        self._draws, self.parts, self.counts = draws, draws.parts, rows.counts._replace(rows=draws.rows)
        self._epoch_steps: dict[tuple[int, int], int] = {}  # under max_tokens, by that and the number of ranks

    def _whole_plan(self, world_size: int, epoch: int) -> Plan | MixedPlan:
        if (world_size, epoch) not in self._plans:
            self._plans = {key: plan for key, plan in self._plans.items() if key == (world_size, 0)}  # for len()
            self._plans[world_size, epoch] = self._new_plan(self._options, world_size, epoch, None)
        return self._plans[world_size, epoch]

    def _new_plan(self, options: Options, world_size: int, epoch: int, only: np.ndarray | None) -> MixedPlan:
        plan = MixedPlan(self._draws, options, world_size, epoch, only)
        if options.max_tokens and only is None:
            key = (options.max_tokens, world_size)
            if key not in self._epoch_steps:
                first = MixedPlan(self._draws, options, world_size, 0) if epoch else plan
                self._epoch_steps[key] = first.steps_for_any_epoch()
            plan.lengthen(self._epoch_steps[key])
        return plan


class PackedEpochs:
    def __init__(self, packing: "Packing | WholePacking", collator: Collator, options: Options) -> None:
        assert options.max_length
        self._packing, self._collator, self._shuffle = packing, collator, options.shuffle
        self.counts, self.parts, self.longest = packing.counts, packing.parts, options.max_length
        self._batch_rows = options.batch_size or (options.max_tokens or 0) // self.longest

    def step_size(self, world_size: int) -> str:
        return f"{self._batch_rows * world_size} rows"

    def bounds(self, world_size: int, epoch: int = 0, segments: Sequence[EpochSegment] = ()) -> np.ndarray:
        step_rows, start = self._batch_rows * world_size, 0
        for segment in segments:
            start = self._bounds_from(start, epoch, step_rows, segment.world_size)[segment.steps]
        return self._bounds_from(start, epoch, step_rows, world_size)

    def same_steps(self, segment: EpochSegment, world_size: int, epoch: int) -> bool:
        theirs = self._bounds_from(0, epoch, self._batch_rows * world_size, segment.world_size)
        return _agree(self.bounds(world_size, epoch), theirs, segment.steps)

    def batches(
        self, place: RankOfWorld, epoch: int, first: int, stride: int, segments: Sequence[EpochSegment]
    ) -> Iterator[Batch]:
        bounds = self.bounds(place.world_size, epoch, segments)
        read = self._packing.reader(epoch, self._batch_rows * place.world_size)
        for step in range(first, len(bounds) - 1, stride):
            origin = int(bounds[step])
            start, stop = _share(int(bounds[step + 1]) - origin, place)
            if start < stop:
                yield self._collator.packed(read(origin + start, origin + stop), self.longest)

    def _bounds_from(self, first_row: int, epoch: int, step_rows: int, world_size: int) -> np.ndarray:
        """An unshuffled epoch loses nothing. A shuffled one leaves out a last step that cannot feed every rank."""
        rows = self._packing.rows(epoch, step_rows) - first_row
        bounds = even_bounds(rows - rows % step_rows if self._packing.drops_last_step else rows, step_rows)
        fed = feed_every_rank(bounds, world_size)
        if fed is None:
            fed = bounds[:-1] if self._shuffle else bounds
        return first_row + fed


def _agree(bounds: np.ndarray, others: np.ndarray, steps: int) -> bool:
    return steps < min(len(bounds), len(others)) and bounds[steps] == others[steps]


def _share(rows: int, place: RankOfWorld) -> tuple[int, int]:
    """A rank's range of a step's rows. The first ranks get one more."""
    each, over = divmod(rows, place.world_size)
    start = place.rank * each + min(place.rank, over)
    return start, start + each + (place.rank < over)
