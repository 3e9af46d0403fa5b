"""The characters of a word table."""

import sys
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.learning.counting.table import WordTable
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS

_REPLACEMENT = 0xFFFD
_LAST_CODE = sys.maxunicode
_BYTE_CODES = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}


class CharacterCounts(NamedTuple):
    """Weighted counts, in code point order, of the characters as a vocabulary spells them."""

    total: dict[str, int]
    inner: dict[str, int]  # not first in its word
    final: dict[str, int]  # last in its word


def count_characters(table: WordTable, byte_level: bool) -> CharacterCounts:
    code_count = 256 if byte_level else 0x10000 if table.data.max(initial=0) < 0xF0 else _LAST_CODE + 1
    total, first, final = np.zeros((3, code_count), np.int64)
    _count_characters(table, byte_level, total, first, final)
    seen = sorted((character_of(code, byte_level), code) for code in np.flatnonzero(total).tolist())
    characters, codes = [character for character, _ in seen], [code for _, code in seen]
    columns = (total[codes], total[codes] - first[codes], final[codes])
    return CharacterCounts(
        *({key: count for key, count in zip(characters, column.tolist(), strict=True) if count} for column in columns)
    )


def table_length(table: WordTable, byte_level: bool) -> int:
    """The number of characters in the distinct words."""
    return int(table.offsets[-1] - table.offsets[0]) if byte_level else _table_length(table)


def character_of(code: int, byte_level: bool) -> str:
    return BYTE_CHARACTERS[code] if byte_level else chr(code)


def code_of(character: str, byte_level: bool) -> int | None:
    """What `read_character` gives for a character of a vocabulary; None if no word can hold it."""
    return _BYTE_CODES.get(character) if byte_level else ord(character)


@inlined
def read_character(data: np.ndarray, at: int, end: int, byte_level: bool) -> tuple[int, int]:
    """The byte or the code point at `at`, and where the next begins. Broken UTF-8 reads as U+FFFD."""
    lead: Any = np.int64(data[at])
    if byte_level or lead < 0x80:
        return lead, at + 1
    width = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    if lead < 0xC0 or at + width > end:
        return _REPLACEMENT, at + 1
    code = lead & (0x7F >> width)
    for following in range(at + 1, at + width):
        code = code << 6 | data[following] & 0x3F
    return min(code, _LAST_CODE), at + width


@kernel
def _count_characters(
    table: WordTable, byte_level: bool, total: np.ndarray, first: np.ndarray, final: np.ndarray
) -> None:
    for word in range(len(table.counts)):
        count, end = table.counts[word], table.offsets[word + 1]
        code, at = read_character(table.data, table.offsets[word], end, byte_level)
        first[code] += count
        total[code] += count
        while at < end:
            code, at = read_character(table.data, at, end, byte_level)
            total[code] += count
        final[code] += count


@kernel
def _table_length(table: WordTable) -> int:
    length = 0
    for word in range(len(table.counts)):
        at, end = table.offsets[word], table.offsets[word + 1]
        while at < end:
            at = read_character(table.data, at, end, False)[1]
            length += 1
    return length
