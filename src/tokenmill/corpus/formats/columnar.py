"""Parquet and Arrow files as inputs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.corpus.formats import json_types, parquet
from tokenmill.corpus.formats.arrays import conform, parse_table, python_values
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES, invalid_rows
from tokenmill.corpus.formats.column_choice import FileColumns, FileLayout, Survey
from tokenmill.corpus.formats.column_names import own_names
from tokenmill.corpus.formats.inputs import (
    MAX_DOCUMENT_BYTES,
    Chunk,
    Input,
    Parsed,
    Unread,
    explain_damage,
    join_parsed,
    too_large,
)
from tokenmill.corpus.formats.json_types import JsonObject
from tokenmill.corpus.formats.schemas import FieldPath, holds_json, is_text, leaves_of, plain
from tokenmill.corpus.formats.text_column import with_words

_SAMPLE_ROWS = 200
_COPIES_OF_A_PAGE = 4


def columns_of(input: Input, survey: Survey | None = None) -> FileColumns | None:
    """The file declares its types, except inside columns of JSON text, whose rows must be looked at."""
    with _opened(input) as file:
        schema = file.schema_arrow if input.kind == "parquet" else file.schema
        if not schema.names or (input.kind == "parquet" and not file.metadata.num_rows):
            return None
        in_json = [field.name for field in schema if holds_json(field.type)]
        leaves = dict.fromkeys(leaf for leaf in leaves_of(schema) if leaf[0][0] not in in_json)
        nulls = parquet.null_texts(file) if input.kind == "parquet" else ()
        leaves = {(path, pa.null() if path in nulls else kind): None for path, kind in leaves}
        names = [name for name in in_json if survey is None or survey.all_columns or survey.needs_type(name)]
        batches = _batches(file, input, [(name,) for name in names]) if names else iter(())
        for batch in batches if survey else (batch[:_SAMPLE_ROWS] for batch in islice(batches, 1)):
            input.observer.advanced(batch.nbytes)
            for name in names:
                json_types.add_leaves(python_values(batch[name]), (name,), leaves)
        columns = FileColumns(leaves, schema, complete=not in_json)
        return columns if survey else with_words(columns, input.settings, partial(_first_texts, file, input, columns))


def _first_texts(file: Any, input: Input, columns: FileColumns) -> list[JsonObject]:
    paths = [path for path, kind in columns.leaves if kind == pa.string()]
    if (
        input.kind == "parquet"
        and parquet.page_over(MAX_DOCUMENT_BYTES, file, [0], parquet.leaf_columns(file, paths)) == 0
    ):
        return []
    for batch in islice(_batches(file, input, paths), 1) if paths else ():
        if not invalid_rows(batch := batch[:_SAMPLE_ROWS]):  # or else reading reports them
            return [{name: value} for name in batch.schema.names for value in python_values(batch[name])]
    return []


def own_paths(schema: pa.Schema, paths: Sequence[FieldPath], name: str) -> list[FieldPath]:
    """Those of the source's fields whose columns the file has, as it spells them."""
    own = own_names(schema.names, [str(path[0]) for path in paths], name)
    return [(own[path[0]], *path[1:]) for path in paths if path[0] in own]


def chunks(input: Input, layout: FileLayout) -> Iterator[Chunk]:
    with _opened(input) as file:
        schema = file.schema_arrow if input.kind == "parquet" else file.schema
        own = own_names(schema.names, layout.choice.columns, input.name)
        # If the file has none of the columns, its rows must still be counted.
        paths = own_paths(schema, layout.choice.paths, input.name) or [(name,) for name in schema.names[:1]]
        for batch in _batches(file, input, paths) if paths else ():
            _check_sizes(batch, input, layout)
            rows, malformed = _sort_out(_normalized(batch, own, layout), input)
            input.lines += len(batch)
            input.observer.advanced(batch.nbytes)
            yield Chunk(input, _join, rows, batch.nbytes, len(rows), malformed)


def rows_before(input: Input) -> int:
    with _opened(input) as file:
        return sum(file.metadata.row_group(index).num_rows for index in range(input.start))


