"""How much of a document its repeated runs of words cover, as Gopher's rules measure it.

Most runs occur once. Each measure first rules out those that cannot repeat, and matches only the others.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import mix
from tokenmill.core.kernels.jit import inlined, inner
from tokenmill.core.kernels.strings import signed, unsigned
from tokenmill.corpus.cleaning.byte_search import PADDING, hash_span, load_first, match_equal, slots_for

_LEAST_TOP, _MOST_TOP, _LEAST_REPEATED, _MOST_REPEATED = 2, 4, 5, 10
_PREFIX_BYTES = 14


class HashedWords(NamedTuple):
    """The words of one document. The last entry of a running sum is its total."""

    hashes: np.ndarray
    joined: np.ndarray  # their bytes, without the spaces
    bytes_before: np.ndarray
    characters_before: np.ndarray


class Matching(NamedTuple):
    """Room to find the equal ones among some of a document's runs or lines."""

    places: np.ndarray
    keys: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    slots: np.ndarray


def room_to_match(size: int, hashes: np.ndarray) -> tuple[HashedWords, Matching]:
    """For documents of up to `size` bytes, whose words will be in `hashes`. Only pages that get used take memory."""
    most = size + PADDING
    numbers = [np.empty(most, np.int32) for _ in range(5)]
    words = HashedWords(hashes, np.empty(most, np.uint8), *numbers[:2])
    return words, Matching(numbers[2], np.empty(most, np.int64), numbers[3], numbers[4], slots_for(most))


@inlined
def _characters(words: HashedWords, first: int, length: int) -> int:
    return signed(words.characters_before[unsigned(first + length)]) - words.characters_before[unsigned(first)]


@inlined
def _count_equal(matching: Matching, count: int) -> None:
    """Afterwards `counts[firsts[i]]` is how often key `i` occurs."""
    match_equal(matching.keys, count, matching.firsts, matching.slots)
    for item in range(count):
        matching.counts[unsigned(item)] = 0
    for item in range(count):
        matching.counts[unsigned(matching.firsts[unsigned(item)])] += 1


@inner
def measure_top_runs(words: HashedWords, size: int, matching: Matching, out: np.ndarray) -> None:
    """For runs of 2, 3 and 4 words: the characters in all occurrences of the commonest. Of equals, the first wins."""
    places, keys, firsts, counts = matching.places, matching.keys, matching.firsts, matching.counts
    count = size
    for word in range(size):
        places[unsigned(word)], keys[unsigned(word)] = word, words.hashes[unsigned(word)]
    for length in range(_LEAST_TOP, min(_MOST_TOP, size) + 1):
        if count and places[count - 1] + length > size:
            count -= 1
        for item in range(count):
            keys[unsigned(item)] = mix(
                keys[unsigned(item)], words.hashes[unsigned(places[unsigned(item)] + length - 1)]
            )
        _count_equal(matching, count)
        # A longer run can only repeat where this one does.
        repeated = 0
        for item in range(count):
            places[unsigned(repeated)], keys[unsigned(repeated)] = places[unsigned(item)], keys[unsigned(item)]
            occurrences = firsts[unsigned(repeated)] = counts[unsigned(firsts[unsigned(item)])]
            repeated += occurrences > 1
        top, most, count = 0, 1, repeated
        for item in range(count):
            if firsts[unsigned(item)] > most:
                top, most = places[unsigned(item)], firsts[unsigned(item)]
        out[length - _LEAST_TOP] = (_characters(words, top, length) + length - 1) * most


@inner
def measure_repeated_runs(words: HashedWords, size: int, matching: Matching, out: np.ndarray) -> None:
    """For runs of 5 to 10 words: the characters of those that were seen before, going on after the end of each.

    As in datatrove, runs are compared without their spaces, so `a bc` repeats `ab c`.
    """
    places, keys, firsts, seen = matching.places, matching.keys, matching.firsts, matching.counts
    before = words.bytes_before
    count = _find_candidates(words, size - _LEAST_REPEATED + 1, matching)
    for length in range(_LEAST_REPEATED, _MOST_REPEATED + 1):
        while count and places[count - 1] + length > size:
            count -= 1
        for item in range(count):
            word = signed(places[unsigned(item)])
            start, end = signed(before[unsigned(word)]), signed(before[unsigned(word + length)])
            keys[unsigned(item)], seen[unsigned(item)] = hash_span(words.joined, start, end), 0
        match_equal(keys, count, firsts, matching.slots)
        characters = next_word = 0
        for item in range(count):
            word, first = signed(places[unsigned(item)]), unsigned(firsts[unsigned(item)])
            if word >= next_word:
                if seen[first]:
                    characters, next_word = characters + _characters(words, word, length), word + length
                seen[first] = 1
        out[length - _LEAST_REPEATED] = characters


@inlined
def _find_candidates(words: HashedWords, starts: int, matching: Matching) -> int:
    """List the words where a repeated run may start: its first bytes start another word too, or it is too short."""
    before = words.bytes_before
    for word in range(starts):
        low, high = load_first(words.joined, signed(before[unsigned(word)]), _PREFIX_BYTES)
        matching.keys[unsigned(word)] = mix(low, high)
    _count_equal(matching, starts)
    count = 0
    for word in range(starts):
        is_short = before[unsigned(word + _LEAST_REPEATED)] - before[unsigned(word)] < _PREFIX_BYTES
        matching.places[unsigned(count)] = word
        count += is_short | (matching.counts[unsigned(matching.firsts[unsigned(word)])] > 1)
    return count
