"""Frames, Arrow tables and dicts of lists, as tables of the columns that a source needs. Others may hold anything."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tokenmill.errors import TokenmillError
from tokenmill.formats.columns import needed_columns, side_columns
from tokenmill.job import Source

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
