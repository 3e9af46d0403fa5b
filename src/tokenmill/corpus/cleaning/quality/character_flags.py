"""A byte of flags for each byte of a document. The quality kernels find words and lines in these, 64 at a time."""

from functools import cache

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.intrinsics import count_bits, load_eight, lowest_bit
from tokenmill.core.kernels.jit import inlined, inner
from tokenmill.core.kernels.strings import Strings, decode, signed, strings_of_arrow, unsigned
from tokenmill.core.kernels.vectors import LANES, translate_ascii
from tokenmill.corpus.cleaning.byte_search import BLOCK, load_first, padded
from tokenmill.corpus.cleaning.character_sets import PUNCTUATION, SENTENCE_ENDS

# Every byte of a character has SPACE or SENTENCE_END. Only its first has the other flags.
START, SPACE, LETTER, NOT_PUNCTUATION, LINE_BREAK, SYMBOL, SENTENCE_END, NOT_A_TO_Z = (1 << bit for bit in range(8))
EACH_BYTE = 0x0101010101010101
NEWLINE, RETURN, DOT = map(ord, "\n\r.")


def prepared(texts: pa.Array) -> tuple[Strings, np.ndarray]:
    """The texts as the kernels take them, with each Windows line end as an LF, and the flags by code point."""
    strings = strings_of_arrow(texts)
    if (strings.data == RETURN).any():
        import pyarrow.compute as pc

        strings = strings_of_arrow(pc.replace_substring(texts, "\r\n", "\n"))
    characters = _characters()
    characters.learn_all_in(strings)
    return padded(strings), characters.classes


@cache
def _characters() -> Characters:
    return Characters(_flags_of)


def _flags_of(characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    flags = [
        START
        | SPACE * character.isspace()
        | LETTER * character.isalpha()
        | NOT_PUNCTUATION * (character not in PUNCTUATION and character not in SENTENCE_ENDS)
        | LINE_BREAK * (character.splitlines() == [""])
        | SYMBOL * (character in "#.…")
        | SENTENCE_END * (character in SENTENCE_ENDS)
        | NOT_A_TO_Z * (not (character.isascii() and character.isalpha()))
        for character in characters
    ]
    return np.array(flags), np.ones(len(flags), bool)


@inner
def set_flags(data: np.ndarray, size: int, table: np.ndarray, flags: np.ndarray) -> int:
    """Gives the number of characters."""
    index, characters = 0, size
    while index < size:
        others = translate_ascii(table, data, index, flags, index)
        index += lowest_bit(unsigned(others | 1 << LANES))
        while index < size and data[unsigned(index)] >= 0x80:
            code, end = decode(data, index, size)
            found = signed(table[unsigned(code)])
            flags[unsigned(index)] = found
            for following in range(index + 1, end):
                flags[unsigned(following)] = found & (SPACE | SENTENCE_END)
            characters, index = characters - (end - index - 1), end
    for index in range(size, size + BLOCK + 1):
        flags[unsigned(index)] = SPACE
    return characters


@inlined
def count_starts(low: int, high: int) -> int:
    """The characters in 16 bytes of flags."""
    return count_bits(unsigned(low & EACH_BYTE | (high & EACH_BYTE) << 1))


@inlined
def count_characters(flags: np.ndarray, start: int, end: int) -> int:
    length = 0
    for index in range(start, end, 16):
        low, high = load_first(flags, index, end - index)
        length += count_starts(low, high)
    return length


@inlined
def skip_spaces(flags: np.ndarray, start: int, end: int) -> int:
    while start < end:
        others = ~load_eight(flags, start) & SPACE * EACH_BYTE
        start += lowest_bit(unsigned(others)) >> 3
        if others:
            break
    return min(start, end)


@inlined
def stripped(flags: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """A span without the spaces at either end."""
    start = skip_spaces(flags, start, end)
    while start < end and flags[unsigned(end - 1)] & SPACE:
        end -= 1
    return start, end


@inlined
def has_three_dots(data: np.ndarray, index: int) -> bool:
    return load_eight(data, index) & 0xFFFFFF == DOT * 0x010101
