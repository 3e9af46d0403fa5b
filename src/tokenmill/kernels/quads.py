"""Instructions for eight int32 at once, and for fetching them as eight records of four."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from tokenmill.kernels.intrinsics import address_of
from tokenmill.kernels.vectors import has_avx2

LANES = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR, _QUAD = ir.VectorType(_INT32, LANES), ir.VectorType(_INT32, 4)
# For each byte: eight int32 that begin with the places of its set bits.
PICKS = np.array([sorted(range(LANES), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.int32).ravel()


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

    def lowest_bits(self, values: Any, bits: Any) -> Any:
        """Of each value, with zeros for the others. A count of bits may be below 0 or above 32."""
        builder = self._builder
        bits = builder.select(builder.icmp_signed(">", bits, each(0)), bits, each(0))
        dropped = builder.select(builder.icmp_unsigned("<", bits, each(32)), builder.shl(each(-1), bits), each(0))
        return builder.and_(values, builder.not_(dropped))

    def permuted(self, values: Any, places: Any) -> Any:
        builder = self._builder
        if has_avx2(self._context):
            kind = ir.FunctionType(_VECTOR, [_VECTOR, _VECTOR])
            permute = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.permd")
            return builder.call(permute, [values, places])
        picked = _VECTOR(None)
        for lane in map(_INT32, range(LANES)):
            value = builder.extract_element(values, builder.extract_element(places, lane))
            picked = builder.insert_element(picked, value, lane)
        return picked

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
        quads = Quads(context, builder, signature, arguments)
        places = quads.load(0, builder.mul(arguments[1], _INT64(LANES)))
        quads.store(quads.permuted(quads.load(2, arguments[3]), places), 4, arguments[5])

    return types.void(picks, types.uint64, values, types.int64, out, types.int64), generate
