"""Hash tables as arrays of records with an int64 `key`, never more than half full."""

import numpy as np

from tokenmill.core.kernels.jit import inlined

EMPTY = 0
SPREAD = np.uint64(0x9E3779B97F4A7C15)


def new_slots(entries: int, dtype: np.dtype) -> np.ndarray:
    return np.zeros(2 << max(entries - 1, 1).bit_length(), dtype)


@inlined
def pair_key(left: int, right: int) -> np.int64:
    return np.int64(left) << 32 | right


@inlined
def home_slot(slots: np.ndarray, key: int) -> np.int64:
    return np.int64(np.uint64(key) * SPREAD >> np.uint64(36)) & (len(slots) - 1)


@inlined
def find_slot(slots: np.ndarray, key: int) -> np.uint64:
    """The slot that holds `key`, or the empty one that would."""
    slot = home_slot(slots, key)
    while slots[np.uint64(slot)].key != key and slots[np.uint64(slot)].key != EMPTY:
        slot = (slot + 1) & (len(slots) - 1)
    return np.uint64(slot)
