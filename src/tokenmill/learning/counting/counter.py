"""Counting the words of a shard, in bounded memory."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from tokenmill.core.kernels.strings import Strings, gather, strings
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.selection.drops import DropFacts
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.learning.counting.combining import Combiner
from tokenmill.learning.counting.summing import Sums
from tokenmill.learning.counting.table import CHUNKS_NAME, SHARD_SCHEMA, WORDS_NAME, count_writer
from tokenmill.tokenizer.base import Base, dump_spec
from tokenmill.tokenizer.words import pipelines
from tokenmill.tokenizer.words.reference import WordFinder, groups
from tokenmill.tokenizer.words.scanners import scan
from tokenmill.tokenizer.words.segments import chunker_and_scanner, segmenter_for
from tokenmill.tokenizer.words.text_batches import for_each_batch
from tokenmill.tokenizer.words.tiers import choose_splitting, splitting_pipeline

_SCANNED_AT_ONCE = 1 << 16
_USUAL_CHUNKS, _BYTES_PER_NEW_CHUNK = 1 << 18, 64  # distinct ones, in a shard of ordinary text


class Counter:
    """What all the shards of one base share. Threads may use it at once."""

    def __init__(self, base: Base) -> None:
        self.splitting = choose_splitting(base)
        family = self.splitting.family
        if family:
            self._segmenter = segmenter_for(base, self.splitting)
        else:
            self._find_words = WordFinder(self.splitting.pipeline)
        # On tier 3, the chunker is for segments that `tokenizers` leaves whole.
        self._chunker, self._scanner = chunker_and_scanner(family or pipelines.sentencepiece(marks_spaces=False))

    def chunks(self, documents: Strings, memory: int) -> Iterator[Strings]:
        if self.splitting.family:
            yield from self._cut(self._segmenter(documents).texts)
            return
        for _, texts in groups(documents, np.arange(documents.size), memory):
            words, _ = self._find_words(texts)
            yield from self._cut(words) if self.splitting.whole_segments else [words]

    def _cut(self, segments: Strings) -> Iterator[Strings]:
        return (block.chunks for block in self._chunker.blocks(segments))

    def words(self, chunks: Strings, all_counts: np.ndarray) -> Iterator[tuple[Strings, np.ndarray, bool]]:
        """Strings with their counts, and whether they are words. Else they are chunks for `tokenizers` to split."""
        if not self.splitting.family:
            yield chunks, all_counts, True
            return
        for first in range(0, chunks.size, _SCANNED_AT_ONCE):
            some = strings(chunks.data, chunks.offsets[first : first + _SCANNED_AT_ONCE + 1])
            counts, found = all_counts[first : first + some.size], scan(self._scanner, some)
            yield found.words, np.repeat(counts, np.diff(found.firsts)), True
            if len(left := np.flatnonzero(found.unscanned)):
                yield gather(some.data, some.offsets[left], some.offsets[left + 1]), counts[left], False


class Tally:
    """The counts of one shard. When they outgrow their share of `memory`, they go to `write`, and start again."""

    def __init__(
        self, counter: Counter, memory: int, write: Callable[[Strings, np.ndarray, bool], object], text_bytes: int = 0
    ) -> None:
        """`write` gets what `Counter.words` yields. About `text_bytes` are to come."""
        self._counter, self._memory, self._write = counter, memory, write
        self._combiner = Combiner()
        self._sums = Sums(min(text_bytes // _BYTES_PER_NEW_CHUNK, _USUAL_CHUNKS), memory)
        self.spilled_bytes = 0

    def add(self, documents: Strings) -> None:
        for chunks in self._counter.chunks(documents, self._memory):
            if self._sums.outgrows(self._memory):
                self.spilled_bytes += len(self._sums.result()[0].data)
                self.flush()
            self._sums.add(*self._combiner.add(chunks))

    def flush(self) -> None:
        self._sums.add(*self._combiner.drain())
        chunks, counts = self._sums.result()
        self._sums = Sums()
        for found in self._counter.words(chunks, counts):
            self._write(*found)


# Counting the words of one shard into files of counts.


def splitting_rules(base: Base) -> str:
    """All of a base that its words depend on. Bases that differ only in their vocabulary share their counts."""
    pipeline = splitting_pipeline(base)
    added = [token | {"id": 0} for token in sorted(pipeline["added_tokens"], key=lambda token: token["content"])]
    return dump_spec(pipeline | {"added_tokens": added, "model": {"type": base.spec["model"]["type"]}})


@lru_cache(maxsize=2)
def shared_counter(rules: str) -> Counter:
    return Counter(Base("the base", rules))


class CountedFacts(DropFacts):
    has_chunks: bool  # text that is left for `tokenizers` to split


def count_shard(rules: str, memory: int, shard: Shard, context: StepContext) -> CountedFacts:
    counter, reader = shared_counter(rules), ShardReader(shard)
    with (
        count_writer(context.folder / WORDS_NAME, SHARD_SCHEMA) as words,
        count_writer(context.folder / CHUNKS_NAME, SHARD_SCHEMA) as chunks,
    ):

        def write(found: Strings, counts: np.ndarray, are_words: bool) -> None:
            with context.writing():
                (words if are_words else chunks).write(found, counts)

        tally = Tally(counter, memory, write, shard.text_bytes)
        for_each_batch(reader, context, lambda documents, _: tally.add(documents))
        tally.flush()
    context.timing.spilled_bytes = tally.spilled_bytes
    return {**reader.save(context), "has_chunks": chunks.rows > 0}
