"""The loader that PyTorch, Lightning, accelerate and transformers see.

It is no `DataLoader`: the frameworks rebuild those, and share their rows among the ranks a second time.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tokenmill.dataset.documents import Documents
from tokenmill.dataset.layout import TokenInfo
from tokenmill.dataset.mixing import MixSetting, SourceShare, choose_mix
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.loader.accelerate_hooks import StepBatches, StepSampler, announced_pass
from tokenmill.loader.collating import Batch
from tokenmill.loader.epochs import EpochSegment, RankOfWorld, make_epochs
from tokenmill.loader.inputs import open_split
from tokenmill.loader.options import Options, whole_number
from tokenmill.loader.ranks import launched_place
from tokenmill.loader.rows import Counts
from tokenmill.loader.state import Position, restored_position, stored_state


class Loader(IterableDataset):
    """See `data_loader`."""

    batch_sampler = None  # Lightning reads it on whatever has a sampler
    dataset, collate_fn, prefetch_factor = StepBatches(), itemgetter(0), None  # for accelerate: see StepSampler

    def __init__(
        self,
        dataset: Any,
        split: str,
        options: Options,
        *,
        place: RankOfWorld | None,
        tokenizer: TokenInfo | None,
        mix: MixSetting,
        epoch_tokens: int | str | None,
    ) -> None:
        self._dataset, self._split, self._tokenizer, self._given_place = dataset, split, tokenizer, place
        self._inherited_place: RankOfWorld | None = None
        self._position = Position()
        self._resuming = False  # the next pass starts at the position, not at the start of its epoch
        self._epoch_was_set = False
        self._lightning_lead = 0  # how far its epoch numbers are ahead of ours
        self._loaded_end: int | None = None  # the epoch at whose end the loaded state was saved
        documents = open_split(dataset, split, tokenizer, options)
        self._name, self._fingerprint = documents.name, documents.fingerprint
        self._options = options.for_rows(documents.info.kind)
        self._mix = choose_mix(documents, mix, epoch_tokens, by_default=not options.held_out)
        self._epochs = make_epochs(documents, self._options, self._mix)
        self.label_names = documents.info.label_names
        self._check_rows(documents)

    @property
    def counts(self) -> Counts:
        return self._epochs.counts

    @property
    def mix(self) -> list[SourceShare]:
        """Each source's tokens, its share of an epoch, and how often an epoch goes through it. Empty without a mix."""
        return list(self._epochs.parts)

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
        return self._given_place or launched_place() or self._inherited_place or RankOfWorld(0, 1)

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        rank, world_size = self.place
        bounds = self._epochs.bounds(world_size)
        self._check_steps(bounds)
        return len(bounds) - 1 - int(bounds[-1] - bounds[-2] <= rank)

    def __iter__(self) -> Iterator[Batch]:
        return self._pass()

    def _pass(self, first_step: int | None = None) -> Iterator[Batch]:
        """A generator, since Lightning calls iter() before it sets the epoch."""
        place, worker = self.place, get_worker_info()
        self._check_steps(self._epochs.bounds(place.world_size))
        if self._position.finished or not self._resuming:
            self._position = Position(self.epoch, world_size=place.world_size)
        if first_step is not None and not self._position.segments:
            self._position = replace(self._position, step=first_step)
        start, self._resuming = self._position, False
        offset, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        if worker and not offset and self._options.shuffle and not self._epoch_was_set:
            _warn("Inside a DataLoader's workers, every epoch has the same order unless you call loader.set_epoch.")
        steps = len(self._epochs.bounds(place.world_size, start.epoch, start.segments)) - 1
        batches = self._epochs.batches(place, start.epoch, start.step + offset, stride, start.segments)
        with announced_pass() as announced:
            for taken, batch in enumerate(batches, 1):
                # A worker counts whole rounds of all workers. It must not start the next epoch while others have more.
                step = start.step + taken * stride
                announced.end_of_dataloader = finished = step == steps and stride == 1
                self._position = Position(start.epoch, step, finished, place.world_size, start.segments)
                yield {name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in batch.items()}
        if self._position.epoch == start.epoch:
            self._position = replace(self._position, finished=True)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a state from this epoch was just loaded, it is the rest of it."""
        epoch = whole_number("epoch", epoch, least=0)
        self._epoch_was_set = True
        if not self._resuming or epoch != self._position.epoch:
            self._position, self._resuming = Position(epoch, world_size=self.place.world_size), False
        elif self._position.finished:  # nothing is left of it
            self._position = Position(epoch, len(self), world_size=self.place.world_size)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is the same on all ranks."""
        return stored_state(self._position, self._settings()) | {"lightning_lead": self._lightning_lead}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. The number of ranks may differ, if the global batch does not."""
        position, world_size = restored_position(state, self._settings()), self.place.world_size
        segment = EpochSegment(position.world_size, position.step)
        changed = position.world_size != world_size and position.step and not position.finished
        if changed and (position.segments or not self._epochs.same_steps(segment, world_size, position.epoch)):
            position = replace(position, step=0, segments=(*position.segments, segment))
        self._position, self._resuming = replace(position, world_size=world_size), True
        self._lightning_lead = state.get("lightning_lead", 0)
        self._loaded_end = position.epoch if position.finished else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process maps the files again."""
        state = {name: value for name, value in vars(self).items() if name != "_epochs"}
        return state | {"_inherited_place": launched_place()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        documents = open_split(self._dataset, self._split, self._tokenizer, self._options)
        if documents.fingerprint != self._fingerprint:
            raise TokenmillError(f"{self._name} has changed since this loader was made. Make a new one.")
        with warnings.catch_warnings(action="ignore", category=TokenmillWarning):  # the original gave them
            self._epochs = make_epochs(documents, self._options, self._mix)

    def _follow_lightning(self, epoch: int) -> None:
        """A run under max_steps that resumes from a checkpoint of an epoch's end takes its next epoch number early.

        If max_steps had cut that epoch short, Lightning finishes it under the next number. If not, it spends the next
        number on one batch or none. Either way the loader goes on where it is, and stays one number behind.
        """
        position = self._position
        cut_short = self._resuming and (position.segments or 0 < position.step < len(self))
        false_start = self._loaded_end == position.epoch - 1 and position.step <= 1
        if (cut_short or false_start) and not position.finished and epoch - self._lightning_lead == position.epoch + 1:
            self._lightning_lead += 1
            self._resuming, self._loaded_end = True, None
        self.set_epoch(max(epoch - self._lightning_lead, 0))

    def _settings(self) -> dict[str, Any]:
        """All that gives a position its meaning."""
        options, parts = self._options, self._epochs.parts
        mix = {
            "mix": {part.name: round(part.share, 12) for part in parts if part.share},
            "epoch_tokens": round(sum(part.epochs * part.tokens for part in parts)),
        }
        return {
            **(mix if parts else {}),
            "dataset": self._fingerprint,
            **{name: getattr(options, name) for name in ("seed", "shuffle", "pack", "objective", "add_eos")},
            "truncate": options.truncate,
            "max_length": self._epochs.longest,
            "pad_to_multiple_of": options.pad_to_multiple_of if options.max_tokens else 1,
            "global batch": self._epochs.step_size(self.place.world_size),
        }

    def _check_rows(self, documents: Documents) -> None:
        if not self.counts.rows:
            remedy = "Raise epoch_tokens" if self._mix and self._mix.epoch_tokens else "Tokenize more text"
            raise TokenmillError(
                f"{documents.name} gives no row: its {len(documents):,} documents are too few or too short. "
                + (f"{remedy}, or lower max_length." if self._options.pack else f"{remedy}.")
            )
        limit = documents.info.model_max_length
        if limit and not self._options.max_length and self._epochs.longest > limit:
            _warn(
                f"{documents.name} has rows of up to {self._epochs.longest:,} tokens, and its tokenizer is for "
                f"models that take {limit:,}. Pass max_length={limit}."
            )

    def _check_steps(self, bounds: np.ndarray) -> None:
        if len(bounds) < 2:
            raise TokenmillError(
                f"{self._name} gives {self.counts.rows:,} rows, too few for one step of "
                f"{self._epochs.step_size(self.place.world_size)}. Use smaller batches or fewer ranks."
            )


def unshared(loader: Loader) -> Loader:
    """A loader like this one that gives each process all the rows."""
    alone = copy.copy(loader)
    alone._given_place, alone._position, alone._resuming = RankOfWorld(0, 1), Position(), False
    return alone


def _warn(message: str) -> None:
    warnings.warn(message, TokenmillWarning, stacklevel=5)
