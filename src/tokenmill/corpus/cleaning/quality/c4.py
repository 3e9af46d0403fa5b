"""C4's rules for lines: which of them stay, and without which citations."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.intrinsics import count_bits, load_eight, lowest_bit, store_eight
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, copy_bytes, decode, signed, strings_of_texts, unsigned
from tokenmill.core.kernels.vectors import LANES
from tokenmill.corpus.cleaning.byte_search import PADDING, bits_where, find_flagged, padded
from tokenmill.corpus.cleaning.quality.automata import ranges_of
from tokenmill.corpus.cleaning.quality.character_flags import (
    DOT,
    LINE_BREAK,
    NEWLINE,
    RETURN,
    SPACE,
    count_characters,
    has_three_dots,
    prepared,
    set_flags,
    skip_spaces,
    stripped,
)
from tokenmill.corpus.cleaning.quality.signal_names import LineRules

_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_PHRASES = ("lorem ipsum", "javascript", *_POLICIES)
_LOREM_IPSUM, _JAVASCRIPT, _POLICY, _CURLY = 1, 2, (1 << len(_PHRASES)) - 4, 1 << len(_PHRASES)
_CITATIONS = ("[edit]", "[citation needed]")  # and numbers in brackets
_OPENING, _CLOSING, _BRACE, _QUESTION, _EXCLAMATION, _QUOTE, _APOSTROPHE, _K = map(ord, "[]{?!\"'k")
_KELVIN = 0x212A  # the one letter beyond ASCII whose lower case is within it
_CASE = 0x20


class Wording(NamedTuple):
    phrases: Strings
    citations: Strings
    is_digit: np.ndarray  # by code point


class Kept(NamedTuple):
    """Room for the lines of a document that stay."""

    text: np.ndarray  # with an LF after each
    lengths: np.ndarray  # in bytes
    sources: np.ndarray  # where each starts in the document, or -1 if it has lost a citation
    breaks: np.ndarray  # of all the document's lines


class Left(NamedTuple):
    """What is left of a document. It counts the lines that would drop all of it too."""

    size: int  # of `Kept.text`
    lines: int
    lorem_ipsum_lines: int
    early_lorem_ipsum_lines: int  # before any line with a curly bracket
    curly_lines: int


@cache
def wording() -> Wording:
    is_digit = np.zeros(CODE_POINTS, np.bool_)
    for start, end in ranges_of(r"\d"):
        is_digit[start:end] = True
    return Wording(padded(strings_of_texts(_PHRASES)), padded(strings_of_texts(_CITATIONS)), is_digit)


def room_to_keep(size: int) -> Kept:
    return Kept._make(np.empty(size + PADDING, kind) for kind in (np.uint8, np.int32, np.int32, np.int32))


def remove_lines(rules: LineRules, texts: pa.Array) -> pa.Array:
    """C4's text of each document."""
    strings, table = prepared(texts)
    flags, kept = np.empty(strings.longest + PADDING, np.uint8), room_to_keep(strings.longest)
    data, offsets = np.empty(len(strings.data), np.uint8), np.zeros(strings.size + 1, np.int32)
    _remove_all(strings, table, rules, wording(), flags, kept, data, offsets)
    return Strings(data[: offsets[-1]], offsets).to_arrow().view(pa.string())


@kernel
def _remove_all(
    texts: Strings,
    table: np.ndarray,
    rules: LineRules,
    wording: Wording,
    flags: np.ndarray,
    kept: Kept,
    out: np.ndarray,
    offsets: np.ndarray,
) -> None:
    for text in range(len(offsets) - 1):
        data, size = texts.data[texts.offsets[text] :], signed(texts.offsets[text + 1]) - texts.offsets[text]
        set_flags(data, size, table, flags)
        size = keep_lines(data, size, flags, rules, wording, kept).size
        set_flags(kept.text, size, table, flags)
        start, end = stripped(flags, 0, size)
        copy_bytes(kept.text, start, out, offsets[text], end - start)
        offsets[text + 1] = offsets[text] + end - start


