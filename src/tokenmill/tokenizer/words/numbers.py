"""SuperBPE's words: a text stays whole, but for its numbers, whose digits go in threes from the right.

It is the split that llama.cpp knows as `superbpe`. "In 12345 cases" gives "In ", "12", "345" and " cases".
"""

from functools import cache

import numpy as np

from tokenmill.core.kernels.characters import DIGIT, EDGE, LOWER, SYMBOL, Characters, by_patterns
from tokenmill.core.kernels.jit import inner, kernel
from tokenmill.core.kernels.strings import Strings, decode, signed, strings, unsigned
from tokenmill.tokenizer.base import Base, TokenizerJson, components

_CUTS = [
    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    for pattern in (r"\p{N}+", r"(?=(\d{3})+(?!\d))")
]
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
PRE_TOKENIZER: TokenizerJson = {"type": "Sequence", "pretokenizers": [*_CUTS, _TO_BYTES]}
_OTHER_NUMBER, _TEXT = SYMBOL, LOWER  # ½ is a number, but not a digit
_NEW_CHARACTER = -1


def cuts_only_at_numbers(base: Base) -> bool:
    *cuts, last = components(base.spec["pre_tokenizer"]) or [{}]
    return cuts == _CUTS and last | {"trim_offsets": True} == _TO_BYTES and not components(base.spec["normalizer"])


def cut_at_numbers(texts: Strings) -> tuple[Strings, np.ndarray]:
    """The words, and `firsts`: those of text `i` are the ones from `firsts[i]` up to `firsts[i + 1]`."""
    characters = _characters()
    offsets, firsts = np.empty(len(texts.data) + 1, np.int32), np.empty(texts.size + 1, np.int32)
    while (count := _cut(characters.classes, texts, offsets, firsts)) == _NEW_CHARACTER:
        characters.learn_all_in(texts)
    return strings(texts.data, offsets[: count + 1]), firsts


@cache
def _characters() -> Characters:
    classes = {DIGIT: r"\d", _OTHER_NUMBER: r"\p{N}"}
    return Characters(lambda found: (by_patterns(classes, _TEXT, found), np.ones(len(found), np.bool_)))


@kernel
def _cut(classes: np.ndarray, texts: Strings, offsets: np.ndarray, firsts: np.ndarray) -> int:
    data, count = texts.data, 0
    offsets[0], firsts[0] = texts.offsets[0], 0
    for text in range(len(firsts) - 1):
        index, end = signed(texts.offsets[text]), signed(texts.offsets[text + 1])
        in_number, digits_left = False, 0
        while index < end:
            code, after = decode(data, index, end)
            kind = classes[unsigned(code)]
            if kind != _TEXT or in_number:
                if kind == EDGE:
                    return _NEW_CHARACTER
                if kind == DIGIT and not digits_left:
                    digits_left = _count_digits(classes, data, index, end)
                begins = in_number != (kind != _TEXT) or (kind == DIGIT and digits_left % 3 == 0)
                if begins and offsets[count] < index:
                    count += 1
                    offsets[count] = index
                in_number, digits_left = kind != _TEXT, digits_left - (kind == DIGIT)
            index = after
        if offsets[count] < end:
            count += 1
            offsets[count] = end
        firsts[text + 1] = count
    return count


@inner
def _count_digits(classes: np.ndarray, data: np.ndarray, index: int, end: int) -> int:
    count = 0
    while index < end:
        code, index = decode(data, index, end)
        if classes[unsigned(code)] != DIGIT:
            break
        count += 1
    return count
