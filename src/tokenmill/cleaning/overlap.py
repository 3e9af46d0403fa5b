"""Which documents share a run of normalized words with a benchmark."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.cleaning.normalizing import Normalizer, WordHashes, runs_of
from tokenmill.errors import TokenmillError
from tokenmill.kernels.jit import borrowing
from tokenmill.kernels.strings import Strings, unsigned
from tokenmill.units import format_bytes

_FILTER_BITS_PER_RUN = 32
_BUILDING_BYTES_PER_RUN = 40
_ARRAYS = ("runs", "benchmarks", "filter")


def write_index(
    benchmarks: Sequence[Iterable[Strings]], run_words: int, memory: int, folder: Path
) -> list[dict[str, Any]]:
    """Store the hashes of all runs, sorted. Gives the items of each benchmark, and how many were too short."""
    normalizer, counts, total = Normalizer(), [], 0
    distinct: list[np.ndarray] = []
    for batches in benchmarks:
        parts, items, short = [np.empty(0, np.int64)], 0, 0
        for texts in batches:
            found = runs_of(normalizer.words(texts), run_words)
            parts.append(_distinct(found.hashes[: found.offsets[-1]]))
            items, short = items + texts.size, short + int(np.count_nonzero(np.diff(found.offsets) == 0))
            if (total := total + len(parts[-1])) * _BUILDING_BYTES_PER_RUN > memory:
                raise TokenmillError(
                    f"The benchmarks have over {memory // _BUILDING_BYTES_PER_RUN:,} runs of words, which is all that "
                    f"fits in {format_bytes(memory)}. Raise --memory, or give --decontaminate only the test splits."
                )
        distinct.append(_distinct(np.concatenate(parts)))
        counts.append({"items": items, "short_items": short})
    runs = np.concatenate(distinct)
    owners = np.repeat(np.arange(len(distinct), dtype=np.int32), [len(part) for part in distinct])
    del distinct
    order = np.argsort(runs, kind="stable")
    bits = np.zeros(1 << (len(runs) * _FILTER_BITS_PER_RUN // 8).bit_length(), np.uint8)
    _set_bits(runs, bits)
    arrays: list[np.ndarray] = [runs[order], owners[order], bits]
    for name, array in zip(_ARRAYS, arrays, strict=True):
        np.save(folder / name, array)
    return counts


def _distinct(values: np.ndarray) -> np.ndarray:
    """Sorting is several times as fast as the hash table of `np.unique`."""
    values = np.sort(values)
    return np.delete(values, 1 + np.flatnonzero(values[1:] == values[:-1]))


class BenchmarkIndex:
    def __init__(self, folder: Path, run_words: int) -> None:
        self._runs, self._owners, self._bits = (np.asarray(np.load(folder / f"{name}.npy", "r")) for name in _ARRAYS)
        self._normalizer, self._run_words = Normalizer(), run_words

    def hits(self, texts: Strings) -> np.ndarray:
        """A row for each text and benchmark that share a run: their numbers."""
        runs = runs_of(self._normalizer.words(texts), self._run_words)
        documents = np.empty(runs.offsets[-1] + 1, np.int64)
        count = _keep_possible(runs, self._bits, documents)
        hashes, documents, found = runs.hashes[:count], documents[:count], [np.empty(0, np.int64)]
        places = self._runs.searchsorted(hashes)
        while len(places):  # once for each benchmark that has the same run
            is_hit = (places < len(self._runs)) & (self._runs.take(places, mode="clip") == hashes)
            hashes, documents, places = hashes[is_hit], documents[is_hit], places[is_hit] + 1
            found.append(_distinct(documents << 32 | self._owners[places - 1]))
        return np.column_stack(np.divmod(_distinct(np.concatenate(found)), 1 << 32))


@borrowing
def _set_bits(runs: np.ndarray, bits: np.ndarray) -> None:
    for run in runs:
        bits[run >> 3 & len(bits) - 1] |= 1 << (run & 7)


@borrowing
def _keep_possible(runs: WordHashes, bits: np.ndarray, documents: np.ndarray) -> int:
    """Move the runs whose bit is set to the front, and note their documents. Few others get that far."""
    count = 0
    for document in range(len(runs.offsets) - 1):
        for place in range(runs.offsets[document], runs.offsets[document + 1]):
            run = runs.hashes[unsigned(place)]
            if bits[unsigned(run >> 3 & len(bits) - 1)] >> (run & 7) & 1:
                runs.hashes[count], documents[count], count = run, document, count + 1
    return count
