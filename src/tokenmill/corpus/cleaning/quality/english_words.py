"""Words and sentences as `spacy.blank("en")` gives them, from its rules but in compiled code.

Each run of characters between spaces is split on its own: prefixes and suffixes come off until a special case or no
affix is left, and the rest is cut at its infixes unless it is a URL. A last pass over the document's words mends the
special cases that this has cut up, such as the `e.g.` of `this/e.g.,`.
"""

import threading
import unicodedata
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.intrinsics import highest_bit, lowest_bit
from tokenmill.core.kernels.jit import inlined, inner
from tokenmill.core.kernels.strings import Strings, decode, signed, unsigned
from tokenmill.corpus.cleaning.byte_search import ODD_FACTOR, PADDING, find_words, hash_span, hashes_of, load_first
from tokenmill.corpus.cleaning.quality.automata import (
    Automata,
    Pattern,
    automata_of,
    go_on_matching,
    match_length,
    state_after,
)
from tokenmill.corpus.cleaning.quality.character_flags import EACH_BYTE, NOT_A_TO_Z, SPACE
from tokenmill.corpus.cleaning.quality.spacy_rules import SpacyRules, spacy_rules

_PREFIX, _SUFFIX, _INFIX, _URL = range(4)
_OTHER, _PUNCTUATION, _SENTENCE_END = 1, 2, 3  # the roles of characters
_GOES_ON, _IS_WHOLE = 1, 2  # what the first words of a sequence can be
_BLANK = ord(" ")
_SLOTS = 1 << 16
_LONGEST_SPECIAL = 62  # in bytes, so that the ends of its words fit in the bits of one number
_LOADING = threading.Lock()


class Splitter(NamedTuple):
    automata: Automata
    # A hash table. A special case has a bit for the end of each of its words. The start of a sequence has its kinds.
    slots: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    roles: np.ndarray  # by code point


class WordList(NamedTuple):
    starts: np.ndarray
    ends: np.ndarray
    hashes: np.ndarray


class Room(NamedTuple):
    """For splitting one document."""

    runs: np.ndarray  # the start and the end of each
    classes: np.ndarray  # of the characters of one run
    places: np.ndarray  # where those characters start
    pending: np.ndarray  # a run's suffixes; in the last pass, the words where sequences start
    lengths: np.ndarray  # by word: a bit for the length of each sequence that starts there
    is_taken: np.ndarray  # by word
    rough: WordList  # before the last pass
    words: WordList


def room_to_split(size: int) -> Room:
    """For documents of up to `size` bytes. Only the pages that get used take memory."""
    empty = partial(np.empty, size + PADDING)
    lists = [WordList(empty(np.int32), empty(np.int32), empty(np.int64)) for _ in range(2)]
    numbers = (empty(kind) for kind in (np.int32, np.uint16, np.int32, np.int32, np.int32, np.bool_))
    return Room._make([*numbers, *lists])


def splitter_for(texts: Strings) -> Splitter:
    with _LOADING:
        splitter, characters = _load()
    characters.learn_all_in(texts)
    return splitter


@cache
def _load() -> tuple[Splitter, Characters]:
    rules = spacy_rules()
    patterns = [
        Pattern(rules.prefix),
        Pattern(rules.suffix, longest=True, backward=True),
        Pattern(rules.infix, sees_previous=True),
        Pattern(rules.url, longest=True),
    ]
    characters = Characters(partial(_roles_of, set(rules.sentence_ends)))
    return Splitter(automata_of(patterns), *_hash_table(_entries(rules)), characters.classes), characters


