"""From the columns as a file stores them to the columns that the source has: its texts, types and examples."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats import json_types
from tokenmill.corpus.formats.arrow_strings import as_mask
from tokenmill.corpus.formats.column_choice import ColumnChoice, FileLayout
from tokenmill.corpus.formats.inputs import Parsed
from tokenmill.corpus.formats.json_types import WrongShape
from tokenmill.corpus.formats.schemas import (
    FieldPath,
    holds_json,
    is_list,
    is_text,
    loadable_type,
    names_in,
    plain,
    spell,
)
from tokenmill.corpus.sql.statements import query
from tokenmill.errors import TokenmillError


class Picked(NamedTuple):
    texts: pa.Array | None  # None for examples, and before a query
    kept: dict[str, pa.Array]
    examples: dict[str, list[Any]]  # by role


def parse_table(rows: pa.Table, layout: FileLayout, name: str, cells: bool = False) -> Parsed:
    """`rows` has all the chosen columns. With `cells` they are CSV's strings, in which an empty number is null."""
    choice = layout.choice
    typed = {}
    for field in layout.schema:
        with _naming((field.name,), name):
            typed[field.name] = (from_cells if cells else conform)(whole_array(rows[field.name]), field.type)
    parts = []
    for path in choice.texts:
        with _naming(path, name):
            parts.append(texts_at(whole_array(rows[str(path[0])]), names_in(path)[1:], not choice.guessed))
    examples = {
        role: [json_types.value_at(value, path[1:]) for value in python_values(rows[str(path[0])])]
        for role, path in choice.examples
        if role != "label"
    }
    return Parsed(join_texts(parts), pa.table(typed), examples)


def parse_bare(texts: pa.Array, layout: FileLayout) -> Parsed:
    """For a file that has texts and no columns. They are its documents, and its column `text`."""
    nulls = pa.nulls(len(texts), pa.string())
    typed = {field.name: conform(texts if field.name == "text" else nulls, field.type) for field in layout.schema}
    examples = {role: [None] * len(texts) for role, _ in layout.choice.examples if role != "label"}
    return Parsed(texts if layout.choice.texts else None, pa.table(typed), examples)


def pick(rows: pa.Table, choice: ColumnChoice, name: str) -> Picked:
    """The chosen columns of a table whose types are settled, such as a query's result."""
    typed = dict.fromkeys(str(path[0]) for path in choice.typed_paths)
    schema = pa.schema({column: plain(rows.schema.field(column).type) for column in typed})
    return finish(parse_table(rows, FileLayout(choice, schema), name), choice)


def finish(parsed: Parsed, choice: ColumnChoice) -> Picked:
    kept = {title: loadable(_field(parsed.table, path)) for title, path in choice.kept}
    if not choice.examples:
        return Picked(parsed.texts, kept, {})
    others = {role: _field(parsed.table, path) for role, path in choice.examples if role == "label"}
    others |= {} if parsed.texts is None else {"text": parsed.texts}
    examples = {role: python_values(values) for role, values in others.items()}
    return Picked(None, kept, parsed.examples | examples)


def texts_at(values: pa.Array, names: Sequence[str], join_lists: bool) -> pa.Array:
    """`json_types.text_at`, for a whole column at once."""
    kind = values.type
    if kind == pa.string() and not names:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    if holds_json(kind) or pa.types.is_map(kind):
        return pa.array([json_types.text_at(value, names, join_lists) for value in python_values(values)], pa.string())
    if is_list(kind) and join_lists:
        return _join_items(texts_at(values.flatten(), names, join_lists), _list_offsets(values))
    if pa.types.is_struct(kind) and names:
        if kind.get_field_index(names[0]) < 0:
            return pa.nulls(len(values), pa.string())
        return texts_at(pc.struct_field(values, [names[0]]), names[1:], join_lists)
    if pa.types.is_nested(kind):
        raise WrongShape("holds a list or an object, not text")
    if names:
        raise WrongShape(f'has a single value where an object with "{names[0]}" should be')
    if is_text(kind) or pa.types.is_integer(kind):
        return conform(values, pa.string())
    return whole_array(query("SELECT CAST(value AS VARCHAR) FROM batch", pa.table({"value": values}))[0])


def join_texts(parts: Sequence[pa.Array]) -> pa.Array | None:
    """Several columns as one text, one to a line. A null or empty part is left out."""
    if len(parts) < 2:
        return parts[0] if parts else None
    rows = len(parts[0])
    by_row = pa.concat_arrays(parts).take(np.arange(len(parts) * rows).reshape(len(parts), rows).T.ravel())
    return _join_items(by_row, np.arange(rows + 1) * len(parts)).fill_null("")


