"""What accelerate expects of a data loader. This module does not import accelerate."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, get_worker_info

from tokenmill.loader.collating import Batch


class PassState:
    """What accelerate's `GradientState` reads of the loader that is being iterated."""

    end_of_dataloader = False
    remainder = -1  # no row is repeated to fill the last step, so `gather_for_metrics` has nothing to drop


@contextmanager
def announced_pass() -> Iterator[PassState]:
    """`accelerator.accumulate` must learn of an epoch's last batch, or its gradients go on into the next epoch."""
    state, module = PassState(), sys.modules.get("accelerate.state")
    if module is None or not module.GradientState._shared_state or get_worker_info():
        yield state
        return
    gradients = module.GradientState()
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
