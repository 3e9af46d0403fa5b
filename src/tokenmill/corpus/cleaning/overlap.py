"""Which documents hold a run of a benchmark's normalized words: 13 in a row, or a whole field of 8 to 12.

So runs differ in length. A document is searched for their first 8 words, which one look at a bit rules out nearly
everywhere, and only then for the runs themselves.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.intrinsics import mix, prefetch
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, signed, strings_of_arrow, strings_of_texts, unsigned
from tokenmill.corpus.cleaning.byte_search import ODD_FACTOR
from tokenmill.corpus.cleaning.character_sets import HAN, UNSPACED
from tokenmill.corpus.cleaning.matching import LEAST_WORDS, RUN_WORDS
from tokenmill.corpus.cleaning.normalizing import Normalizer, WordHashes
from tokenmill.errors import TokenmillError
from tokenmill.units import format_bytes

# How much text a word is, and a character of a script without spaces. In Debian's translated messages, an English word
# becomes 1.7 Chinese characters, or 0.8 of them and 2.3 kana, or 3.5 to 4.2 letters of Tibetan, Burmese, Khmer or Thai.
_WORD, _HAN, _LETTER = 12, 7, 3
_START, _RUN = LEAST_WORDS * _WORD, RUN_WORDS * _WORD
_POWERS = np.array([pow(int(ODD_FACTOR), power, 2**64) for power in range(_START // _LETTER)], np.uint64)
_AHEAD = 16  # how many words earlier a bit is fetched
_LARGEST_COUNTED = 3000  # takes in the years
_FILTER_BITS_PER_RUN = 64
_BUILDING_BYTES_PER_RUN = 64

Fields = tuple[pa.Array, np.ndarray, int]  # of some items: their texts, the item of each text, and how many items


class _Index(NamedTuple):
    runs: np.ndarray  # sorted hashes
    owners: np.ndarray  # the benchmark of each
    bits: np.ndarray  # one for each run's hash, and one for that of its first words


def write_index(benchmarks: Sequence[Iterable[Fields]], memory: int, folder: Path) -> list[tuple[int, int]]:
    """Returns for each benchmark the number of its items, and of those that can be found."""
    normalizer, counts, total = Normalizer(), [], 0
    starts, distinct = [np.empty(0, np.int64)], []
    for batches in benchmarks:
        parts, items, findable = [np.empty(0, np.int64)], 0, 0
        for texts, of_items, size in batches:
            words = normalizer.words(strings_of_arrow(texts))
            firsts, start_ends, ends = _runs(words)
            starts.append(_distinct(_hashes(words, firsts, start_ends)))
            parts.append(_distinct(_hashes(words, firsts, ends)))
            items += size
            findable += min(len(_distinct(of_items[words.offsets.searchsorted(firsts, "right") - 1])), size)
            if (total := total + len(parts[-1])) * _BUILDING_BYTES_PER_RUN > memory:
                raise TokenmillError(
                    f"The benchmarks have over {memory // _BUILDING_BYTES_PER_RUN:,} runs of words, which is all that "
                    f"fits in {format_bytes(memory)}. Raise --memory, or give --decontaminate only the test splits."
                )
        distinct.append(_distinct(np.concatenate(parts)))
        counts.append((items, findable))
    runs = np.concatenate(distinct)
    owners = np.repeat(np.arange(len(distinct), dtype=np.int32), [len(part) for part in distinct])
    del distinct
    order = np.argsort(runs, kind="stable")
    bits = np.zeros(1 << (len(runs) * _FILTER_BITS_PER_RUN // 8).bit_length(), np.uint8)
    for part in (runs, *starts):
        _set_bits(part, bits)
    for name, array in _Index(runs[order], owners[order], bits)._asdict().items():
        np.save(folder / name, array)
    return counts


class BenchmarkIndex:
    def __init__(self, folder: Path, benchmarks: int) -> None:
        self._index = _Index(*(np.asarray(np.load(folder / f"{name}.npy", "r")) for name in _Index._fields))
        self._normalizer, self._benchmarks = Normalizer(), benchmarks

    def hits(self, texts: Strings) -> np.ndarray:
        """A row for each text and benchmark that share a run: their numbers."""
        found = np.zeros((texts.size, self._benchmarks), np.bool_)
        words = self._normalizer.words(texts)
        _search(words, _weights(), self._index, np.empty(np.diff(words.offsets).max(initial=0), np.int64), found)
        return np.argwhere(found)


@cache
def _weights() -> np.ndarray:
    """By `WordHashes.characters`."""
    weights = np.full(CODE_POINTS, _WORD, np.uint8)
    for script, weight in ((UNSPACED, _LETTER), (HAN, _HAN)):
        for first, last in re.findall("(.)-(.)", script):
            weights[ord(first) : ord(last) + 1] = weight
    return weights


def _runs(fields: WordHashes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each run that is looked for: its first word, the end of its first words, and its end."""
    count, sizes = fields.offsets[-1], np.diff(fields.offsets)
    before = np.concatenate(([0], np.cumsum(_weights()[fields.characters[:count]], dtype=np.int64)))
    start_ends, ends = (before.searchsorted(before[:-1] + weight) for weight in (_START, _RUN))
    firsts, limits = np.arange(count), np.repeat(fields.offsets[1:], sizes)
    is_run = (ends <= limits) | ((firsts == np.repeat(fields.offsets[:-1], sizes)) & (start_ends <= limits))
    ends = np.minimum(ends, limits)
    # Numbers that only count up or down are in every calendar and list of pages, so they prove nothing.
    counting = np.concatenate(([0], np.cumsum(np.abs(np.diff(_values(fields.hashes[:count]))) <= 1)))
    is_run &= counting[ends - 1] - counting[firsts] < ends - 1 - firsts
    return firsts[is_run], start_ends[is_run], ends[is_run]


