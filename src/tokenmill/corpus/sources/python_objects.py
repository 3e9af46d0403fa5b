"""Python objects as sources. They are read once, in bounded memory, into a Parquet file named by its content."""

import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.workspace.files import explain_os_errors
from tokenmill.core.workspace.keys import hash_file
from tokenmill.core.workspace.records import Record, TaskTiming
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.formats.columns import needed_columns, side_columns
from tokenmill.corpus.sources.split_names import chosen_splits
from tokenmill.corpus.sources.transfer import adopt
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.units import MB

_GROUP_BYTES = 8 * MB
_GROUP_TEXTS = 100_000
_BATCH_ROWS = 256
_SURROGATE = re.compile("[\ud800-\udfff]")
_END = object()


def has_splits(value: object) -> bool:
    return is_instance(value, "datasets", "DatasetDict", "IterableDatasetDict")


def object_splits(source: Source, name: str) -> list[tuple[object, str, str]]:
    """The objects to read, each with its split and its name."""
    if not has_splits(source.path):
        return [(source.path, source.split, name)]
    splits = {str(split): rows for split, rows in source.path.items()}
    chosen = chosen_splits(source, name, list(splits))
    return [
        (splits[theirs], split, f"{name}[{theirs}]" if len(chosen) > 1 else name)
        for theirs, split in chosen.items()
        if theirs == next(iter(chosen)) or getattr(splits[theirs], "num_rows", None) != 0
    ]


def store_object(run: Run, source: Source, value: Any, name: str) -> tuple[Record, TaskTiming]:
    """The stored copy, and what reading the object cost."""
    root = run.workspace.root
    with tempfile.TemporaryDirectory(prefix="spool-", dir=root / "partial") as folder:
        path = Path(folder, "documents.parquet")
        meter = StepContext(Path(folder))  # the object cannot travel to a worker, so it is read outside any step
        writer = None
        try:
            for table in meter.read(_grouped(_tables(run, source, value, name), name)):
                with explain_os_errors(root, "--workspace"):
                    writer = _write(writer, path, table, name)
                meter.advance(size=table.nbytes)
        finally:
            if writer:
                writer.close()
        if not writer:
            raise TokenmillError(f"{name} gave no documents. A generator can be read only once: make a new one.")
        return adopt(run, path, hash_file(path), name), meter.timing


def _write(writer: pq.ParquetWriter | None, path: Path, table: pa.Table, name: str) -> pq.ParquetWriter:
    """If the table needs wider types than the file has, such as a record with a new field, the file is written anew."""
    schema = _joined([writer.schema.empty_table(), table.slice(0, 0)], name).schema if writer else table.schema
    earlier = None
    if writer and schema != writer.schema:
        writer.close()
        writer, earlier = None, path.replace(path.with_suffix(".earlier"))
    writer = writer or pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False)
    if earlier:
        with pq.ParquetFile(earlier) as file:
            for group in range(file.num_row_groups):
                writer.write_table(_conformed(file.read_row_group(group), schema, name))
    writer.write_table(_conformed(table, schema, name))
    return writer


def _tables(run: Run, source: Source, value: Any, name: str) -> Iterator[pa.Table]:
    if is_instance(value, "datasets", "Dataset", "IterableDataset"):
        value = _dataset_batches(source, value, name)
    elif isinstance(value, Mapping) or is_table(value):  # iterating these would give the names of the columns
        value = [value]
    items = iter(value)
    if (first := next((item for item in items if not (isinstance(item, list) and not item)), _END)) is _END:
        return iter(())
    sample = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(sample, Mapping) or is_table(sample):
        return _sliced(needed_tables(source, _batches(chain([first], items), source.chat, name), name))
    return _text_tables(run, source, chain([first], items), name)


def _dataset_batches(source: Source, dataset: Any, name: str) -> Iterable[Any]:
    if getattr(dataset, "format", {}).get("type") == "custom":  # its transform may make the text
        return dataset.iter(_BATCH_ROWS)
    if dataset.features is None:
        return dataset.with_format(None)
    narrowed = dataset.select_columns(needed_columns(dataset.features.arrow_schema, source, name))
    metadata = narrowed.features.arrow_schema.metadata  # it holds the names of a ClassLabel
    return (table.replace_schema_metadata(metadata) for table in narrowed.with_format("arrow").iter(_BATCH_ROWS))


def _text_tables(run: Run, source: Source, items: Iterable[Any], name: str) -> Iterator[pa.Table]:
    """Groups end by their texts alone, so that the same texts give the same file however they were batched."""
    texts: list[str | None] = []
    size = 0
    for text in _texts(items, name):
        texts.append(text)
        size += len(text or "")
        if size >= _GROUP_BYTES or len(texts) == _GROUP_TEXTS:
            yield _text_table(run, source, texts, name)
            texts, size = [], 0
    if texts:
        yield _text_table(run, source, texts, name)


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


def _text_table(run: Run, source: Source, texts: list[str | None], name: str) -> pa.Table:
    """The column takes the name that the job asks for, which may be meant for the job's other sources."""
    try:
        column = pa.array(texts, pa.large_string())
    except UnicodeError:
        run.warn(f"{name} has texts with half of a surrogate pair. Each half became U+FFFD.")
        column = pa.array([text and _SURROGATE.sub("\ufffd", text) for text in texts], pa.large_string())
    is_plain = len(source.column) == 1 and source.column[0].isidentifier()
    return pa.table({source.column[0] if is_plain else "text": column})


