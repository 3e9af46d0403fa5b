"""Instructions for eight int32 at once, and for fetching them as eight records of four."""

from typing import Any

import numpy as np
from llvmlite import ir

from tokenmill.core.kernels.intrinsics import address_of
from tokenmill.core.kernels.jit import intrinsic, types
from tokenmill.core.kernels.vectors import call, instruction_set, shuffle_bytes

LANES = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR, _QUAD = ir.VectorType(_INT32, LANES), ir.VectorType(_INT32, 4)
_SIXTEEN = ir.VectorType(ir.IntType(8), 16)
# For each byte: eight int32 that begin with the places of its set bits.
_PLACES = np.array([sorted(range(LANES), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.int32)
# Behind them, for vectors of 128 bits: the same for each half of a byte, as the places of four int32's bytes.
_BYTE_PICKS = _PLACES.size
PICKS = np.append(_PLACES, _PLACES[:16, :4] * 0x04040404 + 0x03020100).astype(np.int32)


def each(value: int) -> Any:
    return _VECTOR([value] * LANES)


class Quads:
    """Writes the instructions of one intrinsic. Arrays are named by their place among its arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder, self._types, self._arguments = context, builder, signature.args, arguments

    def load(self, array: int, index: Any, shift: int = 0) -> Any:
        return self._builder.load(self._pointer(array, index, shift, LANES, _VECTOR), align=1)

    def store(self, values: Any, array: int, index: Any, shift: int = 0) -> None:
        self._builder.store(values, self._pointer(array, index, shift, LANES, _VECTOR), align=1)

    def indexes(self, array: int, index: Any, shift: int = 0) -> list[Any]:
        """Loaded one by one, which is faster than taking a vector apart."""
        pointers = (self._pointer(array, index, shift + lane, 1, _INT32) for lane in range(LANES))
        return [self._builder.zext(self._builder.load(pointer), _INT64) for pointer in pointers]

    def gather(self, array: int, indexes: list[Any], items: int) -> list[Any]:
        """The 16 bytes, or `items` items, at each index: a vector of their first int32, one of their second, ..."""
        quads = [self._builder.load(self._pointer(array, index, 0, items, _QUAD), align=1) for index in indexes]
        rows = [self._builder.shuffle_vector(quads[row], quads[row + 4], _VECTOR([*range(LANES)])) for row in range(4)]
        pairs = [self._mixed(rows, row, picks) for picks in ((0, 8, 1, 9), (2, 10, 3, 11)) for row in (0, 2)]
        return [self._mixed(pairs, row, picks) for row in (0, 2) for picks in ((0, 1, 8, 9), (2, 3, 10, 11))]

    def first_bytes(self, values: Any, counts: Any, skipped: int) -> Any:
        """Of each value, its first `count - skipped` bytes, with zeros for the others. A count over 127 gives junk.

        It compares bytes, because shifting each lane by its own amount is slow without AVX2.
        """
        builder, kind = self._builder, ir.VectorType(ir.IntType(8), 4 * LANES)
        spread = builder.bitcast(builder.mul(counts, each(0x01010101)), kind)
        kept = builder.icmp_signed(">", spread, kind([*range(skipped, skipped + 4)] * LANES))
        return builder.and_(values, builder.bitcast(builder.sext(kept, kind), _VECTOR))

    def store_chosen(self, picks: int, chosen: Any, values: int, index: Any, out: int, out_index: Any) -> None:
        builder, instructions = self._builder, instruction_set(self._context)
        if instructions == "avx2":
            places = self.load(picks, builder.mul(chosen, _INT64(LANES)))
            self.store(call(builder, "llvm.x86.avx2.permd", self.load(values, index), places), out, out_index)
            return
        for half in (0, 4):
            four = builder.and_(builder.lshr(chosen, _INT64(half)), _INT64(0xF))
            places = builder.load(self._pointer(picks, builder.mul(four, _INT64(4)), _BYTE_PICKS, 4, _SIXTEEN), align=1)
            stored = builder.load(self._pointer(values, index, half, 4, _SIXTEEN), align=1)
            picked = shuffle_bytes(builder, instructions, stored, places)
            builder.store(picked, self._pointer(out, out_index, 0, 4, _SIXTEEN), align=1)
            out_index = builder.add(out_index, builder.ctpop(four))

    def bits(self, flags: Any) -> Any:
        return self._builder.zext(self._builder.bitcast(flags, ir.IntType(LANES)), _INT64)

    def _mixed(self, rows: list[Any], row: int, picks: tuple[int, ...]) -> Any:
        """Of a row and the next, the same picks from each half, which is one instruction."""
        return self._builder.shuffle_vector(rows[row], rows[row + 1], _VECTOR([*picks, *(pick + 4 for pick in picks)]))

    def _pointer(self, array: int, index: Any, shift: int, items: int, kind: Any) -> Any:
        index = self._builder.add(index, _INT64(shift))
        address = address_of(self._context, self._builder, self._types[array], self._arguments[array], index, items)
        return self._builder.bitcast(address, kind.as_pointer())


@intrinsic
def store_chosen(
    typing_context: Any, picks: Any, chosen: Any, values: Any, index: Any, out: Any, out_index: Any
) -> Any:
    """Write those of eight values that have their bit in the byte `chosen`, and junk up to eight. `picks` is PICKS."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        Quads(context, builder, signature, arguments).store_chosen(0, arguments[1], 2, arguments[3], 4, arguments[5])

    return types.void(picks, types.uint64, values, types.int64, out, types.int64), generate


@intrinsic
def store_chosen_range(
    typing_context: Any, picks: Any, chosen: Any, first: Any, step: Any, out: Any, out_index: Any
) -> Any:
    """The same for the eight numbers from `first + step` on. Calls with the same `first` share its vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        quads = Quads(context, builder, signature, arguments)
        values = quads.load(0, builder.mul(arguments[1], _INT64(LANES)))
        for number in arguments[2:4]:
            lane = builder.insert_element(_VECTOR(None), builder.trunc(number, _INT32), _INT32(0))
            values = builder.add(values, builder.shuffle_vector(lane, lane, each(0)))
        quads.store(values, 4, arguments[5])

    return types.void(picks, types.uint64, types.int64, types.int64, out, types.int64), generate
