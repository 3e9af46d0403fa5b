"""How many rows of a Parquet column can be decoded at once, judged by the sizes of its pages.

The footer has only the total for a row group, which says nothing about where in it the long documents are.
Arrow does not give the pages' sizes, so they are read from their headers: Thrift structs in the compact encoding.
"""

import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from tokenmill.units import MB

_STEP_BYTES = 24 * MB  # the most that one step is expected to decode
_HAZARD_STEP_BYTES = 4 * MB  # the same in a larger page, which itself takes much memory
_WORST_BYTES = 64 * MB  # if every row were a copy of a text that fills the whole dictionary
_HUGE_PAGE_BYTES = 128 * MB
_WRITER_ROWS = 1024  # writers look at a page's size only after so many rows, so its large rows may be that few
_HEADER_BYTES = 1 << 14  # a header may hold the page's least and greatest values
_DICTIONARY_ENCODINGS = (2, 8)
_STOP, _TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 0, 1, 2, 3, 7, 8, 12
_INTEGERS = (4, 5, 6)


class Page(NamedTuple):
    values: int
    size: int  # after decompression
    is_dictionary: bool
    uses_dictionary: bool


class RowLimits:
    def __init__(self, file: Any, chunk: Any, rows: int) -> None:
        found = list(pages(file, chunk_start(chunk), chunk.total_compressed_size))
        dictionary = next((page for page in found if page.is_dictionary), Page(0, 0, True, False))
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


def pages(file: Any, start: int, size: int) -> Iterator[Page]:
    """The pages of the column chunk at `start`. It ends early at a header that it cannot read."""
    position = start
    while position < start + size:
        file.seek(position)
        try:
            header, length = _struct(bytes(file.read(_HEADER_BYTES)), 0)
            if data := header.get(5):
                yield Page(data[1], header[2], False, data[2] in _DICTIONARY_ENCODINGS)
            elif data := header.get(8):  # the second version of data pages
                yield Page(data[1], header[2], False, data[4] in _DICTIONARY_ENCODINGS)
            else:
                yield Page(header[7][1], header[2], True, False)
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
