"""From rows to documents: join the text, apply the condition and the length limits, and count what is dropped."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import TokenmillError
from tokenmill.formats.arrays import whole_array
from tokenmill.formats.conditions import condition_error, named_columns
from tokenmill.formats.inputs import MAX_DOCUMENT_BYTES, too_large
from tokenmill.formats.layout import ColumnChoice
from tokenmill.formats.queries import check_query
from tokenmill.formats.sql import QueryError, query
from tokenmill.formats.strings import as_mask, offsets_of
from tokenmill.job import SelectSettings
from tokenmill.selection.examples import example_texts
from tokenmill.selection.rows import Rows
from tokenmill.selection.transforms import load_transform


def documents_of(rows: Rows, choice: ColumnChoice, settings: SelectSettings, dropped: Counter[str]) -> pa.RecordBatch:
    """`text` and the kept columns of the rows that stay. A dropped row counts for the first reason that applies."""
    texts = example_texts(rows.examples) if rows.examples else rows.texts
    assert texts is not None
    sizes = np.diff(offsets_of(texts))
    reasons = {"where": ~_met(rows, texts, choice, settings.where)} if settings.where else {}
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
        raise too_large(f"A text in {rows.name}", "Split it, or set --max-length.")
    batch = pa.record_batch({"text": texts} | rows.kept)
    return batch if stays.all() else batch.filter(as_mask(stays))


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


def _met(rows: Rows, texts: pa.Array, choice: ColumnChoice, where: str) -> np.ndarray:
    given = {column: rows.table[column] for column in choice.tested}
    if not any(column.lower() == "text" for column in given):
        given["text"] = texts
    try:
        result = query(f"SELECT coalesce(CAST((\n{where}\n) AS BOOLEAN), false) FROM batch", pa.table(given))
    except QueryError as error:
        raise condition_error(where, f"on {rows.name}, DuckDB says: {error}") from None
    return np.asarray(whole_array(result[0]).to_numpy(zero_copy_only=False))
