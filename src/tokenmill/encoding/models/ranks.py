"""The rank of the merge of two ids, found without a branch.

It is a cuckoo table: a pair stands in one of two slots, and a look-up reads both. A slot holds left, right and rank.
"""

import numpy as np

from tokenmill.kernels.intrinsics import mix
from tokenmill.kernels.jit import borrowing, inlined
from tokenmill.kernels.strings import signed, unsigned

_BITS = 21
NO_RANK = (1 << _BITS) - 1  # ids and ranks lie below it
_FREE = -1
_MOST_EVICTIONS = 500


def make_ranks(lefts: np.ndarray, rights: np.ndarray) -> np.ndarray:
    """The merges come in the order of their ranks. Of equal pairs, the last one counts."""
    entries = (lefts << _BITS | rights) << _BITS | np.arange(len(lefts))
    size = 1 << (len(entries) * 9 // 4).bit_length()
    while not _fill(slots := np.full(size, _FREE, np.int64), entries):
        size *= 2
    return slots


@borrowing
def _fill(slots: np.ndarray, entries: np.ndarray) -> bool:
    for entry in entries:
        slot, other = _slots_of(slots, entry >> _BITS)
        if slots[other] >> _BITS == entry >> _BITS:
            slot = other
        evictions = 0
        while slots[slot] != _FREE and slots[slot] >> _BITS != entry >> _BITS:
            slots[slot], entry = entry, slots[slot]
            first, second = _slots_of(slots, entry >> _BITS)
            slot, evictions = first + second - slot, evictions + 1
            if evictions > _MOST_EVICTIONS:
                return False
        slots[slot] = entry
    return True


@inlined
def _slots_of(slots: np.ndarray, pair: int) -> tuple[int, int]:
    hashed = mix(pair, pair)
    return hashed & (len(slots) - 1), hashed >> 32 & (len(slots) - 1)


@inlined
def rank_of(slots: np.ndarray, left: int, right: int) -> int:
    pair = signed(left) << _BITS | signed(right)
    first, second = _slots_of(slots, pair)
    # What is left of a slot without the pair is its rank; of any other slot, something larger.
    wanted = unsigned(pair << _BITS)
    nearest = min(unsigned(slots[unsigned(first)]) ^ wanted, unsigned(slots[unsigned(second)]) ^ wanted)
    return signed(min(nearest, unsigned(NO_RANK)))
