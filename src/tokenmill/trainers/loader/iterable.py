"""The loader that PyTorch, Lightning, accelerate and transformers see.

It is no `DataLoader`: the frameworks rebuild those, and share their rows among the ranks a second time.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokens.dataset.mixing import Mix, SourceShare, over_all_phases, source_names
from tokenmill.tokens.dataset.stored_split import Documents, eos_to_add
from tokenmill.trainers.loader.collating import Batch
from tokenmill.trainers.loader.document_rows import Counts
from tokenmill.trainers.loader.epochs import RankOfWorld, Share
from tokenmill.trainers.loader.hooks import (
    ScheduleWatch,
    StepBatches,
    StepSampler,
    announced_pass,
    checkpointed_state,
    lightning_trainer,
)
from tokenmill.trainers.loader.leaks import check_model
from tokenmill.trainers.loader.opening import Split
from tokenmill.trainers.loader.options import Options, whole_number
from tokenmill.trainers.loader.prefetching import WorkerLink, as_tensors, prefetched
from tokenmill.trainers.loader.ranks import Sharing, data_parallel_place
from tokenmill.trainers.loader.state import (
    Position,
    State,
    StoredState,
    check_settings,
    restored_state,
    same_mix,
    stored_state,
)
from tokenmill.trainers.loader.timeline import Timeline


class Loader(IterableDataset):
    """See `data_loader`."""

    batch_sampler = None  # Lightning reads it on whatever has a sampler
    dataset, collate_fn, prefetch_factor = StepBatches(), itemgetter(0), None  # for accelerate: see StepSampler

    def __init__(
        self, split: Split, documents: Documents, options: Options, mix: Mix | None, place: RankOfWorld | None
    ) -> None:
        self._split, self._documents, self._mix, self._given_place = split, documents, mix, place
        self._eos_was_given, self.options = options.add_eos is not None, options.for_rows(documents)
        self.sharing = Sharing()
        self._inherited_place: RankOfWorld | None = None  # of the process that this copy came from
        self._lightning_place: RankOfWorld | None = None
        self._position = Position()
        self._resuming = False  # the next pass starts at the position, not at the start of its epoch
        self._workers = WorkerLink()
        self._lightning_lead = 0  # how far its epoch numbers are ahead of ours
        self._most_steps: int | None = None  # of the next pass
        self._lightning_id = 0  # of the Trainer that called last
        self._loaded: Mapping[str, Any] | None = None
        self._loaded_end: int | None = None  # the epoch at whose end the loaded state was saved
        self._timeline = Timeline(documents, self.options, mix)
        self.label_names = documents.info.label_names
        self._check_rows(documents)

    @property
    def counts(self) -> Counts:
        return self._timeline.regular.counts

    @property
    def mix(self) -> list[SourceShare]:
        """Each source's tokens, its share of an epoch, and how often an epoch goes through it. Empty without a mix."""
        return over_all_phases(self._timeline.regular.parts) if self._mix else []

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next one."""
        return self._position.epoch + self._position.finished

    @property
    def sampler(self) -> StepSampler:
        return StepSampler(self.__len__, self._pass, self._follow_lightning)

    @property
    def place(self) -> RankOfWorld:
        """Looked up on each use: a loader is often made before the processes are."""
        known = self._given_place or self._lightning_place or (self._inherited_place if get_worker_info() else None)
        return known or data_parallel_place(self.sharing) or self._inherited_place or RankOfWorld(0, 1)

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        self._meet_lightning()
        return self._timeline.length(self.place)

    def __iter__(self) -> Iterator[Batch]:
        return self._pass()

    def batch(self, step: int, epoch: int = 0) -> Batch:
        """That step's batch on this rank, without making those before it. Steps count from 0. The position stays."""
        return as_tensors(self._share_at(step, epoch).batch())

    def origins(self, step: int, epoch: int = 0) -> list[dict[str, Any]]:
        """The `source`, `file` and `row` of each document in that step's batch on this rank, in its order."""
        return self._split.origins(self._documents, self._share_at(step, epoch).documents())

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a state from this epoch was just loaded, it is the rest of it."""
        epoch, world_size = whole_number("epoch", epoch, least=0), self.place.world_size
        if not self._resuming or epoch != self._position.epoch:
            if epoch < (first := self._timeline.start[0]):
                raise TokenmillError(
                    f"The run took up this mix in epoch {first}, so epoch {epoch} would repeat rows. "
                    "Count the epochs on from loader.epoch."
                )
            self._position, self._resuming = Position(epoch, world_size=world_size), False
        elif self._position.finished:  # nothing is left of it
            self._position = Position(epoch, self._timeline.steps(world_size, epoch), world_size=world_size)
        self._workers.moved(None if self._resuming else epoch)

    def state_dict(self) -> StoredState:
        """The position after the last batch handed out. It is the same on all ranks."""
        timeline = self._timeline
        state = State(self._position, timeline.mix, timeline.changes, self._settings(self.options))
        return stored_state(state) | {"lightning_lead": self._lightning_lead}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. The number of ranks may differ, if the global batch does not.

        The mix or the phases may differ too. Each source then goes on with the rows that it has not given.
        """
        self.resume(state)

    def resume(self, state: Mapping[str, Any], start: Callable[[int], Position] | None = None) -> None:
        """`start` tells where a trainer will go on, given the steps in an epoch of a new mix."""
        documents, options, world_size = self._documents, self.options, self.place.world_size
        position, mix, changes, settings = restored_state(state, source_names(documents))
        # Format 1 stored the option, also where the dataset had its EOS already.
        add_eos = bool(settings.get("add_eos") and documents.info.eos_id is not None and eos_to_add(documents.info))
        if options.add_eos and not self._eos_was_given:  # a run that began without goes on without
            options = replace(options, add_eos=add_eos)
        check_settings({**settings, "add_eos": add_eos}, self._settings(options))
        timeline = self._timeline
        if options != self.options:
            timeline = Timeline.replayed(documents, options, self._mix, (), world_size)
        if same_mix(mix, timeline.mix):
            if changes != timeline.changes:
                timeline = Timeline.replayed(documents, options, self._mix, changes, world_size)
            position = timeline.on_ranks(position, world_size)
        elif options.same_epochs:
            raise TokenmillError("Cannot resume: the mix has changed, and this split has the same rows in each epoch.")
        else:
            same_step = Position(position.epoch, position.steps_in_all, position.finished)
            earlier = Timeline.replayed(documents, options, mix, changes, world_size)
            timeline, position = earlier.changed_to(self._mix, position, world_size, start or (lambda _: same_step))
        self.options, self._timeline, self._position = options, timeline, position
        self._resuming, self._loaded = True, state
        self._lightning_lead = state.get("lightning_lead", 0)
        self._loaded_end = position.epoch if position.finished else None
        self._workers.moved(None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process maps the files again."""
        state = {name: value for name, value in vars(self).items() if name not in ("_timeline", "_documents")}
        return state | {"_copied": (self._documents.fingerprint, self._timeline.changes, self.place)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fingerprint, changes, place = state.pop("_copied")
        self.__dict__.update(state)
        self._documents = self._split.open(self.options)
        if self._documents.fingerprint != fingerprint:
            raise TokenmillError(f"{self._documents.name} has changed since this loader was made. Make a new one.")
        self._inherited_place = place
        self._timeline = Timeline.replayed(self._documents, self.options, self._mix, changes, place.world_size)

    def _pass(self, first_step: int | None = None) -> Iterator[Batch]:
        """A generator, since Lightning calls iter() before it sets the epoch."""
        place, worker, options, timeline = self.place, get_worker_info(), self.options, self._timeline
        schedules, start = ScheduleWatch(timeline.length(place)), self._begin_pass(first_step)
        offset, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        steps = timeline.steps(place.world_size, start.epoch, start.segments)
        shares = timeline.deal(place, start.epoch, start.step + offset, stride, start.segments)
        shares, self._most_steps = islice(shares, self._most_steps), None
        batches: Iterator[Batch] = (as_tensors(share.batch()) for share in shares)
        with announced_pass() as announced:
            for taken, batch in enumerate(prefetched(batches, options.prefetch) if options.prefetch else batches, 1):
                # A worker counts whole rounds of all workers. It must not start the next epoch while others have more.
                step = start.step + taken * stride
                announced.end_of_dataloader = finished = step == steps and stride == 1
                self._position = Position(start.epoch, step, finished, place.world_size, start.segments)
                yield batch
                if schedules.waiting:
                    schedules.check()
        if self._position.epoch == start.epoch:
            self._position = replace(self._position, finished=True)
        if worker:
            self._workers.end_pass()

    def _begin_pass(self, first_step: int | None) -> Position:
        options, position = self.options, self._position
        if position.finished or not self._resuming:
            position = Position(self.epoch, world_size=self.place.world_size)
        if not get_worker_info():
            self._workers.moved(position.epoch)
        elif (
            epoch := self._workers.begin_pass(options.shuffle or bool(self._mix and not options.held_out))
        ) is not None:
            position = Position(epoch, world_size=self.place.world_size)
        if not position.segments:
            step = position.step if first_step is None else first_step
            position = replace(position, step=max(step, self._timeline.first_step(position.epoch)))
        self._position, self._resuming = position, False
        return position

    def _share_at(self, step: int, epoch: int) -> Share:
        step, epoch = whole_number("step", step, least=0), whole_number("epoch", epoch, least=0)
        return self._timeline.share_at(self.place, epoch, step, self._position)

    def _meet_lightning(self) -> Any:
        """Its Trainer, if that is the caller. It knows the data-parallel rank, the model, and a state to resume."""
        if (trainer := lightning_trainer()) is None:
            return None
        sharing = trainer.distributed_sampler_kwargs
        self._lightning_place = RankOfWorld(sharing["rank"], sharing["num_replicas"]) if sharing else None
        if self._lightning_id != id(trainer):
            if self.options.pack and getattr(trainer.lightning_module, "check_packing", True):
                check_model(trainer.lightning_module, run_it=False)
            self._lightning_id = id(trainer)
        if (state := checkpointed_state(trainer, self)) and state is not self._loaded:
            # Between two epochs, a run may turn to other data.
            with suppress(*(() if trainer.fit_loop.restarting else (TokenmillError,))):
                self.load_state_dict(state)
        return trainer

    def _follow_lightning(self, epoch: int) -> None:
        """A run under max_steps that resumes from a checkpoint of an epoch's end takes its next epoch number early.

        If max_steps had cut that epoch short, Lightning finishes it under the next number. If not, it spends the next
        number on one batch or none. Either way the loader goes on where it is, and stays one number behind.
        """
        trainer = self._meet_lightning()
        if trainer and trainer.training and self._position.steps_in_all >= trainer.num_training_batches:
            self._position = replace(self._position, finished=True)  # limit_train_batches has ended the epoch
            self._loaded_end = self._position.epoch if self._resuming else self._loaded_end
        position = self._position
        cut_short = self._resuming and (position.segments or 0 < position.step < len(self))
        false_start = self._loaded_end == position.epoch - 1 and position.step <= 1
        if (cut_short or false_start) and not position.finished and epoch - self._lightning_lead == position.epoch + 1:
            self._lightning_lead += 1
            self._resuming, self._loaded_end = True, None
            if trainer:  # it counts this epoch's batches from 0 again
                self._most_steps = trainer.num_training_batches - position.steps_in_all
        self.set_epoch(max(epoch - self._lightning_lead, 0))

    def _settings(self, options: Options) -> dict[str, Any]:
        """All but the mix that gives a position its meaning."""
        epochs = self._timeline.regular
        return {
            "dataset": self._documents.fingerprint,
            **{name: getattr(options, name) for name in ("seed", "shuffle", "pack", "objective", "add_eos")},
            "truncate": options.truncate,
            "max_length": epochs.longest,
            "pad_to_multiple_of": options.pad_to_multiple_of if options.max_tokens else 1,
            "global batch": epochs.step_size(self.place.world_size),
        }

    def _check_rows(self, documents: Documents) -> None:
        if not self.counts.rows:
            remedy = "Draw more tokens" if self._mix and self._mix.phases[0].tokens else "Tokenize more text"
            raise TokenmillError(
                f"{documents.name} gives no row: its {len(documents):,} documents are too few or too short. "
                + (f"{remedy}, or lower max_length." if self.options.pack else f"{remedy}.")
            )
        limit, longest = documents.info.model_max_length, self._timeline.regular.longest
        if limit and not self.options.max_length and longest > limit:
            message = (
                f"{documents.name} has rows of up to {longest:,} tokens, and its tokenizer is for "
                f"models that take {limit:,}. Pass max_length={limit}."
            )
            warnings.warn(message, TokenmillWarning, stacklevel=4)


def unshared(loader: Loader) -> Loader:
    """A loader like this one that gives each process all the rows."""
    alone = copy.copy(loader)
    alone._given_place, alone._position, alone._resuming = RankOfWorld(0, 1), Position(), False
    return alone
