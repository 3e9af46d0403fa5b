"""Python objects as sources. They are read once, in bounded memory, into a Parquet file named by its content."""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import TokenmillError
from tokenmill.formats.columns import needed_columns
from tokenmill.job import Source
from tokenmill.sources.folders import chosen_split
from tokenmill.sources.transfer import adopt
from tokenmill.units import MB
from tokenmill.workspace.files import explain_os_errors
from tokenmill.workspace.keys import hash_file
from tokenmill.workspace.records import Record, TaskTiming
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import StepContext

_GROUP_BYTES = 8 * MB
_GROUP_TEXTS = 100_000
_BATCH_ROWS = 256
_SURROGATE = re.compile("[\ud800-\udfff]")
_END = object()


def spool(run: Run, job: Source, source: Any, name: str) -> tuple[Record, TaskTiming]:
    """The stored copy, and what reading the object cost."""
    root = run.workspace.root
    with tempfile.TemporaryDirectory(prefix="spool-", dir=root / "partial") as folder:
        path = Path(folder, "documents.parquet")
        meter = StepContext(Path(folder))  # the object cannot travel to a worker, so it is read outside any step
        groups = meter.read(_grouped(_tables(run, job, source, name), name))
        if (first := next(groups, None)) is None:
            raise TokenmillError(f"{name} gave no documents. A generator can be read only once: make a new one.")
        with pq.ParquetWriter(path, first.schema, use_dictionary=False, write_statistics=False) as writer:
            for table in chain([first], groups):
                conformed = _conformed(table, first.schema, name)
                with explain_os_errors(root, "--workspace"):
                    writer.write_table(conformed)
                meter.advance(size=table.nbytes)
        return adopt(run, path, hash_file(path), name), meter.timing


