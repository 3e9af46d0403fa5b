"""Adding up counts: in a hash table while they fit, and else by merging sorted files."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from tokenmill.core.buffers import mapped_zeros
from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import Strings, gather, unsigned
from tokenmill.core.workspace.steps import StepContext
from tokenmill.learning.counting.sorting import byte_order
from tokenmill.learning.counting.table import count_writer, read_counts
from tokenmill.tokenizer.words.chunk_table import ChunkTable
from tokenmill.units import MB

Counts = Iterable[tuple[Strings, np.ndarray]]

_AHEAD = 16
_MEMORY_PER_ROOM = 1500  # so that the room which a table starts with is far from outgrowing the memory
_GATHERED_BYTES = 2 * MB  # at once: after each call into NumPy, this thread may wait for the interpreter
_SORTED_AT_ONCE = 1 << 17  # words, while merging: each new table costs its page faults
_MOST_MERGED, _MOST_MERGED_BYTES = 32, 500 * MB  # files at once, and their batches; offsets have 32 bits
_COPIES_OF_A_BATCH = 8  # while merging: in a table that grows, gathered, and on its way to a file


class Sums:
    """Distinct strings, each with the sum of its counts."""

    def __init__(self, expected: int = 0, memory: int = 0) -> None:
        """It grows as needed. To save that time, it starts with room for `expected` strings, as `memory` allows."""
        room = min(expected, memory // _MEMORY_PER_ROOM)
        self._table, self._sums = ChunkTable(room), mapped_zeros(max(room, 1), np.int64)

    def add(self, found: Strings, counts: np.ndarray) -> None:
        numbers = self._table.number(found)
        if len(self._sums) < self._table.size:
            old, self._sums = self._sums, mapped_zeros(2 * self._table.size, np.int64)
            self._sums[: len(old)] = old
        _add(numbers, np.require(counts, np.int64, ["C", "W"]), self._sums)

    def outgrows(self, memory: int) -> bool:
        return self._table.outgrows(memory, self._table.size * self._sums.itemsize)

    def result(self) -> tuple[Strings, np.ndarray]:
        return self._table.chunks(), self._sums[: self._table.size]

    def in_order(self) -> Counts:
        """Of their bytes. The result does not keep the hash table alive."""
        return _in_order(*self.result())


@kernel
def _add(numbers: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> None:
    for index in range(len(numbers)):
        prefetch(sums, numbers[unsigned(min(index + _AHEAD, len(numbers) - 1))])
        sums[unsigned(numbers[index])] += counts[index]


class SortedCounts(NamedTuple):
    """Distinct words in the order of their bytes."""

    batches: Counts
    largest_batch: int  # in bytes


@dataclass(frozen=True)
class CountSummer:
    context: StepContext
    memory: int

    def __call__(self, counts: Counts, in_order: Sequence[SortedCounts] = (), expected: int = 0) -> Counts:
        """Each distinct word of both in the order of its bytes, with its sum. `counts` has about `expected` of them."""
        with TemporaryDirectory(dir=self.context.folder) as folder:
            paths = (Path(folder, str(number)) for number in count())
            runs, table = list(in_order), Sums(expected, self.memory)
            for words, numbers in counts:
                if table.outgrows(self.memory):
                    runs.append(self._spilled(table.in_order(), next(paths)))
                    table = Sums()
                table.add(words, numbers)
            rest = table.in_order()
            del table
            if not runs:
                yield from rest
                return
            runs.append(self._spilled(rest, next(paths)))
            while (fitting := self._fitting(runs)) < len(runs):
                runs = [*runs[fitting:], self._spilled(self._merged(runs[:fitting]), next(paths))]
            yield from self._merged(runs)

    def _spilled(self, counts: Counts, path: Path) -> SortedCounts:
        def read_once() -> Counts:
            yield from read_counts(path)
            path.unlink()

        with count_writer(path) as writer:
            for words, numbers in counts:
                writer.write(words, numbers)
                self.context.advance()
        self.context.timing.spilled_bytes += writer.word_bytes
        return SortedCounts(read_once(), writer.largest_batch)

    def _fitting(self, runs: Sequence[SortedCounts]) -> int:
        """How many of the first can be merged at once."""
        sizes = list(accumulate(run.largest_batch for run in runs[:_MOST_MERGED]))
        return max(2, bisect_right(sizes, min(self.memory // _COPIES_OF_A_BATCH, _MOST_MERGED_BYTES)))

    def _merged(self, runs: Sequence[SortedCounts]) -> Counts:
        """Holds a batch of each run. No later batch has a word up to the least of their last words."""
        sources = [iter(run.batches) for run in runs]
        heads = {source: head for source in sources if (head := next(source, None))}
        table = Sums(2 * _SORTED_AT_ONCE, self.memory)
        while heads:
            bound = min(_word(words, words.size - 1) for words, _ in heads.values())
            for source, (words, numbers) in list(heads.items()):
                taken = bisect_right(range(words.size), bound, key=partial(_word, words))
                table.add(Strings(words.data, words.offsets[: taken + 1]), numbers[:taken])
                if taken < words.size:
                    heads[source] = Strings(words.data, words.offsets[taken:]), numbers[taken:]
                elif head := next(source, None):
                    heads[source] = head
                else:
                    del heads[source]
            self.context.advance()
            found, _ = table.result()
            if not heads or found.size > _SORTED_AT_ONCE or len(found.data) > _GATHERED_BYTES:
                yield from table.in_order()
                table = Sums(2 * _SORTED_AT_ONCE, self.memory)


def _word(words: Strings, index: int) -> bytes:
    return words.data[words.offsets[index] : words.offsets[index + 1]].tobytes()


def _in_order(words: Strings, sums: np.ndarray) -> Counts:
    order = byte_order(words)
    step = max(1, _GATHERED_BYTES * words.size // (len(words.data) + 1))
    for start in range(0, len(order), step):
        some = order[start : start + step]
        yield gather(words.data, words.offsets[some], words.offsets[some + 1]), sums[some]
