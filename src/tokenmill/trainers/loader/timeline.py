"""The steps of a whole run, through each change of its mix.

A state records only where each earlier mix was left. Planning that mix again tells which rows each source has not
given, and the next mix draws those first. The run keeps its epoch and its step, so a schedule of learning rates holds.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokens.dataset.mixing import Mix, Phase, source_names
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.loader.epochs import EpochSegment, RankOfWorld, Segments, Share, make_epochs
from tokenmill.trainers.loader.options import Options
from tokenmill.trainers.loader.schedule import Owed, Sequel
from tokenmill.trainers.loader.state import MixChange, Position, settled

_ALL_STEPS = 2**62


class Timeline:
    """Steps count from the start of their epoch, also where the mix was changed within it."""

    def __init__(self, documents: Documents, options: Options, mix: Mix | None, changed: bool = False) -> None:
        self._documents, self._options = documents, options
        drawn = replace(mix or Mix(source_names(documents), [Phase()]), strict=True) if changed else mix
        self.regular = self._epochs = make_epochs(documents, options, drawn)  # as if the run had begun with this mix
        self.mix = settled(mix, self.regular.parts) if mix and self.regular.parts else None
        self.changes: tuple[MixChange, ...] = ()
        self._earlier: Timeline | None = None
        self._lock = threading.RLock()  # the planners keep what they made last, and a loader may prefetch

    @classmethod
    def replayed(
        cls, documents: Documents, options: Options, mix: Mix | None, changes: Sequence[MixChange], world_size: int
    ) -> "Timeline":
        """That of a run which has come to `mix` by these changes."""
        mixes = [*(change.mix for change in changes), mix]
        with _quiet():
            timeline = cls(documents, options, mixes[0])
            for number, change in enumerate(changes, 1):
                owed = timeline._owed(change.left_at, world_size)
                timeline = cls(documents, options, mixes[number], changed=True)
                timeline._take_up(changes[:number], owed)
        return timeline

    def changed_to(
        self, mix: Mix | None, left_at: Position, world_size: int, start: Callable[[int], Position]
    ) -> tuple["Timeline", Position]:
        """The run as it goes on under `mix`, and its position. `start` is given the steps of that mix's epoch."""
        with _quiet():
            owed, later = self._owed(left_at, world_size), Timeline(self._documents, self._options, mix, changed=True)
            steps = later.length(RankOfWorld(0, world_size))
            position = replace(start(steps), world_size=world_size)
            if position.finished or position.step >= steps:
                position = replace(position, step=steps, finished=True)
            epoch, step = position.epoch + position.finished, position.step % steps
            done = later.regular.share_done(world_size, step)
            while True:
                later._take_up((*self.changes, MixChange(self.mix, left_at, epoch, step, done)), owed)
                # A trainer takes no more steps than an epoch has, so the rest must not need more.
                if not step or done == 1 or (over := later.steps(world_size, epoch) - steps) <= 0:
                    return later, position
                done = min(done + over / steps, 1)

    @property
    def start(self) -> tuple[int, int]:
        """The epoch and the step at which the present mix began."""
        return (self.changes[-1].epoch, self.changes[-1].step) if self.changes else (0, 0)

    def length(self, place: RankOfWorld) -> int:
        """A rank's steps in a whole epoch."""
        with self._lock:
            bounds = self.regular.bounds(place.world_size)
        if len(bounds) < 2:
            raise TokenmillError(
                f"{self._documents.name} gives {self.regular.counts.rows:,} rows, too few for one step of "
                f"{self.regular.step_size(place.world_size)}. Use smaller batches or fewer ranks."
            )
        return len(bounds) - 1 - int(bounds[-1] - bounds[-2] <= place.rank)

    def steps(self, world_size: int, epoch: int, segments: Segments = ()) -> int:
        """How many the epoch has, or has left after `segments`."""
        if epoch < self.start[0]:
            return 0
        with self._lock:
            steps = len(self._epochs.bounds(world_size, epoch, self._own(epoch, segments))) - 1
        return steps + self.first_step(epoch, segments)

    def first_step(self, epoch: int, segments: Segments = ()) -> int:
        return self.start[1] if epoch == self.start[0] and not segments else 0

    def on_ranks(self, position: Position, world_size: int) -> Position:
        """The same position, for another number of ranks."""
        segment = EpochSegment(position.world_size, position.step)
        if position.world_size != world_size and position.step and not position.finished:
            with self._lock:
                (own,) = self._own(position.epoch, (segment,))
                same = not position.segments and self._epochs.same_steps(own, world_size, position.epoch)
            if not same:
                position = replace(position, step=0, segments=(*position.segments, segment))
        return replace(position, world_size=world_size)

    def deal(self, place: RankOfWorld, epoch: int, step: int, stride: int, segments: Segments) -> Iterator[Share]:
        """The rank's share of `step`, and of every `stride`th one after it."""
        first = step - self.first_step(epoch, segments)
        shares = self._epochs.deal(place, epoch, first, stride, self._own(epoch, segments))
        while epoch >= self.start[0]:
            with self._lock:
                share = next(shares, None)
            if share is None:
                return
            yield share

    def share_at(self, place: RankOfWorld, epoch: int, step: int, latest: Position) -> Share:
        """What the run gave or will give at a step. `latest` is the furthest that it has come under this mix."""
        if (epoch, step) < self.start:
            change = self.changes[-1]
            self._earlier = self._earlier or self.replayed(
                self._documents, self._options, change.mix, self.changes[:-1], place.world_size
            )
            left_at = self._earlier.on_ranks(change.left_at, place.world_size)
            return self._earlier.share_at(place, epoch, step, left_at)
        segments: Segments = ()
        within = step
        for segment in latest.segments if latest.epoch == epoch else ():
            if within < segment.steps:
                if segment.world_size != place.world_size:
                    raise TokenmillError(
                        f"Step {step} was taken with world_size={segment.world_size}, which cut other batches. "
                        "Ask a loader with that world_size."
                    )
                break
            segments, within = (*segments, segment), within - segment.steps
        for share in self.deal(place, epoch, within, 1, segments):
            return share
        raise TokenmillError(
            f"Epoch {epoch} has no step {step} on this rank. Its {self.length(place):,} steps count from 0."
        )

    def _take_up(self, changes: Sequence[MixChange], owed: list[Owed]) -> None:
        self.changes, last = tuple(changes), changes[-1]
        self._epochs = self.regular.continued(Sequel(len(changes), owed, last.epoch, last.step, last.done))

    def _owed(self, position: Position, world_size: int) -> list[Owed]:
        if position.epoch < self.start[0]:  # nothing was taken since the change
            position = Position(self.start[0], world_size=world_size)
        last = EpochSegment(position.world_size, _ALL_STEPS if position.finished else position.step)
        return self._epochs.owed(world_size, position.epoch, self._own(position.epoch, (*position.segments, last)))

    def _own(self, epoch: int, segments: Segments) -> Segments:
        """Without the steps that an earlier mix gave."""
        if not segments:
            return ()
        return segments[0]._replace(steps=max(segments[0].steps - self.first_step(epoch), 0)), *segments[1:]


def _quiet() -> AbstractContextManager[None]:
    """The loader gave its warnings when it was made."""
    return warnings.catch_warnings(action="ignore", category=TokenmillWarning)