def _tables(run: Run, job: Source, source: Any, name: str) -> Iterator[pa.Table]:
    if _is(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        source = source[chosen_split(run, job, name, [str(split) for split in source])]
    if _is(source, "datasets", "Dataset", "IterableDataset"):
        source = _dataset_batches(job, source, name)
    elif isinstance(source, Mapping) or _is_table(source):  # iterating these would give the names of the columns
        source = [source]
    items = iter(source)
    if (first := next((item for item in items if not (isinstance(item, list) and not item)), _END)) is _END:
        return iter(())
    sample = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(sample, Mapping) or _is_table(sample):
        return _needed(job, _row_tables(chain([first], items), name), name)
    return _text_tables(run, job, chain([first], items), name)


def _is(value: Any, module: str, *classes: str) -> bool:
    """Whoever holds such an object has imported its module, so we need not."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def _is_table(value: Any) -> bool:
    return isinstance(value, pa.Table | pa.RecordBatch) or any(_is(value, m, "DataFrame") for m in ("pandas", "polars"))


def _dataset_batches(job: Source, dataset: Any, name: str) -> Iterable[Any]:
    if getattr(dataset, "format", {}).get("type") == "custom":  # its transform may make the text
        return dataset.iter(_BATCH_ROWS)
    if dataset.features is None:
        return dataset.with_format(None)
    columns = needed_columns(dataset.features.arrow_schema, job, name)
    return dataset.select_columns(list(columns)).with_format("arrow").iter(_BATCH_ROWS)


def _text_tables(run: Run, job: Source, items: Iterable[Any], name: str) -> Iterator[pa.Table]:
    """Groups end by their texts alone, so that the same texts give the same file however they were batched."""
    texts: list[str | None] = []
    size = 0
    for text in _texts(items, name):
        texts.append(text)
        size += len(text or "")
        if size >= _GROUP_BYTES or len(texts) == _GROUP_TEXTS:
            yield _text_table(run, job, texts, name)
            texts, size = [], 0
    if texts:
        yield _text_table(run, job, texts, name)


def _texts(items: Iterable[Any], name: str) -> Iterator[str | None]:
    for position, item in enumerate(items):
        if isinstance(item, pa.Array | pa.ChunkedArray):
            item = item.to_pylist()
        is_batch = isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping)
        for text in item if is_batch else (item,):
            if isinstance(text, str) or text is None:
                yield text
            elif isinstance(text, pa.StringScalar):
                yield text.as_py()
            elif isinstance(text, float) and text != text:  # how pandas writes a missing text
                yield None
            else:
                remedy = "Pass paths as a list." if isinstance(text, Path) else "Yield strings, or lists of strings."
                raise TokenmillError(
                    f"Item {position:,} of {name} holds a value of type {type(text).__name__}. {remedy}"
                )


def _text_table(run: Run, job: Source, texts: list[str | None], name: str) -> pa.Table:
    """The column takes the name that the job asks for, which may be meant for the job's other sources."""
    try:
        column = pa.array(texts, pa.large_string())
    except UnicodeError:
        run.warn(f"{name} has texts with half of a surrogate pair. Each half became U+FFFD.")
        column = pa.array([text and _SURROGATE.sub("\ufffd", text) for text in texts], pa.large_string())
    is_plain = len(job.column) == 1 and job.column[0].isidentifier()
    return pa.table({job.column[0] if is_plain else "text": column})


def _row_tables(items: Iterable[Any], name: str) -> Iterator[pa.Table]:
    """Items are tables, batches as dicts of lists, lists of rows, or rows."""
    rows: list[Mapping[str, Any]] = []
    size = 0
    for item in items:
        is_columns = isinstance(item, Mapping) and all(isinstance(values, list) for values in item.values())
        is_whole = is_columns or _is_table(item)
        for row in () if is_whole else item if isinstance(item, list | tuple) else (item,):
            if not isinstance(row, Mapping):
                raise TokenmillError(f"{name} mixes rows with values of type {type(row).__name__}. Yield one kind.")
            rows.append(row)
            size += sum(len(value) for value in row.values() if isinstance(value, str))
            if len(rows) == _BATCH_ROWS or size >= _GROUP_BYTES:
                yield _table(_by_column(rows), name)
                rows, size = [], 0
        if is_whole:
            yield from [_table(_by_column(rows), name)] if rows else []
            rows, size = [], 0
            yield _table(item, name)
    if rows:
        yield _table(_by_column(rows), name)


def _by_column(rows: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {column: [row.get(column) for row in rows] for column in dict.fromkeys(chain.from_iterable(rows))}


def _table(columns: Any, name: str) -> pa.Table:
    try:
        return pa.table(dict(columns) if isinstance(columns, Mapping) else columns)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise TokenmillError(f"The rows of {name} do not make a table: {error}. Yield only the texts.") from None


def _needed(job: Source, tables: Iterator[pa.Table], name: str) -> Iterator[pa.Table]:
    columns = None
    for table in tables:
        columns = columns or list(needed_columns(table.schema, job, name))
        present = table.column_names
        needed = pa.table({column: table[column] if column in present else pa.nulls(len(table)) for column in columns})
        rows = max(1, len(needed) * _GROUP_BYTES // max(needed.nbytes, 1))
        yield from (needed.slice(start, rows) for start in range(0, len(needed), rows))


def _grouped(tables: Iterable[pa.Table], name: str) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        held.append(table)
        size += table.nbytes
        if size >= _GROUP_BYTES:
            yield _joined(held, name)
            held, size = [], 0
    if held:
        yield _joined(held, name)


def _joined(tables: list[pa.Table], name: str) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise _changing_types(name, error) from None


def _conformed(table: pa.Table, schema: pa.Schema, name: str) -> pa.Table:
    try:
        return table if table.schema == schema else table.cast(schema)
    except pa.ArrowException as error:
        raise _changing_types(name, error) from None


def _changing_types(name: str, error: Exception) -> TokenmillError:
    return TokenmillError(f"A column of {name} changes its type between rows: {error}. Give each column one type.")