def _join(chunks: Sequence[Chunk], layout: FileLayout) -> Parsed:
    parts = []
    for _, members in groupby(chunks, lambda chunk: chunk.content.schema):
        alike = list(members)
        parts.append(parse_table(pa.Table.from_batches([c.content for c in alike]), layout, alike[0].input.name))
    return join_parsed(parts)


@contextmanager
def _opened(input: Input) -> Iterator[Any]:
    with explain_damage(input.name), pa.OSFile(str(input.path)) if input.path else input.open() as source:
        if input.kind == "parquet":
            yield parquet.open_parquet(source)
        else:
            open_arrow = pa.ipc.open_file if input.head.startswith(b"ARROW1") else pa.ipc.open_stream
            yield open_arrow(source, options=pa.ipc.IpcReadOptions(use_threads=False))


def _batches(file: Any, input: Input, paths: Sequence[FieldPath]) -> Iterator[pa.RecordBatch]:
    if input.kind == "parquet":
        groups = range(file.num_row_groups)[input.start : input.end]
        columns = parquet.leaf_columns(file, paths)
        _check_pages(file, input, groups, columns)
        yield from parquet.batches(file, groups, columns)
        return
    is_stream = isinstance(file, pa.RecordBatchReader)
    for stored in file if is_stream else map(file.get_batch, range(file.num_record_batches)):
        batch = stored.select(list(dict.fromkeys(file.schema.names.index(path[0]) for path in paths)))
        batch.validate()
        step = max(1, len(batch) * BATCH_BYTES // (batch.nbytes + 1))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step)


def _check_pages(file: Any, input: Input, groups: range, columns: Sequence[int]) -> None:
    """Only unpacking a page shows whether a document in it is over the limit, and that takes several times its size."""
    most = max(MAX_DOCUMENT_BYTES, (input.memory or sys.maxsize) // _COPIES_OF_A_PAGE)
    if (group := parquet.page_over(most, file, groups, columns)) is not None:
        raise too_large(
            f"A page of {input.name}, in row group {group},",
            "Split its long documents. If it holds many shorter ones, raise --memory, or write the file with a smaller "
            "write_batch_size.",
        )


def _check_sizes(batch: pa.RecordBatch, input: Input, layout: FileLayout) -> None:
    """Before the texts are copied."""
    if batch.nbytes > MAX_DOCUMENT_BYTES and (name := layout.choice.plain_text) and not input.settings.max_characters:
        for column in (batch[own] for own in own_names(batch.schema.names, [name], input.name).values()):
            if column.type in (pa.string(), pa.large_string()):
                sizes = np.diff(offsets_of(column))
                if sizes.max() > MAX_DOCUMENT_BYTES:
                    row = (rows_before(input) if input.start else 0) + input.lines + int(sizes.argmax())
                    raise too_large(f"{input.name}, row {row} (counted from 0)", "Split it, or set --max-characters.")


def _normalized(batch: pa.RecordBatch, own: dict[str, str], layout: FileLayout) -> pa.RecordBatch:
    """The source's columns. Text of any storage type becomes `string`, so far unchecked."""
    columns = {}
    for name in layout.choice.columns:
        column = batch.column(own[name]) if name in own else pa.nulls(len(batch))
        column = conform(column, plain(column.type))
        is_document = (name,) in layout.choice.texts and is_text(column.type)
        columns[name] = column.view(pa.string()) if is_document else column
    return pa.record_batch(columns)


def _sort_out(batch: pa.RecordBatch, input: Input) -> tuple[pa.RecordBatch, list[Unread]]:
    """The rows whose text is valid, and the others."""
    invalid = invalid_rows(batch)
    malformed = []
    for row in invalid:
        texts = [column[row].as_buffer() for column in batch.columns if column.type == pa.string()]
        content = b"\t".join(text or b"" for text in texts)
        malformed.append(Unread(row, input.lines + row + 1, "it is not valid UTF-8", content))
    return batch.take(np.delete(np.arange(len(batch)), invalid)) if invalid else batch, malformed
