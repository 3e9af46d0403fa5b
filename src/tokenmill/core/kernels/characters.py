"""The class of each character. It is asked of `tokenizers` when the character first turns up, since Unicode
versions differ from library to library.
"""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from tokenizers import Regex, normalizers

from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, all_ascii, decode, signed, unsigned

EDGE = 0  # beyond either end of a segment; in a table, a character that has not turned up yet
SPACE = 1
BLANK = 2  # other whitespace
LINE_END = 3
DIGIT = 4
SYMBOL = 5
APOSTROPHE = 6
SLASH = 7
LOWER = 8  # any letter, where case does not matter
UPPER = 9
CASELESS = 10
MARK = 11
UNSURE = 12  # its neighbours or the normalizer decide what it is, so it is never cut from what comes before
STICKY = 13  # and this one not from what comes after, either

WHITESPACE = (SPACE, BLANK, LINE_END)
SYMBOLS = (SYMBOL, APOSTROPHE, SLASH)
LETTERS = (LOWER, UPPER, CASELESS)

# Gives each character's class, and whether it is plain: whether a scanner can tell what the tokenizer makes of it.
Classify = Callable[[list[str]], tuple[np.ndarray, np.ndarray]]

_SURROGATES = range(0xD800, 0xE000)


class Characters:
    """Tables by code point, which threads share. An entry is written once."""

    def __init__(self, classify: Classify) -> None:
        self.classes = np.zeros(CODE_POINTS, np.uint8)
        self.plain = np.zeros(CODE_POINTS, np.bool_)
        self._classify = classify
        self._lock = threading.Lock()
        self._learn(np.arange(0x80))

    def learn_all_in(self, texts: Strings) -> None:
        with self._lock:
            new = np.zeros(CODE_POINTS, np.bool_)
            if _mark_new(self.classes, texts, new):
                self._learn(np.flatnonzero(new))

    def _learn(self, codes: np.ndarray) -> None:
        classes, plain = self._classify(["\ufffd" if code in _SURROGATES else chr(code) for code in codes.tolist()])
        self.plain[codes] = plain
        self.classes[codes] = classes  # last, since this tells other threads that the entry is whole


@kernel
def _mark_new(classes: np.ndarray, texts: Strings, new: np.ndarray) -> bool:
    found = False
    for text in range(len(texts.offsets) - 1):
        index, end = signed(texts.offsets[text]), signed(texts.offsets[text + 1])
        while index < end:
            if index + 8 <= end and all_ascii(texts.data, index):
                index += 8
                continue
            code, index = decode(texts.data, index, end)
            if classes[unsigned(code)] == EDGE:
                new[code] = found = True
    return found


def matching(pattern: str, characters: Sequence[str]) -> np.ndarray:
    """Which of the characters a pattern for one character matches, in the regular expressions of `tokenizers`."""
    text = "".join(characters)
    matched = set(characters) - set(normalizers.Replace(Regex(pattern), "").normalize_str(text))
    return np.array([character in matched for character in characters], np.bool_)


def by_patterns(patterns: dict[int, str], default: int, characters: Sequence[str]) -> np.ndarray:
    """For each character, the first class whose pattern matches it."""
    return np.select([matching(pattern, characters) for pattern in patterns.values()], list(patterns), default)


def combining(characters: Sequence[str]) -> np.ndarray:
    """Which characters Unicode normalization may join to the one before: marks, jamo, and any too new to tell."""
    return matching(r"[\p{M}\p{Cn}\x{1100}-\x{11FF}\x{16D67}]", characters)
