"""Making batches beside the training loop: on a thread, or in a DataLoader's worker processes."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from tokenmill.errors import TokenmillError
from tokenmill.trainers.loader.collating import Batch


def as_tensors(batch: Batch) -> Batch:
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


def prefetched(batches: Iterator[Batch], ahead: int) -> Iterator[Batch]:
    """With a GPU, the tensors are pinned, so that `.to(device, non_blocking=True)` does not wait."""
    pin = get_worker_info() is None and torch.cuda.is_available()
    device = torch.cuda.current_device() if pin else None

    def make() -> Batch | None:
        batch = next(batches, None)
        if batch is None or not pin:
            return batch
        with torch.cuda.device(device):  # a new thread starts on GPU 0, and would take memory there
            return {name: value.pin_memory() if torch.is_tensor(value) else value for name, value in batch.items()}

    thread = ThreadPoolExecutor(1, "tokenmill-prefetch")
    try:
        queue = deque(thread.submit(make) for _ in range(ahead))
        while (batch := queue.popleft().result()) is not None:
            queue.append(thread.submit(make))
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


class WorkerLink:
    """What a loader and its copies in a DataLoader's workers tell each other, through shared memory.

    A worker's progress ends with it, so the next pass's workers would start from the same position again.
    """

    def __init__(self) -> None:
        self._moves = 0  # how often the loader had been moved when this copy was made, or last followed it
        self._passes = 0  # that this copy has ended since
        self.__setstate__({"_shared": torch.tensor([0, 0, -1])})  # its moves, its epoch, and the last move used up

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._shared: torch.Tensor
        with suppress(RuntimeError):  # without shared memory there are no workers either
            self._shared.share_memory_()

    def moved(self, epoch: int | None) -> None:
        """The loader was set to the start of `epoch`, or to some other position."""
        if get_worker_info():  # as by a StatefulDataLoader
            self._passes += 1
        else:
            self._moves += 1
            self._shared[:2] = torch.tensor([self._moves, -1 if epoch is None else epoch])

    def begin_pass(self, epochs_differ: bool) -> int | None:
        """In a worker. Returns the epoch that the loader was set to, if that was after this copy was made."""
        moves, epoch, used = self._shared.tolist()
        if moves != self._moves:
            if epoch < 0:
                raise TokenmillError("Persistent workers cannot learn of a loaded state. Make a new DataLoader.")
            self._moves = moves
            return int(epoch)
        if epochs_differ and used == moves and not self._passes and self._is_first_worker():
            raise TokenmillError(
                "A DataLoader's workers have given this epoch already, and cannot move the loader on to the next. "
                "Call loader.set_epoch(epoch) before each pass, or leave the DataLoader out and pass prefetch=2."
            )
        return None

    def end_pass(self) -> None:
        self._passes += 1
        if self._is_first_worker():
            self._shared[2] = self._moves

    @staticmethod
    def _is_first_worker() -> bool:
        """It alone reads and writes the mark, or a slow worker would find that of its own pass."""
        return (worker := get_worker_info()) is not None and worker.id == 0
