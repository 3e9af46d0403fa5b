"""The tables of safe cuts, for each family of pre-tokenizers.

A rule speaks of four neighbours: `earlier` and `before`, then the cut, then `after` and `later`. Leaving a cut out
is safe, with one exception that `_spaces` explains.
"""

import numpy as np

from tokenmill.core.kernels.characters import (
    APOSTROPHE,
    BLANK,
    DIGIT,
    EDGE,
    LETTERS,
    LINE_END,
    LOWER,
    MARK,
    SLASH,
    SPACE,
    STICKY,
    SYMBOL,
    SYMBOLS,
    UNSURE,
    UPPER,
    WHITESPACE,
)

_CLASSES = 16


class _Neighbour:
    def __init__(self, axis: int) -> None:
        self.kind = np.arange(_CLASSES).reshape([_CLASSES if other == axis else 1 for other in range(4)])
        self.white = self.is_in(*WHITESPACE)
        self.visible = ~self.is_in(EDGE, *WHITESPACE)
        self.letter = self.is_in(*LETTERS)
        self.digit = self.is_in(DIGIT)
        self.symbol = self.is_in(*SYMBOLS)

    def is_in(self, *classes: int) -> np.ndarray:
        return np.isin(self.kind, classes)


earlier, before, after, later = map(_Neighbour, range(4))
_digit_edges = before.digit & (after.letter | after.symbol) | (before.letter | before.symbol) & after.digit


def _table(rule: np.ndarray) -> np.ndarray:
    inside = ~before.is_in(EDGE) & ~after.is_in(EDGE)
    return np.broadcast_to(rule & inside, (_CLASSES,) * 4).astype(np.uint8, order="C")


def _spaces(*kinds: int) -> np.ndarray:
    """Before a run of whitespace, and before the last of a run that something follows.

    A pattern sets that last one apart by looking ahead. A rule that cuts after it counts on the cut before it.
    """
    return after.is_in(*kinds) & (before.visible & ~before.is_in(STICKY) | before.white & later.visible)


def gpt2() -> np.ndarray:
    """An apostrophe may begin a contraction, so it stays with the letters after it."""
    letter_edges = before.letter & after.symbol | before.is_in(SYMBOL, SLASH) & after.letter
    after_blank = before.is_in(BLANK, LINE_END) & after.visible
    return _table(_spaces(*WHITESPACE) | after_blank | _digit_edges | letter_edges)


def llama3(digits: int) -> np.ndarray:
    return _table(_like_llama3(digits, symbol_after_letter=after.symbol, after_line=after.visible, run=earlier.symbol))


def o200k() -> np.ndarray:
    """Here a contraction stays with its word, slashes go on after a line end, and a capital begins a word."""
    not_slash = after.visible & ~after.is_in(SLASH)
    shared = _like_llama3(3, after.is_in(SYMBOL, SLASH), not_slash, run=earlier.is_in(SYMBOL, APOSTROPHE))
    return _table(shared | ~earlier.is_in(APOSTROPHE) & before.is_in(LOWER) & after.is_in(UPPER))


def _like_llama3(digits: int, symbol_after_letter: np.ndarray, after_line: np.ndarray, run: np.ndarray) -> np.ndarray:
    """One symbol or blank goes with the letters after it, unless the symbol is the last of a `run`."""
    lines = (before.letter | before.digit) & after.is_in(LINE_END) | before.is_in(LINE_END) & after_line
    letter_edges = before.letter & symbol_after_letter | (run | earlier.is_in(SPACE)) & before.symbol & after.letter
    after_blank = before.is_in(SPACE, BLANK) & after.digit | before.is_in(BLANK) & after.symbol
    single_digits = before.digit & after.digit & (digits == 1)
    return _spaces(SPACE, BLANK) | lines | _digit_edges | letter_edges | after_blank | single_digits


def delimited() -> np.ndarray:
    """Whitespace is dropped, and each SYMBOL is a word of its own."""
    around_symbols = before.is_in(SYMBOL) & after.is_in(LOWER, SYMBOL) | before.is_in(LOWER, UNSURE) & after.symbol
    # Normalization may join `later` to `after`, which is then of another class.
    return _table(_spaces(SPACE) | around_symbols & ~later.is_in(UNSURE, STICKY))


def before_each_space() -> np.ndarray:
    return _table(after.is_in(SPACE))


def between_word_and_space() -> np.ndarray:
    """The word's last character must still be there, and still not be whitespace, once it is normalized."""
    return _table((before.is_in(LOWER) | earlier.is_in(LOWER, MARK) & before.is_in(MARK)) & after.is_in(SPACE))


def sentencepiece() -> np.ndarray:
    """Not safe cuts, but the words themselves. The classes that the rule does not name are scripts."""
    lone_space = before.is_in(SPACE) & ~earlier.white & ~after.digit
    spaces = before.visible & after.white | before.white & after.visible & ~lone_space
    # A mark belongs to the script of its letter.
    other_script = (before.kind != after.kind) & ~after.is_in(MARK) & (~before.is_in(MARK) | after.is_in(SYMBOL))
    return _table(spaces | before.visible & after.visible & (before.digit | after.digit | other_script))
