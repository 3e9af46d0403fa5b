"""Counting the words of a shard, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np

from tokenmill.kernels.jit import borrowing
from tokenmill.kernels.strings import Strings, gather, strings, unsigned
from tokenmill.splitting import families
from tokenmill.splitting.added_tokens import AddedTokens
from tokenmill.splitting.chunk_table import ChunkTable
from tokenmill.splitting.reference import WordFinder, groups
from tokenmill.splitting.scanners import scan
from tokenmill.splitting.segments import Segmenter, chunker_and_scanner
from tokenmill.splitting.tiers import choose_splitting
from tokenmill.tokenizer.base import Base

_SCANNED_AT_ONCE = 1 << 16


class Counter:
    """What all the shards of one base share. Threads may use it at once."""

    def __init__(self, base: Base) -> None:
        self.splitting = choose_splitting(base)
        family = self.splitting.family
        if family:
            self._segmenter = Segmenter(AddedTokens(base.spec["added_tokens"]), self.splitting.opening)
        else:
            self._find_words = WordFinder(self.splitting.pipeline)
        # On tier 3, the chunker is for segments that `tokenizers` leaves whole.
        self._chunker, self._scanner = chunker_and_scanner(family or families.sentencepiece(marks_spaces=False))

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

    def __init__(self, counter: Counter, memory: int, write: Callable[[Strings, np.ndarray, bool], object]) -> None:
        """`write` gets what `Counter.words` yields."""
        self._counter, self._memory, self._write = counter, memory, write
        self._table, self._counts = ChunkTable(), np.zeros(0, np.int64)
        self.spilled_bytes = 0

    def add(self, documents: Strings) -> None:
        for chunks in self._counter.chunks(documents, self._memory):
            if self._table.outgrows(self._memory, self._counts.nbytes):
                self.spilled_bytes += len(self._table.chunks().data)
                self.flush()
            numbers = self._table.number(chunks)
            if len(self._counts) < self._table.size:
                self._counts = np.pad(self._counts, (0, self._table.size))
            _count(numbers, self._counts)

    def flush(self) -> None:
        for found in self._counter.words(self._table.chunks(), self._counts[: self._table.size]):
            self._write(*found)
        self._table, self._counts = ChunkTable(), np.zeros(0, np.int64)


@borrowing
def _count(numbers: np.ndarray, counts: np.ndarray) -> None:
    whole = len(numbers) // 4 * 4
    for index in range(0, whole, 4):  # four loads ahead of the stores, which the next load would wait for
        first, second = numbers[unsigned(index)], numbers[unsigned(index + 1)]
        for number in (first, second, numbers[unsigned(index + 2)], numbers[unsigned(index + 3)]):
            counts[unsigned(number)] += 1
    for index in range(whole, len(numbers)):
        counts[unsigned(numbers[index])] += 1
