"""Types for JSON that must come out as it went in, although it is kept or passes through a query: an example's.

One Arrow type for all rows would give each call's arguments the keys, the order and the types of all the others.
"""

from collections.abc import Iterable

import pyarrow as pa

from tokenmill.corpus.formats.column_names import fold
from tokenmill.corpus.formats.schemas import Leaf, type_of

_FREE_COLUMNS = {"tools", "functions", "chat_template_kwargs"}
# In a message, a part or a call, which has one of the first keys, the second hold objects with any keys.
_SIGNS = {"role", "from", "type", "name"}
_FREE_KEYS = {"arguments", "args", "parameters", "input", "content", "value", "result", "output", "response"}


def exact_type(leaves: Iterable[Leaf], column: str, opaque: pa.DataType) -> pa.DataType:
    """`schemas.type_of` a column's leaves, with `opaque` for what is free in its form or has several."""
    return _type(leaves, fold(column) in _FREE_COLUMNS, opaque)


def _type(leaves: Iterable[Leaf], is_free: bool, opaque: pa.DataType) -> pa.DataType:
    kinds: set[pa.DataType] = set()
    inner: dict[str | None, list[Leaf]] = {}
    for path, kind in leaves:
        if path:
            inner.setdefault(path[0], []).append((path[1:], kind))
        elif kind != pa.null():
            kinds.add(kind)
    items = inner.pop(None, None)
    is_object = bool(inner) or pa.struct([]) in kinds
    kinds.discard(pa.struct([]))
    if bool(kinds) + is_object + bool(items) > 1 or (is_free and (is_object or len(kinds) > 1)):
        return opaque
    if items:
        are_parts = {("type",), ("text",)} <= {path for path, _ in items}
        return pa.list_(_type(items, is_free and not are_parts, opaque))
    if inner:
        free = _FREE_COLUMNS | (set() if _SIGNS.isdisjoint(inner) else _FREE_KEYS)
        return pa.struct({name: _type(below, name in free, opaque) for name, below in inner.items()})
    return opaque if is_object else type_of(((), kind) for kind in kinds)
