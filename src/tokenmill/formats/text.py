"""Plain text: a document per line, paragraph or file."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.columns import ColumnChoice, choose
from tokenmill.formats.decoding import NOT_UTF8, mend_encoding
from tokenmill.formats.inputs import Chunk, Input, Layout
from tokenmill.formats.lines import blocks, count_lines, last_line_end, line_ends, next_line, whole
from tokenmill.formats.strings import cut_at, invalid_rows, is_utf8, offsets_of, spans

_SCHEMA = pa.schema({"text": pa.string()})
_LAYOUT = Layout(_SCHEMA, ColumnChoice((("text",),)))
_TAIL_BYTES = 1 << 16


def layout_of(input: Input) -> Layout:
    """`column` is for the other files of a job: a text file has nothing but its text."""
    settings = input.settings
    if not settings.keep and not settings.where:
        return _LAYOUT
    return _layout(choose(_SCHEMA, settings.model_copy(update={"column": []}), input.name))


def chunks(input: Input, layout: Layout) -> Iterator[Chunk]:
    if input.content and input.end is None and not input.content.startswith(codecs.BOM_UTF8) and is_utf8(input.content):
        input.observer.advanced(len(input.content))
        yield chunk_of(input, layout, input.content)
        return
    document = input.settings.document
    boundary = {"line": last_line_end, "paragraph": _last_paragraph_end, "file": lambda data: 0}[document]
    is_empty = True
    for block in blocks(input, boundary, "Split it, or choose another --document."):
        is_empty = False
        if not is_utf8(block):
            block = _valid_part(input, mend_encoding(input, block))
        if block:
            yield chunk_of(input, layout, block)
    if is_empty and document == "file":
        input.observer.blank_rows(1)


def chunk_of(input: Input, layout: Layout, content: bytes) -> Chunk:
    """`content` is valid UTF-8, and holds whole documents."""
    return Chunk(input, layout, _parse, content, len(content))


def next_row(input: Input, layout: Layout, previous: int, offset: int) -> int | None:
    if input.settings.document == "file":
        return None
    start = next_line(input, offset)
    if input.settings.document == "line":
        return start
    for block in blocks(replace(whole(input), start=start), size=_TAIL_BYTES):
        if len(ends := _blank_line_ends(block)):
            return start + int(ends[0])
        start += len(block)
    return start


@lru_cache(maxsize=16)
def _layout(choice: ColumnChoice) -> Layout:
    return Layout(_SCHEMA, choice)


def _last_paragraph_end(data: bytes) -> int:
    end = last_line_end(data)
    for start in (data.rfind(b"\n", 0, max(0, end - _TAIL_BYTES)) + 1, 0):
        if len(ends := _blank_line_ends(data[start:end])):
            return start + int(ends[-1])
    return 0


def _blank_line_ends(data: bytes) -> np.ndarray:
    offsets = np.concatenate(([0], line_ends(data)))
    return offsets[1:][~_filled(data, offsets)]


def _filled(data: bytes, offsets: np.ndarray) -> np.ndarray:
    """Whether each line holds more than spaces and tabs."""
    return np.diff(offsets_of(pc.ascii_trim(cut_at(data, offsets), " \t\r\n"))) > 0


def _with_feeds(data: bytes) -> bytes:
    """Every line, the last too, ends with LF."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    return data if data.endswith(b"\n") else data + b"\n"


def _bounds(data: bytes, document: str) -> tuple[np.ndarray, np.ndarray]:
    """Where the lines or paragraphs of `data`, whose lines end with LF, start and end."""
    offsets = np.concatenate(([0], line_ends(data)))
    if document == "line":
        return offsets[:-1], offsets[1:] - 1
    filled = _filled(data, offsets)
    changes = offsets[np.flatnonzero(np.diff(filled, prepend=False, append=False))]
    return changes[::2], changes[1::2] - 1


def _valid_part(input: Input, block: bytes) -> bytes:
    """The block without its documents that are not UTF-8."""
    if is_utf8(block):
        return block
    if input.settings.document == "file":
        first = invalid_rows(cut_at(block, np.concatenate(([0], line_ends(block)))))[0]
        input.malformed(first + 1, NOT_UTF8, block)
        return b""
    block = _with_feeds(block)
    starts, ends = _bounds(block, input.settings.document)
    valid, position, line = [], 0, input.lines + 1
    for row in invalid_rows(spans(block, starts, ends)):
        valid.append(block[position : starts[row]])
        line += count_lines(valid[-1])
        position = ends[row] + 1
        input.malformed(line, NOT_UTF8, block[starts[row] : ends[row]])
        line += count_lines(block[starts[row] : position])
    return b"".join([*valid, block[position:]])


def _parse(chunks: Sequence[Chunk]) -> pa.Table:
    document = chunks[0].input.settings.document
    if document == "file":
        offsets = np.cumsum([0, *(chunk.size for chunk in chunks)])
        return pa.table({"text": cut_at(b"".join(chunk.content for chunk in chunks), offsets)})
    data = (b"" if document == "line" else b"\n").join(_with_feeds(chunk.content) for chunk in chunks)
    return pa.table({"text": spans(data, *_bounds(data, document))})
