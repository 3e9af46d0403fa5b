"""Running a source's condition and query on batches of its rows, within a worker's memory."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES
from tokenmill.corpus.selection.rows import Rows
from tokenmill.corpus.selection.shard_reader import as_flags
from tokenmill.corpus.sql import statements
from tokenmill.corpus.sql.conditions import condition_error, condition_inflates
from tokenmill.corpus.sql.limited_process import stream_apart
from tokenmill.corpus.sql.queries import (
    ROW_NUMBER,
    TABLE,
    functions_of,
    numbered_query,
    query_error,
    query_inflates,
    query_schema,
    unnests_in_from,
)
from tokenmill.errors import TokenmillError
from tokenmill.units import format_bytes

Locate = Callable[[int], object]  # says where the row at a position came from, for a message

_FIRST_ROWS = 4
_GROWTH = 8
_MOST_ROWS = 1 << 17
_GATHERED_BYTES = 5 * BATCH_BYTES


class QueryBatch(NamedTuple):
    rows: pa.Table
    origins: np.ndarray  # for each row, the position of the row that gave it; never falling


class _Statement:
    """Runs SQL on as many rows at once as fit in `memory`."""

    def __init__(self, table: str, memory: int, inflates: bool, holds_all: bool = False) -> None:
        self._table = table
        self._memory = memory // 2  # DuckDB copies its result for Arrow
        self._stream = stream_apart if inflates else statements.stream
        # DuckDB holds the whole result of these at once, so they get only as many rows as gave a small one before.
        self._starts_small = inflates or holds_all
        self._rows_at_once = _FIRST_ROWS if self._starts_small else sys.maxsize

    def _batch_rows(self, rows: pa.Table) -> int:
        return max(1, min(_MOST_ROWS, len(rows) * BATCH_BYTES // (rows.nbytes + 1)))

    def _refusal(self, problem: str, remedy: str) -> TokenmillError:
        raise NotImplementedError

    def _results(self, statement: str, rows: pa.Table, place: Locate) -> Iterator[pa.RecordBatch]:
        start = given = made = 0  # a second attempt makes some results again that were given already
        growth = _GROWTH
        while start < len(rows):
            some, made_before, size = rows.slice(start, min(self._rows_at_once, len(rows))), made, 0
            try:
                for batch in self._stream(statement, some, self._table, self._batch_rows(some), self._memory):
                    known, made, size = given - made, made + len(batch), size + batch.nbytes
                    if made > given:
                        yield batch.take(np.arange(known, len(batch))) if known else batch
                        given = made
            except statements.QueryError as error:
                if len(some) == 1:
                    raise self._explained(error, place(start)) from None
                self._rows_at_once, made = len(some) // 2, made_before  # this finds a row that fails, too
                growth = 2
                continue
            start += len(some)
            if self._starts_small:
                self._rows_at_once = max(1, min(len(some) * growth, len(some) * _GATHERED_BYTES // (size + 1)))
            elif len(some) == self._rows_at_once:
                self._rows_at_once *= 2

    def _explained(self, error: statements.QueryError, row: object) -> TokenmillError:
        if isinstance(error, statements.OutOfMemory):
            problem = f"on {row}, it needs more than the {format_bytes(self._memory)} that each worker has for SQL"
            return self._refusal(problem, "Let it make less of one row, or raise --memory.")
        remedy = "Mend the row, or allow for it with TRY(...) or a condition."
        return self._refusal(f"on {row}, DuckDB says: {error}", remedy)


class Condition(_Statement):
    def __init__(self, text: str, memory: int) -> None:
        super().__init__("batch", memory, condition_inflates(text))
        self.text = text

    def met(self, rows: pa.Table, place: Locate) -> np.ndarray:
        statement = f"SELECT coalesce(CAST((\n{self.text}\n) AS BOOLEAN), false) FROM batch"
        return as_flags(pa.concat_arrays([batch.column(0) for batch in self._results(statement, rows, place)]))

    def _refusal(self, problem: str, remedy: str) -> TokenmillError:
        return condition_error(self.text, problem, remedy)


class Query(_Statement):
    def __init__(self, text: str, memory: int) -> None:
        super().__init__(TABLE, memory, query_inflates(text), unnests_in_from(text))
        self.text = text

    def run(self, rows: pa.Table, name: str, place: Locate) -> Iterator[QueryBatch]:
        """The result, in batches of bounded size."""
        names = query_schema(self.text, rows.schema, name).names
        statement = numbered_query(self.text, tuple(rows.column_names))
        numbers = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.arange(len(rows)))])
        last = 0
        for batch in self._results(statement, rows.append_column(ROW_NUMBER, numbers), place):
            origins = np.frombuffer(batch[ROW_NUMBER].buffers()[1], np.int64, len(batch))
            if origins[0] < last or np.any(origins[1:] < origins[:-1]):
                raise self._refusal("DuckDB changes the order of its rows", "Write it more simply.")
            last = origins[-1]
            columns = [batch.column(i) for i, title in enumerate(batch.schema.names) if title[0] != ROW_NUMBER]
            yield QueryBatch(pa.table(columns, names=names), origins)

    def _batch_rows(self, rows: pa.Table) -> int:
        """An unnest repeats a row's other values for each item, so a batch of results may hold few of the longest."""
        if "unnest" not in functions_of(self.text):
            return super()._batch_rows(rows)
        return max(1, min(_MOST_ROWS, 8 * BATCH_BYTES // (1 + _repeated_bytes(rows))))

    def _refusal(self, problem: str, remedy: str) -> TokenmillError:
        return query_error(self.text, problem, remedy)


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
