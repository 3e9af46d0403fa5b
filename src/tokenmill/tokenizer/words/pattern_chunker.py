"""Cutting segments by any patterns, with their bimachines. Each chunk is one word.

A look-up has to wait for the one before it. So an automaton runs on eight parts of the text at once, from a guessed
state, and each part's beginning is then done again until the true state meets the guessed one, which is soon.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.intrinsics import count_bits, load_eight, lowest_bit, store_eight
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.core.kernels.quads import PICKS, store_chosen_range
from tokenmill.core.kernels.strings import Strings, copy_bytes, decode, signed, strings, unsigned
from tokenmill.core.kernels.vectors import LANES, translate_ascii
from tokenmill.errors import TokenmillWarning
from tokenmill.tokenizer.words import chunker
from tokenmill.tokenizer.words.bimachines import (
    BEGINS,
    MARKS,
    Bimachine,
    Graph,
    PatternStep,
    in_rounds,
)
from tokenmill.tokenizer.words.chunker import Block
from tokenmill.tokenizer.words.reference import WordFinder, groups
from tokenmill.tokenizer.words.regex_syntax import OutsideSubset

_PART = 520  # not a power of two, with which the parts would share their places in the processor's cache
_TILE = 8 * _PART
_STRETCH = 1 << 16  # whole segments of about this size go through all the automata, while they are in the cache
_SPARE = 64  # vectors read and write past the end
_MOST_CLASSES = 256 // MARKS - 1
_ANY_MEMORY = 1 << 62
_LOW_BITS, _GATHERING = 0x0101010101010101, 0x0102040810204080
# To ask `tokenizers` about all of Unicode would take seconds. So the classes are first those of these characters and
# the pattern's own, and the automata are built again if a text has a character of yet another class.
_SAMPLE = [
    *map(chr, [*range(0x80), *range(0x80, 0x3100, 53)]),
    *"\x85\xa0\xad\u0301\u0378\u0903\u2028\u2029\u20dd\u212a\u3040\u3099\ue000",
    *"éÉſǅʰ²Ⅳ٣«»—‿€©±´中々〇⺀あアー・゛゠（）。한🦙",
]


class _Rules(NamedTuple):
    classes: np.ndarray  # by code point: its input without a mark. Class 0 is for the later bytes of a character.
    inputs: int  # how many the tables know
    tables: np.ndarray  # backward and forward, for each round. See `_tables`.
    drops: bool


class _Room(NamedTuple):
    inputs: np.ndarray
    symbols: np.ndarray
    guessed_ends: np.ndarray


class PatternChunker:
    """Threads may use it at once."""

    def __init__(self, cuts: Sequence[PatternStep], named: Sequence[str], find_words: WordFinder) -> None:
        """`named` are the characters that the patterns name, and `find_words` does the same cuts."""
        self._graphs, self._find_words = [Graph(cut) for cut in cuts], find_words
        self._sets = list(dict.fromkeys(found for graph in self._graphs for found in graph.sets))
        self._numbers: dict[bytes, int] = {}  # of the classes, by the sets that hold them
        self._rules: _Rules | None = None
        self._lock = threading.Lock()
        self._classify(list(dict.fromkeys([*_SAMPLE, *named])))
        self._characters = Characters(self._classify)
        self._rules = self._build()

    def blocks(self, segments: Strings) -> Iterator[Block]:
        """As `Chunker.blocks`, but if the patterns drop text, the chunks are a copy without it."""
        size, longest = len(segments.data), min(len(segments.data), _STRETCH + segments.longest) + _TILE + _SPARE
        room = _Room(np.empty(longest, np.uint8), np.empty(longest, np.uint16), np.empty(8, np.int64))
        marks = np.empty(size + _TILE + _SPARE, np.uint8)
        while (rules := self._rules) and not _mark(rules, segments, room, marks):
            self._learn(segments)
        if not rules:
            yield from self._slow_blocks(segments)
            return
        ends = np.empty(min(chunker.BLOCK_CHUNKS, size + 1) + _SPARE, np.int32)
        segment_ends = np.empty(segments.size, np.int32)
        first, index = 0, segments.offsets[0]
        while first < segments.size:
            ends[0] = index
            count, last = _list_words(marks, segments.offsets, first, ends, segment_ends)
            block, index = Block(Strings(segments.data, ends[:count]), first, segment_ends[first:last]), ends[count - 1]
            if rules.drops:
                kept = np.empty(index - ends[0] + _SPARE, np.uint8)
                count = _copy_kept(marks, block.chunks, block.segment_ends, kept)
                block = block._replace(chunks=strings(kept, ends[:count]))
            yield block
            first = last

    def _classify(self, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
        held = np.array([found.holds(characters) for found in self._sets])
        kinds, which = np.unique(np.ascontiguousarray(held.T).view(f"V{len(held)}").ravel(), return_inverse=True)
        numbers = np.array([self._numbers.setdefault(kind, len(self._numbers) + 1) for kind in kinds.tolist()])
        return MARKS * numbers[which].clip(max=_MOST_CLASSES + 1), np.ones(len(characters), np.bool_)

    def _learn(self, segments: Strings) -> None:
        with self._lock:
            self._characters.learn_all_in(segments)
            if self._rules and self._rules.inputs < MARKS * (len(self._numbers) + 1):
                try:
                    self._rules = self._build()
                except OutsideSubset as reason:
                    self._rules = None
                    warnings.warn(
                        f"With the characters of this text, the tokenizer's pattern {reason}. The result is exact, "
                        "but the tokenizers library cuts the words from here on, which is much slower.",
                        TokenmillWarning,
                        stacklevel=1,
                    )

    def _build(self) -> _Rules:
        if len(self._numbers) > _MOST_CLASSES:
            raise OutsideSubset(f"tells more than {_MOST_CLASSES} kinds of characters apart")
        held = np.frombuffer(b"".join(self._numbers), np.bool_).reshape(len(self._numbers), -1)
        members = dict(zip(self._sets, held.T, strict=True))
        rounds = in_rounds([graph.bimachine(members) for graph in self._graphs])
        tables = [table for machine in rounds for table in _tables(machine)]
        longest = max(map(len, tables))
        stacked = np.array([np.pad(table, (0, longest - len(table))) for table in tables], np.uint32)
        return _Rules(
            self._characters.classes, MARKS * (len(held) + 1), stacked, any(machine.drops for machine in rounds)
        )

    def _slow_blocks(self, segments: Strings) -> Iterator[Block]:
        for positions, texts in groups(segments, np.arange(segments.size), _ANY_MEMORY):
            words, owners = self._find_words(texts)
            yield Block(words, int(positions[0]), np.bincount(owners, minlength=len(texts)).cumsum().astype(np.int32))


def _tables(machine: Bimachine) -> Iterator[np.ndarray]:
    """An entry has the start of the next state's row in its high half, and the output in its low one.

    The first columns are for the later bytes of a character, which change nothing.
    """
    for (moves, outputs), idle, shift in ((machine.backward, MARKS, 1), (machine.forward, 1, 0)):
        width, staying = idle + moves.shape[1], np.arange(len(moves)).repeat(idle).reshape(-1, idle)
        yield np.hstack([staying * width << 16, moves * width << 16 | outputs + shift]).ravel()


@kernel
def _mark(rules: _Rules, segments: Strings, room: _Room, marks: np.ndarray) -> bool:
    """A mark for each byte. False if a character has to be learned first."""
    offsets, inputs, first = segments.offsets, room.inputs, 0
    while first < len(offsets) - 1:
        start, last = signed(offsets[first]), first + 1
        while last < len(offsets) - 1 and offsets[last] - start < _STRETCH:
            last += 1
        size = offsets[last] - start
        padded = (size + _TILE - 1) // _TILE * _TILE
        for segment in range(first, last):
            index, end = signed(offsets[segment]), signed(offsets[segment + 1])
            if not _classify(rules, segments.data, index, end, inputs[index - start :]):
                return False
        for index in range(size, padded):
            inputs[unsigned(index)] = 0
        own = marks[start:]
        for table in range(0, len(rules.tables), 2):
            for index in range(size if table else 0):
                inputs[unsigned(index)] = inputs[unsigned(index)] // np.uint8(MARKS) * MARKS + own[unsigned(index)]
            _run_backward(rules.tables[table], inputs, room.symbols, padded, room.guessed_ends)
            _run_forward(rules.tables[table + 1], room.symbols, own, padded, room.guessed_ends)
        first = last
    return True


@inlined
def _classify(rules: _Rules, data: np.ndarray, start: int, end: int, inputs: np.ndarray) -> bool:
    """It writes junk after the segment's inputs."""
    index = start
    while index < end:
        if data[unsigned(index)] < 0x80 and index + LANES <= len(data):
            others = translate_ascii(rules.classes, data, index, inputs, index - start)
            if others == 0:  # a branch, so that the next round need not wait for this one
                index += LANES
            else:
                index += lowest_bit(others)
            continue
        code, after = decode(data, index, end)
        value = signed(rules.classes[unsigned(code)])
        if not 0 < value < rules.inputs:
            return False
        store_eight(inputs, index - start, value)
        index = after
    inputs[0] += BEGINS
    return True


