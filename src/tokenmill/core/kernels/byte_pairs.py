"""Finding pairs of bytes, at 32 places at once."""

from typing import Any

from tokenmill.core.kernels.jit import intrinsic, types
from tokenmill.core.kernels.vectors import _INT64, TABLE_SIZE, _each, _Vectors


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
