"""JSON Lines and JSON arrays as inputs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import TokenmillError
from tokenmill.formats import json_rows, json_types
from tokenmill.formats.columns import ColumnChoice, choose, fold, top_name, wanted_names
from tokenmill.formats.conditions import named_columns
from tokenmill.formats.inputs import Chunk, Input, Layout
from tokenmill.formats.json_values import LINES, Values, shape_of, unwrapped, values
from tokenmill.formats.lines import next_line, whole
from tokenmill.formats.schemas import leaves, widest
from tokenmill.formats.sql import QueryError, literal, query
from tokenmill.formats.strings import text_bytes

_SAMPLE_BYTES = 1 << 18
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Dialect:
    shape: str
    wrapper: str | None = None  # the file is one object, and its rows are in the list under this key
    bare: bool = False  # the rows are strings, not objects


def layout_of(input: Input) -> Layout | None:
    dialect = Dialect(shape_of(input))
    first = list(islice((found for found in _values(whole(input), dialect, _SAMPLE_BYTES) if len(found.texts)), 2))
    if not first:
        return None
    sample = _parsed(first[0].texts)
    if len(first) == len(first[0].texts) == len(sample) == 1 and (wrapper := _wrapper(sample[0], input)):
        dialect, sample = replace(dialect, wrapper=wrapper), sample[0][wrapper][:_SAMPLE_ROWS]
    if sample and all(isinstance(row, str | None) for row in sample):
        return _layout(input, replace(dialect, bare=True), [{"text": ""}], column=[])
    sample = [row for row in sample if isinstance(row, dict)]
    if not sample:
        raise _not_json(input, first[0])
    try:
        return _layout(input, dialect, sample)
    except TokenmillError:
        return _layout(input, dialect, sample + _later_rows(input, dialect))


def chunks(input: Input, layout: Layout) -> Iterator[Chunk]:
    for found in _values(input, layout.dialect):
        if len(found.texts):
            yield Chunk(input, layout, json_rows.parse, found, text_bytes(found.texts))


def next_row(input: Input, layout: Layout, previous: int, offset: int) -> int | None:
    return next_line(input, offset) if layout.dialect.shape == LINES and not layout.dialect.wrapper else None


def survey(input: Input, layout: Layout) -> pa.Schema:
    """The types of the columns that are kept or tested, from all the input's rows."""
    names = layout.choice.typed
    schemas = []
    for found in _values(input, layout.dialect):
        try:
            structures = _structures(found.texts, names) if json_rows.all_utf8(found.texts) else None
        except QueryError:
            structures = None
        for structure in structures or _structures(json_rows.sound_rows(found)[0], names):
            schemas.append(pa.schema(zip(names, map(_surveyed_type, structure), strict=True)))
    return widest(schemas)


def with_types(input: Input, layout: Layout, surveyed: pa.Schema) -> Layout:
    types = {field.name: field.type for field in (*layout.schema, *surveyed)}
    return replace(layout, schema=_needed(pa.struct(types), layout.choice, input.name))


def _structures(texts: pa.Array, names: list[str]) -> list[tuple[Any, ...]]:
    pointers = ", ".join(literal("/" + name.replace("~", "~0").replace("/", "~1")) for name in names)
    structures = [
        # Whole numbers beyond 64 bits with a sign become text. Very deep values are not walked.
        f"""CASE WHEN regexp_full_match({field}, '-?[0-9]{{19,}}') AND TRY_CAST({field}::VARCHAR AS BIGINT) IS NULL
            THEN '"VARCHAR"' ELSE json_structure({field})::VARCHAR END"""
        for field in (f"fields[{position + 1}]" for position in range(len(names)))
    ]
    found = query(
        f"SELECT {', '.join(f'{sql} AS c{position}' for position, sql in enumerate(structures))} "
        f"FROM (SELECT json_extract(value, [{pointers}]) AS fields FROM batch)",
        pa.table({"value": texts}),
    )
    return [
        tuple(row.values()) for row in found.group_by(found.column_names, use_threads=False).aggregate([]).to_pylist()
    ]


def _surveyed_type(structure: str | None) -> pa.DataType:
    try:
        return json_types.from_structure(json.loads(structure or '"NULL"'), depth=1)
    except RecursionError:
        return json_types.TOO_DEEP


def _values(input: Input, dialect: Dialect, *size: int) -> Iterator[Values]:
    for found in values(input, dialect.shape, *size):
        if dialect.wrapper and len(found.texts):
            found = unwrapped(found, dialect.wrapper, input.name)
        if dialect.bare:
            found = Values(pc.binary_join_element_wise('{"text":', found.texts, "}", ""), found.lines)
        yield found


def _parsed(texts: pa.Array) -> list[Any]:
    rows = []
    for text in texts[:_SAMPLE_ROWS].view(pa.binary()).to_pylist():
        with suppress(ValueError, RecursionError):
            rows.append(json.loads(text.decode(errors="replace"), strict=False))
    return rows


def _wrapper(value: Any, input: Input) -> str | None:
    """The key of the rows in a file like {"version": 1, "data": [{"text": ...}, ...]}."""
    wanted = wanted_names(input.settings)
    if not isinstance(value, dict) or wanted & set(map(fold, value)):
        return None
    tables = [key for key, rows in value.items() if rows and isinstance(rows, list) and isinstance(rows[0], dict)]
    is_row = input.name.lower().endswith("jsonl")
    return tables[0] if len(tables) == 1 and not is_row else None


def _later_rows(input: Input, dialect: Dialect) -> list[dict[str, Any]]:
    """For each name in the settings, some rows that have a value for it: a key may first appear late in a file."""
    settings = input.settings
    specs = [*(settings.column or ["text"]), *settings.keep, *(named_columns(settings.where) if settings.where else ())]
    names = {name for spec in specs for name in (top_name(spec), spec.replace("[]", "").rpartition(".")[2])}
    rows = []
    for found in _values(whole(input), dialect):
        for name in sorted(names):
            texts = found.texts.view(pa.binary())
            having = texts.filter(pc.match_substring_regex(texts, rf'"\Q{name}\E"\s*:\s*[^n\s]'))
            if len(having):
                names.remove(name)
                rows += [row for row in _parsed(having.view(pa.string())) if isinstance(row, dict)]
        if not names:
            break
    return rows


def _layout(input: Input, dialect: Dialect, sample: list[Any], **overruled: Any) -> Layout:
    kind = json_types.type_of(sample)
    choice = choose(pa.schema(kind), input.settings.model_copy(update=overruled), input.name)
    return Layout(_needed(kind, choice, input.name), choice, dialect)


def _needed(kind: pa.DataType, choice: ColumnChoice, name: str) -> pa.Schema:
    kind = json_types.only(kind, choice.paths)
    for path, leaf in leaves(kind):
        if leaf == json_types.TOO_DEEP:
            raise TokenmillError(
                f'Column "{path[0]}" of {name} is nested over {json_types.MAX_NESTING} levels deep, the limit. '
                "Flatten it, or leave it out."
            )
    for path in choice.texts:
        kind = json_types.with_text_at(kind, path)
    return pa.schema(kind)


def _not_json(input: Input, found: Values) -> TokenmillError:
    problem = json_rows.sound_rows(Values(found.texts[:1], found.lines[:1]))[1].get(0)
    if problem is None:
        problem = f"it is nested too deeply (the limit is {json_types.MAX_NESTING} levels)"
    return TokenmillError(
        f"{input.name}, line {found.lines[0]}: {problem}, and no row near it is a readable JSON object. "
        "If the file is not what its name says, pass --format."
    )
