"""Python's garbage collector looks through all objects again and again while many new ones are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collections() -> Iterator[None]:
    """For a block that makes many objects and no cycles. A full collection takes 0.15 s with transformers loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
