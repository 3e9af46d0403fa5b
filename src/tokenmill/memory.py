"""Handing freed memory back to the system."""

import ctypes
import sys
from contextlib import suppress


def release_freed_memory() -> None:
    """Allocators keep what each thread has freed for that thread, so the next stage would start on top of it."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    with suppress(OSError, AttributeError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
