"""Cutting segments into chunks, without a branch for each character.

A cut is safe when the tokenizer makes the same of the two sides apart as of the whole. A table tells from a few
neighbouring classes whether a cut is safe. So a chunk is one word nearly always, and otherwise a few whole words.

Text goes through in tiles that fit the fastest cache: first each character's class and place, then the cuts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.characters import EDGE, Characters
from tokenmill.core.kernels.intrinsics import count_bits, lowest_bit, prefetch
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.quads import PICKS, store_chosen, store_chosen_range
from tokenmill.core.kernels.strings import Strings, decode, signed, unsigned
from tokenmill.core.kernels.vectors import LANES, TABLE_SIZE, match_windows, store_range, translate_ascii

BLOCK_CHUNKS = 5 << 18  # most batches whole: between two kernels, a worker may wait for the interpreter
_TILE = 1024
_TILE_ROOM = _TILE + 256  # vectors read and write past the end
_CARRIED = 3  # the classes that one tile leaves to the next
_NEW_CHARACTER = -1


class Block(NamedTuple):
    chunks: Strings
    first_segment: int
    segment_ends: np.ndarray  # for each segment that ends in this block, how many of its chunks lie before that end


class _Rules(NamedTuple):
    classes: np.ndarray
    terms: np.ndarray  # see `_as_terms`
    pairs: np.ndarray  # if not empty, it stands in for the terms


class _Tile(NamedTuple):
    classes: np.ndarray
    places: np.ndarray


class Chunker:
    def __init__(self, characters: Characters, safe: np.ndarray) -> None:
        """`safe` is indexed by the classes of four characters, with the cut in their middle; or of two."""
        self._characters, nothing = characters, np.empty(0, np.uint8)
        terms, pairs = (_as_terms(safe), nothing) if safe.ndim == 4 else (nothing, safe.ravel())
        self._rules = _Rules(characters.classes, terms, pairs)

    def blocks(self, segments: Strings) -> Iterator[Block]:
        """A block's arrays hold until the next block is asked for."""
        ends = np.empty(min(BLOCK_CHUNKS, len(segments.data) + 1) + _TILE_ROOM, np.int32)
        segment_ends = np.empty(segments.size, np.int32)
        tile = _Tile(np.zeros(_TILE_ROOM, np.uint8), np.empty(_TILE_ROOM, np.int32))
        first, ends[0] = 0, segments.offsets[0]
        while first < segments.size:
            count, last = _cut(self._rules, tile, segments, first, ends, segment_ends)
            if count == _NEW_CHARACTER:
                self._characters.learn_all_in(segments)
                continue
            yield Block(Strings(segments.data, ends[:count]), first, segment_ends[first:last])
            first, ends[0] = last, ends[count - 1]


def _as_terms(safe: np.ndarray) -> np.ndarray:
    """The table as a union of terms, each of which is a set of classes for each neighbour.

    Eight terms make four tables for `match_windows`, with a bit for each term.
    """
    safe, terms = safe.astype(np.bool_), []
    uncovered = safe.copy()
    while uncovered.any():
        term = [np.arange(TABLE_SIZE) == kind for kind in np.unravel_index(uncovered.argmax(), safe.shape)]
        for axis in (0, 3, 1, 2):  # the outer neighbours matter least, so they widen most
            term[axis] = np.ones(TABLE_SIZE, np.bool_)
            term[axis] = safe[np.ix_(*term)].all(axis=tuple({0, 1, 2, 3} - {axis}))
        uncovered[np.ix_(*term)] = False
        terms.append(term)
    groups = [np.packbits(terms[first : first + 8], axis=0) for first in range(0, len(terms), 8)]
    return np.concatenate(groups).ravel()