def _join_items(texts: pa.Array, offsets: np.ndarray) -> pa.Array:
    """The texts between neighbouring offsets as one. Null where none of them has any text."""
    filled = pc.greater(pc.binary_length(texts), 0).fill_null(False)
    offsets = np.concatenate(([0], np.cumsum(filled.to_numpy(zero_copy_only=False))))[offsets]
    lists = pa.ListArray.from_arrays(offsets, texts.filter(filled), mask=as_mask(np.diff(offsets) == 0))
    return pc.binary_join(lists, "\n")


def loadable(values: pa.Array) -> pa.Array:
    """The values in a type that `datasets.load_from_disk` opens: a map as a list of entries, a UUID as text."""
    return conform(values, loadable_type(plain(values.type)))


def conform(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values in a wider type. A field that they lack is null, and a nested value in a column of text is JSON."""
    own = values.type
    if own == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_dictionary(own):
        return conform(values.dictionary, kind).take(values.indices)
    if pa.types.is_run_end_encoded(own):
        return conform(pc.run_end_decode(values), kind)
    if isinstance(own, pa.JsonType) or (pa.types.is_nested(own) and kind in (json_types.MARKED, pa.json_())):
        converted = map(json_types.converter(kind), python_values(values))
        return conform(pa.array(converted, json_types.json_type(kind)), kind)
    if pa.types.is_struct(own) and pa.types.is_struct(kind):
        fields = dict(zip(own.names, values.flatten(), strict=True))
        columns = [conform(fields.get(field.name, pa.nulls(len(values))), field.type) for field in kind]
        return pa.StructArray.from_arrays(columns, fields=list(kind), mask=values.is_null())
    if pa.types.is_map(own) and is_list(kind):
        return conform(values.cast(pa.list_(pa.struct({"key": own.key_type, "value": own.item_type}))), kind)
    if is_list(own) and is_list(kind):
        items = conform(values.flatten(), kind.value_type)
        return pa.ListArray.from_arrays(_list_offsets(values), items, mask=values.is_null()).cast(kind)
    if kind == pa.string() and (pa.types.is_nested(own) or pa.types.is_interval(own) or isinstance(own, pa.UuidType)):
        return pa.array(map(json_types.converter(kind), python_values(values)), kind)
    return conform(values.storage, kind) if isinstance(own, pa.BaseExtensionType) else values.cast(kind)


def from_cells(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Text from CSV or from a folder's name as the type that its column has."""
    if kind == pa.string():
        return cells
    filled = pc.if_else(as_mask(np.diff(offsets_of(cells)) > 0), cells, pa.nulls(len(cells), pa.string()))
    return conform(filled, kind)


def python_values(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    """The values as `json.loads` would give them, without the null fields that Arrow adds to make records alike."""
    kind = plain(values.type)
    if pa.types.is_integer(kind):
        return list(values.to_pylist())
    return [_as_parsed(value, kind) for value in values.to_pylist()]


def _as_parsed(value: Any, kind: pa.DataType) -> Any:
    if value is None or value != value:
        return None
    if isinstance(value, str) and not isinstance(kind, pa.JsonType):
        return json_types.unmarked(value)
    if isinstance(kind, pa.JsonType):
        try:
            return json_types.DECODER.decode(value)
        except ValueError:
            return value
    if isinstance(kind, pa.StructType):
        # A turn that calls a tool has a null content, which chat templates expect to find.
        stays = "content" if "role" in value else None
        present = (field for field in kind if value[field.name] is not None or field.name == stays)
        return {field.name: _as_parsed(value[field.name], field.type) for field in present}
    if isinstance(kind, pa.MapType):
        return {str(key): _as_parsed(item, kind.item_type) for key, item in value}
    if is_list(kind):
        return [_as_parsed(item, kind.value_type) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, uuid.UUID) else value


def whole_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _field(rows: pa.Table, path: FieldPath) -> pa.Array:
    values = whole_array(rows[str(path[0])])
    return pc.struct_field(values, list(path[1:])) if len(path) > 1 else values


def _list_offsets(lists: pa.Array) -> np.ndarray:
    """Where each list starts in `lists.flatten()`."""
    return np.concatenate(([0], np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())))


@contextmanager
def _naming(path: FieldPath, file: str) -> Iterator[None]:
    try:
        yield
    except (WrongShape, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        problem = str(error) if isinstance(error, WrongShape) else f"does not fit the source's other files ({error})"
        raise TokenmillError(
            f'Column "{spell(path)}" of {file} {problem}. Give it one type in all files, or leave this file out.'
        ) from None
