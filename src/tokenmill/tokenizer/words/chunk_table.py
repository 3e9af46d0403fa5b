"""The table of distinct chunks, which numbers them as they turn up.

A slot is three int64: two of key, and the chunk's number. A chunk of up to 15 bytes is its own key, with its length in
the top byte. A longer one has its hash and its length, negated, and a hit compares the bytes.

Most chunks never get that far: they are short and were seen just now, and so stand in the table of recent ones.
"""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.buffers import mapped_zeros
from tokenmill.core.kernels.intrinsics import load_eight, lowest_bit, mix, prefetch
from tokenmill.core.kernels.jit import inlined, intrinsic, kernel, types
from tokenmill.core.kernels.quads import LANES, Quads, each
from tokenmill.core.kernels.strings import Strings, copy_bytes, signed, strings, unsigned

# The numbers of short chunks that were seen just now, in a table that fits the processor's cache.
# An entry is four int32: three of key, which are eleven bytes and the length, and the number. Each key has one entry
# where it may stand, and a newcomer takes that over. Eight chunks are looked up at once, in two passes: a processor
# overlaps two short chains of instructions better than one long one.

RECENT_BYTES = 11
ROUND = 512  # the most chunks that `recall` takes
_GROUP = 64  # chunks whose misses make one word of bits
_ENTRY_BITS = 14
_FACTORS = (0x85EBCA77, 0xC2B2AE3D, 0x9E3779B1)
_FIELDS = 4
_WANTED = _FIELDS << _ENTRY_BITS  # after the entries: for each eight chunks of a round, their keys and entries


def no_recent_chunks() -> np.ndarray:
    return np.zeros(_WANTED + _FIELDS * ROUND, np.int32)


@inlined
def remember(recent: np.ndarray, low: int, high: int, length: int, number: int) -> None:
    """`low` and `high` hold the chunk's bytes, and then zeros."""
    last = high & 0xFFFFFF | length << 24
    mixed = unsigned(low) + unsigned(low >> 32) * unsigned(_FACTORS[0]) ^ unsigned(last) * unsigned(_FACTORS[1])
    spread = signed(mixed * unsigned(_FACTORS[2]) & unsigned(0xFFFFFFFF))
    entry = _FIELDS * (spread >> 32 - _ENTRY_BITS)
    recent[unsigned(entry)], recent[unsigned(entry + 1)] = low, low >> 32
    recent[unsigned(entry + 2)], recent[unsigned(entry + 3)] = last, number


@inlined
def recall(recent: np.ndarray, data: np.ndarray, offsets: np.ndarray, numbers: np.ndarray, misses: np.ndarray) -> int:
    """Number the chunks. Lists in `misses` those that were not recent, whose numbers are wrong, and counts them."""
    count, missed = len(offsets) - 1, 0
    grouped = count - count % _GROUP if signed(offsets[count]) + 16 <= len(data) else 0  # else a load passes the end
    for first in range(0, grouped, LANES):
        _make_keys(data, offsets, first, recent, _WANTED + _FIELDS * first)
    for group in range(0, grouped, _GROUP):
        bits = unsigned(0)
        for step in range(0, _GROUP, LANES):
            bits |= _look_up(recent, _WANTED + _FIELDS * (group + step), numbers, group + step) << unsigned(step)
        while bits:
            misses[unsigned(missed)] = group + lowest_bit(bits)
            bits, missed = bits & bits - unsigned(1), missed + 1
    for step in range(grouped, count):
        misses[unsigned(missed + step - grouped)] = step
    return missed + count - grouped


@intrinsic
def _make_keys(typing_context: Any, data: Any, offsets: Any, first: Any, recent: Any, wanted: Any) -> Any:
    """A chunk that is too long gets a key that no entry has."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        quads = Quads(context, builder, signature, arguments)
        lengths = builder.sub(quads.load(1, arguments[2], 1), quads.load(1, arguments[2]))
        texts = quads.gather(0, quads.indexes(1, arguments[2]), 16)
        key = [quads.first_bytes(texts[field], lengths, 4 * field) for field in range(3)]
        is_short = builder.icmp_signed("<=", lengths, each(RECENT_BYTES))
        key[2] = builder.select(is_short, builder.or_(key[2], builder.shl(lengths, each(24))), each(-1))
        spread = builder.add(key[0], builder.mul(key[1], each(_FACTORS[0])))
        spread = builder.mul(builder.xor(spread, builder.mul(key[2], each(_FACTORS[1]))), each(_FACTORS[2]))
        entries = builder.mul(builder.lshr(spread, each(32 - _ENTRY_BITS)), each(_FIELDS))
        for field, values in enumerate([*key, entries]):
            quads.store(values, 3, arguments[4], field * LANES)

    return types.void(data, offsets, types.int64, recent, types.int64), generate


@intrinsic
def _look_up(typing_context: Any, recent: Any, wanted: Any, numbers: Any, first: Any) -> Any:
    """Gives a bit for each key that its entry does not hold."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        quads = Quads(context, builder, signature, arguments)
        *key, found = quads.gather(0, quads.indexes(0, arguments[1], 3 * LANES), _FIELDS)
        difference = each(0)
        for field, stored in enumerate(key):
            difference = builder.or_(difference, builder.xor(stored, quads.load(0, arguments[1], field * LANES)))
        quads.store(found, 2, arguments[3])
        return quads.bits(builder.icmp_unsigned("!=", difference, each(0)))

    return types.uint64(recent, types.int64, numbers, types.int64), generate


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
    def __init__(self, capacity: int = 0) -> None:
        self.size, capacity = 0, max(_FIRST_CAPACITY, 1 << (capacity - 1).bit_length())
        self._arrays = _allocate(capacity, mapped_zeros(capacity * _KEY_BYTES, np.uint8))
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


@kernel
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


@kernel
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
            prefetch(slots, home * _SLOT + 2 * _SLOT - 2)  # a slot may span two lines, and the next is often needed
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
