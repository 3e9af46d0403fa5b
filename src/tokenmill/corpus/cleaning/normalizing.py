"""The normalized words of documents, as hashes: what near copies and benchmark overlap compare.

Text is lower-cased, punctuation becomes a space, accents go, and the digits of every script become ASCII's. Python
works out once what becomes of each distinct character. In a script without spaces, each character is a word.
"""

import re
import unicodedata
from functools import partial
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.intrinsics import copy_sixteen, lowest_bit
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, decode, signed, unsigned
from tokenmill.core.kernels.vectors import LANES, translate_ascii
from tokenmill.corpus.cleaning.byte_search import BLOCK, PADDING, find_words, hash_span, padded
from tokenmill.corpus.cleaning.character_sets import PUNCTUATION, UNSPACED

_UNSPACED = re.compile(f"[{UNSPACED}]")
# A character's class is the length of its replacement, and this flag.
_LENGTH, _KNOWN = 0x1F, 0x80
_MOST_GROWTH = 3  # a Hangul syllable becomes three letters
_SPACE = ord(" ")


class WordHashes(NamedTuple):
    """The words of text `i` are `hashes[offsets[i]:offsets[i + 1]]`."""

    hashes: np.ndarray
    offsets: np.ndarray
    characters: np.ndarray  # the code point of each word that is a single character, and 0 for the others


class _Tables(NamedTuple):
    ascii: np.ndarray
    classes: np.ndarray
    replacements: np.ndarray  # 16 bytes for each code point


class Normalizer:
    def __init__(self) -> None:
        replacements = np.zeros((CODE_POINTS, 2), np.int64)
        # A method here would make a cycle, and the buffers of finished steps would pile up until Python collects them.
        self._characters = Characters(partial(_learn, replacements))
        ascii = replacements[:0x80, 0].astype(np.uint8)
        self._tables = _Tables(ascii, self._characters.classes, replacements.ravel())
        self._hashes, self._single = np.empty(0, np.int64), np.empty(0, np.int32)

    def words(self, texts: Strings) -> WordHashes:
        """The result holds until the next call."""
        self._characters.learn_all_in(texts)
        if len(self._hashes) < len(texts.data):
            self._hashes, self._single = np.empty(room := 2 * len(texts.data), np.int64), np.empty(room, np.int32)
        words = WordHashes(self._hashes, np.zeros(texts.size + 1, np.int64), self._single)
        size = _MOST_GROWTH * texts.longest + PADDING
        _hash_words(padded(texts), self._tables, np.empty(size, np.uint8), np.empty(size, np.int32), words)
        return words


def _learn(table: np.ndarray, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Write the replacements of the characters to `table`, and give their classes."""
    replacements = [_replacement(character).encode() for character in characters]
    packed = b"".join(replacement.ljust(16, b"\0") for replacement in replacements)
    table[list(map(ord, characters))] = np.frombuffer(packed, np.int64).reshape(-1, 2)
    classes = [_KNOWN | len(replacement) for replacement in replacements]
    return np.array(classes), np.ones(len(classes), bool)


def _replacement(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    if character in PUNCTUATION or character.isspace():
        return " "
    # The lower case of Σ depends on its place in the word, so both forms count as one.
    parts = unicodedata.normalize("NFD", character.lower().replace("ς", "σ"))
    bare = "".join(part for part in parts if unicodedata.category(part) != "Mn")
    return f" {bare} " if bare and _UNSPACED.match(character) else bare


@kernel
def _hash_words(texts: Strings, tables: _Tables, normal: np.ndarray, bounds: np.ndarray, words: WordHashes) -> None:
    total = 0
    for text in range(len(texts.offsets) - 1):
        size = _normalize(texts.data, signed(texts.offsets[text]), signed(texts.offsets[text + 1]), tables, normal)
        count = find_words(normal, size, 0xFF, _SPACE, bounds)
        for word in range(count):
            start, end = signed(bounds[unsigned(2 * word)]), signed(bounds[unsigned(2 * word + 1)])
            words.hashes[unsigned(total + word)] = hash_span(normal, start, end)
            code, after = decode(normal, start, end)
            words.characters[unsigned(total + word)] = code * (after == end)
        total += count
        words.offsets[text + 1] = total


@inlined
def _normalize(data: np.ndarray, index: int, end: int, tables: _Tables, normal: np.ndarray) -> int:
    size = 0
    while index < end:
        others = translate_ascii(tables.ascii, data, index, normal, size)
        if not others and index + LANES <= end:
            index, size = index + LANES, size + LANES
            continue
        plain = min(lowest_bit(unsigned(others)), end - index)
        index, size = index + plain, size + plain
        while index < end:
            code, index = decode(data, index, end)
            copy_sixteen(tables.replacements, 2 * code, normal, size)
            size += signed(tables.classes[unsigned(code)]) & _LENGTH
            if data[unsigned(index)] < 0x80:
                break
    for place in range(size, size + BLOCK + 1):
        normal[unsigned(place)] = _SPACE
    return size
