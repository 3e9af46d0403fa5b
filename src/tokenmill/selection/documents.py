"""From rows to documents: join the text, apply the condition and the length limits, and count what is dropped."""

from collections import Counter
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import TokenmillError
from tokenmill.formats.columns import ColumnChoice
from tokenmill.formats.conditions import condition_error, named_columns
from tokenmill.formats.inputs import MAX_DOCUMENT_BYTES, too_large
from tokenmill.formats.queries import check_query
from tokenmill.formats.schemas import FieldPath, plain
from tokenmill.formats.sql import QueryError, literal, query
from tokenmill.formats.strings import as_mask, offsets_of
from tokenmill.job import SelectSettings
from tokenmill.selection.transforms import load_transform

_SEPARATOR = "chr(10)"


def documents_of(
    rows: pa.Table, choice: ColumnChoice, settings: SelectSettings, name: str, dropped: Counter[str]
) -> pa.RecordBatch:
    """`text` and the kept columns of the rows that stay. A dropped row counts for the first reason that applies."""
    columns = _text_and_condition(rows, choice, settings.where, name)
    texts = columns["text"]
    sizes = np.diff(offsets_of(texts))
    reasons = {"where": ~columns["met"].to_numpy(zero_copy_only=False)} if settings.where else {}
    if texts.null_count:
        reasons["null"] = texts.is_null().to_numpy(zero_copy_only=False)
    reasons["empty"] = sizes == 0
    if settings.min_length or settings.max_length:
        lengths = pc.utf8_length(texts).fill_null(0).to_numpy()
        reasons["too_short"] = lengths < (settings.min_length or 0)
        reasons["too_long"] = lengths > (settings.max_length or np.inf)
    stays = np.ones(len(texts), bool)
    for reason, applies in reasons.items():
        dropped[reason] += int(np.count_nonzero(stays & applies))
        stays &= ~applies
    if np.any(stays & (sizes > MAX_DOCUMENT_BYTES)):
        raise too_large(f"A text in {name}", "Split it, or set --max-length.")
    batch = pa.record_batch({"text": texts} | {title: _kept(rows, path) for title, path in choice.kept})
    return batch if stays.all() else batch.filter(as_mask(stays))


def _text_and_condition(rows: pa.Table, choice: ColumnChoice, where: str | None, name: str) -> dict[str, pa.Array]:
    given = {column: rows[column] for column in choice.tested}
    selected = {}
    columns = {}
    if choice.plain_text is None:
        given |= {f"text {index}": rows[str(path[0])] for index, path in enumerate(choice.texts)}
        parts = [_text_sql(f'"text {index}"', path[1:]) for index, path in enumerate(choice.texts)]
        joined = ", ".join(f"nullif({part}, '')" for part in parts)
        selected["text"] = parts[0] if len(parts) == 1 else f"concat_ws({_SEPARATOR}, {joined})"
    else:
        columns["text"] = _whole(rows[choice.plain_text]).cast(pa.string())
        if not any(column.lower() == "text" for column in given):
            given["text"] = columns["text"]
    if where:
        selected["met"] = f"coalesce(CAST((\n{where}\n) AS BOOLEAN), false)"
    if selected:
        try:
            result = query(
                f"SELECT {', '.join(f'{sql} AS {title}' for title, sql in selected.items())} FROM batch",
                pa.table(given),
            )
        except QueryError as error:
            if where:
                raise condition_error(where, f"on {name}, DuckDB says: {error}") from None
            raise TokenmillError(f"Cannot take the text from {name}: {error}. Check --column.") from None
        columns |= {title: _whole(result[title]) for title in selected}
    return columns


def _text_sql(value: str, path: FieldPath) -> str:
    if not path:
        return f"CAST({value} AS VARCHAR)"
    if path[0] is not None:
        return _text_sql(f"struct_extract({value}, {literal(path[0])})", path[1:])
    item = f"item{len(path)}"
    texts = f"list_transform({value}, lambda {item}: nullif({_text_sql(item, path[1:])}, ''))"
    return f"list_aggregate({texts}, 'string_agg', {_SEPARATOR})"


def _kept(rows: pa.Table, path: FieldPath) -> pa.Array:
    values = reduce(lambda parent, name: pc.struct_field(parent, [name]), path[1:], _whole(rows[str(path[0])]))
    return values.cast(plain(values.type))


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def check_documents(settings: SelectSettings) -> None:
    """Refuse a condition, a query or a transform that cannot work."""
    if settings.where:
        named_columns(settings.where)
    if settings.query is not None:
        check_query(settings.query)
    if settings.transform is not None:
        if settings.example_columns:
            raise TokenmillError("A transform changes a text, and these rows give examples. Change them with --query.")
        load_transform(settings.transform)
