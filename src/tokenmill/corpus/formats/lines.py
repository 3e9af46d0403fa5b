"""Reading text in blocks of whole rows. Lines end at LF, CRLF or CR, and nowhere else."""

import codecs
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES, LEAST_KERNEL_BYTES
from tokenmill.corpus.formats.inputs import MAX_DOCUMENT_BYTES, Input, Observer, explain_damage, too_large

LF, CR = 10, 13
_WINDOW_BYTES = 1 << 16

# The end of the last whole row in some bytes that start with a row; 0 if there is none.
Boundary = Callable[[bytes], int]
# For the start of a row: fewer bytes, after which the row would end at the same place.
Shorten = Callable[[bytes], bytes]


def last_line_end(data: bytes) -> int:
    """A CR at the very end may be half of a CRLF."""
    after_feed = data.rfind(b"\n") + 1
    return max(after_feed, data.rfind(b"\r", after_feed, len(data) - 1) + 1)


def last_byte(data: bytes) -> bytes:
    return data[-1:]


def line_ends(data: bytes) -> np.ndarray:
    """The offset after each line, with its line end if it has one."""
    if len(data) >= LEAST_KERNEL_BYTES:
        from tokenmill.corpus.formats.line_search import find_line_ends

        return find_line_ends(data)
    codes = np.frombuffer(data, np.uint8)
    is_end = (codes == LF) | (codes == CR) & np.append(codes[1:] != LF, True)
    is_end[-1:] = True
    return np.flatnonzero(is_end) + 1


def count_lines(data: bytes) -> int:
    """The number of line ends."""
    if len(data) >= LEAST_KERNEL_BYTES:
        from tokenmill.corpus.formats.line_search import count_line_ends

        return count_line_ends(data)
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def blocks(
    input: Input,
    boundary: Boundary = last_line_end,
    advice: str = "Split it.",
    size: int = BATCH_BYTES,
    shorten: Shorten = last_byte,
) -> Iterator[bytes]:
    """The input's range. While a block is out, `input.lines` is the number of lines before it.

    A long row is held in pieces, each searched once, so that refusing it takes no more memory than the limit.
    """
    with explain_damage(input.name), input.open() as file:
        if input.start:
            file.seek(input.start)
        left = np.inf if input.end is None else input.end - input.start
        mark = codecs.BOM_UTF8 if input.start == 0 else b""
        pieces: list[bytes] = []
        held, searched = 0, b""  # the size of the pieces, and what stands for them
        while more := _read(file, size, int(min(left, max(1, MAX_DOCUMENT_BYTES + 1 - held)))):
            left -= len(more)
            input.observer.advanced(len(more))
            pieces.append(more.removeprefix(mark))
            mark, held, searched = b"", held + len(pieces[-1]), searched + pieces[-1]
            if end := boundary(searched):
                if len(searched) < held:
                    searched, pieces = b"".join(pieces), []
                    end = boundary(searched)
                block, searched = searched[:end], searched[end:]
                pieces, held = [searched], len(searched)
                yield block
                input.lines += count_lines(block)
            elif held > MAX_DOCUMENT_BYTES:
                pieces.clear()
                raise too_large(f"{input.name}, line {lines_before(input) + input.lines + 1}", advice)
            elif len(searched) > size:
                searched = min(searched, shorten(searched), key=len)
        if held:
            block, pieces = b"".join(pieces), []
            yield block
            input.lines += count_lines(block)


def _read(file: Any, size: int, most: int) -> bytes:
    """A large read goes on to a line end, where a row mostly ends. Cutting and joining then copy nothing more."""
    data: bytes = file.read(min(size, most))
    if len(data) < BATCH_BYTES or not isinstance(file, io.BufferedIOBase):
        return data
    return b"".join([data, file.readline(min(most - len(data), _WINDOW_BYTES))])  # unlike +, it releases the GIL


def whole(input: Input) -> Input:
    """The input's whole file, for a look that counts nothing."""
    return replace(input, observer=Observer(), start=0, end=None, lines=0)


def lines_before(input: Input) -> int:
    earlier = replace(whole(input), end=input.start)
    return sum(count_lines(block) for block in blocks(earlier)) if input.start else 0


def next_line(input: Input, offset: int) -> int:
    """The start of the first line that begins after `offset` in a file on disk, or the file's size."""
    with explain_damage(input.name), input.open() as file:
        file.seek(offset)
        while window := file.read(_WINDOW_BYTES):
            if ends := [found for found in (window.find(b"\n"), window.find(b"\r")) if found >= 0]:
                file.seek(offset + min(ends))
                return offset + min(ends) + (2 if file.read(2) == b"\r\n" else 1)
            offset += len(window)
        return int(file.seek(0, os.SEEK_END))
