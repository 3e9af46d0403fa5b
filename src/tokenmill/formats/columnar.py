"""Parquet and Arrow files as inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.formats import parquet
from tokenmill.formats.columns import choose_typed
from tokenmill.formats.inputs import Chunk, Input, Layout, explain_damage, join_tables
from tokenmill.formats.schemas import is_text, plain
from tokenmill.formats.strings import BATCH_BYTES, invalid_rows


def layout_of(input: Input) -> Layout | None:
    with _opened(input) as file:
        schema = file.schema_arrow if input.kind == "parquet" else file.schema
    if not schema.names:
        return None
    choice = choose_typed(schema, input.settings, input.name)
    return Layout(pa.schema([schema.field(name) for name in choice.columns]), choice)


def chunks(input: Input, layout: Layout) -> Iterator[Chunk]:
    with _opened(input) as file:
        read = _parquet_batches if input.kind == "parquet" else _arrow_batches
        for batch in read(file, input, layout):
            rows = _without_invalid_text(_normalized(batch, layout), input)
            input.lines += len(batch)
            input.observer.advanced(batch.nbytes)
            yield Chunk(input, layout, join_tables, pa.Table.from_batches([rows]), batch.nbytes)


def rows_before(input: Input) -> int:
    with _opened(input) as file:
        return sum(file.metadata.row_group(index).num_rows for index in range(input.start))


@contextmanager
def _opened(input: Input) -> Iterator[Any]:
    with explain_damage(input.name), pa.OSFile(str(input.path)) if input.path else input.open() as source:
        if input.kind == "parquet":
            yield parquet.open_parquet(source)
        else:
            open_arrow = pa.ipc.open_file if input.head.startswith(b"ARROW1") else pa.ipc.open_stream
            yield open_arrow(source, options=pa.ipc.IpcReadOptions(use_threads=False))


def _parquet_batches(file: Any, input: Input, layout: Layout) -> Iterator[pa.RecordBatch]:
    groups = range(file.num_row_groups)[input.start : input.end]
    return parquet.batches(file, groups, parquet.leaf_columns(file, layout.choice.paths))


def _arrow_batches(file: Any, input: Input, layout: Layout) -> Iterator[pa.RecordBatch]:
    is_stream = isinstance(file, pa.RecordBatchReader)
    for stored in file if is_stream else map(file.get_batch, range(file.num_record_batches)):
        batch = stored.select(layout.schema.names)
        batch.validate()
        step = max(1, len(batch) * BATCH_BYTES // (batch.nbytes + 1))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step)


def _normalized(batch: pa.RecordBatch, layout: Layout) -> pa.RecordBatch:
    """Text of any storage type becomes `string`, so far unchecked."""
    columns = {}
    for name in layout.schema.names:
        column = batch.column(name)
        column = column.cast(plain(column.type))
        is_document = (name,) in layout.choice.texts and is_text(column.type)
        columns[name] = column.view(pa.string()) if is_document else column
    return pa.record_batch(columns)


def _without_invalid_text(batch: pa.RecordBatch, input: Input) -> pa.RecordBatch:
    invalid = invalid_rows(batch)
    for row in invalid:
        texts = [column[row].as_buffer() for column in batch.columns if column.type == pa.string()]
        input.malformed(input.lines + row + 1, "it is not valid UTF-8", b"\t".join(text or b"" for text in texts))
    return batch.take(np.delete(np.arange(len(batch)), invalid)) if invalid else batch
