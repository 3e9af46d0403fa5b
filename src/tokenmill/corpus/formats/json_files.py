"""JSON as an input: one row to a line, an array, objects one after another, or a table inside one object."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats import json_rows, json_types
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES, slices, text_bytes
from tokenmill.corpus.formats.column_choice import FileColumns, FileLayout, Survey
from tokenmill.corpus.formats.column_names import fold
from tokenmill.corpus.formats.inputs import Chunk, Input
from tokenmill.corpus.formats.json_rows import BadRow
from tokenmill.corpus.formats.json_tables import JsonTable, has_own_text, table_in
from tokenmill.corpus.formats.json_types import JsonObject, storable
from tokenmill.corpus.formats.json_values import ARRAY, LINES, JsonDialect, Values, shape_of, values
from tokenmill.corpus.formats.lines import next_line, whole
from tokenmill.corpus.formats.schemas import Leaf, type_of
from tokenmill.corpus.formats.text_column import with_words
from tokenmill.errors import TokenmillError

_SAMPLE_BYTES = 1 << 18
_SAMPLE_ROWS = 200
_FIRST_ITEMS = 50
_FEW_LEAVES = 500  # with more, Arrow would fill too many columns with nulls
_ONE_ROW_TO_A_LINE = ("jsonl", "ndjson", "jsonlines")


@dataclass
class _Content:
    """A file's values, of which the first have been looked at."""

    blocks: Iterator[Values]
    first: list[Values] = field(default_factory=list)  # up to two blocks, which `blocks` gives again
    bare: bool = False
    single: JsonObject | None = None  # the file's only value, if it could be a table
    table: JsonTable | None = None


def columns_of(input: Input, survey: Survey | None = None) -> FileColumns | None:
    content = _open(input, survey.row_keys if survey else frozenset(), BATCH_BYTES if survey else _SAMPLE_BYTES)
    if content.bare:
        return FileColumns(bare=True)
    if survey:
        return FileColumns(_surveyed(content.blocks, survey))
    if not content.first:
        return None
    if content.single is not None and not content.table:
        keys = tuple(storable(key) for key, value in content.single.items() if type(value) in (list, dict))
        columns = FileColumns(
            _leaves([content.single]), keys=keys if has_own_text(content.single, input.settings) else ()
        )
        return with_words(columns, input.settings, lambda: [content.single])
    blocks = list(islice(content.blocks, 2))
    sample = _objects(blocks[0].texts[:_SAMPLE_ROWS]) if blocks else []
    if blocks and not sample:
        raise _not_objects(input, blocks[0])
    complete = len(blocks) < 2 and all(len(block.texts) <= _SAMPLE_ROWS for block in blocks)
    columns = FileColumns(_leaves(sample), complete=complete)
    if content.table:
        columns.keys, columns.leaves_as_row = (
            tuple(map(storable, content.table.keys)),
            _leaves([_start_of(content.single)]),
        )
    return with_words(columns, input.settings, lambda: sample)


def dialect_of(input: Input) -> JsonDialect | None:
    """None unless the file has several rows, one to a line, so that it can be cut."""
    if (shape := shape_of(input)) != LINES:
        return None
    first = list(islice((found for found in values(whole(input), shape, _SAMPLE_BYTES) if len(found.texts)), 2))
    return JsonDialect(shape, _are_strings(first[0])) if sum(len(found.texts) for found in first) > 1 else None


def next_row(input: Input, previous: int, offset: int) -> int:
    return next_line(input, offset)


def chunks(input: Input, layout: FileLayout) -> Iterator[Chunk]:
    content = _open(input, layout.row_keys, BATCH_BYTES)
    content.first, content.single = [], None
    for found in content.blocks:
        if content.bare:
            found = Values(pc.binary_join_element_wise('{"text":', found.texts, "}", ""), found.lines)
        yield Chunk(input, json_rows.parse_strings if content.bare else json_rows.parse, found, text_bytes(found.texts))


def _open(input: Input, row_keys: frozenset[str], size: int) -> _Content:
    shape = input.dialect.shape if input.dialect else shape_of(input)
    blocks = (found for found in values(input, shape, size) if len(found.texts))
    first = list(islice(blocks, 1))
    if not first:
        return _Content(blocks)
    if input.dialect:
        return _Content(chain(first, blocks), first, input.dialect.bare)
    first += islice(blocks, int(len(first[0].texts) == 1))
    content = _Content(chain(first, blocks), first, _are_strings(first[0]))
    if len(first) == len(first[0].texts) == 1 and shape != ARRAY and input.format.suffix not in _ONE_ROW_TO_A_LINE:
        # A byte that is not UTF-8 is carried along, so that it spoils only its own row.
        text = first[0].texts[0].as_buffer().to_pybytes().decode(errors="surrogateescape")
        if (single := _object_in(text)) is None:
            single = _object_in(text := json_rows.without_laxities(text))
        content.single = single
        table = table_in(content.single, input.settings) if content.single else None
        if table and row_keys.isdisjoint(table.keys):
            content.table, content.blocks = table, _in_blocks(table.rows(text), int(first[0].lines[0]), size)
    return content


