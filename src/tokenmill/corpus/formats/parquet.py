"""Decoding chosen Parquet columns in batches of bounded size, on the calling thread."""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES
from tokenmill.corpus.formats.schemas import FieldPath, leaves, names_in
from tokenmill.units import MB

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


# How many rows of a Parquet column can be decoded at once, judged by the sizes of its pages.
# The footer has only the total for a row group, which says nothing about where in it the long documents are. Arrow does
# not give the pages' sizes, so they are read from their headers: Thrift structs in the compact encoding.

_STEP_BYTES = 24 * MB  # the most that one step is expected to decode
_HAZARD_STEP_BYTES = 4 * MB  # the same in a larger page, which itself takes much memory
_WORST_BYTES = 64 * MB  # if every row were a copy of a text that fills the whole dictionary
_HUGE_PAGE_BYTES = 128 * MB
_WRITER_ROWS = 1024  # writers look at a page's size only after so many rows, so its large rows may be that few
_HEADER_BYTES = 1 << 14  # a header may hold the page's least and greatest values
_DICTIONARY_ENCODINGS = (2, 8)
_STOP, _TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 0, 1, 2, 3, 7, 8, 12
_INTEGERS = (4, 5, 6)


class ParquetPage(NamedTuple):
    values: int
    size: int  # after decompression
    is_dictionary: bool
    uses_dictionary: bool


class RowLimits:
    def __init__(self, file: Any, chunk: Any, rows: int) -> None:
        found = list(pages(file, chunk_start(chunk), chunk.total_compressed_size))
        dictionary = next((page for page in found if page.is_dictionary), ParquetPage(0, 0, True, False))
        data = [page for page in found if not page.is_dictionary]
        repeats = sum(page.values for page in data if page.uses_dictionary) - dictionary.values
        rows_per_value = rows / max(1, chunk.num_values)  # under 1 in a column of lists
        self._ends = [round(values * rows_per_value) for values in accumulate(page.values for page in data)]
        self._steps: list[int | None] = []  # the rows to read at once in each page that is a hazard
        for page in data:
            if page.uses_dictionary and repeats * dictionary.size > _WORST_BYTES:
                values = _WORST_BYTES // dictionary.size
            elif page.size > _STEP_BYTES:
                values = max(min(page.values, _WRITER_ROWS), page.values // 16) * _HAZARD_STEP_BYTES // page.size
            else:
                self._steps.append(None)
                continue
            self._steps.append(max(1, int(values * rows_per_value)))
        shares = (dictionary.size * min(1, page.values / max(1, dictionary.values)) for page in data)
        self._sizes = [page.size + page.uses_dictionary * share for page, share in zip(data, shares, strict=True)]

    def is_in_huge_page(self, row: int) -> bool:
        page = bisect_right(self._ends, row)
        return page < len(self._ends) and self._sizes[page] > _HUGE_PAGE_BYTES

    def at(self, row: int) -> int:
        """The most rows to read at once from `row` on."""
        first = bisect_right(self._ends, row)
        if first < len(self._ends) and (step := self._steps[first]):
            return min(step, self._ends[first] - row)
        size = 0.0
        for page in range(first, len(self._ends)):
            size += self._sizes[page]
            if page > first and (self._steps[page] or size > _STEP_BYTES):
                return max(1, self._ends[page - 1] - row)
        return sys.maxsize


def chunk_start(chunk: Any) -> int:
    return int(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))


def pages(file: Any, start: int, size: int) -> Iterator[ParquetPage]:
    """The pages of the column chunk at `start`. It ends early at a header that it cannot read."""
    position = start
    while position < start + size:
        file.seek(position)
        try:
            header, length = _struct(bytes(file.read(_HEADER_BYTES)), 0)
            if data := header.get(5):
                yield ParquetPage(data[1], header[2], False, data[2] in _DICTIONARY_ENCODINGS)
            elif data := header.get(8):  # the second version of data pages
                yield ParquetPage(data[1], header[2], False, data[4] in _DICTIONARY_ENCODINGS)
            else:
                yield ParquetPage(header[7][1], header[2], True, False)
            position += length + max(0, header[3])
        except (LookupError, TypeError, ValueError, RecursionError):
            return


def _struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """The integer and struct fields by number, and the position after the struct."""
    fields: dict[int, Any] = {}
    number = 0
    while (tag := data[position]) != _STOP:
        position += 1
        step, kind = tag >> 4, tag & 15
        if not step:
            raise ValueError("no page header skips so many fields")
        number += step
        if kind == _STRUCT:
            fields[number], position = _struct(data, position)
        elif kind in _INTEGERS:
            zigzag, position = _varint(data, position)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind == _BINARY:
            length, position = _varint(data, position)
            position += length
        else:
            position += {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[kind]
    return fields, position + 1


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | data[position] << shift, position + 1
