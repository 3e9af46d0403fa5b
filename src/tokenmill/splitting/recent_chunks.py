"""The numbers of short chunks that were seen just now, in a table that fits the processor's cache.

An entry is four int32: three of key, which are eleven bytes and the length, and the number. Each key has one entry
where it may stand, and a newcomer takes that over. Eight chunks are looked up at once, in two passes: a processor
overlaps two short chains of instructions better than one long one.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from tokenmill.kernels.intrinsics import lowest_bit
from tokenmill.kernels.jit import inlined
from tokenmill.kernels.quads import LANES, Quads, each
from tokenmill.kernels.strings import signed, unsigned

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
