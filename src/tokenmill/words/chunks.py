"""The table of distinct chunks. It numbers them as they turn up, and counts them.

A slot is four int64: two of key, the chunk's number and its count. A chunk of up to 15 bytes is its own key, with its
length in the top byte. A longer one has its hash and its length, negated, and a hit compares the bytes.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.kernels.intrinsics import load_eight, mix, prefetch
from tokenmill.kernels.jit import borrowing, inlined
from tokenmill.kernels.strings import Strings, copy_bytes, signed, strings, unsigned

_SLOT = 4
_FIRST_CAPACITY = 1 << 16
_KEY_BYTES = 15
_HEADROOM = 5  # a table that doubles is there three times over for a moment, and the text needs room too
_MOST_BYTES = 1 << 29  # offsets have 32 bits
_ROUND = 128  # chunks whose slots are fetched before the first is looked at
_SLOT_ALIGNMENT = 32  # so that no slot lies across two cache lines
_KEY_MASKS = np.frombuffer(b"".join((b"\xff" * size).ljust(16, b"\0") for size in range(_KEY_BYTES + 1)), np.int64)


class _Arrays(NamedTuple):
    slots: np.ndarray  # at most half are in use
    places: np.ndarray  # by number: the chunk's slot
    data: np.ndarray
    offsets: np.ndarray


class ChunkTable:
    def __init__(self) -> None:
        self.size = 0
        self._arrays = _allocate(_FIRST_CAPACITY, np.empty(_FIRST_CAPACITY * _KEY_BYTES, np.uint8))
        self._round = np.empty(3 * _ROUND, np.int64)
        self._numbers = np.empty(0, np.int32)

    def outgrows(self, memory: int, beside: int = 0) -> bool:
        """Whether it is time to start a new table. `beside` is the bytes of what the caller keeps for each chunk."""
        used = beside + sum(array.nbytes for array in self._arrays)
        return self.size > 0 and used > min(memory // _HEADROOM, _MOST_BYTES)

    def add(self, chunks: Strings) -> np.ndarray:
        """Count the chunks. Their numbers hold until the next call."""
        if len(self._numbers) < chunks.size:
            self._numbers = np.empty(chunks.size + chunks.size // 4, np.int32)
        done = 0
        while True:
            done, self.size = _add(self._arrays, self.size, chunks, done, self._numbers, self._round)
            if done == chunks.size:
                return self._numbers[:done]
            self._grow(int(chunks.offsets[done + 1] - chunks.offsets[done]))

    def chunks(self, first: int = 0) -> Strings:
        """Those with numbers from `first` on."""
        offsets = self._arrays.offsets[first : self.size + 1]
        return strings(self._arrays.data[: offsets[-1]], offsets)

    def counts(self) -> np.ndarray:
        return self._arrays.slots[3:][self._arrays.places[: self.size]]

    def _grow(self, length: int) -> None:
        old = self._arrays
        if self.size < len(old.places):
            used = int(old.offsets[self.size])
            self._arrays = old._replace(data=np.empty(max(2 * used, used + length), np.uint8))
            self._arrays.data[:used] = old.data[:used]
        else:
            self._arrays = _allocate(2 * self.size, old.data)
            self._arrays.offsets[: self.size + 1] = old.offsets
            _move(old, self._arrays)


def _allocate(capacity: int, data: np.ndarray) -> _Arrays:
    padded = np.zeros((2 * capacity + 1) * _SLOT, np.int64)
    skipped = -padded.ctypes.data % _SLOT_ALIGNMENT // padded.itemsize
    slots = padded[skipped : skipped + 2 * capacity * _SLOT]
    return _Arrays(slots, np.empty(capacity, np.int32), data, np.zeros(capacity + 1, np.int32))


def warm_up_growth() -> None:
    _move(_allocate(0, np.empty(0, np.uint8)), _allocate(1, np.empty(0, np.uint8)))


@borrowing
def _move(old: _Arrays, new: _Arrays) -> None:
    """In the order of the numbers: frequent chunks come early, and so get the first slot that is tried for them."""
    mask = len(new.slots) - _SLOT
    for number in range(len(old.places)):
        prefetch(old.slots, old.places[min(number + 16, len(old.places) - 1)])
        source = old.places[number]
        slot = mix(old.slots[source], old.slots[source + 1]) & mask
        while new.slots[slot + 1] != 0:
            slot = (slot + _SLOT) & mask
        copy_bytes(old.slots, source, new.slots, slot, _SLOT)
        new.places[number] = slot


@borrowing
def _add(
    table: _Arrays, size: int, chunks: Strings, first: int, numbers: np.ndarray, keys: np.ndarray
) -> tuple[int, int]:
    """Stops where the table is full. Gives how far it came, and the table's size."""
    slots, data, offsets = table.slots, chunks.data, chunks.offsets
    mask = len(slots) - _SLOT
    for base in range(first, len(offsets) - 1, _ROUND):
        count = min(_ROUND, len(offsets) - 1 - base)
        for step in range(count):
            start = signed(offsets[unsigned(base + step)])
            length = offsets[unsigned(base + step + 1)] - start
            if length <= _KEY_BYTES and start + 16 <= len(data):
                low = load_eight(data, start) & _KEY_MASKS[unsigned(2 * length)]
                high = load_eight(data, start + 8) & _KEY_MASKS[unsigned(2 * length + 1)] | length << 56
            else:
                low, high = _any_key(data, start, length)
            slot = mix(low, high) & mask
            prefetch(slots, slot)
            keys[unsigned(3 * step)], keys[unsigned(3 * step + 1)], keys[unsigned(3 * step + 2)] = low, high, slot
        for step in range(count):
            low, high, slot = keys[unsigned(3 * step)], keys[unsigned(3 * step + 1)], keys[unsigned(3 * step + 2)]
            if (slots[unsigned(slot)] ^ low) | (slots[unsigned(slot + 1)] ^ high) | (high >> 63):
                start, end = offsets[unsigned(base + step)], offsets[unsigned(base + step + 1)]
                slot = _search(table, low, high, slot, data, start)
                if slots[unsigned(slot + 1)] == 0:
                    used = signed(table.offsets[size])
                    if size == len(table.places) or used + end - start > len(table.data):
                        return base + step, size
                    copy_bytes(data, start, table.data, used, end - start)
                    slots[slot], slots[slot + 1], slots[slot + 2] = low, high, size
                    table.places[size], table.offsets[size + 1] = slot, used + end - start
                    size += 1
            numbers[unsigned(base + step)] = slots[unsigned(slot + 2)]
            slots[unsigned(slot + 3)] += 1
    return len(offsets) - 1, size


