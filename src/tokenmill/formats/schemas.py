"""Arrow types: walking nested ones, and finding one that holds the values of several files."""

import base64
from collections.abc import Iterable, Iterator
from functools import reduce

import pyarrow as pa

# The way to a nested field: names, and None for a step into a list.
FieldPath = tuple[str | None, ...]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return plain(kind) in (pa.string(), pa.binary())


def plain(kind: pa.DataType) -> pa.DataType:
    """The type without its storage variant."""
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind) else kind


def leaves(kind: pa.DataType, path: FieldPath = ()) -> Iterator[tuple[FieldPath, pa.DataType]]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield from leaves(field.type, (*path, field.name))
    elif is_list(kind):
        yield from leaves(kind.value_type, (*path, None))
    else:
        yield path, kind


def spell(path: FieldPath) -> str:
    return "".join("[]" if step is None else f".{step}" for step in path)[1:]


def widen(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """A type for the values of both. What has nothing else in common becomes text."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            fields[field.name] = widen(fields.get(field.name, pa.null()), field.type)
        return pa.struct(fields)
    if is_list(first) and is_list(second):
        return pa.list_(widen(first.value_type, second.value_type))
    try:
        both = [pa.schema({"value": first}), pa.schema({"value": second})]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def widest(schemas: Iterable[pa.Schema]) -> pa.Schema:
    return pa.schema(reduce(widen, map(pa.struct, schemas), pa.struct([])))


def to_json(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def from_json(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