@inner
def _run_backward(table: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, size: int, ends: np.ndarray) -> None:
    state = unsigned(0)
    for tile in range(size - _TILE, -1, -_TILE):
        state = _run_tile(table, inputs[tile:], outputs[tile:], _TILE - 1, -1, state, ends)


@inner
def _run_forward(table: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, size: int, ends: np.ndarray) -> None:
    state = unsigned(0)
    for tile in range(0, size, _TILE):
        state = _run_tile(table, inputs[tile:], outputs[tile:], 0, 1, state, ends)


@inlined
def _run_tile(
    table: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, first: int, step: int, state: int, ends: np.ndarray
) -> int:
    a = b = c = d = e = f = g = h = unsigned(0)
    apart = step * _PART
    for done in range(_PART):
        index = first + step * done
        a = _move(table, inputs, outputs, index, a)
        b = _move(table, inputs, outputs, index + apart, b)
        c = _move(table, inputs, outputs, index + 2 * apart, c)
        d = _move(table, inputs, outputs, index + 3 * apart, d)
        e = _move(table, inputs, outputs, index + 4 * apart, e)
        f = _move(table, inputs, outputs, index + 5 * apart, f)
        g = _move(table, inputs, outputs, index + 6 * apart, g)
        h = _move(table, inputs, outputs, index + 7 * apart, h)
    ends[0], ends[1], ends[2], ends[3], ends[4], ends[5], ends[6], ends[7] = a, b, c, d, e, f, g, h
    for part in range(8):
        guess, index = unsigned(0), first + part * apart
        stop = index + apart
        while state != guess and index != stop:
            guess = unsigned(table[guess + inputs[unsigned(index)]]) >> unsigned(16)
            state = _move(table, inputs, outputs, index, state)
            index += step
        if state == guess:
            state = unsigned(ends[part])
    return state


