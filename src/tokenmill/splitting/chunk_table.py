"""The table of distinct chunks, which numbers them as they turn up.

A slot is three int64: two of key, and the chunk's number. A chunk of up to 15 bytes is its own key, with its length in
the top byte. A longer one has its hash and its length, negated, and a hit compares the bytes.

Most chunks never get that far: they are short and were seen just now, and so stand in the table of recent ones.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.buffers import mapped_zeros
from tokenmill.kernels.intrinsics import load_eight, mix, prefetch
from tokenmill.kernels.jit import borrowing, inlined
from tokenmill.kernels.strings import Strings, copy_bytes, signed, strings, unsigned
from tokenmill.splitting.recent_chunks import RECENT_BYTES, ROUND, no_recent_chunks, recall, remember

_SLOT = 3
_FIRST_CAPACITY = 1 << 16
_KEY_BYTES = 15
_HEADROOM = 5  # a table that doubles is there three times over for a moment, and the text needs room too
_MOST_BYTES = 1 << 29  # offsets have 32 bits

# One array holds all that a round needs, so that the hot loop has registers to spare. Its parts: the chunks that were
# not recent, with their keys and first slots; and by length, the masks of a key's halves.
_MISSES, _LOWS, _HIGHS, _HOMES, _LOW_MASKS = range(0, 5 * ROUND, ROUND)
_HIGH_MASKS = _LOW_MASKS + _KEY_BYTES + 1
_MASKS = np.frombuffer(b"".join((b"\xff" * size).ljust(16, b"\0") for size in range(_KEY_BYTES + 1)), np.int64)


class _Arrays(NamedTuple):
    slots: np.ndarray  # at most half are in use
    data: np.ndarray
    offsets: np.ndarray  # by number


class ChunkTable:
    def __init__(self) -> None:
        self.size = 0
        self._arrays = _allocate(_FIRST_CAPACITY, np.empty(_FIRST_CAPACITY * _KEY_BYTES, np.uint8))
        self._near = np.concatenate([np.zeros(_LOW_MASKS, np.int64), *_MASKS.reshape(-1, 2).T])
        self._recent = no_recent_chunks()
        self._numbers = np.empty(0, np.int32)

    def outgrows(self, memory: int, beside: int) -> bool:
        """Whether it is time to start a new table. `beside` is the bytes of what the caller keeps for the chunks."""
        used = beside + sum(array.nbytes for array in self._arrays)
        return self.size > 0 and used > min(memory // _HEADROOM, _MOST_BYTES)

    def number(self, chunks: Strings) -> np.ndarray:
        """No chunk may be empty. The result holds until the next call."""
        if len(self._numbers) < chunks.size:
            self._numbers = np.empty(chunks.size + chunks.size // 4, np.int32)
        done = 0
        while True:
            done, self.size = _number(self._arrays, self.size, chunks, done, self._numbers, self._near, self._recent)
            if done == chunks.size:
                return self._numbers[:done]
            self._grow(int(chunks.offsets[done + 1] - chunks.offsets[done]))

    def chunks(self, first: int = 0) -> Strings:
        """Those with numbers from `first` on."""
        offsets = self._arrays.offsets[first : self.size + 1]
        return strings(self._arrays.data[: offsets[-1]], offsets)

    def _grow(self, length: int) -> None:
        old = self._arrays
        if self.size + 1 < len(old.offsets):
            used = int(old.offsets[self.size])
            self._arrays = old._replace(data=np.empty(max(2 * used, used + length), np.uint8))
            self._arrays.data[:used] = old.data[:used]
        else:
            self._arrays = _allocate(2 * self.size, old.data)
            self._arrays.offsets[: self.size + 1] = old.offsets
            _move(old.slots, self._arrays.slots)


def _allocate(capacity: int, data: np.ndarray) -> _Arrays:
    slots = mapped_zeros(2 * capacity * _SLOT, np.int64).reshape(-1, _SLOT)
    return _Arrays(slots, data, np.zeros(capacity + 1, np.int32))


def warm_up_growth() -> None:
    _move(*np.zeros((2, 1, _SLOT), np.int64))


@borrowing
def _move(old: np.ndarray, new: np.ndarray) -> None:
    for source in range(len(old)):
        low, high = old[source, 0], old[source, 1]
        if high != 0:
            slot = mix(low, high) & (len(new) - 1)
            while new[unsigned(slot), 1] != 0:
                slot = (slot + 1) & (len(new) - 1)
            _fill(new, slot, low, high, old[source, 2])


@inlined
def _fill(slots: np.ndarray, slot: int, low: int, high: int, number: int) -> None:
    slots[unsigned(slot), 0], slots[unsigned(slot), 1], slots[unsigned(slot), 2] = low, high, number


@borrowing
def _number(
    table: _Arrays, size: int, chunks: Strings, first: int, numbers: np.ndarray, near: np.ndarray, recent: np.ndarray
) -> tuple[int, int]:
    """Stops where the table is full. Gives how far it came, and the table's size."""
    slots, data = table.slots, chunks.data
    for base in range(first, len(chunks.offsets) - 1, ROUND):
        offsets = chunks.offsets[base : base + ROUND + 1]
        misses = recall(recent, data, offsets, numbers[base:], near[_MISSES:])
        for miss in range(misses):
            step = near[unsigned(_MISSES + miss)]
            low, high = _key(near, data, signed(offsets[unsigned(step)]), signed(offsets[unsigned(step + 1)]))
            home = mix(low, high) & (len(slots) - 1)
            prefetch(slots, home * _SLOT)
            near[unsigned(_LOWS + miss)], near[unsigned(_HIGHS + miss)], near[unsigned(_HOMES + miss)] = low, high, home
        for miss in range(misses):
            step, low, high = (
                near[unsigned(_MISSES + miss)],
                near[unsigned(_LOWS + miss)],
                near[unsigned(_HIGHS + miss)],
            )
            start = signed(offsets[unsigned(step)])
            length = offsets[unsigned(step + 1)] - start
            slot = _search(table, low, high, near[unsigned(_HOMES + miss)], data, start)
            if slots[unsigned(slot), 1] == 0:
                used = signed(table.offsets[size])
                if size + 1 == len(table.offsets) or used + length > len(table.data):
                    return base + step, size
                copy_bytes(data, start, table.data, used, length)
                _fill(slots, slot, low, high, size)
                size += 1
                table.offsets[size] = used + length
            number = numbers[unsigned(base + step)] = slots[unsigned(slot), 2]
            if length <= RECENT_BYTES:
                remember(recent, low, high, length, number)
    return len(chunks.offsets) - 1, size


@inlined
def _key(near: np.ndarray, data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    low, high, length = 0, 0, end - start
    if length > _KEY_BYTES:
        for index in range(start, end - 8, 8):
            low = mix(low, load_eight(data, index))
        return mix(low, load_eight(data, end - 8)), -length
    if start + 16 <= len(data):
        low = load_eight(data, start) & near[unsigned(_LOW_MASKS + length)]
        return low, load_eight(data, start + 8) & near[unsigned(_HIGH_MASKS + length)] | length << 56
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
    while slots[unsigned(slot), 1] != 0:
        same_key = slots[unsigned(slot), 0] == low and slots[unsigned(slot), 1] == high
        if same_key and (high > 0 or _same(table.data, table.offsets[slots[unsigned(slot), 2]], data, start, -high)):
            break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inlined
def _same(stored: np.ndarray, stored_start: int, data: np.ndarray, start: int, length: int) -> bool:
    difference = load_eight(stored, stored_start + length - 8) ^ load_eight(data, start + length - 8)
    for step in range(0, length - 8, 8):
        difference |= load_eight(stored, stored_start + step) ^ load_eight(data, start + step)
    return difference == 0
