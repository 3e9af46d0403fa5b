"""Instructions for 32 bytes at once. A look-up in a table is one of them with AVX2, and two with SSSE3 or NEON."""

from typing import Any, Literal

from llvmlite import ir

from tokenmill.core.kernels.intrinsics import address_of
from tokenmill.core.kernels.jit import cgutils, intrinsic, types

LANES = 32
TABLE_SIZE = 16
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = ir.VectorType(_BYTE, LANES)
_BYTE_SHUFFLES = {"ssse3": "llvm.x86.ssse3.pshuf.b.128", "neon": "llvm.aarch64.neon.tbl1.v16i8"}
_ADD_PAIRS = "llvm.aarch64.neon.addp.v16i8"

InstructionSet = Literal["avx2", "ssse3", "neon", "plain"]


class _Vectors:
    """Writes the instructions of one intrinsic. Arrays and indexes are named by their place among its arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder, self._types, self._arguments = context, builder, signature.args, arguments
        self._instructions = instruction_set(context)

    def pointer(self, array: int, index: Any, shift: int = 0, width: int = LANES) -> Any:
        index = self._builder.add(index, _INT64(shift))
        address = address_of(self._context, self._builder, self._types[array], self._arguments[array], index, width)
        return self._builder.bitcast(address, ir.VectorType(_BYTE, width).as_pointer())

    def load(self, array: int, index: Any, shift: int = 0, width: int = LANES) -> Any:
        return self._builder.load(self.pointer(array, index, shift, width), align=1)

    def look_up(self, table: Any, indexes: Any) -> Any:
        return look_up(self._builder, self._instructions, table, indexes)

    def bits(self, flags: Any) -> Any:
        return bit_mask(self._builder, self._instructions, flags)


def instruction_set(context: Any) -> InstructionSet:
    triple, _, features = context.codegen().magic_tuple()
    if triple.startswith(("aarch64", "arm64")):
        return "neon"
    present = features.split(",")
    return "avx2" if "+avx2" in present else "ssse3" if "+ssse3" in present else "plain"


def call(builder: Any, name: str, *vectors: Any) -> Any:
    """One of LLVM's intrinsics whose result is of its arguments' type."""
    kind = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), vectors)


def halves(builder: Any, vector: Any) -> list[Any]:
    count = vector.type.count // 2
    lanes = ir.VectorType(_INT32, count)
    return [builder.shuffle_vector(vector, vector, lanes([*range(first, first + count)])) for first in (0, count)]


def shuffle_bytes(builder: Any, instructions: InstructionSet, table: Any, indexes: Any) -> Any:
    """`table[index]` for 16 indexes, each of which is below 16."""
    if name := _BYTE_SHUFFLES.get(instructions):
        return call(builder, name, table, indexes)
    found = table.type(None)
    for lane in map(_INT32, range(TABLE_SIZE)):
        found = builder.insert_element(
            found, builder.extract_element(table, builder.extract_element(indexes, lane)), lane
        )
    return found


def look_up(builder: Any, instructions: InstructionSet, table: Any, indexes: Any) -> Any:
    """The same for 32 indexes."""
    lanes = ir.VectorType(_INT32, LANES)
    if instructions == "avx2":
        twice = builder.shuffle_vector(table, table, lanes([*range(TABLE_SIZE)] * 2))
        return call(builder, "llvm.x86.avx2.pshuf.b", twice, indexes)
    low, high = (shuffle_bytes(builder, instructions, table, half) for half in halves(builder, indexes))
    return builder.shuffle_vector(low, high, lanes([*range(LANES)]))


def bit_mask(builder: Any, instructions: InstructionSet, flags: Any) -> Any:
    """A bit for each of 32 flags. NEON has no instruction for it, but adds the lanes' bits up in three."""
    if instructions != "neon":
        return builder.zext(builder.bitcast(flags, _INT32), _INT64)
    weighted = builder.and_(builder.sext(flags, _BYTES), _BYTES([1, 2, 4, 8, 16, 32, 64, -128] * 4))
    sums = call(builder, _ADD_PAIRS, *halves(builder, weighted))
    for _ in range(2):
        sums = call(builder, _ADD_PAIRS, sums, sums)
    return builder.zext(builder.extract_element(builder.bitcast(sums, ir.VectorType(_INT32, 4)), _INT32(0)), _INT64)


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
def match_pairs(typing_context: Any, tables: Any, data: Any, index: Any) -> Any:
    """As `match_windows`, where the four values are the low and the high half of a byte, and of the next."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _Vectors(context, builder, signature, arguments)
        common = _each(-1)
        for place in range(4):
            text = vectors.load(1, arguments[2], place // 2)
            half = builder.lshr(text, _each(4)) if place % 2 else builder.and_(text, _each(0x0F))
            table = vectors.load(0, _INT64(0), place * TABLE_SIZE, TABLE_SIZE)
            common = builder.and_(common, vectors.look_up(table, half))
        return vectors.bits(builder.icmp_unsigned("!=", common, _each(0)))

    return types.uint64(tables, data, types.int64), generate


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


@intrinsic
def mark_bytes(typing_context: Any, data: Any, index: Any, one: Any, other: Any, least: Any) -> Any:
    """A bit for each of 32 bytes that is `one` or `other`, or below `least`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _Vectors(context, builder, signature, arguments)
        text, marks = vectors.load(0, arguments[1]), ir.VectorType(ir.IntType(1), LANES)(None)
        for test, byte in zip(("==", "==", "<"), arguments[2:], strict=True):
            first = builder.insert_element(_BYTES(None), byte, _INT32(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)([0] * LANES))
            marks = builder.or_(marks, builder.icmp_unsigned(test, text, spread))
        return vectors.bits(marks)

    return types.int64(data, types.int64, types.uint8, types.uint8, types.uint8), generate


@intrinsic
def copy_vector(typing_context: Any, data: Any, index: Any, out: Any, out_index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors = _Vectors(context, builder, signature, arguments)
        builder.store(vectors.load(0, arguments[1]), vectors.pointer(2, arguments[3]), align=1)

    return types.void(data, types.int64, out, types.int64), generate
