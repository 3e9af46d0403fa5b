"""Seeded randomness that is the same on every machine."""

import numpy as np

from tokenmill.core.workspace.keys import make_key


def random_stream(*key: int | str) -> np.random.RandomState:
    """NumPy freezes the streams of `RandomState`, not of `Generator`, so a checkpoint survives an upgrade."""
    return np.random.RandomState(np.frombuffer(bytes.fromhex(make_key(*key)), "<u4"))


def indices(count: int) -> np.ndarray:
    """0 to `count` - 1, in four bytes each where that is enough."""
    return np.arange(count, dtype=index_type(count))


def index_type(highest: int) -> type[np.integer]:
    return np.uint32 if highest < 2**32 else np.int64


def permutation(count: int, *key: int | str) -> np.ndarray:
    order = indices(count)
    random_stream(*key).shuffle(order)
    return order
