"""What the kernels of cleaning share: finding bytes 32 at a time, hashing spans, and matching equal hashes.

They read past the end of what they are given, so every array of bytes here ends in `PADDING` spare ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from tokenmill.core.kernels.intrinsics import address_of, load_eight, lowest_bit, mix
from tokenmill.core.kernels.jit import inlined, inner, intrinsic, kernel, types
from tokenmill.core.kernels.strings import Strings, signed, strings, strings_of_texts, unsigned
from tokenmill.core.kernels.vectors import LANES

PADDING = 128
BLOCK = 2 * LANES  # the bytes whose bits fill one integer
# Arithmetic that is meant to wrap around must be unsigned. Numba lets LLVM assume that signed numbers never overflow,
# and two copies of one expression can then give different results.
ODD_FACTOR = np.uint64(0x1E3779B97F4A7C15)
_FREE = 2**31 - 1
_MOST_SPARSE_SLOTS = 1 << 16

# Two int64 for each length up to 16, which keep that many bytes.
FIRST_BYTES = np.frombuffer(b"".join((b"\xff" * size).ljust(16, b"\0") for size in range(17)), np.int64)


def padded(texts: Strings) -> Strings:
    return strings(np.concatenate([texts.data, np.zeros(PADDING, np.uint8)]), texts.offsets)


def slots_for(most_keys: int) -> np.ndarray:
    """The table that `match_equal` needs."""
    return np.empty(max(_MOST_SPARSE_SLOTS, 4 * most_keys), np.int32)


@intrinsic
def bits_where(typing_context: Any, data: Any, index: Any, mask: Any, value: Any) -> Any:
    """A bit for each of the 32 bytes from `index` on: whether `byte & mask == value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), LANES)
        address = address_of(context, builder, signature.args[0], arguments[0], arguments[1], LANES)
        loaded = builder.load(builder.bitcast(address, vector.as_pointer()), align=1)
        masks, values = (spread(builder, argument, vector) for argument in arguments[2:])
        found = builder.icmp_unsigned("==", builder.and_(loaded, masks), values)
        return builder.zext(builder.bitcast(found, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(data, types.int64, types.int64, types.int64), generate


def spread(builder: Any, value: Any, vector: Any) -> Any:
    """The lowest bits of `value`, in every lane."""
    first = builder.insert_element(vector(None), builder.trunc(value, vector.element), ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)([0] * vector.count))


@inlined
def _block_bits(data: np.ndarray, index: int, mask: int, value: int) -> int:
    return bits_where(data, index, mask, value) | bits_where(data, index + LANES, mask, value) << LANES


@inlined
def _list_bits(bits: int, base: int, places: np.ndarray, count: int) -> int:
    while bits:
        places[unsigned(count)] = base + lowest_bit(unsigned(bits))
        bits, count = bits & signed(unsigned(bits) - unsigned(1)), count + 1
    return count


@inlined
def find_flagged(flags: np.ndarray, size: int, flag: int, places: np.ndarray) -> int:
    """List the places of the bytes that have `flag`, and count them. The padding must not have it."""
    count = 0
    for base in range(0, size, BLOCK):
        count = _list_bits(_block_bits(flags, base, flag, flag), base, places, count)
    return count


@inlined
def find_words(data: np.ndarray, size: int, mask: int, space: int, bounds: np.ndarray) -> int:
    """List each word's start and end, and count the words. In a space, as in the padding, `byte & mask == space`."""
    count, space_before = 0, 1
    for base in range(0, size + 1, BLOCK):
        spaces = _block_bits(data, base, mask, space)
        count = _list_bits(spaces ^ (spaces << 1 | space_before), base, bounds, count)
        space_before = spaces >> BLOCK - 1 & 1
    return count // 2


@inlined
def load_first(data: np.ndarray, start: int, length: int) -> tuple[int, int]:
    """The first 16 bytes of a span, with zeros after its end."""
    masks = unsigned(2 * min(length, 16))
    return load_eight(data, start) & FIRST_BYTES[masks], load_eight(data, start + 8) & FIRST_BYTES[masks + unsigned(1)]


@inlined
def hash_span(data: np.ndarray, start: int, end: int) -> int:
    state = signed(unsigned(end - start) * ODD_FACTOR)
    while end - start > 16:
        state = mix(load_eight(data, start) ^ state, load_eight(data, start + 8))
        start += 16
    low, high = load_first(data, start, end - start)
    return mix(low ^ state, high)


def hashes_of(texts: Sequence[str]) -> np.ndarray:
    hashes = np.empty(len(texts), np.int64)
    _hash_all(padded(strings_of_texts(texts)), hashes)
    return hashes


@kernel
def _hash_all(texts: Strings, hashes: np.ndarray) -> None:
    for text in range(len(hashes)):
        hashes[text] = hash_span(texts.data, signed(texts.offsets[text]), signed(texts.offsets[text + 1]))


@inner
def match_equal(keys: np.ndarray, count: int, firsts: np.ndarray, slots: np.ndarray) -> None:
    """For each of `count` hashes, the place of the first one that equals it.

    A new key and a known one take the same path, and a small table is kept sparse, so few branches are mispredicted.
    """
    size = 16
    while size < 2 * count or size < min(8 * count, _MOST_SPARSE_SLOTS):
        size *= 2
    for slot in range(size):
        slots[unsigned(slot)] = _FREE
    for place in range(count):
        key = keys[unsigned(place)]
        slot = (key ^ key >> 32) & size - 1
        first = min(signed(slots[unsigned(slot)]), place)
        while keys[unsigned(first)] != key:
            slot = slot + 1 & size - 1
            first = min(signed(slots[unsigned(slot)]), place)
        slots[unsigned(slot)] = firsts[unsigned(place)] = first
