"""Parsed JSON values: their types, their text, and their place in a column of a given type.

This is the slow and obvious way to read a row. Arrow reads the rows that have exactly the expected shape.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from tokenmill.corpus.formats.schemas import FieldPath, Leaf, is_list

JsonObject = dict[str, Any]  # in a user's file

MAX_NESTING = 50
MAX_FIELDS = 10_000
TOO_DEEP = pa.binary(0)  # stands for what lies below MAX_NESTING
# In a field of this type a text is itself, and any other value is JSON after spaces that tell it from a text.
MARKED = pa.string_view()
_MARK = "\t \r\t \r"
_INT64 = range(-(2**63), 2**63)


class Number(float):
    """A fraction that remembers how it was written, so that 3.10 in a column of text stays "3.10"."""

    __slots__ = ("written",)
    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number


class WrongShape(Exception):
    """A value is not what its column holds. The message goes on from the column's name."""


# `json.dumps` writes a missing value of pandas as NaN.
DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda name: None if name == "NaN" else Number(name))
_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), Number: pa.float64(), float: pa.float64()}
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)


def to_json(value: Any) -> str | None:
    return None if value is None else _ENCODER.encode(value)


def add_leaves(values: list[Any], path: FieldPath, found: dict[Leaf, None]) -> None:
    """Add the fields of the values at `path`. Below the top, the keys past `MAX_FIELDS` are not looked at."""
    if len(path) > MAX_NESTING:
        found[path, TOO_DEEP] = None
        return
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        found[path, pa.null()] = None
    for kind, arrow_type in _SCALAR_TYPES.items():
        if kind in kinds:
            is_huge = kind is int and any(type(value) is int and value not in _INT64 for value in values)
            found[path, pa.string() if is_huge else arrow_type] = None
    if list in kinds:
        add_leaves([item for value in values if type(value) is list for item in value], (*path, None), found)
    if dict in kinds:
        fields: dict[str, list[Any]] = {}
        for value in values:
            for name, item in value.items() if type(value) is dict else ():
                fields.setdefault(name, []).append(item)
        if not fields and path:
            found[path, pa.struct([])] = None
        for name, items in fields.items():
            if path and len(found) > MAX_FIELDS and next(reversed(found))[0][0] == path[0]:
                break
            add_leaves(items, (*path, storable(name)), found)


def storable(key: str) -> str:
    """The key with U+FFFD for each half of a surrogate pair, which neither Arrow nor a record can hold."""
    return key if key.isascii() else key.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def text_at(value: Any, names: Sequence[str], join_lists: bool) -> str | None:
    """The text in a value's field. The texts of a list are joined, one to a line."""
    if value is None or (type(value) is str and not names):
        return value
    if type(value) is list and join_lists:
        items = value if names else [_text_of_part(item) for item in value]
        return "\n".join(filter(None, (text_at(item, names, join_lists) for item in items))) or None
    if type(value) is dict and names:
        return text_at(value.get(names[0]), names[1:], join_lists)
    if type(value) in (list, dict):
        raise WrongShape("holds a list or an object, not text")
    if names:
        raise WrongShape(f'has a single value where an object with "{names[0]}" should be')
    return _as_text(value)


def _text_of_part(item: Any) -> Any:
    """A chat turn may be a list of parts, such as {"type": "text", "text": ...} and {"type": "image_url", ...}."""
    if type(item) is dict and type(part := item.get("type")) is str:
        if type(item.get("text")) is str:
            return item["text"]
        if any(medium in part for medium in ("image", "audio", "video", "file")):
            return None
    return item


def value_at(value: Any, path: FieldPath) -> Any:
    """A field as it is. A list on the way gives the list of its items' fields."""
    for position, name in enumerate(path):
        if type(value) is list:
            return [value_at(item, path[position:]) for item in value]
        if name is not None:
            value = value.get(name) if type(value) is dict else None
    return value


@lru_cache(maxsize=256)
def json_type(kind: pa.DataType) -> pa.DataType:
    """The type as which JSON is read for a column of type `kind`, which a Parquet file may have decided."""
    if pa.types.is_struct(kind):
        return pa.struct({field.name: json_type(field.type) for field in kind})
    if is_list(kind):
        return pa.list_(json_type(kind.value_type))
    if pa.types.is_integer(kind):
        return pa.int64()
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return pa.float64()
    return kind if kind in (pa.null(), pa.bool_()) else pa.string()


@lru_cache(maxsize=256)
def converter(kind: pa.DataType) -> Callable[[Any], Any]:
    """A function that makes a value fit for `pa.array(..., json_type(kind))`."""
    if isinstance(kind, pa.JsonType):
        return to_json
    if kind == MARKED:
        return lambda value: value if value is None or type(value) is str else f"{_MARK}{to_json(value)}"
    if pa.types.is_struct(kind):
        fields = [(field.name, converter(field.type)) for field in kind]
        return _checked((dict,), lambda value: {name: convert(value.get(name)) for name, convert in fields})
    if is_list(kind):
        convert_item = converter(kind.value_type)
        return _checked((list,), lambda value: [convert_item(item) for item in value])
    kind = json_type(kind)
    if kind == pa.string():
        return _as_text
    if kind == pa.float64():
        return _checked((int, float, Number), float)
    return _checked({pa.int64(): (int,), pa.bool_(): (bool,)}.get(kind, ()), lambda value: value)


def unmarked(text: str | None) -> Any:
    if text and text.startswith(_MARK):
        with suppress(ValueError):
            return DECODER.decode(text.strip())
    return text


def _checked(kinds: tuple[type, ...], convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if value is not None and type(value) not in kinds:
            raise WrongShape("holds a value of another type than in the other rows")
        return None if value is None else convert(value)

    return checked


def _as_text(value: Any) -> str | None:
    return value if type(value) is str else value.written if type(value) is Number else to_json(value)
