"""Counting short chunks before they reach the chunk table, which then sees about one chunk in twenty.

A chunk of up to eight bytes is its own key. It is counted in a table that fits the processor's cache, where each key
has one entry, and a newcomer takes that over. The chunk that it puts out goes on with its count, as does a long one.

A round of chunks goes through several passes, so that each pass is a few instructions without a branch.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tokenmill.core.buffers import mapped_zeros
from tokenmill.core.kernels.intrinsics import address_of, load_eight, lowest_bit, prefetch, store_eight
from tokenmill.core.kernels.jit import inlined, inner, intrinsic, kernel, types
from tokenmill.core.kernels.quads import LANES, Quads
from tokenmill.core.kernels.strings import Strings, copy_bytes, signed, strings, unsigned

_ENTRIES = 1 << 15  # of two int64: a key and its count
_ROUND = 512
_GROUP = 64  # chunks whose misses make one word of bits
_PART = _ROUND + 72  # a processor takes addresses that are 4 kB apart for the same, and waits
# After the entries: for each chunk of a round its key, its entry and the key that stood there; and two lists of misses.
_KEYS, _HOMES, _FOUND, _SHORT, _LONG, _END = range(2 * _ENTRIES, 2 * _ENTRIES + 6 * _PART, _PART)
_NO_KEY = 0  # of a long chunk
_FIRST_KEY = 1  # any other: with a count of 0, it does no harm
_FACTORS = (0x85EBCA77, 0x9E3779B1)
_LONG_ON_AVERAGE = 16  # bytes
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_EIGHT, _ENTRY = ir.VectorType(_INT64, LANES), ir.VectorType(_INT64, 2)


class _Passed(NamedTuple):
    data: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray


class Combiner:
    """What its methods give adds up to the chunks that it was given. Their results hold until the next call."""

    def __init__(self) -> None:
        self._table = mapped_zeros(_END, np.int64)  # aligned for vectors
        self._table[:_KEYS:2] = _FIRST_KEY
        self._passed = _room(_ENTRIES, 0)

    def add(self, chunks: Strings) -> tuple[Strings, np.ndarray]:
        """No chunk may be empty. Gives the chunks that go on now, with their counts."""
        size = int(chunks.offsets[-1] - chunks.offsets[0])
        if size > _LONG_ON_AVERAGE * chunks.size:
            return chunks, np.ones(chunks.size, np.int64)
        if len(self._passed.counts) <= chunks.size or len(self._passed.data) < size + 8 * (chunks.size + 1):
            self._passed = _room(max(2 * chunks.size, _ENTRIES), 2 * size)
        return self._first(_combine(self._table, chunks, self._passed))

    def drain(self) -> tuple[Strings, np.ndarray]:
        return self._first(_drain(self._table, self._passed))

    def _first(self, count: int) -> tuple[Strings, np.ndarray]:
        data, offsets, counts = self._passed
        return strings(data[: offsets[count]], offsets[: count + 1]), counts[:count]


def _room(chunks: int, size: int) -> _Passed:
    """For the worst case. Little of it is ever touched."""
    offsets = np.empty(chunks + 2, np.int32)
    offsets[0] = 0
    return _Passed(np.empty(size + 8 * (chunks + 1), np.uint8), offsets, np.empty(chunks + 1, np.int64))


@kernel
def _combine(table: np.ndarray, chunks: Strings, passed: _Passed) -> int:
    count = 0
    for base in range(0, len(chunks.offsets) - 1, _ROUND):
        offsets = chunks.offsets[base : base + _ROUND + 1]
        if len(offsets) > _ROUND and signed(offsets[_ROUND]) + 16 <= len(chunks.data):
            short, long = _count_round(table, chunks.data, offsets)
            count = _take_over(table, short, passed, count)
            count = _pass_long(table, long, chunks.data, offsets, passed, count)
            continue
        for step in range(len(offsets) - 1):  # here a load of eight bytes could pass the end
            length = offsets[step + 1] - offsets[step]
            copy_bytes(chunks.data, offsets[step], passed.data, passed.offsets[count], length)
            passed.offsets[count + 1], passed.counts[count] = passed.offsets[count] + length, 1
            count += 1
    return count


def _each(value: int) -> Any:
    return _EIGHT([value] * LANES)


def _at(context: Any, builder: Any, signature: Any, arguments: Any, part: int, kind: Any = _EIGHT) -> Any:
    """A pointer to a vector in the table. That and an index into its `part` are an intrinsic's first arguments."""
    index = builder.add(arguments[1], _INT64(part))
    address = address_of(context, builder, signature.args[0], arguments[0], index, kind.count)
    return builder.bitcast(address, kind.as_pointer())