@inlined
def _move(table: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, index: int, state: int) -> int:
    entry = unsigned(table[state + inputs[unsigned(index)]])
    outputs[unsigned(index)] = entry
    return entry >> unsigned(16)


@kernel
def _list_words(
    marks: np.ndarray, offsets: np.ndarray, first: int, ends: np.ndarray, segment_ends: np.ndarray
) -> tuple[int, int]:
    """Go on from `ends[0]` until `ends` is full. Gives their count and the segment reached.

    Each character that is dropped counts as a word here.
    """
    count = 1
    for segment in range(first, len(offsets) - 1):
        start, end = signed(ends[count - 1]), signed(offsets[segment + 1])
        for index in range(start + 1, end + 1, LANES):
            if count > len(ends) - _SPARE:
                return count, segment
            inside = (unsigned(1) << unsigned(min(LANES, end - index))) - unsigned(1)
            for step in range(0, LANES, 8):
                eight = unsigned(load_eight(marks, index + step))
                # The product has the low bit of each byte in its top byte.
                bits = ((eight | eight >> unsigned(1)) & unsigned(_LOW_BITS)) * unsigned(_GATHERING) >> unsigned(56)
                chosen = bits & inside >> unsigned(step)
                store_chosen_range(PICKS, chosen, index, step, ends, count)
                count += count_bits(chosen)
        ends[count] = end
        count += start < end
        segment_ends[segment] = count - 1
    return count, len(offsets) - 1


@kernel
def _copy_kept(marks: np.ndarray, words: Strings, segment_ends: np.ndarray, kept: np.ndarray) -> int:
    """Makes the offsets and `segment_ends` those of the copy. Gives the count of the offsets."""
    data, ends = words
    start, word, count, used = signed(ends[0]), 0, 1, 0
    ends[0] = 0
    for segment in range(len(segment_ends) + 1):
        stop = signed(segment_ends[segment]) if segment < len(segment_ends) else len(ends) - 1
        while word < stop:
            word += 1
            end = signed(ends[unsigned(word)])
            if end - start <= 16 <= len(data) - start:
                store_eight(kept, used, load_eight(data, start))
                store_eight(kept, used + 8, load_eight(data, start + 8))
            else:
                copy_bytes(data, start, kept, used, end - start)
            is_kept = signed(marks[unsigned(start)]) & BEGINS
            used += (end - start) * is_kept
            ends[unsigned(count)] = used
            count, start = count + is_kept, end
        if segment < len(segment_ends):
            segment_ends[segment] = count - 1
    return count
