"""Merging the shards' counts into the word table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.counting.count_files import CHUNKS_NAME, WORDS_NAME, count_writer, read_counts
from tokenmill.counting.reduction import reduce_table
from tokenmill.counting.summing import Counts, CountSummer
from tokenmill.counting.table import TABLE_NAME
from tokenmill.errors import TokenmillError
from tokenmill.kernels.strings import strings_of_arrow, texts_of
from tokenmill.splitting.documents import too_long
from tokenmill.splitting.reference import TooLong, WordFinder, groups
from tokenmill.units import format_bytes
from tokenmill.workspace.steps import StepContext


@dataclass(frozen=True)
class CountedShard:
    folder: Path
    weight: int  # in parts of the merge's `unit`: whole numbers add up to the same in any order
    has_chunks: bool


@dataclass(frozen=True)
class Merge:
    shards: Sequence[CountedShard]
    unit: int
    pipeline: dict[str, Any]  # what splits a chunk
    most_bytes: int
    memory: int
    workers: int

    def __call__(self, context: StepContext) -> dict[str, Any]:
        add_up, table = CountSummer(context, self.memory, self.workers), context.folder / TABLE_NAME
        from_chunks = context.folder / CHUNKS_NAME
        files = [(shard.folder / WORDS_NAME, shard.weight) for shard in self.shards]
        if chunk_files := [(shard.folder / CHUNKS_NAME, shard.weight) for shard in self.shards if shard.has_chunks]:
            self._split(
                CountSummer(context, self.memory // 2, self.workers)(_weighted(chunk_files, context)), from_chunks
            )
            files.append((from_chunks, 1))
        with count_writer(table, compressed=False) as writer:
            for words, counts in add_up(_weighted(files, context), self.unit):
                with context.writing():
                    writer.write(words, counts)
        from_chunks.unlink(missing_ok=True)
        if not writer.rows:
            raise TokenmillError(
                "There are no words to train on: the documents hold only special tokens, or only text that the "
                "tokenizer drops. Check --column, --sample and --weights."
            )
        share, whole_bytes = 0.0, writer.word_bytes
        if whole_bytes > self.most_bytes:
            whole = table.rename(context.folder / "whole.arrow")
            with count_writer(table, compressed=False) as writer:
                share = reduce_table(whole, writer, self.most_bytes, add_up)
            whole.unlink()
            context.warn(
                f"The word table was reduced from {format_bytes(whole_bytes)} to {format_bytes(writer.word_bytes)}: "
                f"long words were cut and rare ones sampled, which affects {share:.1%} of the text. "
                "To train on all of it, raise --max-table-size, and --memory with it."
            )
        return {"words": writer.rows, "table_bytes": writer.word_bytes, "reduced_share": share}

    def _split(self, distinct_chunks: Counts, path: Path) -> None:
        find_words = WordFinder(self.pipeline)
        with count_writer(path) as writer:
            for array, counts in distinct_chunks:
                chunks = strings_of_arrow(array)
                try:
                    for positions, texts in groups(chunks, np.arange(chunks.size), self.memory // 2):
                        words, owners = find_words(texts)
                        writer.write(words.to_arrow(), counts[positions[owners]])
                except TooLong as error:
                    [longest] = texts_of(chunks, np.array([chunks.lengths.argmax()]))
                    raise too_long(f"The text that begins {longest[:40]!r}", chunks.longest, error) from None


def _weighted(files: Sequence[tuple[Path, int]], context: StepContext) -> Iterator[tuple[pa.Array, np.ndarray]]:
    for path, weight in files:
        for words, counts in context.read(read_counts(path)):
            context.advance(rows=len(counts))
            yield words, counts if weight == 1 else counts * weight
        if path.parent != context.folder:
            context.advance(size=path.stat().st_size)
