"""The steps that turn the shards' counts into the word table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.counting.reduction import reduce_table
from tokenmill.counting.summing import CountSummer
from tokenmill.counting.table import TABLE_NAME, WORDS_NAME, count_writer, read_counts
from tokenmill.errors import TokenmillError
from tokenmill.kernels.strings import strings_of_arrow, texts_of
from tokenmill.splitting.documents import too_long
from tokenmill.splitting.reference import TooLong, WordFinder, groups
from tokenmill.units import MB, format_bytes
from tokenmill.workspace.steps import StepContext

_DEFAULT_TABLE_BYTES = 96 * MB
# Tens of gigabytes of ordinary text fill this. A table of longer words, as in DNA, gains little from being whole.
_TABLE_BYTES_OF_SHORT_WORDS, _SHORT_WORD_BYTES = 200 * MB, 32


@dataclass(frozen=True)
class CountFile:
    path: Path
    size: int
    step: str  # the key of the step that wrote it
    weight: int = 1  # whole numbers add up to the same in any order


@dataclass(frozen=True)
class TableLimit:
    given: int | None  # --max-table-size
    is_unigram: bool  # its trainer needs several times the memory for each byte of the table

    def most_bytes(self, words: int, size: int) -> int:
        """For a table with so many words and bytes."""
        fits = size <= min(_TABLE_BYTES_OF_SHORT_WORDS, words * _SHORT_WORD_BYTES) and not self.is_unigram
        return self.given or (size if fits else _DEFAULT_TABLE_BYTES)


def add_counts(files: Sequence[CountFile], memory: int, context: StepContext) -> dict[str, Any]:
    """One file of counts in place of several."""
    with count_writer(context.folder / WORDS_NAME) as writer:
        for words, counts in CountSummer(context, memory, 1)(_weighted(files, context)):
            with context.writing():
                writer.write(words, counts)
    return {"word_bytes": writer.word_bytes}


def split_chunks(
    path: Path, part: int, parts: int, pipeline: dict[str, Any], memory: int, context: StepContext
) -> dict[str, Any]:
    """Have `tokenizers` split a part of a file of distinct chunks, and write the counts of their words."""
    find_words = WordFinder(pipeline)
    with count_writer(context.folder / WORDS_NAME) as writer:
        for array, counts in islice(read_counts(path), part, None, parts):
            chunks = strings_of_arrow(array)
            try:
                for positions, texts in groups(chunks, np.arange(chunks.size), memory):
                    words, owners = find_words(texts)
                    writer.write(words.to_arrow(), counts[positions[owners]])
            except TooLong as error:
                [longest] = texts_of(chunks, np.array([chunks.lengths.argmax()]))
                raise too_long(f"The text that begins {longest[:40]!r}", chunks.longest, error) from None
            context.advance(chunks.size, len(chunks.data))
    return {}


def write_table(
    files: Sequence[CountFile], unit: int, limit: TableLimit, memory: int, workers: int, context: StepContext
) -> dict[str, Any]:
    """The weighted counts are in parts of `unit`."""
    add_up, table = CountSummer(context, memory, workers), context.folder / TABLE_NAME
    with count_writer(table, compressed=False) as writer:
        for words, counts in add_up(_weighted(files, context), unit):
            with context.writing():
                writer.write(words, counts)
    if not writer.rows:
        raise TokenmillError(
            "There are no words to train on: the documents hold only special tokens, or only text that the "
            "tokenizer drops. Check --column, --sample and --weights."
        )
    share, whole_bytes = 0.0, writer.word_bytes
    if whole_bytes > (most_bytes := limit.most_bytes(writer.rows, whole_bytes)):
        whole = table.rename(context.folder / "whole.arrow")
        with count_writer(table, compressed=False) as writer:
            share = reduce_table(whole, writer, most_bytes, add_up)
        whole.unlink()
        context.warn(
            f"The word table was reduced from {format_bytes(whole_bytes)} to {format_bytes(writer.word_bytes)}: "
            f"long words were cut and rare ones sampled, which affects {share:.1%} of the text. "
            "To train on all of it, raise --max-table-size, and --memory with it."
        )
    return {"words": writer.rows, "table_bytes": writer.word_bytes, "reduced_share": share}


def _weighted(files: Sequence[CountFile], context: StepContext) -> Iterator[tuple[pa.Array, np.ndarray]]:
    for file in files:
        for words, counts in context.read(read_counts(file.path)):
            context.advance(rows=len(counts))
            yield words, counts if file.weight == 1 else counts * file.weight
        context.advance(size=file.size)
