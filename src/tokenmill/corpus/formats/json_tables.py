"""A JSON file that is a single object may hold a whole table:

    {"version": 1, "data": [{"text": "a"}, {"text": "b"}]}      rows under a key, and pandas' orient="table"
    {"id": [1, 2], "text": ["a", "b"]}                          a list for each column
    {"text": {"0": "a", "1": "b"}}                              orient="columns", the default of pandas
    {"0": {"text": "a"}, "1": {"text": "b"}}                    orient="index"
    {"columns": ["text"], "data": [["a"], ["b"]]}               orient="split"

The rows are cut out of the file's own text, so that every value stays as it was written.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tokenmill.corpus.formats.column_names import describes, fold, text_specs, wanted_names
from tokenmill.corpus.formats.json_types import JsonObject
from tokenmill.settings import SelectSettings

# Keys under which programs put the rows, and keys that they put beside those.
_ROW_LISTS = {"data", "rows", "records", "items", "results", "examples", "documents", "docs", "instances", "entries"}
_ENVELOPE = {"version", "name", "description", "status", "message", "count", "total", "next", "previous", "cursor"}
_GAP = re.compile(r"[\s,:]*")
_SKIPPER = json.JSONDecoder(strict=False)
_MOST_DEPTH = 3


class JsonTable(NamedTuple):
    keys: tuple[str, ...]  # the top-level keys that hold it
    rows: Callable[[str], list[str]]  # from the object's text to the text of each row


def table_in(value: JsonObject, settings: SelectSettings) -> JsonTable | None:
    """None if the object is one row."""
    if not value or any("[]" in spec and fold(spec.partition("[]")[0]) in map(fold, value) for spec in settings.column):
        return None
    return _split(value) or _column_lists(value, settings) or _labelled(value, settings) or _under_key(value, settings)


def has_own_text(value: JsonObject, settings: SelectSettings) -> bool:
    """Whether the object itself has the text, or something that could be it."""
    if not wanted_names(settings).isdisjoint(map(fold, value)):
        return True
    return not text_specs(settings) and any(
        type(item) is str and not describes(key) and fold(key) not in _ENVELOPE for key, item in value.items()
    )


def _split(value: JsonObject) -> JsonTable | None:
    names, rows = value.get("columns"), value.get("data")
    if type(names) is not list or type(rows) is not list or not value.keys() <= {"columns", "index", "data"}:
        return None
    if not all(type(row) is list and len(row) == len(names) for row in rows):
        return None
    return JsonTable(("data",), lambda text: _objects(map(str, names), map(_items, _items(_members(text)["data"]))))


def _column_lists(value: JsonObject, settings: SelectSettings) -> JsonTable | None:
    if not all(type(column) is list for column in value.values()) or len(set(map(len, value.values()))) > 1:
        return None
    records = [key for key, column in value.items() if column and type(column[0]) is dict]
    if len(records) == len(value) or (not _ROW_LISTS.isdisjoint(records) and not has_own_text(value, settings)):
        return None
    return JsonTable(
        tuple(value), lambda text: _objects(value, zip(*map(_items, _members(text).values()), strict=True))
    )


def _labelled(value: JsonObject, settings: SelectSettings) -> JsonTable | None:
    """Objects in an object, where the outer or the inner keys are the labels of the rows."""
    if not all(type(inner) is dict for inner in value.values()):
        return None
    wanted, first = wanted_names(settings), next(iter(value.values()))
    is_outside = not wanted.isdisjoint(map(fold, value))
    if not is_outside and (
        all(map(_is_number, value))
        or (len(value) > 1 and 2 * sum(not wanted.isdisjoint(map(fold, row)) for row in value.values()) > len(value))
    ):
        return JsonTable(tuple(value)[:1], lambda text: list(_members(text).values()))
    if not all(inner.keys() == first.keys() for inner in value.values()):
        return None
    named = {fold(spec) for spec in settings.column or ["text"]} if not settings.query else set()
    if all(map(_is_number, first)) or (len(value) > 1 and not named.isdisjoint(map(fold, value))):

        def rows(text: str) -> list[str]:
            columns = list(map(_members, _members(text).values()))
            return _objects(value, ([column[label] for column in columns] for label in columns[0]))

        return JsonTable(tuple(value), rows)
    return None


def _under_key(value: JsonObject, settings: SelectSettings, depth: int = 1) -> JsonTable | None:
    wanted = wanted_names(settings)
    if not wanted.isdisjoint(map(fold, value)):
        return None
    lists = {key: rows for key, rows in value.items() if type(rows) is list and rows and type(rows[0]) is dict}
    keys = [key for key, rows in lists.items() if any(type(row) is dict and wanted & {*map(fold, row)} for row in rows)]
    keys = keys or list(lists)
    if has_own_text(value, settings):  # an article with a list of links is no table of links
        keys = [key for key in keys if key in _ROW_LISTS and any(has_own_text(row, settings) for row in lists[key][:1])]
    elif not keys and len(empty := [key for key in value if fold(key) not in _ENVELOPE]) == 1 and value[empty[0]] == []:
        keys = empty
    if len(keys) == 1:
        return JsonTable((keys[0],), lambda text: _items(_members(text)[keys[0]]))
    if lists or depth == _MOST_DEPTH or has_own_text(value, settings):
        return None
    objects = {key: item for key, item in value.items() if type(item) is dict}
    inner = [(key, table) for key, item in objects.items() if (table := _under_key(item, settings, depth + 1))]
    if len(inner) != 1 or any(has_own_text(item, settings) for item in objects.values()):
        return None
    ((key, table),) = inner
    return JsonTable((key,), lambda text: table.rows(_members(text)[key]))


def _is_number(key: str) -> bool:
    return key.removeprefix("-").isdigit()


def _items(text: str) -> list[str]:
    """The text of each item of a valid array. For an object, keys and values by turns."""
    items = []
    position = 1
    while text[position := _GAP.match(text, position).end()] not in "]}":  # type: ignore[union-attr]
        start, position = position, _SKIPPER.raw_decode(text, position)[1]
        items.append(text[start:position])
    return items


def _members(text: str) -> dict[str, str]:
    items = _items(text)
    return dict(zip(map(_SKIPPER.decode, items[::2]), items[1::2], strict=True))


def _objects(names: Iterable[str], rows: Iterable[Iterable[str]]) -> list[str]:
    keys = [json.dumps(name) + ":" for name in names]
    return ["{" + ",".join(map(str.__add__, keys, row)) + "}" for row in rows]
