"""Decoding chosen Parquet columns in batches of bounded size, on the calling thread."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.formats.parquet_pages import RowLimits, chunk_start, pages
from tokenmill.formats.schemas import FieldPath, leaves, names_in
from tokenmill.formats.strings import BATCH_BYTES

_BUFFER_BYTES = 1 << 16  # without a buffer, Arrow reads a whole column chunk into memory
_TRAILER_BYTES = 8
_FIRST_ROWS = 128
_MOST_ROWS = 1 << 17
_GROWTH = 8


class _File(pq.ParquetFile):  # type: ignore[misc]
    def __init__(self, source: Any) -> None:
        super().__init__(source, pre_buffer=False, buffer_size=_BUFFER_BYTES)
        self.source = source


def open_parquet(source: Any) -> pq.ParquetFile:
    return _File(source)


def leaf_columns(file: pq.ParquetFile, paths: Sequence[FieldPath]) -> list[int]:
    """The positions of the stored columns at or under `paths`. A column that has no such field is read whole."""
    stored = file.reader.column_paths
    found = []
    for field in file.schema_arrow:
        wanted = [path for path in paths if path[0] == field.name]
        positions = [position for position, path in enumerate(stored) if path[0] == field.name] if wanted else []
        inner = [path for path, _ in leaves(field.type, (field.name,))]
        if len(inner) == len(positions):  # not so with maps, which are read whole
            pairs = zip(positions, inner, strict=True)
            under = [position for position, leaf in pairs if any(_on_one_branch(leaf, path) for path in wanted)]
            positions = under or positions
        found += positions
    return found


def _on_one_branch(first: FieldPath, second: FieldPath) -> bool:
    """Whether one field is the other, or lies inside it."""
    return all(one == other for one, other in zip(names_in(first), names_in(second), strict=False))


def null_texts(file: pq.ParquetFile) -> set[FieldPath]:
    """The top-level columns of text in which the footer counts nothing but nulls."""
    found: set[FieldPath] = set()
    for position, path in enumerate(file.reader.column_paths):
        if len(path) == 1 and file.schema.column(position).physical_type == "BYTE_ARRAY":
            chunks = (file.metadata.row_group(index).column(position) for index in range(file.num_row_groups))
            if all(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values for chunk in chunks):
                found.add(tuple(path))
    return found


def group_sizes(file: pq.ParquetFile, columns: Sequence[int]) -> list[int]:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return [sum(group.column(column).total_uncompressed_size for column in columns) for group in groups]


def page_over(size: int, file: pq.ParquetFile, row_groups: Sequence[int], columns: Sequence[int]) -> int | None:
    """The first of the row groups in which a page unpacks to more than `size`."""
    for index in row_groups:
        for chunk in map(file.metadata.row_group(index).column, columns):
            if chunk.total_uncompressed_size > size:
                with _raw(file) as raw:
                    if any(page.size > size for page in pages(raw, chunk_start(chunk), chunk.total_compressed_size)):
                        return index
    return None


def _raw(file: pq.ParquetFile) -> AbstractContextManager[Any]:
    return open(file.source, "rb", buffering=0) if isinstance(file.source, Path) else nullcontext(file.source)


def stored_spans(file: pq.ParquetFile, columns: Sequence[int], file_size: int) -> list[tuple[int, int]]:
    """The bytes that reading the columns depends on: their chunks, and the footer."""
    spans = []
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, columns):
            start = chunk_start(chunk)
            spans.append((start, start + chunk.total_compressed_size))
    return [*spans, (max(0, file_size - file.metadata.serialized_size - _TRAILER_BYTES), file_size)]


def batches(file: pq.ParquetFile, row_groups: Sequence[int], columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
    """The footer understates the size of repeated texts, so the rows per batch follow what comes out, too."""
    for index in row_groups:
        group = file.metadata.row_group(index)
        stored = sum(group.column(column).total_uncompressed_size for column in columns)
        equal_shares = -(-group.num_rows // (stored // BATCH_BYTES + 1))
        most = max(1, min(equal_shares, _MOST_ROWS))
        rows = most if stored > _FIRST_ROWS * group.num_rows else min(most, _FIRST_ROWS)
        reader = _GroupReader(file, index, columns)
        while (batch := reader.read(rows)) is not None:
            fitting = len(batch) * 2 * BATCH_BYTES // (batch.nbytes + 1)
            rows = max(1, min(most, fitting, rows * _GROWTH))
            yield batch


class _GroupReader:
    """Reads a row group in small steps wherever its pages show that a few rows could be very large."""

    def __init__(self, file: pq.ParquetFile, index: int, columns: Sequence[int]) -> None:
        self._file, self._position = file, 0
        group = file.metadata.row_group(index)
        texts = [chunk for chunk in map(group.column, columns) if chunk.physical_type == "BYTE_ARRAY"]
        with _raw(file) as raw:
            self._limits = [RowLimits(raw, chunk, group.num_rows) for chunk in texts]
        self._start = partial(file.reader.iter_batches, row_groups=[index], column_indices=columns, use_threads=False)
        self._batches: Iterator[pa.RecordBatch] | None = None

    def read(self, rows: int) -> pa.RecordBatch | None:
        """So many rows, or fewer if they are large. None at the end."""
        parts, size = [], 0
        while rows and size < 2 * BATCH_BYTES:
            step = min([rows, *(limits.at(self._position) for limits in self._limits)])
            self._batches = self._batches or self._start(step)
            self._file.reader.set_batch_size(step)
            if (part := next(self._batches, None)) is None:
                break
            if any(limits.is_in_huge_page(self._position) for limits in self._limits):
                pa.default_memory_pool().release_unused()  # or the allocator keeps the page before it, too
            parts.append(part)
            rows, size, self._position = rows - len(part), size + part.nbytes, self._position + len(part)
        return pa.concat_batches(parts) if len(parts) > 1 else parts[0] if parts else None
