"""Reducing a word table that is too large to train on.

Dropping every rare word would be wrong where all words are rare. So long words are cut first. Then a word that occurs
`threshold` times stays as it is, and a rarer one stays with the chance count / threshold, and counts as `threshold`.
On average every count is then what it was. The chance is drawn from a hash of the word, and so is the same in any run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from tokenmill.counting.summing import CountSummer
from tokenmill.counting.table import CountWriter, count_writer, read_counts
from tokenmill.kernels.intrinsics import mix
from tokenmill.kernels.jit import borrowing
from tokenmill.kernels.strings import Strings, gather, signed, strings, strings_of_arrow

LONGEST_WORD = 256
_SEED = 0x5EED
# The thresholds to choose from: each whole number at first, and then steps of 1%.
_THRESHOLDS = np.unique(np.ceil(1.01 ** np.arange(4300)).astype(np.int64))


@dataclass
class _Text:
    """Bytes of the corpus, as the words and their counts tell."""

    whole: float = 0
    in_long_words: float = 0
    in_rare_words: float = 0


def reduce_table(source: Path, target: CountWriter, most_bytes: int, add_up: CountSummer) -> float:
    """Gives the share of the text that is affected: at most that much lies in words that were cut or sampled."""
    text, cut = _Text(), source.with_name("cut.arrow")
    with count_writer(cut) as writer:
        for words, counts in add_up(_with_long_words_cut(source, text)):
            writer.write(words, counts)
    threshold = _least_threshold(cut, most_bytes)
    for words, counts in _read(cut):
        rare, kept = counts < threshold, np.flatnonzero(_priorities(words, counts) >= threshold)
        text.in_rare_words += _text_bytes(words.lengths[rare], counts[rare])
        chosen = gather(words.data, words.offsets[kept], words.offsets[kept + 1])
        target.write(chosen.to_arrow(), np.maximum(counts[kept], threshold))
    cut.unlink()
    return round(min(1.0, (text.in_long_words + text.in_rare_words) / text.whole), 6)


def _read(path: Path) -> Iterator[tuple[Strings, np.ndarray]]:
    return ((strings_of_arrow(words), counts) for words, counts in read_counts(path))


def _text_bytes(lengths: np.ndarray, counts: np.ndarray) -> float:
    return float((lengths * counts.astype(np.float64)).sum())


def _with_long_words_cut(source: Path, text: _Text) -> Iterator[tuple[pa.Array, np.ndarray]]:
    for words, counts in _read(source):
        long = words.lengths > LONGEST_WORD
        text.whole += _text_bytes(words.lengths, counts)
        text.in_long_words += _text_bytes(words.lengths[long], counts[long])
        offsets = np.empty(words.size + 2 * len(words.data) // LONGEST_WORD + 1, np.int32)
        pieces = np.empty(words.size, np.int64)
        count = _cut(words, offsets, pieces)
        yield strings(words.data, offsets[: count + 1]).to_arrow(), np.repeat(counts, pieces)


@borrowing
def _cut(words: Strings, offsets: np.ndarray, pieces: np.ndarray) -> int:
    count = offsets[0] = 0
    for word in range(len(pieces)):
        index, end, first = words.offsets[word], words.offsets[word + 1], count
        while index < end:
            index = min(end, index + LONGEST_WORD)
            for _ in range(3):  # back to where a character begins
                index -= index < end and words.data[index] & 0xC0 == 0x80
            count += 1
            offsets[count] = index
        pieces[word] = count - first
    return count


def _least_threshold(table: Path, most_bytes: int) -> int:
    by_last_threshold = np.zeros(len(_THRESHOLDS) + 1)
    for words, counts in _read(table):
        passed = np.searchsorted(_THRESHOLDS, _priorities(words, counts), "right")
        by_last_threshold += np.bincount(passed, words.lengths, len(by_last_threshold))
    kept_bytes = np.cumsum(by_last_threshold[::-1])[::-1][1:]
    return int(_THRESHOLDS[np.argmax(kept_bytes <= most_bytes)])


def _priorities(words: Strings, counts: np.ndarray) -> np.ndarray:
    """The highest threshold at which each word stays."""
    draws = np.empty(words.size, np.float64)
    _draw(words, draws)
    return counts / draws


@borrowing
def _draw(words: Strings, draws: np.ndarray) -> None:
    """A number above 0, and at most 1."""
    for word in range(len(draws)):
        state = _SEED
        for index in range(words.offsets[word], words.offsets[word + 1]):
            state = mix(state, signed(words.data[index]))
        draws[word] = ((mix(state, _SEED) & (2**52 - 1)) + 1) / 2**52
