"""Cutting segments into chunks, without a branch for each character.

A cut is safe when the tokenizer makes the same of the two sides apart as of the whole. A table tells from a few
neighbouring classes whether a cut is safe. So a chunk is one word nearly always, and otherwise a few whole words.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.kernels.jit import borrowing, inlined
from tokenmill.kernels.strings import Strings, all_ascii, decode, signed, unsigned
from tokenmill.words.characters import EDGE, Characters

BLOCK_CHUNKS = 1 << 19  # a few milliseconds of work: the Python between two blocks then costs nothing
_LEAST_ROOM = 16
_WINDOW_MASK = 0xFFFF


class Block(NamedTuple):
    chunks: Strings
    first_segment: int
    segment_ends: np.ndarray  # for each segment that ends in this block, how many of its chunks lie before that end


@dataclass(frozen=True)
class Cutter:
    """`safe` is indexed by the classes of four characters, with the cut in their middle (4 bits each); or of two."""

    characters: Characters
    safe: np.ndarray

    def blocks(self, segments: Strings) -> Iterator[Block]:
        """A block's arrays hold until the next block is asked for."""
        ends = np.empty(min(BLOCK_CHUNKS, len(segments.data)) + 2 * _LEAST_ROOM, np.int32)
        segment_ends = np.empty(segments.size, np.int32)
        cut = _cut_by_four if self.safe.ndim == 4 else _cut_by_two
        first, ends[0] = 0, segments.offsets[0]
        while first < segments.size:
            count, last = cut(self.characters.classes, self.safe.ravel(), segments, first, ends, segment_ends)
            if count < 0:
                self.characters.learn_all_in(segments)
                continue
            yield Block(Strings(segments.data, ends[:count]), first, segment_ends[first:last])
            first, ends[0] = last, ends[count - 1]


@borrowing
def _cut_by_four(
    classes: np.ndarray, safe: np.ndarray, segments: Strings, first: int, ends: np.ndarray, segment_ends: np.ndarray
) -> tuple[int, int]:
    return _cut(classes, safe, segments, first, ends, segment_ends, 4)


@borrowing
def _cut_by_two(
    classes: np.ndarray, safe: np.ndarray, segments: Strings, first: int, ends: np.ndarray, segment_ends: np.ndarray
) -> tuple[int, int]:
    return _cut(classes, safe, segments, first, ends, segment_ends, 8)


@inlined
def _cut(
    classes: np.ndarray,
    safe: np.ndarray,
    segments: Strings,
    first: int,
    ends: np.ndarray,
    segment_ends: np.ndarray,
    bits: int,
) -> tuple[int, int]:
    """Go on from the cut `ends[0]`. Gives the count of `ends`, or -1 at a new character, and the segment reached."""
    data, count, index = segments.data, 1, signed(ends[0])
    looks_ahead = bits == 4
    for segment in range(first, len(segments.offsets) - 1):
        end = signed(segments.offsets[segment + 1])
        window, previous = 0, index
        while index < end:
            room = len(ends) - count - _LEAST_ROOM
            if room < _LEAST_ROOM:
                return count, segment
            stop = min(end, index + room)
            while index < stop:
                if index + 8 <= stop and all_ascii(data, index):
                    for _ in range(8):
                        window = window << bits | signed(classes[data[unsigned(index)]])
                        ends[unsigned(count)] = previous if looks_ahead else index
                        count += safe[unsigned(window & _WINDOW_MASK)]
                        previous, index = index, index + 1
                    continue
                run_end = min(stop, index + 8)
                while index < run_end:
                    code, after = decode(data, index, end)
                    if classes[unsigned(code)] == EDGE:
                        return -1, segment
                    window = window << bits | signed(classes[unsigned(code)])
                    ends[unsigned(count)] = previous if looks_ahead else index
                    count += safe[unsigned(window & _WINDOW_MASK)]
                    previous, index = index, after
        if looks_ahead:
            ends[count] = previous
            count += safe[(window << bits) & _WINDOW_MASK]
        if ends[count - 1] < end:
            ends[count] = end
            count += 1
        segment_ends[segment] = count - 1
    return count, len(segments.offsets) - 1