@kernel
def _cut(
    rules: _Rules, tile: _Tile, segments: Strings, first: int, ends: np.ndarray, segment_ends: np.ndarray
) -> tuple[int, int]:
    """Go on from the cut `ends[0]`. Gives the count of `ends`, or _NEW_CHARACTER, and the segment reached."""
    count, index = 1, signed(ends[0])
    for segment in range(first, len(segments.offsets) - 1):
        end = signed(segments.offsets[segment + 1])
        tile.classes[0] = tile.classes[1] = EDGE
        filled = 2
        while index < end:
            if count > len(ends) - _TILE_ROOM:
                return count, segment
            # While each character has one byte, its place in the text is its place in the tile plus `shift`.
            shift, carried = index - filled, filled
            is_plain = len(rules.pairs) == 0 and (filled < _CARRIED or tile.places[_CARRIED - 1] == index - 1)
            filled = _classify_ascii(rules.classes, segments.data, shift, end, tile.classes, filled)
            index = filled + shift
            if not is_plain or (index < end and filled < _TILE):
                for place in range(carried, filled, LANES):
                    store_range(tile.places, place, place + shift)
                filled, index = _classify(rules.classes, segments.data, index, end, tile, filled)
                is_plain = False
            if filled == _NEW_CHARACTER:
                return _NEW_CHARACTER, segment
            if index == end:
                tile.classes[filled] = EDGE
                filled += 1
            if is_plain:
                count = _cut_plain(rules.terms, tile.classes, filled - _CARRIED, shift, ends, count)
            elif len(rules.pairs):
                count = _cut_by_pairs(rules.pairs, tile, filled - _CARRIED, ends, count)
            else:
                count = _cut_by_terms(rules.terms, tile, filled - _CARRIED, ends, count)
            for kept in range(_CARRIED):
                tile.classes[kept] = tile.classes[filled - _CARRIED + kept]
            tile.places[_CARRIED - 1], filled = index - 1 if is_plain else tile.places[filled - 1], _CARRIED
        if ends[count - 1] < end:
            ends[count] = end
            count += 1
        segment_ends[segment] = count - 1
    return count, len(segments.offsets) - 1


@inlined
def _classify_ascii(classes: np.ndarray, data: np.ndarray, shift: int, end: int, out: np.ndarray, filled: int) -> int:
    """Up to the first other character. It notes no places."""
    stop = min(end - shift, len(data) - LANES + 1 - shift, _TILE)
    while filled < stop:
        prefetch(data, filled + shift + 2 * _TILE)
        others = translate_ascii(classes, data, filled + shift, out, filled)
        if others != 0:
            return min(filled + lowest_bit(others), end - shift)
        filled += LANES
    return min(filled, end - shift)


@inlined
def _classify(classes: np.ndarray, data: np.ndarray, index: int, end: int, tile: _Tile, filled: int) -> tuple[int, int]:
    while index < end and filled < _TILE:
        if data[unsigned(index)] < 0x80 and index + LANES <= len(data):
            others = translate_ascii(classes, data, index, tile.classes, filled)
            store_range(tile.places, filled, index)
            if others == 0 and index + LANES <= end:  # a branch, so that the next round need not wait for this one
                filled, index = filled + LANES, index + LANES
                continue
            taken = min(lowest_bit(others), end - index)
            filled, index = filled + taken, index + taken
        else:
            tile.places[unsigned(filled)] = index
            code, index = decode(data, index, end)
            if classes[unsigned(code)] == EDGE:
                return _NEW_CHARACTER, index
            tile.classes[unsigned(filled)] = classes[unsigned(code)]
            filled += 1
    return filled, index


@inlined
def _safe_cuts(terms: np.ndarray, classes: np.ndarray, first: int, windows: int) -> np.uint64:
    """A bit for each of 64 windows. The window that begins at `i` has its cut before the character `i + 2`."""
    low = high = 0
    for group in range(0, len(terms), 4 * TABLE_SIZE):
        low |= match_windows(terms, group, classes, first)
        high |= match_windows(terms, group, classes, first + LANES)
    cuts = unsigned(low) | unsigned(high) << unsigned(LANES)
    return cuts & ~unsigned(0) >> unsigned(max(0, first + 2 * LANES - windows))


@inlined
def _cut_plain(terms: np.ndarray, classes: np.ndarray, windows: int, shift: int, ends: np.ndarray, count: int) -> int:
    for first in range(0, windows, 2 * LANES):
        cuts = _safe_cuts(terms, classes, first, windows)
        prefetch(ends, count + _TILE // 2)
        prefetch(ends, count + _TILE // 2 + 16)
        for step in range(0, 2 * LANES, 8):
            chosen = cuts >> unsigned(step) & unsigned(0xFF)
            store_chosen_range(PICKS, chosen, first + 2 + shift, step, ends, count)
            count += count_bits(chosen)
    return count


@inlined
def _cut_by_terms(terms: np.ndarray, tile: _Tile, windows: int, ends: np.ndarray, count: int) -> int:
    for first in range(0, windows, 2 * LANES):
        cuts = _safe_cuts(terms, tile.classes, first, windows)
        for step in range(0, 2 * LANES, 8):
            chosen = cuts >> unsigned(step) & unsigned(0xFF)
            store_chosen(PICKS, chosen, tile.places, first + step + 2, ends, count)
            count += count_bits(chosen)
    return count


@inlined
def _cut_by_pairs(pairs: np.ndarray, tile: _Tile, windows: int, ends: np.ndarray, count: int) -> int:
    for after in range(2, windows + 2):
        ends[unsigned(count)] = tile.places[unsigned(after)]
        count += pairs[unsigned(signed(tile.classes[unsigned(after - 1)]) << 8 | signed(tile.classes[unsigned(after)]))]
    return count