@inlined
def _any_key(data: np.ndarray, start: int, length: int) -> tuple[int, int]:
    """For a long chunk, or one so near the end that a wide load would pass it."""
    low = high = 0
    if length > _KEY_BYTES:
        for index in range(start, start + length - 8, 8):
            low = mix(low, load_eight(data, index))
        return mix(low, load_eight(data, start + length - 8)), -length
    for step in range(length):
        if step < 8:
            low |= signed(data[start + step]) << 8 * step
        else:
            high |= signed(data[start + step]) << 8 * (step - 8)
    return low, high | length << 56


@inlined
def _search(table: _Arrays, low: int, high: int, slot: int, data: np.ndarray, start: int) -> int:
    """The chunk's slot, or the free one where it belongs."""
    slots = table.slots
    while slots[unsigned(slot + 1)] != 0:
        same_key = slots[unsigned(slot)] == low and slots[unsigned(slot + 1)] == high
        if same_key and (high > 0 or _same(table.data, table.offsets[slots[slot + 2]], data, start, -high)):
            break
        slot = (slot + _SLOT) & (len(slots) - _SLOT)
    return slot


@inlined
def _same(stored: np.ndarray, stored_start: int, data: np.ndarray, start: int, length: int) -> bool:
    difference = load_eight(stored, stored_start + length - 8) ^ load_eight(data, start + length - 8)
    for step in range(0, length - 8, 8):
        difference |= load_eight(stored, stored_start + step) ^ load_eight(data, start + step)
    return difference == 0
