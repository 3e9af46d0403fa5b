"""Arrow types: walking nested ones, and finding one that holds the values of several files."""

import base64
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import pyarrow as pa

# The way to a nested field: names, and None for a step into a list.
FieldPath = tuple[str | None, ...]
Leaf = tuple[FieldPath, pa.DataType]  # a field that has no fields inside it

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def is_text(kind: pa.DataType) -> bool:
    return plain(kind) in (pa.string(), pa.binary())


def holds_json(kind: pa.DataType) -> bool:
    """Whether the type is or contains JSON text, which `datasets` uses for values of differing shapes."""
    return any(isinstance(leaf, pa.JsonType) for _, leaf in leaves(kind))


def plain(kind: pa.DataType) -> pa.DataType:
    """The type without its storage variant. Inside nested types, only views go: few kernels can work on them."""
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    return _rebuilt(kind, plain) if "_view" in str(kind) else kind


def loadable_type(kind: pa.DataType) -> pa.DataType:
    """The nearest type that Parquet can store and `datasets` can open."""
    if pa.types.is_map(kind):
        return pa.list_(pa.struct({"key": loadable_type(kind.key_type), "value": loadable_type(kind.item_type)}))
    if isinstance(kind, pa.BaseExtensionType):
        if isinstance(kind, pa.JsonType) or kind.extension_name.startswith("datasets."):
            return kind
        known = {"arrow.uuid": pa.string(), "arrow.bool8": pa.bool_()}
        return known.get(kind.extension_name) or loadable_type(kind.storage_type)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return loadable_type(plain(kind))
    if pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if kind == pa.struct([]) or pa.types.is_union(kind) or pa.types.is_interval(kind):
        return pa.string()
    return _rebuilt(kind, loadable_type)


def _rebuilt(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The type with `change` applied to the types inside it."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(change(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(change(kind.key_type), change(kind.item_type))
    if not is_list(kind):
        return kind
    is_view = isinstance(kind, pa.ListViewType | pa.LargeListViewType)
    return pa.list_(inner) if (inner := change(kind.value_type)) != kind.value_type or is_view else kind


def leaves(kind: pa.DataType, path: FieldPath = ()) -> Iterator[Leaf]:
    if pa.types.is_struct(kind) and kind.num_fields:
        for field in kind:
            yield from leaves(field.type, (*path, field.name))
    elif is_list(kind):
        yield from leaves(kind.value_type, (*path, None))
    else:
        yield path, kind


def leaves_of(schema: pa.Schema) -> list[Leaf]:
    return [(path, plain(kind)) for field in schema for path, kind in leaves(field.type, (field.name,))]


def type_of(found: Iterable[Leaf]) -> pa.DataType:
    """The narrowest type that has all the leaves."""
    kinds: list[pa.DataType] = []
    inner: dict[str | None, list[Leaf]] = {}
    for path, kind in found:
        if path:
            inner.setdefault(path[0], []).append((path[1:], kind))
        else:
            kinds.append(plain(kind))
    if None in inner:
        kinds.append(pa.list_(type_of(inner.pop(None))))
    if inner:
        kinds.append(pa.struct({name: type_of(below) for name, below in inner.items()}))
    return reduce(widen, kinds, pa.null())


def only(kind: pa.DataType, paths: list[FieldPath]) -> pa.DataType:
    """The part of the type at or under `paths`, which lead through no list."""
    if () in paths or not pa.types.is_struct(kind):
        return kind
    inner = {field.name: [path[1:] for path in paths if path[0] == field.name] for field in kind}
    return pa.struct({field.name: only(field.type, inner[field.name]) for field in kind if inner[field.name]})


def names_in(path: FieldPath) -> tuple[str, ...]:
    return tuple(step for step in path if step is not None)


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
