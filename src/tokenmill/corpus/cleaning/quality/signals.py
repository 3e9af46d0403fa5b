"""Measuring documents for the quality rules. A signal is a count; `quality.py` divides them and decides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.intrinsics import load_eight, store_eight
from tokenmill.core.kernels.jit import inner, kernel
from tokenmill.core.kernels.strings import Strings, character_before, copy_bytes, decode, signed, unsigned
from tokenmill.corpus.cleaning.byte_search import PADDING, find_flagged, hash_span, hashes_of, load_first, match_equal
from tokenmill.corpus.cleaning.quality.c4 import Kept, Wording, keep_lines, room_to_keep, wording
from tokenmill.corpus.cleaning.quality.character_flags import (
    EACH_BYTE,
    LETTER,
    LINE_BREAK,
    NEWLINE,
    NOT_PUNCTUATION,
    RETURN,
    SENTENCE_END,
    SYMBOL,
    count_characters,
    count_starts,
    has_three_dots,
    prepared,
    set_flags,
    skip_spaces,
    stripped,
)
from tokenmill.corpus.cleaning.quality.english_words import (
    Room,
    Splitter,
    WordList,
    count_sentences,
    room_to_split,
    split_words,
    splitter_for,
)
from tokenmill.corpus.cleaning.quality.repetition import (
    HashedWords,
    Matching,
    measure_repeated_runs,
    measure_top_runs,
    room_to_match,
)
from tokenmill.corpus.cleaning.quality.signal_names import LONGEST_LINE, LineRules, Signal

_HASH, _DASH, _BULLET, _ELLIPSIS = map(ord, "#-•…")
_STOP_SLOTS = 1 << 12


class _StopWords(NamedTuple):
    hashes: np.ndarray  # sorted
    seen: np.ndarray  # in this document
    unseen: np.ndarray  # by the hash's lowest bits: how many this document has not had yet


class _Document(NamedTuple):
    text: np.ndarray
    flags: np.ndarray
    places: np.ndarray  # of what was last searched for
    lengths: np.ndarray  # in characters, of the lines or paragraphs that are being matched
    left_signals: np.ndarray


class QualityMeter:
    def __init__(self, stop_words: Sequence[str], line_rules: LineRules) -> None:
        hashes = np.unique(hashes_of(stop_words))
        unseen = np.bincount(hashes % _STOP_SLOTS, minlength=_STOP_SLOTS).astype(np.int32)
        self._stop_words = _StopWords(hashes, np.zeros(len(hashes), np.bool_), unseen)
        self._line_rules = line_rules

    def measure(self, batch: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row of signals for each text, the lengths of all lines that are not blank, and of those that C4 leaves."""
        texts, table = prepared(batch)
        size = texts.longest + PADDING
        arrays = [np.empty(size, kind) for kind in (np.uint8, np.uint8, np.int32, np.int32)]
        document, room = _Document._make([*arrays, np.empty(len(Signal), np.int32)]), room_to_split(size)
        signals = np.zeros((texts.size, len(Signal)), np.int32)
        lengths = np.empty((2, len(texts.data) // 2 + texts.size), np.uint16)
        rules = table, splitter_for(texts), self._stop_words, self._line_rules, wording()
        lines, left = _measure(
            texts,
            *rules,
            document,
            room_to_keep(size),
            room,
            *room_to_match(size, room.words.hashes),
            signals,
            *lengths,
        )
        return signals, lengths[0, :lines].copy(), lengths[1, :left].copy()


@kernel
def _measure(
    texts: Strings,
    table: np.ndarray,
    splitter: Splitter,
    stop_words: _StopWords,
    line_rules: LineRules,
    wording: Wording,
    document: _Document,
    kept: Kept,
    room: Room,
    words: HashedWords,
    matching: Matching,
    signals: np.ndarray,
    line_lengths: np.ndarray,
    left_lengths: np.ndarray,
) -> tuple[int, int]:
    lines = left_lines = 0
    data, flags = document.text, document.flags
    for text in range(len(signals)):
        # In a copy, both texts have one type of array, so what measures them is compiled once.
        size, out = signed(texts.offsets[text + 1]) - texts.offsets[text], signals[text]
        copy_bytes(texts.data, texts.offsets[text], data, 0, size)
        out[Signal.CHARACTERS.value] = set_flags(data, size, table, flags)
        count = split_words(splitter, data, size, flags, room)
        _measure_words(data, flags, room.words, count, words, out)
        out[Signal.STOP_WORDS.value] = _count_stop_words(words.hashes, count, stop_words)
        measure_top_runs(words, count, matching, out[Signal.TOP_2_WORDS.value :])
        measure_repeated_runs(words, count, matching, out[Signal.REPEATED_5_WORDS.value :])
        _count_symbols(data, size, document, out)
        newlines = _measure_line_edges(data, size, document, out)
        first, last = stripped(flags, 0, size)
        _measure_paragraphs(data, first, last, document, newlines, matching, out)
        lines += _measure_lines(data, size, document, newlines, matching, out, line_lengths[lines:])

        left = keep_lines(data, size, flags, line_rules, wording, kept)
        out[Signal.LOREM_IPSUM_LINES.value], out[Signal.CURLY_LINES.value] = left.lorem_ipsum_lines, left.curly_lines
        out[Signal.EARLY_LOREM_IPSUM_LINES.value] = left.early_lorem_ipsum_lines
        left_words, sentences = _count_left(splitter, table, document, room, count, kept, left.lines)
        out[Signal.LEFT_SENTENCES.value] = sentences
        left_lines += _measure_left(kept.text, left.size, table, document, matching, out, left_lengths[left_lines:])
        out[Signal.LEFT_WORDS.value] = left_words
    return lines, left_lines


@inner
def _count_left(
    splitter: Splitter, table: np.ndarray, document: _Document, room: Room, count: int, kept: Kept, lines: int
) -> tuple[int, int]:
    """The words and sentences of the lines that C4 leaves. Only a line that has lost a citation is split again."""
    words = sentences = after = start = 0
    for line in range(lines):
        if kept.sources[line] >= 0:
            first, end = after, signed(kept.sources[line]) + kept.lengths[line]
            while first < count and room.words.starts[unsigned(first)] < kept.sources[line]:
                first += 1
            after = first
            while after < count and room.words.starts[unsigned(after)] < end:
                after += 1
            words += after - first
            sentences += count_sentences(splitter, document.text, document.flags, room.words, first, after, end)
    for line in range(lines):
        data, size = kept.text[start:], signed(kept.lengths[line])
        if kept.sources[line] < 0:
            set_flags(data, size, table, document.flags)
            count = split_words(splitter, data, size, document.flags, room)
            words += count
            sentences += count_sentences(splitter, data, document.flags, room.words, 0, count, size)
        start += size + 1
    return words, sentences


@inner
def _measure_left(
    text: np.ndarray,
    size: int,
    table: np.ndarray,
    document: _Document,
    matching: Matching,
    out: np.ndarray,
    line_lengths: np.ndarray,
) -> int:
    """The lines of the text that C4 leaves, which has no spaces at either end."""
    set_flags(text, size, table, document.flags)
    start, end = stripped(document.flags, 0, size)
    data, size, own = text[start:], end - start, document.left_signals
    own[Signal.CHARACTERS.value] = set_flags(data, size, table, document.flags)
    newlines = _measure_line_edges(data, size, document, own)
    filled = _measure_lines(data, size, document, newlines, matching, own, line_lengths)
    for signal in range(Signal.LEFT_CHARACTERS.value):
        out[Signal.LEFT_CHARACTERS.value + signal] = own[signal]
    return filled


@inner
def _measure_words(
    data: np.ndarray, flags: np.ndarray, listed: WordList, count: int, words: HashedWords, out: np.ndarray
) -> None:
    joined = characters = with_letter = real = real_characters = 0
    for word in range(count):
        start, end = signed(listed.starts[unsigned(word)]), signed(listed.ends[unsigned(word)])
        words.bytes_before[unsigned(word)], words.characters_before[unsigned(word)] = joined, characters
        index, found, length = start, 0, 0
        while True:
            store_eight(words.joined, joined + index - start, load_eight(data, index))
            store_eight(words.joined, joined + index - start + 8, load_eight(data, index + 8))
            low, high = load_first(flags, index, end - index)
            index, found, length = index + 16, found | low | high, length + count_starts(low, high)
            if index >= end:
                break
        is_real = found & NOT_PUNCTUATION * EACH_BYTE != 0
        with_letter += found & LETTER * EACH_BYTE != 0
        real, real_characters = real + is_real, real_characters + is_real * length
        joined, characters = joined + end - start, characters + length
    words.bytes_before[count], words.characters_before[count] = joined, characters
    out[Signal.WORDS.value], out[Signal.WORDS_WITH_LETTER.value] = count, with_letter
    out[Signal.REAL_WORDS.value], out[Signal.REAL_WORD_CHARACTERS.value] = real, real_characters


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
    for symbol in range(find_flagged(document.flags, size, SYMBOL, document.places)):
        place = signed(document.places[unsigned(symbol)])
        byte = data[unsigned(place)]
        hashes, ellipses = hashes + (byte == _HASH), ellipses + (byte >= 0x80)
        if has_three_dots(data, place) and counted <= place <= size - 3:
            ellipses, counted = ellipses + 1, place + 3
    out[Signal.HASHES.value], out[Signal.ELLIPSES.value] = hashes, ellipses


@inner
def _measure_line_edges(data: np.ndarray, size: int, document: _Document, out: np.ndarray) -> int:
    """Of the lines that `str.splitlines` gives. Leaves the places of the LFs, and counts those."""
    flags, places = document.flags, document.places
    breaks = find_flagged(flags, size, LINE_BREAK, places)
    start = lines = bullets = ellipses = newlines = 0
    for line in range(breaks + 1):
        end = signed(places[unsigned(line)]) if line < breaks else size
        if start == size:
            break
        is_newline = end < size and data[unsigned(end)] == NEWLINE
        places[unsigned(newlines)], newlines = end, newlines + is_newline
        lines += not (is_newline and end > 0 and data[unsigned(end - 1)] == RETURN)
        first, last = stripped(flags, start, end)
        if first < last:
            opening, closing = decode(data, first, end)[0], decode(data, character_before(data, first, last), end)[0]
            bullets += (opening == _DASH) | (opening == _BULLET)
            ellipses += closing == _ELLIPSIS or (last - first >= 3 and has_three_dots(data, last - 3))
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
        if end == last or (end > start and data[unsigned(end + 1)] == NEWLINE):
            matching.keys[count] = hash_span(data, start, end)
            document.lengths[count] = end - start if is_ascii else count_characters(document.flags, start, end)
            count, start = count + 1, end
            if end == last:
                break
            while data[unsigned(start)] == NEWLINE:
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
            length = end - start if is_ascii else count_characters(flags, start, end)
            matching.keys[unsigned(count)], document.lengths[unsigned(count)] = hash_span(data, start, end), length
            is_filled[unsigned(count)] = skip_spaces(flags, start, end) < end
            if is_filled[unsigned(count)]:
                line_lengths[unsigned(filled)], filled = min(length, LONGEST_LINE), filled + 1
                punctuated += flags[unsigned(end - 1)] & SENTENCE_END != 0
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
