"""The steps that turn the shards' counts into the word table."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypedDict

import numpy as np

from tokenmill.core.kernels.intrinsics import mix
from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import Strings, gather, signed, strings, texts_of
from tokenmill.core.workspace.steps import StepContext
from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.summing import Counts, CountSummer, SortedCounts
from tokenmill.learning.counting.table import TABLE_NAME, WORDS_NAME, CountWriter, count_writer, read_counts
from tokenmill.tokenizer.base import TokenizerJson
from tokenmill.tokenizer.words.reference import TooLong, WordFinder, groups
from tokenmill.tokenizer.words.text_batches import too_long
from tokenmill.units import MB, format_bytes

_FILE_BYTES_PER_WORD, _MOST_EXPECTED_WORDS = 32, 1 << 20  # distinct ones, in the shards of ordinary text
_DEFAULT_TABLE_BYTES = 96 * MB
# Tens of gigabytes of ordinary text fill this. A table of longer words, as in DNA, gains little from being whole.
_TABLE_BYTES_OF_SHORT_WORDS, _SHORT_WORD_BYTES = 200 * MB, 32


@dataclass(frozen=True)
class CountFile:
    path: Path
    size: int
    step: str  # the key of the step that wrote it
    weight: int = 1  # whole numbers add up to the same in any order
    largest_batch: int = 0  # in bytes; given only if its words are distinct and sorted


@dataclass(frozen=True)
class TableLimit:
    given: int | None  # --max-table-size
    is_unigram: bool  # its trainer needs several times the memory for each byte of the table

    def most_bytes(self, words: int, size: int) -> int:
        """For a table with so many words and bytes."""
        fits = size <= min(_TABLE_BYTES_OF_SHORT_WORDS, words * _SHORT_WORD_BYTES) and not self.is_unigram
        return self.given or (size if fits else _DEFAULT_TABLE_BYTES)


class SumFacts(TypedDict):
    word_bytes: int
    largest_batch: int


class TableFacts(TypedDict):
    words: int
    table_bytes: int
    reduced_share: float  # of the text, which reducing the table affected


def add_counts(files: Sequence[CountFile], memory: int, context: StepContext) -> SumFacts:
    """One file of counts in place of several. Its words are distinct and sorted."""
    with count_writer(context.folder / WORDS_NAME) as writer:
        for words, counts in _added_up(files, CountSummer(context, memory)):
            with context.writing():
                writer.write(words, counts)
    return {"word_bytes": writer.word_bytes, "largest_batch": writer.largest_batch}


def split_chunks(
    path: Path, part: int, parts: int, pipeline: TokenizerJson, memory: int, context: StepContext
) -> dict[str, object]:
    """Have `tokenizers` split a part of a file of distinct chunks, and write the counts of their words."""
    find_words = WordFinder(pipeline)
    with count_writer(context.folder / WORDS_NAME) as writer:
        for chunks, counts in islice(read_counts(path), part, None, parts):
            try:
                for positions, texts in groups(chunks, np.arange(chunks.size), memory):
                    words, owners = find_words(texts)
                    writer.write(words, counts[positions[owners]])
            except TooLong as error:
                [longest] = texts_of(chunks, np.array([chunks.lengths.argmax()]))
                raise too_long(f"The text that begins {longest[:40]!r}", chunks.longest, error) from None
            context.advance(chunks.size, len(chunks.data))
    return {}


def write_table(
    files: Sequence[CountFile], unit: int, limit: TableLimit, memory: int, context: StepContext
) -> TableFacts:
    """The weighted counts are in parts of `unit`."""
    add_up, table = CountSummer(context, memory), context.folder / TABLE_NAME
    with count_writer(table) as writer:
        for words, counts in _added_up(files, add_up):
            with context.writing():
                writer.write(words, counts if unit == 1 else (counts + unit // 2) // unit)
    if not writer.rows:
        raise TokenmillError(
            "There are no words to train on: the documents hold only special tokens, or only text that the "
            "tokenizer drops. Check --column, --sample and --weights."
        )
    share, whole_bytes = 0.0, writer.word_bytes
    if whole_bytes > (most_bytes := limit.most_bytes(writer.rows, whole_bytes)):
        whole = table.rename(context.folder / "whole.arrow")
        with count_writer(table) as writer:
            share = reduce_table(whole, writer, most_bytes, add_up)
        whole.unlink()
        context.warn(
            f"The word table was reduced from {format_bytes(whole_bytes)} to {format_bytes(writer.word_bytes)}: "
            f"long words were cut and rare ones sampled, which affects {share:.1%} of the text. "
            "To train on all of it, raise --max-table-size, and --memory with it."
        )
    return {"words": writer.rows, "table_bytes": writer.word_bytes, "reduced_share": share}


def _added_up(files: Sequence[CountFile], add_up: CountSummer) -> Counts:
    loose = [file for file in files if not file.largest_batch]
    return add_up(
        chain.from_iterable(_weighted(file, add_up.context) for file in loose),
        [SortedCounts(_weighted(file, add_up.context), file.largest_batch) for file in files if file.largest_batch],
        min(sum(file.size for file in loose) // _FILE_BYTES_PER_WORD, _MOST_EXPECTED_WORDS),
    )


def _weighted(file: CountFile, context: StepContext) -> Counts:
    for words, counts in context.read(read_counts(file.path)):
        context.advance(rows=len(counts))
        yield words, counts if file.weight == 1 else counts * file.weight
    context.advance(size=file.size)


# Reducing a word table that is too large to train on.
# Dropping every rare word would be wrong where all words are rare. So long words are cut first. Then a word that occurs
# `threshold` times stays as it is, and a rarer one stays with the chance count / threshold, and counts as `threshold`.
# On average every count is then what it was. The chance is drawn from a hash of the word, and so is the same in any
# run.

LONGEST_WORD = 256
_SEED = 0x5EED
# The thresholds to choose from: each whole number at first, and then steps of 1%.
_THRESHOLDS = np.array(sorted(set(np.ceil(1.01 ** np.arange(4300)).astype(np.int64).tolist())))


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
    for words, counts in read_counts(cut):
        rare, kept = counts < threshold, np.flatnonzero(_priorities(words, counts) >= threshold)
        text.in_rare_words += _text_bytes(words.lengths[rare], counts[rare])
        chosen = gather(words.data, words.offsets[kept], words.offsets[kept + 1])
        target.write(chosen, np.maximum(counts[kept], threshold))
    cut.unlink()
    return round(min(1.0, (text.in_long_words + text.in_rare_words) / text.whole), 6)


def _text_bytes(lengths: np.ndarray, counts: np.ndarray) -> float:
    return float((lengths * counts.astype(np.float64)).sum())


def _with_long_words_cut(source: Path, text: _Text) -> Counts:
    for words, counts in read_counts(source):
        long = words.lengths > LONGEST_WORD
        text.whole += _text_bytes(words.lengths, counts)
        text.in_long_words += _text_bytes(words.lengths[long], counts[long])
        offsets = np.empty(words.size + 2 * len(words.data) // LONGEST_WORD + 1, np.int32)
        pieces = np.empty(words.size, np.int64)
        count = _cut(words, offsets, pieces)
        yield strings(words.data, offsets[: count + 1]), np.repeat(counts, pieces)


@kernel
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
    for words, counts in read_counts(table):
        passed = np.searchsorted(_THRESHOLDS, _priorities(words, counts), "right")
        by_last_threshold += np.bincount(passed, words.lengths, len(by_last_threshold))
    kept_bytes = np.cumsum(by_last_threshold[::-1])[::-1][1:]
    return int(_THRESHOLDS[np.argmax(kept_bytes <= most_bytes)])


def _priorities(words: Strings, counts: np.ndarray) -> np.ndarray:
    """The highest threshold at which each word stays."""
    draws = np.empty(words.size, np.float64)
    _draw(words, draws)
    return counts / draws


@kernel
def _draw(words: Strings, draws: np.ndarray) -> None:
    """A number above 0, and at most 1."""
    for word in range(len(draws)):
        state = _SEED
        for index in range(words.offsets[word], words.offsets[word + 1]):
            state = mix(state, signed(words.data[index]))
        draws[word] = ((mix(state, _SEED) & (2**52 - 1)) + 1) / 2**52
