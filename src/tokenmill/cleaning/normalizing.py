"""The normalized words of documents, as hashes: what near copies and benchmark overlap compare.

Text is lower-cased, each number becomes 0, punctuation becomes a space, and accents go. Python works out once what
becomes of each distinct character. In a script without spaces, each character is a word.
"""

import re
import unicodedata
from functools import partial
from typing import NamedTuple

import numpy as np

from tokenmill.cleaning.punctuation import PUNCTUATION
from tokenmill.cleaning.scanning import BLOCK, ODD_FACTOR, PADDING, bits_where, find_words, hash_span, padded
from tokenmill.kernels.intrinsics import copy_sixteen, lowest_bit, mix
from tokenmill.kernels.jit import borrowing, inlined
from tokenmill.kernels.strings import CODE_POINTS, Strings, decode, signed, unsigned
from tokenmill.kernels.vectors import LANES, translate_ascii
from tokenmill.splitting.characters import Characters

# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Bopomofo, Yi and Han.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\u3400-\u4dbf\u4e00-\ua48f\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff]"
)
_DECIMAL_MARKS = ".,\u060c\u066b\u2396\u2397\u2398"
# A character's class is the length of its replacement, and these flags.
_LENGTH, _DIGIT, _DECIMAL_MARK, _KNOWN = 0x1F, 0x20, 0x40, 0x80
_MOST_GROWTH = 3  # a Hangul syllable becomes three letters
_SPACE, _ZERO = ord(" "), ord("0")


class WordHashes(NamedTuple):
    """The words of text `i` are `hashes[offsets[i]:offsets[i + 1]]`."""

    hashes: np.ndarray
    offsets: np.ndarray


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
        self._hashes = np.empty(0, np.int64)

    def words(self, texts: Strings) -> WordHashes:
        """The result holds until the next call."""
        self._characters.learn_all_in(texts)
        if len(self._hashes) < len(texts.data):
            self._hashes = np.empty(2 * len(texts.data), np.int64)
        words = WordHashes(self._hashes, np.zeros(texts.size + 1, np.int64))
        size = _MOST_GROWTH * texts.longest + PADDING
        _hash_words(padded(texts), self._tables, np.empty(size, np.uint8), np.empty(size, np.int32), words)
        return words


def _learn(table: np.ndarray, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Write the replacements of the characters to `table`, and give their classes."""
    replacements = [_replacement(character).encode() for character in characters]
    packed = b"".join(replacement.ljust(16, b"\0") for replacement in replacements)
    table[list(map(ord, characters))] = np.frombuffer(packed, np.int64).reshape(-1, 2)
    classes = [
        _KNOWN | _DIGIT * character.isdecimal() | _DECIMAL_MARK * (character in _DECIMAL_MARKS) | len(replacement)
        for character, replacement in zip(characters, replacements, strict=True)
    ]
    return np.array(classes), np.ones(len(classes), bool)


def _replacement(character: str) -> str:
    if character in PUNCTUATION or character.isspace():
        return " "
    # The lower case of Σ depends on its place in the word, so both forms count as one.
    parts = unicodedata.normalize("NFD", character.lower().replace("ς", "σ"))
    bare = "".join(part for part in parts if unicodedata.category(part) != "Mn")
    return f" {bare} " if bare and _UNSPACED.match(character) else bare


@borrowing
def _hash_words(texts: Strings, tables: _Tables, normal: np.ndarray, bounds: np.ndarray, words: WordHashes) -> None:
    total = 0
    for text in range(len(texts.offsets) - 1):
        size = _normalize(texts.data, signed(texts.offsets[text]), signed(texts.offsets[text + 1]), tables, normal)
        count = find_words(normal, size, 0xFF, _SPACE, bounds)
        for word in range(count):
            start, end = signed(bounds[unsigned(2 * word)]), signed(bounds[unsigned(2 * word + 1)])
            words.hashes[unsigned(total + word)] = hash_span(normal, start, end)
        total += count
        words.offsets[text + 1] = total


@inlined
def _normalize(data: np.ndarray, index: int, end: int, tables: _Tables, normal: np.ndarray) -> int:
    size = 0
    while index < end:
        others = translate_ascii(tables.ascii, data, index, normal, size)
        others |= bits_where(data, index, 0xF8, _ZERO) | bits_where(data, index, 0xFE, _ZERO + 8)
        if not others and index + LANES <= end:
            index, size = index + LANES, size + LANES
            continue
        plain = min(lowest_bit(unsigned(others)), end - index)
        index, size = index + plain, size + plain
        while index < end:
            code, after = decode(data, index, end)
            found = signed(tables.classes[unsigned(code)])
            if found & _DIGIT:
                normal[unsigned(size)] = _ZERO
                index, size = _end_of_number(data, after, end, tables.classes), size + 1
            else:
                copy_sixteen(tables.replacements, 2 * code, normal, size)
                index, size = after, size + (found & _LENGTH)
            if data[unsigned(index)] < 0x80:
                break
    for place in range(size, size + BLOCK + 1):
        normal[unsigned(place)] = _SPACE
    return size


@inlined
def _end_of_number(data: np.ndarray, index: int, end: int, classes: np.ndarray) -> int:
    """A number is digits, and then perhaps a decimal mark with more digits."""
    has_mark = False
    while index < end:
        code, after = decode(data, index, end)
        if not classes[unsigned(code)] & _DIGIT:
            if has_mark or after == end or not classes[unsigned(code)] & _DECIMAL_MARK:
                break
            if not classes[unsigned(decode(data, after, end)[0])] & _DIGIT:
                break
            has_mark = True
        index = after
    return index


def runs_of(words: WordHashes, length: int) -> WordHashes:
    """The hash of each run of `length` words. They take the place of the words' own hashes."""
    runs = WordHashes(words.hashes, np.zeros_like(words.offsets))
    _hash_runs(words, length, runs.offsets)
    return runs


@borrowing
def _hash_runs(words: WordHashes, length: int, offsets: np.ndarray) -> None:
    hashes, total, oldest_factor = words.hashes, 0, unsigned(1)
    for _ in range(length - 1):
        oldest_factor *= ODD_FACTOR
    for text in range(len(offsets) - 1):
        start, end, rolling = words.offsets[text], words.offsets[text + 1], unsigned(0)
        for word in range(start, min(start + length - 1, end)):
            rolling = rolling * ODD_FACTOR + unsigned(hashes[unsigned(word)])
        for word in range(start, end - length + 1):
            run = rolling * ODD_FACTOR + unsigned(hashes[unsigned(word + length - 1)])
            rolling = run - unsigned(hashes[unsigned(word)]) * oldest_factor
            hashes[unsigned(total)], total = mix(signed(run), length), total + 1
        offsets[text + 1] = total
