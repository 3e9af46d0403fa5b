"""Measuring documents for the quality rules. A signal is a count; `quality.py` divides them and decides.

Each byte first gets the flags of its character. Words and lines are then found in the flags, 64 bytes at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.cleaning.punctuation import PUNCTUATION, SENTENCE_ENDS
from tokenmill.cleaning.repetition import Matching, Words, measure_repeated_runs, measure_top_runs, room_for
from tokenmill.cleaning.scanning import (
    BLOCK,
    PADDING,
    find_flagged,
    find_words,
    hash_span,
    load_first,
    match_equal,
    padded,
)
from tokenmill.cleaning.signal_names import LONGEST_LINE, Signal
from tokenmill.kernels.intrinsics import count_bits, load_eight, lowest_bit, store_eight
from tokenmill.kernels.jit import borrowing, inlined, inner
from tokenmill.kernels.strings import Strings, character_before, decode, signed, strings_of_texts, unsigned
from tokenmill.kernels.vectors import LANES, translate_ascii
from tokenmill.splitting.characters import Characters

# Every byte of a character has _SPACE or _SENTENCE_END. Only its first has the other flags.
_START, _SPACE, _LETTER, _NOT_PUNCTUATION, _LINE_BREAK, _SYMBOL, _SENTENCE_END = (1 << bit for bit in range(7))
_EACH_BYTE = 0x0101010101010101
_NEWLINE, _RETURN, _HASH, _DOT, _DASH, _BULLET, _ELLIPSIS = map(ord, "\n\r#.-•…")
_STOP_SLOTS = 1 << 12


class _StopWords(NamedTuple):
    hashes: np.ndarray  # sorted
    seen: np.ndarray  # in this document
    unseen: np.ndarray  # by the hash's lowest bits: how many this document has not had yet


class _Document(NamedTuple):
    flags: np.ndarray
    places: np.ndarray  # of what was last searched for
    lengths: np.ndarray  # in characters, of the lines or paragraphs that are being matched


class QualityMeter:
    def __init__(self, stop_words: Sequence[str]) -> None:
        self._characters = Characters(_flags_of)
        words = padded(strings_of_texts(sorted(set(stop_words))))
        hashes = np.empty(words.size, np.int64)
        _hash_all(words, hashes)
        unseen = np.bincount(hashes % _STOP_SLOTS, minlength=_STOP_SLOTS).astype(np.int32)
        self._stop_words = _StopWords(np.sort(hashes), np.zeros(len(hashes), np.bool_), unseen)

    def measure(self, texts: Strings) -> tuple[np.ndarray, np.ndarray]:
        """A row of signals for each text, and the lengths of all lines that are not blank."""
        self._characters.learn_all_in(texts)
        size = texts.longest + PADDING
        document = _Document(np.empty(size, np.uint8), np.empty(size, np.int32), np.empty(size, np.int32))
        signals = np.zeros((texts.size, len(Signal)), np.int32)
        lengths = np.empty(len(texts.data) // 2 + texts.size, np.uint16)
        tables = self._characters.classes, self._stop_words
        lines = _measure(padded(texts), *tables, document, *room_for(size), signals, lengths)
        return signals, lengths[:lines].copy()


def _flags_of(characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    flags = [
        _START
        | _SPACE * character.isspace()
        | _LETTER * character.isalpha()
        | _NOT_PUNCTUATION * (character not in PUNCTUATION and character not in SENTENCE_ENDS)
        | _LINE_BREAK * (character.splitlines() == [""])
        | _SYMBOL * (character in "#.…")
        | _SENTENCE_END * (character in SENTENCE_ENDS)
        for character in characters
    ]
    return np.array(flags), np.ones(len(flags), bool)


@borrowing
def _hash_all(texts: Strings, hashes: np.ndarray) -> None:
    for text in range(len(hashes)):
        hashes[text] = hash_span(texts.data, signed(texts.offsets[text]), signed(texts.offsets[text + 1]))


@borrowing
def _measure(
    texts: Strings,
    table: np.ndarray,
    stop_words: _StopWords,
    document: _Document,
    words: Words,
    matching: Matching,
    signals: np.ndarray,
    line_lengths: np.ndarray,
) -> int:
    lines = 0
    for text in range(len(signals)):
        data, size = texts.data[texts.offsets[text] :], signed(texts.offsets[text + 1]) - texts.offsets[text]
        out = signals[text]
        out[Signal.CHARACTERS.value] = _set_flags(data, size, table, document.flags)
        count = _measure_words(data, size, document, words, out)
        first, last = (document.places[0], document.places[2 * count - 1]) if count else (0, 0)
        out[Signal.STOP_WORDS.value] = _count_stop_words(words.hashes, count, stop_words)
        measure_top_runs(words, count, matching, out[Signal.TOP_2_WORDS.value :])
        measure_repeated_runs(words, count, matching, out[Signal.REPEATED_5_WORDS.value :])
        _count_symbols(data, size, document, out)
        breaks = find_flagged(document.flags, size, _LINE_BREAK, document.places)
        newlines = _measure_line_edges(data, size, document, breaks, out)
        _measure_paragraphs(data, signed(first), signed(last), document, newlines, matching, out)
        lines += _measure_lines(data, size, document, newlines, matching, out, line_lengths[lines:])
    return lines


@inner
def _set_flags(data: np.ndarray, size: int, table: np.ndarray, flags: np.ndarray) -> int:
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
                flags[unsigned(following)] = found & (_SPACE | _SENTENCE_END)
            characters, index = characters - (end - index - 1), end
    for index in range(size, size + BLOCK + 1):
        flags[unsigned(index)] = _SPACE
    return characters


@inlined
def _count_starts(low: int, high: int) -> int:
    return count_bits(unsigned(low & _EACH_BYTE | (high & _EACH_BYTE) << 1))


@inlined
def _length(flags: np.ndarray, start: int, end: int, is_ascii: bool) -> int:
    """In characters."""
    if is_ascii:
        return end - start
    length = 0
    for index in range(start, end, 16):
        low, high = load_first(flags, index, end - index)
        length += _count_starts(low, high)
    return length


@inner
def _measure_words(data: np.ndarray, size: int, document: _Document, words: Words, out: np.ndarray) -> int:
    flags, bounds = document.flags, document.places
    count = find_words(flags, size, _SPACE, _SPACE, bounds)
    joined = characters = with_letter = real = real_characters = 0
    for word in range(count):
        start, end = signed(bounds[unsigned(2 * word)]), signed(bounds[unsigned(2 * word + 1)])
        words.hashes[unsigned(word)] = hash_span(data, start, end)
        words.bytes_before[unsigned(word)], words.characters_before[unsigned(word)] = joined, characters
        index, found, length = start, 0, 0
        while True:
            store_eight(words.joined, joined + index - start, load_eight(data, index))
            store_eight(words.joined, joined + index - start + 8, load_eight(data, index + 8))
            low, high = load_first(flags, index, end - index)
            index, found, length = index + 16, found | low | high, length + _count_starts(low, high)
            if index >= end:
                break
        is_real = found & _NOT_PUNCTUATION * _EACH_BYTE != 0
        with_letter += found & _LETTER * _EACH_BYTE != 0
        real, real_characters = real + is_real, real_characters + is_real * length
        joined, characters = joined + end - start, characters + length
    words.bytes_before[count], words.characters_before[count] = joined, characters
    out[Signal.WORDS.value], out[Signal.WORDS_WITH_LETTER.value] = count, with_letter
    out[Signal.REAL_WORDS.value], out[Signal.REAL_WORD_CHARACTERS.value] = real, real_characters
    return count


@inner
def _count_stop_words(hashes: np.ndarray, count: int, stop_words: _StopWords) -> int:
    """How many different ones there are."""
    known, found = stop_words.hashes, 0
    for word in range(count):
        key = hashes[unsigned(word)]
        if stop_words.unseen[unsigned(key & _STOP_SLOTS - 1)]:
            low, high = 0, len(known) - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if known[middle] < key else (low, middle)
            if known[low] == key and not stop_words.seen[low]:
                stop_words.seen[low], found = True, found + 1
                stop_words.unseen[key & _STOP_SLOTS - 1] -= 1
    for word in range(len(known)):
        stop_words.unseen[known[word] & _STOP_SLOTS - 1] += stop_words.seen[word]
        stop_words.seen[word] = False
    return found


@inner
def _count_symbols(data: np.ndarray, size: int, document: _Document, out: np.ndarray) -> None:
    hashes = ellipses = counted = 0
    for symbol in range(find_flagged(document.flags, size, _SYMBOL, document.places)):
        place = signed(document.places[unsigned(symbol)])
        byte = data[unsigned(place)]
        hashes, ellipses = hashes + (byte == _HASH), ellipses + (byte >= 0x80)
        if _has_three_dots(data, place) and counted <= place <= size - 3:
            ellipses, counted = ellipses + 1, place + 3
    out[Signal.HASHES.value], out[Signal.ELLIPSES.value] = hashes, ellipses


@inlined
def _has_three_dots(data: np.ndarray, index: int) -> bool:
    return load_eight(data, index) & 0xFFFFFF == _DOT * 0x010101


@inlined
def _skip_spaces(flags: np.ndarray, start: int, end: int) -> int:
    while start < end:
        others = ~load_eight(flags, start) & _SPACE * _EACH_BYTE
        start += lowest_bit(unsigned(others)) >> 3
        if others:
            break
    return min(start, end)


@inner
def _measure_line_edges(data: np.ndarray, size: int, document: _Document, breaks: int, out: np.ndarray) -> int:
    """Of the lines that `str.splitlines` gives. Leaves only the LFs among the breaks, and counts those."""
    flags, places = document.flags, document.places
    start = lines = bullets = ellipses = newlines = 0
    for line in range(breaks + 1):
        end = signed(places[unsigned(line)]) if line < breaks else size
        if start == size:
            break
        is_newline = end < size and data[unsigned(end)] == _NEWLINE
        places[unsigned(newlines)], newlines = end, newlines + is_newline
        lines += not (is_newline and end > 0 and data[unsigned(end - 1)] == _RETURN)
        first, last = _skip_spaces(flags, start, end), end
        if first < end:
            while flags[unsigned(last - 1)] & _SPACE:
                last -= 1
            opening, closing = decode(data, first, end)[0], decode(data, character_before(data, first, last), end)[0]
            bullets += (opening == _DASH) | (opening == _BULLET)
            ellipses += closing == _ELLIPSIS or (last - first >= 3 and _has_three_dots(data, last - 3))
        start = decode(data, end, size)[1]
    out[Signal.LINES.value], out[Signal.NEWLINES.value] = lines, newlines
    out[Signal.BULLET_LINES.value], out[Signal.ELLIPSIS_LINES.value] = bullets, ellipses
    places[newlines] = size
    return newlines


@inner
def _measure_paragraphs(
    data: np.ndarray, start: int, last: int, document: _Document, newlines: int, matching: Matching, out: np.ndarray
) -> None:
    """Paragraphs lie between runs of two or more LFs, in the text from its first word to its last."""
    count, is_ascii = 0, out[Signal.CHARACTERS.value] == document.places[newlines]
    for newline in range(newlines + 1):
        end = min(signed(document.places[unsigned(newline)]), last)
        if end == last or (end > start and data[unsigned(end + 1)] == _NEWLINE):
            matching.keys[count] = hash_span(data, start, end)
            document.lengths[count] = _length(document.flags, start, end, is_ascii)
            count, start = count + 1, end
            if end == last:
                break
            while data[unsigned(start)] == _NEWLINE:
                start += 1
    match_equal(matching.keys, count, matching.firsts, matching.slots)
    out[Signal.PARAGRAPHS.value] = count
    for paragraph in range(count):
        if matching.firsts[paragraph] != paragraph:
            out[Signal.REPEATED_PARAGRAPHS.value] += 1
            out[Signal.REPEATED_PARAGRAPH_CHARACTERS.value] += document.lengths[paragraph]


@inner
def _measure_lines(
    data: np.ndarray,
    size: int,
    document: _Document,
    newlines: int,
    matching: Matching,
    out: np.ndarray,
    line_lengths: np.ndarray,
) -> int:
    """Of the lines between LFs. Gopher leaves out the empty ones but at either end, and FineWeb all blank ones."""
    flags, is_filled, is_ascii = document.flags, matching.counts, out[Signal.CHARACTERS.value] == size
    start = count = filled = punctuated = 0
    for line in range(newlines + 1):
        end = signed(document.places[unsigned(line)])
        if start < end or line == 0 or line == newlines:
            length = _length(flags, start, end, is_ascii)
            matching.keys[unsigned(count)], document.lengths[unsigned(count)] = hash_span(data, start, end), length
            is_filled[unsigned(count)] = _skip_spaces(flags, start, end) < end
            if is_filled[unsigned(count)]:
                line_lengths[unsigned(filled)], filled = min(length, LONGEST_LINE), filled + 1
                punctuated += flags[unsigned(end - 1)] & _SENTENCE_END != 0
            count += 1
        start = end + 1
    match_equal(matching.keys, count, matching.firsts, matching.slots)
    repeated = characters = filled_characters = 0
    for line in range(count):
        is_repeated = matching.firsts[unsigned(line)] != line
        length = is_repeated * document.lengths[unsigned(line)]
        repeated, characters = repeated + is_repeated, characters + length
        filled_characters += length * is_filled[unsigned(line)]
    out[Signal.SPLIT_LINES.value], out[Signal.REPEATED_LINES.value] = count, repeated
    out[Signal.REPEATED_LINE_CHARACTERS.value], out[Signal.PUNCTUATED_LINES.value] = characters, punctuated
    out[Signal.FILLED_LINES.value], out[Signal.REPEATED_FILLED_CHARACTERS.value] = filled, filled_characters
    return filled
