"""Keeping Python's garbage collector and the allocators from costing time and memory."""

import ctypes
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MANY_OBJECTS = 1000  # Python 3.12 freezes a few hundred by itself
_pauses: list[bool] = []  # for each block that is open, on any thread: whether the collector was on before the first
_pausing = threading.Lock()


@contextmanager
def no_collections() -> Iterator[None]:
    """For a block that makes many objects and little garbage, as an import does.

    A full collection takes 0.15 s with transformers loaded.
    """
    with _pausing:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                _age_if_many()
                gc.enable()


def _age_if_many() -> None:
    """The next two collections would each go through all the new objects, only to move them to the oldest generation.

    Freezing and thawing does that at once. It would also thaw what the program itself has frozen, hence the test.
    """
    if gc.get_count()[0] > _MANY_OBJECTS and gc.get_freeze_count() < _MANY_OBJECTS:
        gc.freeze()
        gc.unfreeze()


def release_freed_memory() -> None:
    """Allocators keep what each thread has freed for that thread, so the next stage would start on top of it."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    with suppress(OSError, AttributeError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
