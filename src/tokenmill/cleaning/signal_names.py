"""The counts that are stored for each document. They have a file of their own, so that deciding needs no Numba."""

from enum import IntEnum, auto

# Kernels compile these values in. Because this file names tokenmill.kernels, an edit to it compiles them again.
LONGEST_LINE = 65535  # a longer line is stored as this long


class Signal(IntEnum):
    CHARACTERS = 0
    WORDS = auto()
    REAL_WORDS = auto()  # those that are more than punctuation
    REAL_WORD_CHARACTERS = auto()
    WORDS_WITH_LETTER = auto()
    STOP_WORDS = auto()  # different ones
    HASHES = auto()
    ELLIPSES = auto()
    NEWLINES = auto()
    LINES = auto()  # as `str.splitlines` gives them
    BULLET_LINES = auto()
    ELLIPSIS_LINES = auto()
    PARAGRAPHS = auto()
    REPEATED_PARAGRAPHS = auto()
    REPEATED_PARAGRAPH_CHARACTERS = auto()
    SPLIT_LINES = auto()  # between runs of LF
    REPEATED_LINES = auto()
    REPEATED_LINE_CHARACTERS = auto()
    FILLED_LINES = auto()  # between LFs, and not blank
    PUNCTUATED_LINES = auto()
    REPEATED_FILLED_CHARACTERS = auto()
    TOP_2_WORDS = auto()  # this and the following count characters
    TOP_3_WORDS = auto()
    TOP_4_WORDS = auto()
    REPEATED_5_WORDS = auto()
    REPEATED_6_WORDS = auto()
    REPEATED_7_WORDS = auto()
    REPEATED_8_WORDS = auto()
    REPEATED_9_WORDS = auto()
    REPEATED_10_WORDS = auto()
