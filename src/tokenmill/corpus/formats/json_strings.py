"""Taking one string out of each JSON row with a kernel, several times as fast as Arrow parses it.

The string is nearly all of a corpus's row. What is left has "" in its place, and goes to Arrow, which checks it and
reads the other columns. So the kernel need not know JSON beyond its strings and brackets.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.intrinsics import lowest_bit
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import Strings, copy_bytes, signed, strings_of_arrow, unsigned
from tokenmill.core.kernels.vectors import LANES, copy_vector, mark_bytes
from tokenmill.corpus.formats.arrow_strings import all_utf8, cut_at

_UNUSUAL = -1
_BLOCK = 2 * LANES
_QUOTE, _BACKSLASH, _COLON, _SPACE, _U, _OPEN, _CLOSE = b'"\\: u{}'
_SQUARE_TO_CURLY = 0x20
# By byte: what it stands for after a backslash, or 0; and from 256 on, its value as a digit, or 16.
_DIGITS = 256
_MEANINGS = np.repeat(np.array([0, 16], np.uint8), 256)
_MEANINGS[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_MEANINGS[[_DIGITS + byte for byte in b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


class _Column(NamedTuple):
    data: np.ndarray
    offsets: np.ndarray


def lift(rows: pa.Array, key: str) -> tuple[pa.Array, pa.Array] | None:
    """The rows without their top-level string `key`, and those strings: "" for a row that has none.

    None if one of the strings is malformed, or holds half a surrogate pair.
    """
    source = strings_of_arrow(rows)
    size = len(source.data) + _BLOCK
    rest, texts = (_Column(np.empty(size, np.uint8), np.zeros(len(rows) + 1, np.int32)) for _ in range(2))
    if not _lift(source, np.frombuffer(f'"{key}"'.encode(errors="surrogatepass"), np.uint8), _MEANINGS, rest, texts):
        return None
    left, lifted = (cut_at(column.data[: column.offsets[-1]].data, column.offsets) for column in (rest, texts))
    return (left, lifted) if all_utf8(lifted) else None


@kernel
def _lift(rows: Strings, key: np.ndarray, meanings: np.ndarray, rest: _Column, texts: _Column) -> bool:
    data, kept, used = rows.data, 0, 0
    for row in range(len(rows.offsets) - 1):
        start, end = signed(rows.offsets[row]), signed(rows.offsets[row + 1])
        opened = closed = _value_of(key, data, start, end)
        if opened < end:
            closed, used = _unescape(meanings, data, opened, end, texts.data, used)
            if closed == _UNUSUAL:
                return False
        copy_bytes(data, start, rest.data, kept, opened - start)
        copy_bytes(data, closed, rest.data, kept + opened - start, end - closed)
        kept += opened - start + end - closed
        rest.offsets[row + 1], texts.offsets[row + 1] = kept, used
    return True


@inlined
def _value_of(key: np.ndarray, data: np.ndarray, index: int, end: int) -> int:
    """Where the content of the key's string begins; else `end`."""
    depth = 0
    while index < end:
        byte, start = data[unsigned(index)], index
        index += 1
        if byte != _QUOTE:
            depth += signed(byte | _SQUARE_TO_CURLY == _OPEN) - signed(byte | _SQUARE_TO_CURLY == _CLOSE)
            continue
        while index < end and data[unsigned(index)] != _QUOTE:
            index += 1 + (data[unsigned(index)] == _BACKSLASH)
        index += 1
        if depth == 1 and index < end and index - start == len(key) and _is_at(key, data, start):
            colon = _after_spaces(data, index, end)
            if colon < end and data[colon] == _COLON:
                quote = _after_spaces(data, colon + 1, end)
                return quote + 1 if quote < end and data[quote] == _QUOTE else end
    return end


@inlined
def _is_at(key: np.ndarray, data: np.ndarray, start: int) -> bool:
    differences = 0
    for step in range(len(key)):
        differences |= key[step] ^ data[unsigned(start + step)]
    return differences == 0