def _values(hashes: np.ndarray) -> np.ndarray:
    """Of the words that are small numbers, and NaN for the others."""
    known, values = _numbers()
    places = known.searchsorted(hashes) % len(known)
    return np.where(known[places] == hashes, values[places], np.nan)


@cache
def _numbers() -> tuple[np.ndarray, np.ndarray]:
    """Sorted hashes, and the value of each."""
    spelled = [*map(str, range(_LARGEST_COUNTED)), *(f"0{digit}" for digit in range(10))]
    hashes = Normalizer().words(strings_of_texts(spelled)).hashes[: len(spelled)]
    return np.sort(hashes), np.array(spelled, float)[hashes.argsort()]


def _distinct(values: np.ndarray) -> np.ndarray:
    """Sorting is several times as fast as the hash table of `np.unique`."""
    values = np.sort(values)
    return np.delete(values, 1 + np.flatnonzero(values[1:] == values[:-1]))


def _hashes(words: WordHashes, firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(firsts), np.int64)
    _hash_runs(words.hashes, firsts, ends, hashes)
    return hashes


@kernel
def _hash_runs(words: np.ndarray, firsts: np.ndarray, ends: np.ndarray, hashes: np.ndarray) -> None:
    for run in range(len(firsts)):
        rolling = unsigned(0)
        for word in range(firsts[run], ends[run]):
            rolling = _with_word(rolling, words, word)
        hashes[run] = mix(signed(rolling), 0)


@inlined
def _with_word(rolling: int, words: np.ndarray, word: int) -> int:
    return unsigned(rolling * ODD_FACTOR + unsigned(words[unsigned(word)]))


@kernel
def _set_bits(hashes: np.ndarray, bits: np.ndarray) -> None:
    for value in hashes:
        bits[value >> 3 & len(bits) - 1] |= 1 << (value & 7)


@inlined
def _has_bit(value: int, bits: np.ndarray) -> bool:
    return bool(bits[unsigned(value >> 3 & len(bits) - 1)] >> (value & 7) & 1)


@kernel
def _search(words: WordHashes, weights: np.ndarray, index: _Index, starts: np.ndarray, found: np.ndarray) -> None:
    for text in range(len(found)):
        first, limit = words.offsets[text], words.offsets[text + 1]
        count = _hash_starts(words, weights, first, limit, starts)
        for place in range(count):
            prefetch(index.bits, starts[unsigned(min(place + _AHEAD, count - 1))] >> 3 & len(index.bits) - 1)
            if _has_bit(starts[unsigned(place)], index.bits):
                _note_runs(words, weights, index, first + place, limit, found[text])


@inlined
def _hash_starts(words: WordHashes, weights: np.ndarray, first: int, limit: int, starts: np.ndarray) -> int:
    """For each word that has enough others after it, the hash of the first words of a run that began there."""
    count, weight, rolling = 0, 0, unsigned(0)
    for end in range(first, limit):
        rolling = _with_word(rolling, words.hashes, end)
        weight += weights[unsigned(words.characters[unsigned(end)])]
        while weight >= _START:
            oldest = unsigned(first + count)
            starts[unsigned(count)] = mix(signed(rolling), 0)
            rolling -= unsigned(words.hashes[oldest]) * _POWERS[unsigned(end - first - count)]
            weight, count = weight - weights[unsigned(words.characters[oldest])], count + 1
    return count


@inner
def _note_runs(
    words: WordHashes, weights: np.ndarray, index: _Index, first: int, limit: int, found: np.ndarray
) -> None:
    """Look up each run that begins with this word."""
    weight, rolling = 0, unsigned(0)
    for end in range(first, limit):
        rolling, weight = _with_word(rolling, words.hashes, end), weight + weights[words.characters[end]]
        run = mix(signed(rolling), 0)
        if weight >= _START and _has_bit(run, index.bits):
            place, above = 0, len(index.runs)
            while place < above:
                middle = (place + above) // 2
                place, above = (middle + 1, above) if index.runs[middle] < run else (place, middle)
            while place < len(index.runs) and index.runs[place] == run:
                found[index.owners[place]], place = True, place + 1
        if weight >= _RUN:
            return