@inner
def keep_lines(data: np.ndarray, size: int, flags: np.ndarray, rules: LineRules, wording: Wording, kept: Kept) -> Left:
    """Lines are those of `str.splitlines`."""
    out, breaks = kept.text, kept.breaks
    following = written = lines = lorem_ipsum = early = curly = 0
    count = find_flagged(flags, size, LINE_BREAK, breaks)
    breaks[count] = size
    for line in range(count + 1):
        start, end = following, signed(breaks[unsigned(line)])
        following = decode(data, end, size)[1]
        if start >= size or (start == end > 0 and data[unsigned(end)] == NEWLINE and data[unsigned(end - 1)] == RETURN):
            continue
        start, end = stripped(flags, start, end)
        if _count_words(flags, start, end, rules.least_words) < rules.least_words:
            continue
        if end - start > rules.longest_word > 0 and _longest_word(flags, start, end) > rules.longest_word:
            continue
        whole, end = end - start, _copy_line(data, start, end, rules.removes_citations, wording, out, written)
        if rules.needs_sentence_end and not _ends_sentence(out, written, end):
            continue
        found = _find_phrases(out, written, end, wording.phrases)
        if found & _LOREM_IPSUM:
            lorem_ipsum, early = lorem_ipsum + 1, early + (curly == 0)
        if rules.drops_javascript and found & _JAVASCRIPT:
            continue
        curly += found & _CURLY != 0
        if not (rules.drops_policies and found & _POLICY):
            kept.lengths[lines], kept.sources[lines] = end - written, start if end - written == whole else -1
            out[unsigned(end)], written, lines = NEWLINE, end + 1, lines + 1
    return Left(written, lines, lorem_ipsum, early, curly)


@inlined
def _bits_within(bits: int, index: int, end: int) -> int:
    return bits & (1 << min(end - index, LANES)) - 1


@inlined
def _count_words(flags: np.ndarray, start: int, end: int, enough: int) -> int:
    """As `str.split` gives them."""
    count, space_before = 0, 1
    while start < end and count < enough:
        spaces = bits_where(flags, start, SPACE, SPACE)
        count += count_bits(unsigned(_bits_within(~spaces & (spaces << 1 | space_before), start, end)))
        start, space_before = start + LANES, spaces >> LANES - 1
    return count


@inlined
def _longest_word(flags: np.ndarray, start: int, end: int) -> int:
    longest = 0
    while start < end:
        index = start
        while not flags[unsigned(index)] & SPACE:
            index += 1
        longest, start = max(longest, count_characters(flags, start, index)), skip_spaces(flags, index, end)
    return longest


@inlined
def _copy_line(
    data: np.ndarray, start: int, end: int, removes_citations: int, wording: Wording, out: np.ndarray, written: int
) -> int:
    """Gives the end of the copy."""
    while start < end:
        for step in range(0, LANES, 8):
            store_eight(out, written + step, load_eight(data, start + step))
        brackets = bits_where(data, start, 0xFF, _OPENING) if removes_citations else 0
        length = min(lowest_bit(unsigned(brackets)), LANES, end - start)
        start, written = start + length, written + length
        if length < LANES and start < end:
            citation = _citation_length(data, start, end, wording)
            start, written = start + max(citation, 1), written + (citation == 0)
    return written


@inner
def _citation_length(data: np.ndarray, start: int, end: int, wording: Wording) -> int:
    for citation in range(len(wording.citations.offsets) - 1):
        length = _phrase_length(data, start, end, wording.citations, citation, False)
        if length:
            return length
    index = start + 1
    while index < end:
        code, index = decode(data, index, end)
        if not wording.is_digit[unsigned(code)]:
            return index - start if code == _CLOSING else 0
    return 0


@inlined
def _ends_sentence(data: np.ndarray, start: int, end: int) -> bool:
    if start == end or (end - start >= 3 and has_three_dots(data, end - 3)):
        return False
    return data[unsigned(end - 1)] in (DOT, _QUESTION, _EXCLAMATION, _QUOTE, _APOSTROPHE)


@inlined
def _find_phrases(data: np.ndarray, start: int, end: int, phrases: Strings) -> int:
    """A bit for each phrase that a line holds, in any case, and one for a curly bracket."""
    found = 0
    for index in range(start, end, LANES):
        found |= _CURLY * (_bits_within(bits_where(data, index, 0xFF, _BRACE), index, end) != 0)
        for phrase in range(len(_PHRASES)):
            likely = _bits_within(-1, index, end)
            for step in range(3):  # none has a k among its first three letters
                letter = phrases.data[unsigned(phrases.offsets[phrase] + step)]
                likely &= bits_where(data, index + step, 0xFF - _CASE, letter - _CASE)
            while likely:
                found |= (
                    _phrase_length(data, index + lowest_bit(unsigned(likely)), end, phrases, phrase, True) > 0
                ) << phrase
                likely &= likely - 1
    return found


@inlined
def _phrase_length(data: np.ndarray, start: int, end: int, phrases: Strings, phrase: int, any_case: bool) -> int:
    """The bytes of the phrase if it stands at `start`, or 0."""
    index = start
    for place in range(phrases.offsets[phrase], phrases.offsets[phrase + 1]):
        if index >= end:
            return 0
        code, index = decode(data, index, end)
        if any_case:
            code = _K if code == _KELVIN else code + _CASE * (0x41 <= code <= 0x5A)
        if code != phrases.data[unsigned(place)]:
            return 0
    return index - start
