"""Cutting JSON into its rows: lines, the items of an array, or values one after another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES, cut_at, spans
from tokenmill.corpus.formats.inputs import Input, read_head
from tokenmill.corpus.formats.lines import blocks, line_ends
from tokenmill.errors import TokenmillError

LINES, ARRAY, SEQUENCE = "lines", "array", "sequence"
_HEAD_BYTES = 1 << 16
_DEEPEST = 1 << 20  # far more than a row can have
_SPACE = " \t\r\n"
_STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+(?:"|$)')
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1


@dataclass(frozen=True)
class JsonDialect:
    shape: str
    bare: bool = False  # the rows are strings, not objects


@dataclass(slots=True)
class Values:
    texts: pa.Array  # one JSON value each, unchecked; none is blank or starts with a space
    lines: np.ndarray  # where each starts, counted from 1 at the input's start


def shape_of(input: Input) -> str:
    head = read_head(input, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
    first_lines = islice((line for line in head.splitlines() if line.strip()), 2)
    lines = [_STRING.sub(b'""', line).strip() for line in first_lines]
    if head.startswith(b"["):
        return LINES if len(lines) > 1 and lines[0].endswith(b"]") and lines[1].startswith(b"[") else ARRAY
    if len(lines) == 1 and _is_followed(lines[0]):
        return SEQUENCE
    # An object that its line leaves open is spread over lines, unless the next line starts a new row.
    if len(lines) > 1 and head.startswith(b"{") and lines[0].count(b"{") > lines[0].count(b"}"):
        return LINES if lines[1].startswith(b"{") and not lines[0].endswith((b"[", b",", b":")) else SEQUENCE
    return LINES


def _is_followed(line: bytes) -> bool:
    """Whether another object starts after the first, in a line whose strings have been emptied."""
    depth = 0
    for bracket in re.finditer(rb"\{|\}\s*", line if line.count(b"{") > 1 else b""):
        depth += 1 if bracket[0] == b"{" else -1
        if depth <= 0:
            return line.startswith(b"{", bracket.end())
    return False


def values(input: Input, shape: str, size: int = BATCH_BYTES) -> Iterator[Values]:
    if shape == LINES:
        for block in blocks(input, size=size):
            offsets = np.concatenate(([0], line_ends(block)))
            found = Values(cut_at(block, offsets), input.lines + np.arange(1, len(offsets)))
            yield found if np.all(np.frombuffer(block, np.uint8)[offsets[:-1]] == ord("{")) else _trimmed(found)
    else:
        yield from _scanned(input, _Scanner(shape == ARRAY), size)


class _Scanner:
    """Finds the commas of the outer array, or the ends of the outer values, by depth outside of strings."""

    def __init__(self, is_array: bool) -> None:
        self.is_array = is_array
        self.depth = 0  # at the start of the next block
        self.end_depth = 0  # at the last of `ends`
        self.ends = np.zeros(0, np.int64)  # of the last block's rows; in an array, the "[" ends a first, blank one

    def boundary(self, data: bytes) -> int:
        marks, steps, _ = _marks(data)
        depths = self.depth + np.cumsum(steps, dtype=np.int64)
        is_end = (depths == 0) & (steps < 0)
        if self.is_array:
            is_end |= (depths == 1) & (steps >= 0)
        self.ends = marks[is_end] + 1
        if not len(self.ends):
            return 0
        self.end_depth = int(depths[is_end][-1])
        return int(self.ends[-1])


def _marks(data: bytes) -> tuple[np.ndarray, np.ndarray, bool]:
    """The brackets and commas outside of strings, how each changes the depth, and whether a string is left open."""
    codes = np.frombuffer(data, np.uint8)
    brackets, quotes = codes | 0x20, _quotes(codes)  # folds [ and ] onto { and }
    marks = np.flatnonzero((brackets == ord("{")) | (brackets == ord("}")) | (codes == _COMMA))
    marks = marks[np.searchsorted(quotes, marks) % 2 == 0]
    return marks, _DEPTH_STEPS[codes[marks]], len(quotes) % 2 == 1


def _shortened(data: bytes) -> bytes:
    """The brackets, the string and the escape that are left open."""
    _, steps, in_string = _marks(data)
    depth = min(max(int(steps.sum(dtype=np.int64)), -_DEEPEST), _DEEPEST)
    slashes = len(data) - len(data.rstrip(b"\\"))
    return b"{" * depth + b"}" * -depth + b'"' * in_string + b"\\" * (slashes % 2)


def without_deep_values(content: bytes, most_depth: int, stand_in: bytes) -> bytes:
    """An object, with `stand_in` for each of its values that is nested more deeply."""
    marks, steps, _ = _marks(content)
    depths = np.cumsum(steps, dtype=np.int64)
    opening, closing = np.flatnonzero((depths == 2) & (steps > 0)), np.flatnonzero((depths == 1) & (steps < 0))
    parts, position = [], 0
    for first, last in zip(opening, closing, strict=False):
        if depths[first:last].max(initial=0) > most_depth:
            parts.append(content[position : marks[first]])
            position = marks[last] + 1
    return stand_in.join([*parts, content[position:]])


def _quotes(codes: np.ndarray) -> np.ndarray:
    """The positions of the quotes that no backslash escapes."""
    is_quote = codes == _QUOTE
    slashes = np.flatnonzero(codes[:-1] == _BACKSLASH)
    lasts = np.flatnonzero(np.diff(slashes, append=-1) != 1)
    odd_runs = np.diff(lasts, prepend=-1) & 1 == 1
    is_quote[slashes[lasts[odd_runs]] + 1] = False
    return np.flatnonzero(is_quote)


def _scanned(input: Input, scanner: _Scanner, size: int) -> Iterator[Values]:
    for block in blocks(input, scanner.boundary, "Check it for a missing quote or bracket.", size, _shortened):
        ends, scanner.ends, scanner.depth = scanner.ends, scanner.ends[:0], scanner.end_depth
        starts = np.concatenate(([0], ends[:-1]))
        if not len(ends):  # what follows the last row
            if scanner.depth:
                break
            ends = np.array([len(block)])
        elif scanner.is_array:
            ends = ends - 1
        padded = spans(block, starts, ends)
        spaces = np.diff(offsets_of(padded)) - np.diff(offsets_of(pc.ascii_ltrim(padded, _SPACE)))
        lines = input.lines + 1 + np.searchsorted(line_ends(block), starts + spaces, side="right")
        yield _trimmed(Values(padded, lines))
    if scanner.depth:
        raise TokenmillError(
            f"{input.name} is cut short, or a quote or bracket is missing from line {input.lines + 1} on: "
            "its JSON array never ends. Mend it, or download or write it again."
        )


def _trimmed(found: Values) -> Values:
    texts = pc.ascii_trim(found.texts, _SPACE)
    filled = np.diff(offsets_of(texts)) > 0
    return Values(texts.filter(filled), found.lines[filled])
