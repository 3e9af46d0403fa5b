"""Keeping Python's garbage collector and the allocators from costing time and memory."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ARROW_ALLOCATOR = "ARROW_DEFAULT_MEMORY_POOL"


_pauses: list[bool] = []  # for each block that is open, on any thread: whether the collector was on before the first
_pausing = threading.Lock()


@contextmanager
def no_collections() -> Iterator[None]:
    """For a block that makes many objects and no cycles. A full collection takes 0.15 s with transformers loaded."""
    with _pausing:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects that stay. They go straight to the oldest generation, and are not looked through."""
    with no_collections(), _arrow_on_the_system_allocator():
        modules = len(sys.modules)
        yield
        if len(sys.modules) > modules and not gc.get_freeze_count():  # what the program has frozen stays so
            gc.freeze()
            gc.unfreeze()


@contextmanager
def _arrow_on_the_system_allocator() -> Iterator[None]:
    """Arrow chooses when it is imported. On Linux its own allocator holds some 50 MB more, and is no faster here."""
    if sys.platform != "linux" or "pyarrow" in sys.modules or _ARROW_ALLOCATOR in os.environ:
        yield
        return
    os.environ[_ARROW_ALLOCATOR] = "system"
    try:
        yield
    finally:
        os.environ.pop(_ARROW_ALLOCATOR, None)


def release_freed_memory() -> None:
    """Allocators keep what each thread has freed for that thread, so the next stage would start on top of it."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    with suppress(OSError, AttributeError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
