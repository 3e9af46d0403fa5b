"""Running a source's query on batches of its rows, and following each row through it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats import sql
from tokenmill.formats.queries import (
    ROW_NUMBER,
    TABLE,
    functions_of,
    numbered_query,
    query_error,
    query_schema,
    unnests_in_from,
)
from tokenmill.formats.strings import BATCH_BYTES
from tokenmill.selection.rows import Rows

# These can make a value of any size out of a small one.
_INFLATING = {"repeat", "lpad", "rpad", "range", "generate_series", "list_resize", "array_resize"}
_FIRST_ROWS = 4
_GROWTH = 8
_MOST_ROWS = 1 << 17
_GATHERED_BYTES = 5 * BATCH_BYTES


class QueryBatch(NamedTuple):
    rows: pa.Table
    origins: np.ndarray  # for each row, the position of the row that gave it; never falling


class Query:
    def __init__(self, text: str) -> None:
        self.text = text
        # DuckDB holds the whole result of these at once, so they get only as many rows as gave a small one before.
        self._inflates = bool(functions_of(text) & _INFLATING) or unnests_in_from(text)
        self._rows_at_once = _FIRST_ROWS

    def run(self, rows: pa.Table, name: str, place: Callable[[int], object]) -> Iterator[QueryBatch]:
        """The result, in batches of bounded size. `place` says where a row came from, for errors."""
        names = query_schema(self.text, rows.schema, name).names
        statement = numbered_query(self.text, tuple(rows.column_names))
        numbers = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.arange(len(rows)))])
        numbered = rows.append_column(ROW_NUMBER, numbers)
        start = last = 0
        while start < len(rows):
            given = numbered.slice(start, self._rows_at_once if self._inflates else None)
            size = 0
            for batch in self._batches(statement, given, place):
                origins = np.frombuffer(batch[ROW_NUMBER].buffers()[1], np.int64, len(batch))
                if origins[0] < last or np.any(origins[1:] < origins[:-1]):
                    raise query_error(self.text, "DuckDB changes the order of its rows", "Write it more simply.")
                last, size = origins[-1], size + batch.nbytes
                columns = [batch.column(i) for i, title in enumerate(batch.schema.names) if title[0] != ROW_NUMBER]
                yield QueryBatch(pa.table(columns, names=names), origins)
            start += len(given)
            self._rows_at_once = max(1, min(len(given) * _GROWTH, len(given) * _GATHERED_BYTES // (size + 1)))

    def _batches(self, statement: str, rows: pa.Table, place: Callable[[int], object]) -> Iterator[pa.RecordBatch]:
        try:
            yield from filter(len, sql.stream(statement, rows, TABLE, self._batch_rows(rows)))
        except sql.QueryError as error:
            row, cause = self._first_failure(statement, rows, error)
            raise query_error(
                self.text,
                f"on {place(row)}, DuckDB says: {cause}",
                "Mend the row, or let the query allow for it, with TRY(...) or a WHERE.",
            ) from None

    def _batch_rows(self, rows: pa.Table) -> int:
        """An unnest repeats a row's other values for each item, so a batch of results may hold few of the longest."""
        if "unnest" not in functions_of(self.text):
            return max(1, min(_MOST_ROWS, len(rows) * BATCH_BYTES // (rows.nbytes + 1)))
        return max(1, min(_MOST_ROWS, 8 * BATCH_BYTES // (1 + _repeated_bytes(rows))))

    def _first_failure(self, statement: str, rows: pa.Table, error: sql.QueryError) -> tuple[int, sql.QueryError]:
        while len(rows) > 1:
            first_half = rows.slice(0, len(rows) // 2)
            try:
                for _ in sql.stream(statement, first_half, TABLE, self._batch_rows(first_half)):
                    pass
                rows = rows.slice(len(first_half))
            except sql.QueryError as earlier:
                rows, error = first_half, earlier
        return rows[ROW_NUMBER][0].as_py(), error


def gathered(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Larger batches, since starting a query takes DuckDB three times as long as passing one usual batch through it."""
    held: list[Rows] = []
    size = 0
    for rows in batches:
        held.append(rows)
        if (size := size + rows.table.nbytes + rows.numbers.nbytes) >= _GATHERED_BYTES:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _joined(batches: list[Rows]) -> Rows:
    return replace(
        batches[0],
        table=pa.concat_tables([rows.table for rows in batches]),
        inputs=[input for rows in batches for input in rows.inputs],
        counts=np.concatenate([rows.counts for rows in batches]),
        numbers=np.concatenate([rows.numbers for rows in batches]),
    )


def _repeated_bytes(rows: pa.Table) -> int:
    """About the size of the largest row: the longest value of each text column, and the mean of the others."""
    texts = [column for column in rows.columns if column.type in (pa.string(), pa.large_string())]
    others = rows.nbytes - sum(column.nbytes for column in texts)
    return others // len(rows) + sum(pc.max(pc.binary_length(column)).as_py() or 0 for column in texts)  # type: ignore[no-any-return]