def _object_in(text: str) -> JsonObject | None:
    with suppress(ValueError, RecursionError):
        if type(value := json.loads(text, strict=False)) is dict:
            return value
    return None


def _in_blocks(rows: list[str], line: int, size: int) -> Iterator[Values]:
    texts = pa.array([row.encode(errors="surrogateescape") for row in rows], pa.binary()).view(pa.string())
    rows.clear()
    for block in slices(pa.record_batch({"row": texts}), size):
        yield Values(block.column(0), np.full(len(block), line))


def _are_strings(found: Values) -> bool:
    if found.texts[0].as_buffer()[0] == ord("{"):
        return False
    sample = found.texts[:_SAMPLE_ROWS].view(pa.binary()).to_pylist()
    strings = [text for text in sample if text.startswith(b'"') and text.rstrip().endswith(b'"')]
    return bool(strings) and not any(text.startswith((b"{", b"[")) for text in sample) and bool(_decoded(strings))


def _decoded(contents: list[bytes]) -> list[Any]:
    rows = []
    for content in contents:
        with suppress(BadRow):
            rows += json_rows.decode(content)[0]
    return rows


def _objects(texts: pa.Array) -> list[JsonObject]:
    """The rows that can be parsed. The others are reported when the file is read."""
    return [row for row in _decoded(texts.view(pa.binary()).to_pylist()) if type(row) is dict]


def _start_of(value: Any) -> Any:
    """The value with only the first items of its lists and objects."""
    if type(value) is dict:
        return {key: _start_of(item) for key, item in islice(value.items(), _FIRST_ITEMS)}
    return list(map(_start_of, value[:_FIRST_ITEMS])) if type(value) is list else value


def _leaves(rows: list[Any]) -> dict[Leaf, None]:
    found: dict[Leaf, None] = {}
    if rows:
        json_types.add_leaves(rows, (), found)
    return found


def _surveyed(blocks: Iterator[Values], survey: Survey) -> dict[Leaf, None]:
    """Arrow checks that rows show nothing new, and Python looks only at the rows that do."""
    known: dict[Leaf, None] = {}  # of all columns, so that Arrow can tell a new field inside a surveyed one
    surveyed: dict[Leaf, None] = {}
    schema, other_fields = None, "error"
    for found in blocks:
        if schema is not None and json_rows.read_exactly(found.texts, schema, other_fields) is not None:
            continue
        for _, texts in json_rows.parts_of(found.texts):
            if schema is not None and json_rows.read_exactly(texts, schema, other_fields) is not None:
                continue
            if not (rows := _objects(texts)):
                continue
            json_types.add_leaves(
                [{k: v for k, v in row.items() if _is_asked(k, survey)} for row in rows], (), surveyed
            )
            names = {fold(str(path[0])) for path, _ in surveyed}
            is_flat = all(len(path) == 1 and not pa.types.is_nested(kind) for path, kind in surveyed)
            if is_flat and not survey.all_columns and survey.typed <= names:
                known, other_fields = dict(surveyed), "ignore"
            else:
                json_types.add_leaves(rows, (), known)
                other_fields = "error"
            schema = pa.schema(json_types.json_type(type_of(known))) if 0 < len(known) < _FEW_LEAVES else None
    return surveyed


def _is_asked(key: str, survey: Survey) -> bool:
    return survey.all_columns or survey.needs_type(key)


def _not_objects(input: Input, found: Values) -> TokenmillError:
    try:
        row = json_rows.decode(found.texts[0].as_buffer().to_pybytes())[0][0]
    except BadRow as error:
        problem = str(error)
    else:
        problem = "it is not a JSON object"
        if type(row) is list:
            return TokenmillError(
                f"{input.name}, line {found.lines[0]}: its rows are lists, which do not name their columns. "
                'Write each row as an object; in pandas, with orient="records".'
            )
    return TokenmillError(
        f"{input.name}, line {found.lines[0]}: {problem}, and no row near it is a readable JSON object. "
        "If the file is not what its name says, pass --format."
    )
