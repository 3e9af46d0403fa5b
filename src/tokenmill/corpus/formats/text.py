"""Plain text: a document per line, paragraph or file."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats.arrays import parse_bare
from tokenmill.corpus.formats.arrow_strings import cut_at, invalid_rows, is_utf8, spans
from tokenmill.corpus.formats.column_choice import FileColumns, FileLayout, Survey
from tokenmill.corpus.formats.encodings import NOT_UTF8
from tokenmill.corpus.formats.inputs import Chunk, Input, Parsed, Unread
from tokenmill.corpus.formats.lines import blocks, last_byte, last_line_end, line_ends, next_line, whole

_TAIL_BYTES = 1 << 16


def columns_of(input: Input, survey: Survey | None = None) -> FileColumns:
    return FileColumns(bare=True)


def dialect_of(input: Input) -> str | None:
    return None if input.document == "file" else input.document


def chunks(input: Input, layout: FileLayout) -> Iterator[Chunk]:
    if input.kind == "binary":
        yield Chunk(input, _PARSERS["file"], None, 0, unread=[Unread(0, 1, "it is not text", b"", "binary")])
        return
    if input.content and input.end is None and not input.content.startswith(codecs.BOM_UTF8) and is_utf8(input.content):
        input.observer.advanced(len(input.content))
        yield chunk_of(input, input.content)
        return
    document = input.document
    boundary = {"line": last_line_end, "paragraph": _last_paragraph_end, "file": lambda data: 0}[document]
    shorten = _shortened_paragraph if document == "paragraph" else last_byte
    is_empty = True
    for block in blocks(input, boundary, "Split it, or choose another --document.", shorten=shorten):
        is_empty = False
        yield chunk_of(input, block) if is_utf8(block) else _valid_part(input, block)
    if is_empty and document == "file":
        yield chunk_of(input, b"")


def chunk_of(input: Input, content: bytes) -> Chunk:
    """`content` is valid UTF-8, and holds whole documents."""
    return Chunk(input, _PARSERS[input.document], content, len(content))


def next_row(input: Input, previous: int, offset: int) -> int:
    start = next_line(input, offset)
    if input.document == "line":
        return start
    for block in blocks(replace(whole(input), start=start), size=_TAIL_BYTES):
        if len(ends := _blank_line_ends(block)):
            return start + int(ends[0])
        start += len(block)
    return start


def _last_paragraph_end(data: bytes) -> int:
    end = last_line_end(data)
    for start in (data.rfind(b"\n", 0, max(0, end - _TAIL_BYTES)) + 1, 0):
        if len(ends := _blank_line_ends(data[start:end])):
            return start + int(ends[-1])
    return 0


def _shortened_paragraph(data: bytes) -> bytes:
    """Whether the last line is blank so far decides where a paragraph ends."""
    filled = data.rstrip(b" \t\r\n")
    spaces = data[len(filled) :]
    return filled[-1:] + re.sub(rb"[ \t]+", b" ", spaces)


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


def _valid_part(input: Input, block: bytes) -> Chunk:
    """The block without its documents that are not UTF-8. Its content is None if no document is left."""
    parse = _PARSERS[input.document]
    if input.document == "file":
        first = invalid_rows(cut_at(block, np.concatenate(([0], line_ends(block)))))[0]
        return Chunk(input, parse, None, len(block), unread=[Unread(0, first + 1, NOT_UTF8, block)])
    block = _with_feeds(block)
    starts, ends = _bounds(block, input.document)
    lines = input.lines + 1 + np.searchsorted(line_ends(block), starts, side="right")
    valid, malformed, position = [], [], 0
    for row in invalid_rows(spans(block, starts, ends)):
        valid.append(block[position : starts[row]])
        position = ends[row] + 1
        malformed.append(Unread(row, int(lines[row]), NOT_UTF8, block[starts[row] : ends[row]]))
    return Chunk(input, parse, b"".join([*valid, block[position:]]) or None, len(block), unread=malformed)


def _parse(document: str, chunks: Sequence[Chunk], layout: FileLayout) -> Parsed:
    chunks = [chunk for chunk in chunks if chunk.content is not None]
    if not chunks:
        return parse_bare(pa.array([], pa.string()), layout)
    if document == "file":
        for chunk in chunks:
            chunk.rows = 1
        offsets = np.cumsum([0, *(chunk.size for chunk in chunks)])
        return parse_bare(cut_at(b"".join(chunk.content for chunk in chunks), offsets), layout)
    gap = b"" if document == "line" else b"\n"
    parts = [_with_feeds(chunk.content) for chunk in chunks]
    data = gap.join(parts)
    starts, ends = _bounds(data, document)
    rows_up_to = np.searchsorted(starts, np.cumsum([len(part) + len(gap) for part in parts]))
    for chunk, rows in zip(chunks, np.diff(rows_up_to, prepend=0).tolist(), strict=True):
        chunk.rows = rows
    return parse_bare(spans(data, starts, ends), layout)


_PARSERS = {document: partial(_parse, document) for document in ("line", "paragraph", "file")}