@intrinsic
def _make_keys(typing_context: Any, table: Any, step: Any, offsets: Any) -> Any:
    """Turn the first bytes of eight chunks into their keys, and find their entries.

    A key is the bytes, inverted, above zeros. A first byte of 0xFF, which no text has, would be lost among those.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        quads, at = Quads(context, builder, signature, arguments), partial(_at, context, builder, signature, arguments)
        lengths = builder.sub(quads.load(2, arguments[1], 1), quads.load(2, arguments[1]))
        spare_bits = builder.sub(_each(64), builder.shl(builder.zext(lengths, _EIGHT), _each(3)))
        inverted = builder.not_(builder.load(at(_KEYS), align=8))
        is_short = builder.icmp_unsigned("<", spare_bits, _each(64))
        has_key = builder.and_(is_short, builder.icmp_unsigned("!=", builder.and_(inverted, _each(0xFF)), _each(0)))
        keys = builder.select(has_key, builder.shl(inverted, spare_bits), _each(_NO_KEY))
        # Products of 32 bits, which all vector units have.
        halves = builder.and_(keys, _each(0xFFFFFFFF)), builder.lshr(keys, _each(32))
        mixed = builder.add(*map(builder.mul, halves, map(_each, _FACTORS)))
        builder.store(keys, at(_KEYS), align=8)
        builder.store(builder.and_(builder.lshr(mixed, _each(23)), _each(2 * (_ENTRIES - 1))), at(_HOMES), align=8)

    return types.void(table, types.int64, offsets), generate


@intrinsic
def _count_entry(typing_context: Any, table: Any, home: Any) -> Any:
    """Add one to an entry's count, and give its key, with one load and one store."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _at(context, builder, signature, arguments, 0, _ENTRY)
        entry = builder.add(builder.load(pointer, align=8), _ENTRY([0, 1]))
        builder.store(entry, pointer, align=8)
        return builder.extract_element(entry, _INT32(0))

    return types.int64(table, types.int64), generate


@intrinsic
def _misses(typing_context: Any, table: Any, step: Any) -> Any:
    """A bit for each of eight chunks whose entry had another key."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both = (builder.load(_at(context, builder, signature, arguments, part), align=8) for part in (_KEYS, _FOUND))
        return Quads(context, builder, signature, arguments).bits(builder.icmp_unsigned("!=", *both))

    return types.uint64(table, types.int64), generate


@inner
def _count_round(table: np.ndarray, data: np.ndarray, offsets: np.ndarray) -> tuple[int, int]:
    """Count the chunks that have an entry. Lists the others, and tells how many are short and how many long."""
    for step in range(_ROUND):
        table[unsigned(_KEYS + step)] = load_eight(data, offsets[unsigned(step)])
    for step in range(0, _ROUND, LANES):
        _make_keys(table, step, offsets)
    end = offsets[_ROUND]
    for first in range(0, _ROUND, 16):
        prefetch(offsets, _ROUND + first)  # for the next round
        prefetch(data, end + 4 * first)
        for step in range(first, first + 16):  # it is cheaper to count each chunk, and take that back after a miss
            table[unsigned(_FOUND + step)] = _count_entry(table, table[unsigned(_HOMES + step)])
    short = long = 0
    for group in range(0, _ROUND, _GROUP):
        misses = unsigned(0)
        for step in range(0, _GROUP, LANES):
            misses |= _misses(table, group + step) << unsigned(step)
        while misses:
            step, misses = group + lowest_bit(misses), misses & misses - unsigned(1)
            table[unsigned(table[unsigned(_HOMES + step)] + 1)] -= 1
            table[unsigned(_SHORT + short)] = table[unsigned(_LONG + long)] = step
            is_long = table[unsigned(_KEYS + step)] == _NO_KEY
            short, long = short + 1 - is_long, long + is_long
    return short, long


@inlined
def _pass_short(key: int, amount: int, passed: _Passed, count: int) -> int:
    """Nothing goes on if `amount` is 0."""
    spare_bits, used = lowest_bit(unsigned(key)) & 56, passed.offsets[unsigned(count)]
    store_eight(passed.data, used, signed(~unsigned(key) >> unsigned(spare_bits)))
    passed.offsets[unsigned(count + 1)], passed.counts[unsigned(count)] = used + 8 - (spare_bits >> 3), amount
    return count + (amount != 0)


@inner
def _take_over(table: np.ndarray, short: int, passed: _Passed, count: int) -> int:
    for miss in range(short):
        step = table[unsigned(_SHORT + miss)]
        key, home = table[unsigned(_KEYS + step)], table[unsigned(_HOMES + step)]
        old_key, amount = table[unsigned(home)], table[unsigned(home + 1)]
        kept = amount * (old_key == key)  # it may have come in earlier in this round
        count = _pass_short(old_key, amount - kept, passed, count)
        table[unsigned(home)], table[unsigned(home + 1)] = key, kept + 1
    return count


@inner
def _pass_long(table: np.ndarray, long: int, data: np.ndarray, offsets: np.ndarray, passed: _Passed, count: int) -> int:
    used = signed(passed.offsets[unsigned(count)])
    for miss in range(long):
        step = table[unsigned(_LONG + miss)]
        start = signed(offsets[unsigned(step)])
        length = offsets[unsigned(step + 1)] - start
        store_eight(passed.data, used, load_eight(data, start))
        store_eight(passed.data, used + 8, load_eight(data, start + 8))
        for done in range(16, length, 8):
            store_eight(passed.data, used + done, load_eight(data, start + done))
        used += length
        passed.offsets[unsigned(count + miss + 1)], passed.counts[unsigned(count + miss)] = used, 1
    return count + long


@kernel
def _drain(table: np.ndarray, passed: _Passed) -> int:
    count = 0
    for home in range(0, _KEYS, 2):
        count = _pass_short(table[home], table[home + 1], passed, count)
        table[home + 1] = 0
    return count
