"""The last step of a plan: dealing each step to the ranks. Nothing here remembers a position.

An epoch is drawn (drawing.py), then cut into steps (cutting.py) or packed (packing.py, whole_packing.py), then dealt.
Every rank works out the same plan and takes its share of each step.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenmill.tokens.dataset.mixing import Mix
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.loader.collating import Batch, Collator, PackedRows
from tokenmill.trainers.loader.cutting import EpochPlan, MixedPlan, RestOfDraw, even_bounds, feed_every_rank
from tokenmill.trainers.loader.drawing import Draws, owed_rows
from tokenmill.trainers.loader.example_rows import ExampleRows, Rows, make_rows
from tokenmill.trainers.loader.options import Options
from tokenmill.trainers.loader.packing import MixedPacking, Packing, RowReader
from tokenmill.trainers.loader.schedule import Owed, Sequel

if TYPE_CHECKING:
    from tokenmill.trainers.loader.whole_packing import WholePacking


class RankOfWorld(NamedTuple):
    """Where a process stands among those that share the data."""

    rank: int
    world_size: int


class EpochSegment(NamedTuple):
    """The steps of an epoch that were taken before the number of ranks changed."""

    world_size: int
    steps: int


Segments = tuple[EpochSegment, ...]


def make_epochs(documents: Documents, options: Options, mix: Mix | None) -> "Epochs":
    collator = Collator(documents, options)
    if options.pack is True:
        packing = MixedPacking(documents, options, mix) if mix else Packing(documents, options)
        return PackedEpochs(packing, collator, options)
    rows, draws = make_rows(documents, options), None
    if mix and len(rows.lengths):
        if isinstance(rows, ExampleRows):
            rows.check_mix(mix)
        if rows.counts.rows_left_out or rows.counts.tokens_cut:  # the job's report counted on all of them
            mix = replace(mix, from_job=False)
        draws = Draws(mix, rows.tokens, rows.source_bounds, options)
    if options.pack:
        from tokenmill.trainers.loader.whole_packing import WholePacking  # only this has a kernel

        return PackedEpochs(WholePacking(rows, draws, options), collator, options)
    return PaddedEpochs(rows, draws, collator, options)


class PaddedEpochs:
    def __init__(self, rows: Rows, draws: Draws | None, collator: Collator, options: Options) -> None:
        self._rows, self._collator, self._options = rows, collator, options
        self._draws = self._regular_draws = draws
        self.counts = rows.counts._replace(rows=draws.rows) if draws else rows.counts
        self.parts, self.longest = draws.parts if draws else [], rows.longest
        self._plans: dict[tuple[int, int, Segments], EpochPlan | MixedPlan] = {}
        self._epoch_steps: dict[tuple[int, int], int] = {}  # of a mix, by max_tokens and the number of ranks

    def step_size(self, world_size: int) -> str:
        if self._options.batch_size:
            return f"{self._options.batch_size * world_size} rows"
        return f"{(self._options.max_tokens or 0) * world_size} tokens"

    def bounds(self, world_size: int, epoch: int = 0, segments: Segments = ()) -> np.ndarray:
        return self._plan(world_size, epoch, segments).bounds

    def same_steps(self, segment: EpochSegment, world_size: int, epoch: int) -> bool:
        """Whether `world_size` ranks would have taken the same rows in the steps of `segment`."""
        if self._options.max_tokens:
            return False
        theirs = self._new_plan(segment.world_size, world_size, epoch, None).bounds
        return _agree(self.bounds(world_size, epoch), theirs, segment.steps)

    def deal(self, place: RankOfWorld, epoch: int, first: int, stride: int, segments: Segments) -> Iterator["Share"]:
        options = self._options
        steps = islice(self._plan(place.world_size, epoch, segments).steps(epoch, first), 0, None, stride)
        for taken, step in enumerate(steps):
            if options.shuffle:  # like cards, so that the ranks get similar lengths
                ours = step[self._rows.lengths[step].argsort(kind="stable")][place.rank :: place.world_size]
            else:
                ours = step[slice(*_share(len(step), place))]
            if len(ours):
                key = (options.seed, epoch if options.shuffle else 0, first + taken * stride, place.rank)
                yield PaddedShare(self._collator, self._rows, ours, key)

    def owed(self, world_size: int, epoch: int, segments: Segments) -> list[Owed]:
        """What each source owes after the steps of `segments`."""
        rest = self._rest(world_size, epoch, segments)
        assert rest is not None
        return owed_rows(rest[0 : len(rest)], self._rows.source_bounds, self._draws, epoch)

    def share_done(self, world_size: int, step: int) -> float:
        bounds = self.bounds(world_size)
        return int(bounds[step]) / self.counts.rows if self._options.batch_size else step / (len(bounds) - 1)

    def continued(self, sequel: Sequel) -> "PaddedEpochs":
        assert self._draws
        other = copy.copy(self)
        other._draws, other._plans = self._draws.continued(sequel), {}
        return other

    def _plan(self, world_size: int, epoch: int, segments: Segments) -> EpochPlan | MixedPlan:
        key = (world_size, epoch if self._draws or segments else 0, segments)
        if key not in self._plans:
            self._plans = {own: plan for own, plan in self._plans.items() if own == (world_size, 0, ())}  # for len()
            self._plans[key] = self._new_plan(world_size, world_size, epoch, self._rest(world_size, epoch, segments))
        return self._plans[key]

    def _rest(self, world_size: int, epoch: int, segments: Segments) -> np.ndarray | RestOfDraw | None:
        rest = None
        for segment in segments:
            plan = self._new_plan(segment.world_size, world_size, epoch, rest)
            rest = plan.rest(epoch, min(segment.steps, len(plan)))
        return rest

    def _new_plan(
        self, world_size: int, world_size_now: int, epoch: int, rest: np.ndarray | RestOfDraw | None
    ) -> EpochPlan | MixedPlan:
        """For `world_size` ranks with the same global batch as ours."""
        options, lengths = self._options.shared_by(world_size, world_size_now), self._rows.lengths
        if not self._draws or not self._regular_draws:
            assert not isinstance(rest, RestOfDraw)
            return EpochPlan(lengths, options, world_size, rest)
        if isinstance(rest, RestOfDraw):
            return MixedPlan(rest, lengths, self._draws, options, world_size, epoch)
        plan = MixedPlan(self._draws.epoch(epoch), lengths, self._draws, options, world_size, epoch)
        if options.max_tokens:
            key, sequel, regular = (options.max_tokens, world_size), self._draws.sequel, self._regular_draws
            if key not in self._epoch_steps:
                first = (
                    MixedPlan(regular.epoch(0), lengths, regular, options, world_size, 0) if epoch or sequel else plan
                )
                self._epoch_steps[key] = first.steps_for_any_epoch()
            plan.lengthen(self._epoch_steps[key] - (sequel.step if sequel and epoch == sequel.epoch else 0))
        return plan


class PackedEpochs:
    def __init__(self, packing: "Packing | WholePacking", collator: Collator, options: Options) -> None:
        assert options.max_length
        self._packing, self._collator, self._options = packing, collator, options
        self.counts, self.parts, self.longest = packing.counts, packing.parts, options.max_length
        self._batch_rows = options.batch_size or (options.max_tokens or 0) // self.longest
        self._reader: tuple[tuple[int, int], RowReader] | None = None  # of the epoch that was asked for last

    def step_size(self, world_size: int) -> str:
        return f"{self._batch_rows * world_size} rows"

    def bounds(self, world_size: int, epoch: int = 0, segments: Segments = ()) -> np.ndarray:
        start = self._rows_given(world_size, epoch, segments)
        return self._bounds_from(start, epoch, self._batch_rows * world_size, world_size)

    def same_steps(self, segment: EpochSegment, world_size: int, epoch: int) -> bool:
        theirs = self._bounds_from(0, epoch, self._batch_rows * world_size, segment.world_size)
        return _agree(self.bounds(world_size, epoch), theirs, segment.steps)

    def deal(self, place: RankOfWorld, epoch: int, first: int, stride: int, segments: Segments) -> Iterator["Share"]:
        bounds, key = self.bounds(place.world_size, epoch, segments), (epoch, self._batch_rows * place.world_size)
        if self._reader is None or self._reader[0] != key:
            self._reader = None  # frees the last epoch's memory first
            self._reader = key, self._packing.reader(*key)
        read = self._reader[1]
        for step in range(first, len(bounds) - 1, stride):
            origin = int(bounds[step])
            start, stop = _share(int(bounds[step + 1]) - origin, place)
            if start < stop:
                yield PackedShare(self._collator, read(origin + start, origin + stop), self.longest)

    def owed(self, world_size: int, epoch: int, segments: Segments) -> list[Owed]:
        return self._packing.owed(epoch, self._batch_rows * world_size, self._rows_given(world_size, epoch, segments))

    def share_done(self, world_size: int, step: int) -> float:
        bounds = self.bounds(world_size)
        return int(bounds[step]) / int(bounds[-1])

    def continued(self, sequel: Sequel) -> "PackedEpochs":
        assert hasattr(self._packing, "continued")  # it draws by a mix
        return PackedEpochs(self._packing.continued(sequel), self._collator, self._options)

    def _rows_given(self, world_size: int, epoch: int, segments: Sequence[EpochSegment]) -> int:
        rows = 0
        for segment in segments:
            bounds = self._bounds_from(rows, epoch, self._batch_rows * world_size, segment.world_size)
            rows = int(bounds[min(segment.steps, len(bounds) - 1)])
        return rows

    def _bounds_from(self, first_row: int, epoch: int, step_rows: int, world_size: int) -> np.ndarray:
        """An unshuffled epoch loses nothing. A shuffled one leaves out a last step that cannot feed every rank."""
        rows = self._packing.rows(epoch, step_rows) - first_row
        bounds = even_bounds(rows - rows % step_rows if self._packing.drops_last_step else rows, step_rows)
        fed = feed_every_rank(bounds, world_size)
        if fed is None:
            fed = bounds[:-1] if self._options.shuffle else bounds
        return first_row + fed


Epochs = PaddedEpochs | PackedEpochs


class PaddedShare(NamedTuple):
    """One rank's rows of a step."""

    collator: Collator
    rows: Rows
    numbers: np.ndarray
    key: tuple[int, ...]  # seeds the masked objective

    def batch(self) -> Batch:
        return self.collator.padded(self.rows, self.numbers, self.key)

    def documents(self) -> np.ndarray:
        return self.rows.documents(self.numbers)


class PackedShare(NamedTuple):
    collator: Collator
    rows: PackedRows
    width: int

    def batch(self) -> Batch:
        return self.collator.packed(self.rows, self.width)

    def documents(self) -> np.ndarray:
        documents = self.rows.spans.documents
        return documents[:: len(documents) // len(self.rows.starts)]


Share = PaddedShare | PackedShare


def _agree(bounds: np.ndarray, others: np.ndarray, steps: int) -> bool:
    return steps < min(len(bounds), len(others)) and bounds[steps] == others[steps]


def _share(rows: int, place: RankOfWorld) -> tuple[int, int]:
    """A rank's range of a step's rows. The first ranks get one more."""
    each, over = divmod(rows, place.world_size)
    start = place.rank * each + min(place.rank, over)
    return start, start + each + (place.rank < over)