def _roles_of(sentence_ends: set[str], characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    others = [_PUNCTUATION if unicodedata.category(character)[0] == "P" else _OTHER for character in characters]
    is_end = [character in sentence_ends for character in characters]
    return np.where(is_end, _SENTENCE_END, others), np.ones(len(characters), bool)


def _entries(rules: SpacyRules) -> dict[int, int]:
    runs = hashes_of(["".join(words) for words in rules.special_cases]).view(np.uint64).tolist()
    entries = {
        run: sum(1 << end for end in accumulate(len(word.encode()) for word in words))
        for run, words in zip(runs, rules.special_cases, strict=True)
    }
    for words in rules.sequences:
        key = 1
        for count, word in enumerate(hashes_of(words).tolist(), 1):
            key = (key * int(ODD_FACTOR) + word) % 2**64
            entries[key] = entries.get(key, 0) | (_IS_WHOLE if count == len(words) else _GOES_ON)
    return entries


def _hash_table(entries: dict[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nearly all slots are free, so a look-up seldom takes a branch that was not foreseen. Entry 0 stands for none."""
    slots = np.zeros(_SLOTS, np.uint16)
    for number, key in enumerate(entries, 1):
        while slots[key % _SLOTS]:
            key += 1
        slots[key % _SLOTS] = number
    return slots, np.array([0, *entries], np.uint64).view(np.int64), np.array([0, *entries.values()], np.int64)


@inlined
def _look_up(splitter: Splitter, key: int) -> int:
    slot = key & _SLOTS - 1
    while True:
        entry = unsigned(splitter.slots[unsigned(slot)])
        if not entry or splitter.keys[entry] == key:
            return splitter.values[entry]
        slot = slot + 1 & _SLOTS - 1


@inlined
def _special_case(splitter: Splitter, data: np.ndarray, start: int, end: int) -> int:
    """A bit for the end of each of its words, or 0."""
    if not 0 < end - start <= _LONGEST_SPECIAL:
        return 0
    return _look_up(splitter, hash_span(data, signed(start), signed(end)))


@inlined
def _put(words: WordList, count: int, start: int, end: int, key: int) -> int:
    words.starts[unsigned(count)], words.ends[unsigned(count)], words.hashes[unsigned(count)] = start, end, key
    return count + 1


@inlined
def _add(words: WordList, count: int, data: np.ndarray, start: int, end: int) -> int:
    return _put(words, count, start, end, hash_span(data, signed(start), signed(end)))


@inlined
def _add_special_case(words: WordList, count: int, data: np.ndarray, start: int, ends: int) -> int:
    first = start
    while ends:
        end = first + lowest_bit(unsigned(ends))
        count, start, ends = _add(words, count, data, start, end), end, ends & ends - 1
    return count


@inlined
def _is_a_to_z(flags: np.ndarray, start: int, end: int) -> bool:
    """And short. No pattern splits such a run, so only a special case can."""
    low, high = load_first(flags, start, end - start)
    return (end - start <= 16) & ((low | high) >> 7 & EACH_BYTE * (NOT_A_TO_Z >> 7) == 0)


@inner
def split_words(splitter: Splitter, data: np.ndarray, size: int, flags: np.ndarray, room: Room) -> int:
    """List the words in `room.words`, and count them."""
    count = 0
    for run in range(find_words(flags, size, SPACE, SPACE, room.runs)):
        start, end = signed(room.runs[unsigned(2 * run)]), signed(room.runs[unsigned(2 * run + 1)])
        key = hash_span(data, start, end)
        special = _look_up(splitter, key)
        if special:
            count = _add_special_case(room.rough, count, data, start, special)
        elif _is_a_to_z(flags, start, end):
            count = _put(room.rough, count, start, end, key)
        else:
            count = _split_run(splitter, data, flags, start, end, room, count)
    matches = _find_sequences(splitter, data, room, count)
    return _mend_sequences(splitter, data, room, count, _choose_sequences(room, matches))


@inlined
def _split_run(
    splitter: Splitter, data: np.ndarray, flags: np.ndarray, start: int, end: int, room: Room, count: int
) -> int:
    automata, classes, places = splitter.automata, room.classes, room.places
    low = high = suffixes = special = 0  # the characters from `low` to `high` are left
    while start < end:
        places[unsigned(high)] = start
        code, start = decode(data, start, end)
        classes[unsigned(high)], high = automata.classes[unsigned(code)], high + 1
    places[unsigned(high)] = end
    while low < high:
        start, end = signed(places[unsigned(low)]), signed(places[unsigned(high)])
        prefix = match_length(automata, _PREFIX, classes, low, high, 1)
        after_prefix, suffix = signed(places[unsigned(low + prefix)]), 0
        special = _special_case(splitter, data, after_prefix, end) if prefix else 0
        if not special:
            suffix = match_length(automata, _SUFFIX, classes, high - 1, low + prefix - 1, -1)
            before_suffix = signed(places[unsigned(high - suffix)])
            special = _special_case(splitter, data, start, before_suffix) if suffix else 0
            if special:
                prefix = 0
            elif prefix and suffix:
                special = _special_case(splitter, data, after_prefix, before_suffix)
        if prefix:
            count, low = _add(room.rough, count, data, start, after_prefix), low + prefix
        if suffix:
            room.pending[unsigned(suffixes)], suffixes, high = end, suffixes + 1, high - suffix
        start, end = signed(places[unsigned(low)]), signed(places[unsigned(high)])
        if special or not (prefix or suffix) or _is_a_to_z(flags, start, end):
            break
    if special:
        count = _add_special_case(room.rough, count, data, start, special)
    elif low < high:
        if not _is_a_to_z(flags, start, end):
            count, start = _split_at_infixes(automata, data, flags, low, high, room, count)
        if start < end:
            count = _add(room.rough, count, data, start, end)
    for suffix in range(suffixes - 1, -1, -1):
        start, end = end, signed(room.pending[unsigned(suffix)])
        count = _add(room.rough, count, data, start, end)
    return count


@inlined
def _split_at_infixes(
    automata: Automata, data: np.ndarray, flags: np.ndarray, low: int, high: int, room: Room, count: int
) -> tuple[int, int]:
    """Gives the new count of words, and the byte after the last infix."""
    classes, places = room.classes, room.places
    index = word = low
    while index < high:
        length = 0
        if flags[unsigned(places[unsigned(index)])] & NOT_A_TO_Z:
            state = state_after(automata, _INFIX, classes[unsigned(index - 1)] if index > low else 0)
            length = go_on_matching(automata, state, classes, index, high, 1)
        if length and index > low:
            if word == low and match_length(automata, _URL, classes, low, high, 1):
                break
            if word < index:
                count = _add(room.rough, count, data, places[unsigned(word)], places[unsigned(index)])
            word = index + length
            count = _add(room.rough, count, data, places[unsigned(index)], places[unsigned(word)])
        index += max(length, 1)
    return count, signed(places[unsigned(word)])


@inlined
def _find_sequences(splitter: Splitter, data: np.ndarray, room: Room, count: int) -> int:
    """List the words where one starts. One may span a single blank, and then only hides those that it overlaps."""
    words, matches = room.rough, 0
    for first in range(count):
        word, lengths, key = first, 0, unsigned(1)
        while True:
            key = key * ODD_FACTOR + unsigned(words.hashes[unsigned(word)])
            kinds = _look_up(splitter, signed(key))
            if not kinds:
                break
            end, word = signed(words.ends[unsigned(word)]), word + 1
            lengths |= (kinds & _IS_WHOLE != 0) << word - first
            if word == count or words.starts[unsigned(word)] > end + (data[unsigned(end)] == _BLANK):
                break
        room.is_taken[unsigned(first)] = False
        if lengths:
            room.pending[unsigned(matches)], room.lengths[unsigned(first)], matches = first, lengths, matches + 1
    return matches


@inlined
def _choose_sequences(room: Room, matches: int) -> int:
    """The longest come first, then the earliest. One that loses still takes its words from those that follow.

    Leaves the first words of the winners in `pending`, and counts them. Each keeps its one bit in `lengths`.
    """
    found = 0
    for match in range(matches):
        found |= room.lengths[room.pending[match]]
    for length in range(highest_bit(unsigned(found)), 0, -1):
        for match in range(matches):
            first = room.pending[match]
            if room.lengths[first] >> length & 1:
                if room.is_taken[first] or room.is_taken[first + length - 1]:
                    room.lengths[first] ^= 1 << length
                for word in range(first, first + length):
                    room.is_taken[word] = True
    winners = 0
    for match in range(matches):
        room.pending[winners] = first = room.pending[match]
        winners += room.lengths[first] != 0
    return winners


@inlined
def _mend_sequences(splitter: Splitter, data: np.ndarray, room: Room, size: int, winners: int) -> int:
    rough, count, copied = room.rough, 0, 0
    for winner in range(winners + 1):
        first = signed(room.pending[winner]) if winner < winners else size
        for word in range(copied, first):
            at = unsigned(word)
            count = _put(room.words, count, rough.starts[at], rough.ends[at], rough.hashes[at])
        copied = first
        if winner < winners:
            after, start = first + lowest_bit(unsigned(room.lengths[first])), signed(rough.starts[first])
            special = _special_case(splitter, data, start, signed(rough.ends[after - 1]))
            if special:
                count, copied = _add_special_case(room.words, count, data, start, special), after
    return count


@inlined
def count_sentences(
    splitter: Splitter, data: np.ndarray, flags: np.ndarray, words: WordList, first: int, after: int, line_end: int
) -> int:
    """In a line that has the words from `first` up to `after`.

    One starts at the first word after a sentence's end that is not punctuation. To spaCy, any space but a single blank
    is such a word too.
    """
    sentences, has_ended = 1, False
    for word in range(first, after):
        start, end = signed(words.starts[unsigned(word)]), signed(words.ends[unsigned(word)])
        code, index = decode(data, start, end)
        role = splitter.roles[unsigned(code)]
        if role == _SENTENCE_END and index == end:
            has_ended = True
        elif not has_ended:
            continue
        while role != _OTHER and index < end:
            code, index = decode(data, index, end)
            role = splitter.roles[unsigned(code)]
        following = end + (data[unsigned(end)] == _BLANK)
        if role == _OTHER or (following < line_end and flags[unsigned(following)] & SPACE):
            sentences, has_ended = sentences + 1, False
    return sentences
