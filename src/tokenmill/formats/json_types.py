"""The types of JSON values, in Arrow's terms and in DuckDB's."""

from functools import reduce
from typing import Any

import pyarrow as pa

from tokenmill.formats.schemas import FieldPath, is_list, widen

MAX_NESTING = 50

_PYTHON_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), type(None): pa.null()}
_SQL_NAMES = {pa.string(): "VARCHAR", pa.bool_(): "BOOLEAN", pa.int64(): "BIGINT", pa.float64(): "DOUBLE"}
_SQL_TYPES = {name: kind for kind, name in _SQL_NAMES.items()} | {
    "UBIGINT": pa.int64(),
    "NULL": pa.null(),
    "JSON": pa.struct([]),  # DuckDB's word for an empty object
}
TOO_DEEP = pa.binary()  # stands for what lies below MAX_NESTING


def type_of(values: list[Any], depth: int = 0) -> pa.DataType:
    """One type for all the parsed values."""
    if depth > MAX_NESTING:
        return TOO_DEEP
    kinds = set(map(type, values))
    found = [_PYTHON_TYPES[kind] for kind in kinds - {dict, list}]
    if list in kinds:
        found.append(pa.list_(type_of([item for value in values if type(value) is list for item in value], depth + 1)))
    if dict in kinds:
        fields: dict[str, list[Any]] = {}
        for value in values:
            for name, item in value.items() if type(value) is dict else ():
                fields.setdefault(name, []).append(item)
        found.append(pa.struct({_encodable(name): type_of(items, depth + 1) for name, items in fields.items()}))
    return reduce(widen, found, pa.null())


def from_structure(structure: Any, depth: int = 0) -> pa.DataType:
    """The type for a parsed result of DuckDB's `json_structure`."""
    if depth > MAX_NESTING:
        return TOO_DEEP
    if isinstance(structure, dict):
        return pa.struct({name: from_structure(inner, depth + 1) for name, inner in structure.items()})
    if isinstance(structure, list):
        return pa.list_(from_structure(structure[0], depth + 1))
    return _SQL_TYPES.get(structure, pa.string())


def to_structure(kind: pa.DataType) -> Any:
    """What DuckDB's `from_json` takes."""
    if pa.types.is_struct(kind) and kind.num_fields:
        return {field.name: to_structure(field.type) for field in kind}
    if is_list(kind):
        return [to_structure(kind.value_type)]
    return "NULL" if pa.types.is_null(kind) else _SQL_NAMES.get(kind, "VARCHAR")


def only(kind: pa.DataType, paths: list[FieldPath]) -> pa.DataType:
    """The part of the type at or under `paths`."""
    if () in paths or not pa.types.is_nested(kind):
        return kind
    if is_list(kind):
        return pa.list_(only(kind.value_type, [path[1:] for path in paths]))
    inner = {field.name: [path[1:] for path in paths if path[0] == field.name] for field in kind}
    return pa.struct({field.name: only(field.type, inner[field.name]) for field in kind if inner[field.name]})


def with_text_at(kind: pa.DataType, path: FieldPath) -> pa.DataType:
    """Declare the field as text, so that numbers and dates in it stay as they are written."""
    if not path:
        return pa.string()
    if path[0] is None:
        return pa.list_(with_text_at(kind.value_type if is_list(kind) else pa.null(), path[1:]))
    fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    return pa.struct(fields | {path[0]: with_text_at(fields.get(path[0], pa.null()), path[1:])})


def _encodable(name: str) -> str:
    return name.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
