"""What the quality kernels are given, and the counts that they store. A cached run imports only these."""

from enum import IntEnum, auto
from typing import NamedTuple

# Kernels compile these values in. Because this file names tokenmill.core.kernels, an edit to it compiles them again.
LONGEST_LINE = 65535  # a longer line is stored as this long


class LineRules(NamedTuple):
    """The settings of C4 that decide the text of a document. 0 turns one off."""

    least_words: int
    longest_word: int
    removes_citations: int
    needs_sentence_end: int
    drops_javascript: int
    drops_policies: int


class Signal(IntEnum):
    CHARACTERS = 0
    WORDS = auto()
    NEWLINES = auto()
    FILLED_LINES = auto()  # between LFs, and not blank
    PUNCTUATED_LINES = auto()
    REPEATED_FILLED_CHARACTERS = auto()
    LEFT_CHARACTERS = auto()  # the six above once more, in the text that C4 leaves
    LEFT_WORDS = auto()
    LEFT_NEWLINES = auto()
    LEFT_FILLED_LINES = auto()
    LEFT_PUNCTUATED_LINES = auto()
    LEFT_REPEATED_FILLED_CHARACTERS = auto()
    LEFT_SENTENCES = auto()
    LOREM_IPSUM_LINES = auto()
    EARLY_LOREM_IPSUM_LINES = auto()  # before any line with a curly bracket
    CURLY_LINES = auto()
    REAL_WORDS = auto()  # those that are more than punctuation
    REAL_WORD_CHARACTERS = auto()
    WORDS_WITH_LETTER = auto()
    STOP_WORDS = auto()  # different ones
    HASHES = auto()
    ELLIPSES = auto()
    LINES = auto()  # as `str.splitlines` gives them
    BULLET_LINES = auto()
    ELLIPSIS_LINES = auto()
    PARAGRAPHS = auto()
    REPEATED_PARAGRAPHS = auto()
    REPEATED_PARAGRAPH_CHARACTERS = auto()
    SPLIT_LINES = auto()  # between runs of LF
    REPEATED_LINES = auto()
    REPEATED_LINE_CHARACTERS = auto()
    TOP_2_WORDS = auto()  # this and the following count characters
    TOP_3_WORDS = auto()
    TOP_4_WORDS = auto()
    REPEATED_5_WORDS = auto()
    REPEATED_6_WORDS = auto()
    REPEATED_7_WORDS = auto()
    REPEATED_8_WORDS = auto()
    REPEATED_9_WORDS = auto()
    REPEATED_10_WORDS = auto()