@inlined
def _after_spaces(data: np.ndarray, index: int, end: int) -> int:
    while index < end and data[unsigned(index)] <= _SPACE:
        index += 1
    return index


@inlined
def _unescape(
    meanings: np.ndarray, data: np.ndarray, index: int, end: int, out: np.ndarray, used: int
) -> tuple[int, int]:
    """Gives the place of the closing quote, or _UNUSUAL, and the bytes in `out`."""
    while index < end:
        index, used = _common_blocks(meanings, data, index, end, out, used)
        if index + LANES <= end:
            marks = mark_bytes(data, index, _QUOTE, _BACKSLASH, _SPACE)
            copy_vector(data, index, out, used)
            if marks == 0:
                index, used = index + LANES, used + LANES
                continue
            index, used = index + lowest_bit(marks), used + lowest_bit(marks)
        byte = data[unsigned(index)]
        if byte != _BACKSLASH:
            if byte == _QUOTE or byte < _SPACE:
                return index if byte == _QUOTE else _UNUSUAL, used
            out[unsigned(used)] = byte
            index, used = index + 1, used + 1
        elif index + 1 < end and meanings[data[unsigned(index + 1)]]:
            out[unsigned(used)] = meanings[data[unsigned(index + 1)]]
            index, used = index + 2, used + 1
        else:
            code, index = _escaped_code(meanings, data, index, end), index + 6
            if 0xD800 <= code < 0xDC00:
                low, index = _escaped_code(meanings, data, index, end) - 0xDC00, index + 6
                code = 0x10000 + (code - 0xD800 << 10) + low if 0 <= low < 0x400 else _UNUSUAL
            if code == _UNUSUAL or 0xDC00 <= code < 0xE000:
                break
            used = _encode(code, out, used)
    return _UNUSUAL, used


@inlined
def _common_blocks(
    meanings: np.ndarray, data: np.ndarray, index: int, end: int, out: np.ndarray, used: int
) -> tuple[int, int]:
    """As far as there are only escapes of one letter. A block's marks are found at once, so none waits for the last."""
    while index + _BLOCK + 1 < end and index + 2 * _BLOCK + 1 < len(data):
        first = index
        marks = mark_bytes(data, first, _QUOTE, _BACKSLASH, _SPACE)
        marks |= mark_bytes(data, first + LANES, _QUOTE, _BACKSLASH, _SPACE) << LANES
        while True:
            for half in (0, LANES):
                copy_vector(data, index + half, out, used + half)
            place = lowest_bit(marks)
            stop = max(first + place, index)  # an escape may end after the block
            index, used = stop, used + stop - index
            if marks == 0:
                break
            meaning = meanings[data[unsigned(index + 1)]]
            if data[unsigned(index)] != _BACKSLASH or not meaning:
                return index, used
            out[unsigned(used)] = meaning
            index, used, marks = index + 2, used + 1, marks & ~(3 << place)
    return index, used


@inlined
def _escaped_code(meanings: np.ndarray, data: np.ndarray, index: int, end: int) -> int:
    if index + 6 > end or data[unsigned(index)] != _BACKSLASH or data[unsigned(index + 1)] != _U:
        return _UNUSUAL
    code = seen = 0
    for place in range(index + 2, index + 6):
        digit = signed(meanings[unsigned(_DIGITS + signed(data[unsigned(place)]))])
        code, seen = code << 4 | digit, seen | digit
    return code if seen < 16 else _UNUSUAL


@inlined
def _encode(code: int, out: np.ndarray, used: int) -> int:
    following = signed(code >= 0x80) + signed(code >= 0x800) + signed(code >= 0x10000)
    out[unsigned(used)] = code >> 6 * following | (0xF0E0C000 >> 8 * following & 0xFF)
    for step in range(1, following + 1):
        out[unsigned(used + step)] = 0x80 | (code >> 6 * (following - step) & 0x3F)
    return used + following + 1
