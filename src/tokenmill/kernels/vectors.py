"""Instructions for 32 values at once. With AVX2 a look-up in a table is one of them; elsewhere LLVM does its best."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from tokenmill.kernels.intrinsics import address_of

LANES = 32
TABLE_SIZE = 16
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = ir.VectorType(_BYTE, LANES)


class _Vectors:
    """Writes the instructions of one intrinsic. Arrays and indexes are named by their place among its arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder, self._types, self._arguments = context, builder, signature.args, arguments

    def pointer(self, array: int, index: Any, shift: int = 0, width: int = LANES) -> Any:
        index = self._builder.add(index, _INT64(shift))
        address = address_of(self._context, self._builder, self._types[array], self._arguments[array], index, width)
        return self._builder.bitcast(address, ir.VectorType(_BYTE, width).as_pointer())

    def load(self, array: int, index: Any, shift: int = 0, width: int = LANES) -> Any:
        return self._builder.load(self.pointer(array, index, shift, width), align=1)

    def look_up(self, table: Any, indexes: Any) -> Any:
        """`table` has 16 bytes, and each index is below 16."""
        builder = self._builder
        if has_avx2(self._context):
            twice = builder.shuffle_vector(table, table, ir.VectorType(_INT32, LANES)([*range(TABLE_SIZE)] * 2))
            kind = ir.FunctionType(_BYTES, [_BYTES, _BYTES])
            shuffle = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pshuf.b")
            return builder.call(shuffle, [twice, indexes])
        found = _BYTES(None)
        for lane in map(_INT32, range(LANES)):
            value = builder.extract_element(table, builder.extract_element(indexes, lane))
            found = builder.insert_element(found, value, lane)
        return found

    def bits(self, flags: Any) -> Any:
        return self._builder.zext(self._builder.bitcast(flags, _INT32), _INT64)


def has_avx2(context: Any) -> bool:
    return "+avx2" in context.codegen().magic_tuple()[2].split(",")


def _each(value: int) -> Any:
    return _BYTES([value] * LANES)


@intrinsic
def translate_ascii(typing_context: Any, table: Any, data: Any, index: Any, out: Any, out_index: Any) -> Any:
    """Write `table[byte]` for 32 bytes. Gives a bit for each that is not ASCII, and so came out wrong."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _Vectors(context, builder, signature, arguments)
        text = vectors.load(1, arguments[2])
        low = builder.and_(text, _each(0x0F))
        rows = [vectors.look_up(vectors.load(0, _INT64(0), row, TABLE_SIZE), low) for row in range(0, 128, TABLE_SIZE)]
        for bit in (0x10, 0x20, 0x40):
            is_set = builder.icmp_unsigned("!=", builder.and_(text, _each(bit)), _each(0))
            rows = [builder.select(is_set, odd, even) for even, odd in zip(rows[::2], rows[1::2], strict=True)]
        builder.store(rows[0], vectors.pointer(3, arguments[4]), align=1)
        return vectors.bits(builder.icmp_signed("<", text, _each(0)))

    return types.int64(table, data, types.int64, out, types.int64), generate


@intrinsic
def match_windows(typing_context: Any, tables: Any, table_index: Any, values: Any, index: Any) -> Any:
    """For each of 32 windows of four values, which begin at `index`, `index + 1`, ...: a bit that tells whether
    the entries for its values in four consecutive tables have a bit in common.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _Vectors(context, builder, signature, arguments)
        common = _each(-1)
        for place in range(4):
            table = vectors.load(0, arguments[1], place * TABLE_SIZE, TABLE_SIZE)
            common = builder.and_(common, vectors.look_up(table, vectors.load(2, arguments[3], place)))
        return vectors.bits(builder.icmp_unsigned("!=", common, _each(0)))

    return types.int64(tables, types.int64, values, types.int64), generate


@intrinsic
def store_range(typing_context: Any, out: Any, index: Any, first: Any) -> Any:
    """Write `first`, `first + 1`, ... to 32 places of an int32 array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(_INT32, LANES)
        firsts = builder.insert_element(kind(None), builder.trunc(arguments[2], _INT32), _INT32(0))
        values = builder.add(builder.shuffle_vector(firsts, firsts, kind([0] * LANES)), kind([*range(LANES)]))
        address = address_of(context, builder, signature.args[0], arguments[0], arguments[1], LANES)
        builder.store(values, builder.bitcast(address, kind.as_pointer()), align=4)

    return types.void(out, types.int64, types.int64), generate
