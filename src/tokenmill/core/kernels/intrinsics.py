"""Machine instructions that Numba has no name for. Loads and stores are checked under NUMBA_BOUNDSCHECK."""

from typing import Any

from llvmlite import ir

from tokenmill.core.kernels.jit import cgutils, intrinsic, types

_INT32, _INT64, _INT128 = ir.IntType(32), ir.IntType(64), ir.IntType(128)


def address_of(context: Any, builder: Any, array_type: Any, array: Any, index: Any, checked_items: int) -> Any:
    fields = context.make_array(array_type)(context, builder, array)
    if checked_items and context.enable_boundscheck:
        for item in (index, builder.add(index, index.type(checked_items - 1))):
            cgutils.do_boundscheck(context, builder, item, fields.nitems)
    return builder.gep(fields.data, [index])


def _address(context: Any, builder: Any, signature: Any, arguments: Any, checked_items: int = 0) -> Any:
    """Of `array[index]`, which are the first two arguments."""
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return address_of(context, builder, signature.args[0], arguments[0], index, checked_items)


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, index), generate


@intrinsic
def load_eight(typing_context: Any, data: Any, index: Any) -> Any:
    """The bytes `data[index:index + 8]` as a little-endian int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, 8)
        return builder.load(builder.bitcast(address, _INT64.as_pointer()), align=1)

    return types.int64(data, index), generate


@intrinsic
def store_eight(typing_context: Any, data: Any, index: Any, value: Any) -> Any:
    """The reverse of `load_eight`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, 8)
        builder.store(arguments[2], builder.bitcast(address, _INT64.as_pointer()), align=1)

    return types.void(data, index, types.int64), generate


@intrinsic
def copy_sixteen(typing_context: Any, source: Any, index: Any, data: Any, data_index: Any) -> Any:
    """Two int64 of `source` to `data[data_index:data_index + 16]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(_INT64, 2).as_pointer()
        values = builder.load(builder.bitcast(_address(context, builder, signature, arguments, 2), kind), align=1)
        target = address_of(context, builder, signature.args[2], arguments[2], arguments[3], 16)
        builder.store(values, builder.bitcast(target, kind), align=1)

    return types.void(source, types.int64, data, types.int64), generate


@intrinsic
def mix(typing_context: Any, left: Any, right: Any) -> Any:
    """A hash of two int64: the halves of their 128-bit product, folded together."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # The constants keep text, and zero, from making a factor zero.
        salted = map(builder.xor, arguments, (_INT64(0x2D358DCCAA6C78A5), _INT64(0x4BB84B93962EACC9)))
        product = builder.mul(*(builder.zext(factor, _INT128) for factor in salted))
        return builder.trunc(builder.xor(product, builder.lshr(product, _INT128(64))), _INT64)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set, or 64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), generate


@intrinsic
def count_bits(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate


@intrinsic
def highest_bit(typing_context: Any, bits: Any) -> Any:
    """The place of the highest bit that is set, or -1."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(_INT64(63), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.uint64), generate
