"""Adding up counts: in a hash table while they fit, and else with DuckDB, which spills to disk."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import mapped_zeros
from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import borrowing
from tokenmill.core.kernels.strings import Strings, gather, strings_of_arrow, unsigned
from tokenmill.core.workspace.steps import StepContext
from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.sorting import byte_order
from tokenmill.learning.counting.table import TABLE_SCHEMA, count_batch
from tokenmill.tokenizer.words.chunk_table import ChunkTable
from tokenmill.units import MB

Counts = Iterable[tuple[pa.Array, np.ndarray]]

_RESULT_ROWS = 1 << 14
_GATHERED_BYTES = 2 * MB  # at once: after each call into NumPy, this thread may wait for the interpreter
_THREAD_BYTES = 250 * MB  # with less for each thread, DuckDB runs out before it can spill
_AHEAD = 16


class Sums:
    """Distinct strings, each with the sum of its counts."""

    def __init__(self, capacity: int = 0) -> None:
        """It grows as needed, but room for `capacity` strings saves that time."""
        self._table, self._sums = ChunkTable(capacity), mapped_zeros(max(capacity, 1), np.int64)

    def add(self, found: Strings, counts: np.ndarray) -> None:
        numbers = self._table.number(found)
        if len(self._sums) < self._table.size:
            old, self._sums = self._sums, mapped_zeros(2 * self._table.size, np.int64)
            self._sums[: len(old)] = old
        _add(numbers, np.require(counts, np.int64, ["C", "W"]), self._sums)

    def outgrows(self, memory: int) -> bool:
        return self._table.outgrows(memory, self._table.size * self._sums.itemsize)

    def result(self) -> tuple[Strings, np.ndarray]:
        return self._table.chunks(), self._sums[: self._table.size]


@borrowing
def _add(numbers: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> None:
    for index in range(len(numbers)):
        prefetch(sums, numbers[unsigned(min(index + _AHEAD, len(numbers) - 1))])
        sums[unsigned(numbers[index])] += counts[index]


@dataclass(frozen=True)
class CountSummer:
    context: StepContext
    memory: int
    workers: int

    def __call__(
        self, counts: Counts, divisor: int = 1, in_order: bool = True
    ) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Each distinct word in the order of its bytes, with its sum divided by `divisor` and rounded.

        Without `in_order`, the order depends on the memory.
        """
        table, batches = Sums(), iter(counts)
        for some, numbers in batches:
            table.add(strings_of_arrow(some), numbers)
            if table.outgrows(self.memory):
                break
        else:
            words, sums = table.result()
            del table
            sums = sums if divisor == 1 else (sums + divisor // 2) // divisor
            yield from _in_order(words, sums) if in_order else _in_batches(words, sums)
            return
        so_far = _in_batches(*table.result())
        del table
        yield from self._on_disk(chain(so_far, batches), divisor)

    def _on_disk(self, counts: Counts, divisor: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
        import duckdb

        spill = self.context.folder / "spill"
        limit = self.memory * 2 // 3  # DuckDB goes past its limit by some
        config: dict[str, Any] = {
            "threads": max(1, min(self.workers, limit // _THREAD_BYTES)),
            "memory_limit": f"{limit}B",
            "temp_directory": str(spill),
            "preserve_insertion_order": False,
            "arrow_large_buffer_size": True,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        stream = _Stream(counts)
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false")
                total = "sum(count)" if divisor == 1 else f"(sum(count) + {divisor // 2}) // {divisor}"
                sums = connection.from_arrow(stream.capsule()).aggregate(f"word, ({total})::BIGINT", "word")
                for index, batch in enumerate(sums.order("word").to_arrow_reader(_RESULT_ROWS)):
                    if index == 0:
                        self.context.timing.spilled_bytes += sum(file.stat().st_size for file in spill.glob("*"))
                    self.context.advance()
                    yield batch.column(0), np.from_dlpack(batch.column(1))
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            if stream.failure:
                raise stream.failure from None
            if "Out of Memory" in str(error):
                raise TokenmillError(
                    "The counts cannot be added up in this memory: some words are very long. "
                    "Raise --memory, or drop the longest documents with --max-characters."
                ) from None
            raise
        finally:
            shutil.rmtree(spill, ignore_errors=True)


def _in_order(words: Strings, sums: np.ndarray) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """In batches of the size that DuckDB gives, so that the table's file, and the keys made from it, are the same."""
    order = byte_order(words)
    step = _RESULT_ROWS * max(1, _GATHERED_BYTES * words.size // (len(words.data) + 1) // _RESULT_ROWS)
    for start in range(0, len(order), step):
        some = order[start : start + step]
        yield from _in_batches(gather(words.data, words.offsets[some], words.offsets[some + 1]), sums[some])


def _in_batches(words: Strings, sums: np.ndarray) -> Iterator[tuple[pa.Array, np.ndarray]]:
    array = words.to_arrow()
    for start in range(0, words.size, _RESULT_ROWS):
        yield array.slice(start, _RESULT_ROWS), sums[start : start + _RESULT_ROWS]


class _Stream:
    """Feeds DuckDB's threads, and keeps the exception that they would reduce to its text."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self.failure: BaseException | None = None

    def capsule(self) -> Any:
        """A bare stream. Given a reader, DuckDB has pyarrow read ahead without a bound."""
        return pa.RecordBatchReader.from_batches(TABLE_SCHEMA, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for words, counts in self._counts:
                yield count_batch(words, counts)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = error
            raise
