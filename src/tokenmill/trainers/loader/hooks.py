"""What accelerate and Lightning expect of a data loader, and what the loader must know of them. It imports neither.

Neither tells a loader that it is in their hands, so their objects are looked for among the loader's callers.
All that we use of their private parts is here. The user brings them, in any version, so each use has a fallback.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, get_worker_info

from tokenmill.errors import TokenmillError
from tokenmill.trainers.loader.collating import Batch
from tokenmill.trainers.loader.state import StoredState

_LIGHTNING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


class PassState:
    """What accelerate's `GradientState` reads of the loader that is being iterated."""

    end_of_dataloader = False
    remainder = -1  # no row is repeated to fill the last step, so `gather_for_metrics` has nothing to drop


@contextmanager
def announced_pass() -> Iterator[PassState]:
    """`accelerator.accumulate` must learn of an epoch's last batch, or its gradients go on into the next epoch."""
    state, module = PassState(), sys.modules.get("accelerate.state")
    if module is None or not getattr(module.GradientState, "_shared_state", True) or get_worker_info():
        yield state
        return
    gradients = module.GradientState()
    if not (hasattr(gradients, "_add_dataloader") and hasattr(gradients, "_remove_dataloader")):
        yield state  # as with any loader that accelerate has not prepared
        return
    gradients._add_dataloader(state)
    try:
        yield state
    finally:
        if gradients.initialized:
            gradients._remove_dataloader(state)


class StepSampler(BatchSampler):
    """`loader.sampler`. Lightning calls its `set_epoch`, and `skip_first_batches` drops its first items.

    That function builds a DataLoader from the loader's `sampler`, `dataset` and `collate_fn`. Each item of this sampler
    is a function that makes a step's batch. The first one that is called starts the pass, so no skipped batch is made.
    """

    def __init__(
        self, steps: Callable[[], int], start: Callable[[int], Iterator[Batch]], set_epoch: Callable[[int], None]
    ) -> None:
        self._steps, self._start, self.set_epoch = steps, start, set_epoch

    def __len__(self) -> int:
        return self._steps()

    def __iter__(self) -> Iterator[list[Any]]:
        batches = None

        def batch_of(step: int) -> Batch:
            nonlocal batches
            batches = batches or self._start(step)
            return next(batches)

        for step in range(len(self)):
            yield [partial(batch_of, step)]
        for batch in batches or self._start(len(self)):  # this ends the epoch
            yield [partial(dict, batch)]


class StepBatches:
    """`loader.dataset`: it calls what `StepSampler` yields."""

    def __getitem__(self, make_batch: Callable[[], Batch]) -> Batch:
        return make_batch()


class ScheduleWatch:
    """`accelerator.prepare` has a schedule take one step for each process, since it divides a DataLoader's length by
    their number. A loader's length is divided already, so a schedule that was sized by it ends early.

    A schedule is judged once it has moved during the pass, which shows that this loader is the one to train on.
    """

    def __init__(self, steps: int) -> None:
        module, self._steps = sys.modules.get("accelerate"), steps
        self._processes = module.PartialState().num_processes if module and module.state.is_initialized() else 1
        found = _callers_objects(module.scheduler.AcceleratedScheduler) if module and self._processes > 1 else []
        self.waiting = {
            prepared: prepared.scheduler.last_epoch
            for prepared in found
            if prepared.step_with_optimizer and not prepared.split_batches and _last_step(prepared.scheduler)
        }

    def check(self) -> None:
        for prepared in [own for own, first in self.waiting.items() if own.scheduler.last_epoch != first]:
            first, end = self.waiting.pop(prepared), _last_step(prepared.scheduler)
            epochs, over = divmod(end, -(-self._steps // prepared.gradient_state.num_steps))
            was_over = first >= end and not (over and any(prepared.get_last_lr()))
            if was_over or (not over and epochs % self._processes):
                raise TokenmillError(
                    f"The schedule of learning rates has {end:,} steps, and accelerate takes {self._processes} of them "
                    f"for each update, so it is over after {end // self._processes:,} updates. len(loader) counts the "
                    "steps of one rank already. Pass step_scheduler_with_optimizer=False to Accelerator and step the "
                    "schedule once for each update, or multiply its steps by accelerator.num_processes."
                )


def lightning_trainer() -> Any:
    """The Trainer whose loop is calling, if any."""
    if "lightning" in sys.modules or "pytorch_lightning" in sys.modules:
        for frame in _callers():
            in_loop = frame.f_globals.get("__name__", "").startswith(_LIGHTNING_LOOPS)
            if in_loop and (trainer := getattr(frame.f_locals.get("self"), "trainer", None)):
                return trainer
    return None


def checkpointed_state(trainer: Any, loader: object) -> StoredState | None:
    """The training loader's state in the checkpoint that `trainer` resumes from, if Lightning has not handed it over.

    It never does so after `estimated_stepping_batches` was read, or from a checkpoint of an epoch's end.
    """
    try:
        return _checkpointed_state(trainer, loader)
    except AttributeError:
        if not trainer.ckpt_path:
            return None
        raise TokenmillError(
            "This version of Lightning does not show where the checkpoint's loader stopped, so batches could be "
            "repeated. Upgrade tokenmill, or resume under Lightning 2.6."
        ) from None


def _checkpointed_state(trainer: Any, loader: object) -> StoredState | None:
    loop = trainer.fit_loop
    states = loop._combined_loader_states_to_load if getattr(loop, "is_resuming", True) else None
    if not states:  # the optimizers are made before the loop is restored, and may ask for the number of steps
        loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
        states = loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
    if not states or trainer.train_dataloader is None:
        return None
    stateful = [own for own in loop._combined_loader.flattened if hasattr(own, "load_state_dict")]
    return next((state for own, state in zip(stateful, states, strict=False) if own is loader), None)


def _last_step(schedule: Any) -> int:
    """Of transformers' schedules, and of PyTorch's that end. 0 for any other."""
    for function in getattr(schedule, "lr_lambdas", ()):
        return getattr(function, "keywords", {}).get("num_training_steps") or 0
    return getattr(schedule, "total_steps", 0) or getattr(schedule, "T_max", 0)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _callers_objects(kind: type) -> list[Any]:
    """Among the variables of the calling functions, and the attributes of their `self`."""
    scopes = [frame.f_locals for frame in _callers()]
    scopes += [getattr(scope.get("self"), "__dict__", {}) for scope in scopes]
    return [value for scope in scopes for value in list(scope.values()) if type(value) is kind]