def _batches(items: Iterable[Any], chat: str | None, name: str) -> Iterator[Any]:
    """Tables and dicts of lists, from items that are either, or rows, or lists of rows."""
    rows: list[Mapping[str, Any]] = []
    size = 0
    for item in items:
        is_columns = isinstance(item, Mapping) and all(isinstance(values, list) for values in item.values())
        is_columns = is_columns and not (chat in item and item[chat] and isinstance(item[chat][0], Mapping))  # one chat
        is_whole = is_columns or is_table(item)
        for row in () if is_whole else item if isinstance(item, list | tuple) else (item,):
            if not isinstance(row, Mapping):
                raise TokenmillError(f"{name} mixes rows with values of type {type(row).__name__}. Yield one kind.")
            rows.append(row)
            size += sum(len(value) for value in row.values() if isinstance(value, str))
            if len(rows) == _BATCH_ROWS or size >= _GROUP_BYTES:
                yield _by_column(rows)
                rows, size = [], 0
        if is_whole:
            yield from [_by_column(rows)] if rows else []
            rows, size = [], 0
            yield item
    if rows:
        yield _by_column(rows)


def _by_column(rows: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {column: [row.get(column) for row in rows] for column in dict.fromkeys(chain.from_iterable(rows))}


def _sliced(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    for table in tables:
        rows = max(1, len(table) * _GROUP_BYTES // max(table.nbytes, 1))
        yield from (table.slice(start, rows) for start in range(0, len(table), rows))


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


# Frames, Arrow tables and dicts of lists, as tables of the columns that a source needs. Others may hold anything.

_NOT_ARROW = (pa.ArrowException, TypeError, ValueError, OverflowError)
_FEATURES = b"huggingface"  # the key under which `datasets` describes its columns


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Whoever holds such an object has imported its module, so we need not."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def is_table(value: Any) -> bool:
    is_frame = any(is_instance(value, module, "DataFrame") for module in ("pandas", "polars"))
    return is_frame or isinstance(value, pa.Table | pa.RecordBatch)


def needed_tables(source: Source, batches: Iterable[Any], name: str) -> Iterator[pa.Table]:
    """The first batch decides which columns are meant. A later one that lacks some is null there."""
    needed: list[str] = []
    for batch in batches:
        given, metadata = _columns_of(batch)
        rows = max((len(values) for _, values in given), default=0)
        sides = [*side_columns(source, [column for column, _ in given]).values()]
        in_json = (*sides, source.chat, source.tools, source.prompt, source.completion, source.chosen, source.rejected)
        columns = [
            (column, _array(_as_json(values) if column in in_json else values))
            for column, values in given
            if column in needed or not needed
        ]
        if not needed:
            # A column of mixed types may be the text, so that no other is taken for it in silence.
            types = [(column, pa.string() if isinstance(array, Exception) else array.type) for column, array in columns]
            needed = list(dict.fromkeys(needed_columns(pa.schema(types, metadata), source, name) + sides))
        arrays = {column: dict(columns).get(column, pa.nulls(rows)) for column in needed}
        for column, array in arrays.items():
            if isinstance(array, Exception) or len(array) != rows:
                cause = array if isinstance(array, Exception) else f"it has {len(array):,} values for {rows:,} rows"
                raise TokenmillError(
                    f'The rows of {name} do not make a table, because of column "{column}": {cause}. '
                    "Give it one value of one type in each row."
                )
        yield pa.table({column: _without_views(array) for column, array in arrays.items()}, metadata=metadata)


def _columns_of(batch: Any) -> tuple[list[tuple[str, Any]], dict[bytes, bytes] | None]:
    if is_instance(batch, "pandas", "DataFrame"):
        named_levels = [level for level in batch.index.names if level is not None and level not in batch.columns]
        batch = batch.reset_index(named_levels) if named_levels else batch
    elif not isinstance(batch, Mapping):
        table = pa.table(batch)
        features = (table.schema.metadata or {}).get(_FEATURES, b"")
        return list(zip(table.column_names, table.columns, strict=True)), {_FEATURES: features} if features else None
    return [(str(column), values) for column, values in batch.items()], None


def _array(values: Any) -> pa.Array | pa.ChunkedArray | Exception:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        return pa.array(values)
    except _NOT_ARROW as error:
        with suppress(*_NOT_ARROW):
            return pa.array(values, from_pandas=True)  # NaN among texts is how pandas writes a missing one
        return error


def _as_json(values: Any) -> Any:
    """As Arrow records, the messages and tools of all chats would get each other's keys."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    with suppress(TypeError, ValueError, AttributeError):
        return [
            value
            if value is None or isinstance(value, str)
            else None
            if isinstance(value, float) and value != value  # how pandas writes a missing one
            else json.dumps(value, default=lambda array: array.tolist())
            for value in values
        ]
    return values


def _without_views(array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Polars hands over its texts as views, which Arrow can neither unpack from a dictionary nor write in a list."""
    kind = _stored_type(array.type)
    return array if kind == array.type else array.cast(kind)


def _stored_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _stored_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_stored_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        values = _stored_type(kind.value_type)
        return kind if values == kind.value_type else pa.large_list(values)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)
