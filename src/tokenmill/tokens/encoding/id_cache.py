"""The ids of the chunks seen so far, and copying them out.

A chunk's entry is two int64. Its ids stand in the first 15 bytes, and their size in the last. If they need more, the
entry holds their place in `overflow`, and their size, negated.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import copy_sixteen, load_eight, prefetch, store_eight
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import copy_bytes, signed, unsigned
from tokenmill.tokenizer.words.added_tokens import DOCUMENT_END
from tokenmill.tokenizer.words.chunk_table import ChunkTable

_ENTRY_BYTES = 16
_AHEAD = 32


class Markers(NamedTuple):
    """Ids as int64."""

    prefix: np.ndarray
    suffix: np.ndarray


def _with_room(array: np.ndarray, used: int, needed: int) -> np.ndarray:
    if needed <= len(array):
        return array
    grown = np.empty(max(needed, 2 * len(array)), array.dtype)
    grown[:used] = array[:used]
    return grown


class IdCache:
    def __init__(self, dtype: np.dtype) -> None:
        self.table, self.dtype = ChunkTable(), dtype
        self.entries, self.overflow = np.empty(0, np.int64), np.empty(0, np.uint8)
        self._overflow_used = 0

    def outgrows(self, memory: int) -> bool:
        return self.table.outgrows(memory, self.entries.nbytes + self.overflow.nbytes)

    def store(self, numbers: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> None:
        """The chunk `numbers[i]` has `ids[offsets[i]:offsets[i + 1]]`."""
        data = ids.astype(self.dtype).view(np.uint8)
        self.entries = _with_room(self.entries, len(self.entries), 2 * self.table.size)
        self.overflow = _with_room(self.overflow, self._overflow_used, self._overflow_used + len(data) + 8)
        byte_offsets = offsets * self.dtype.itemsize
        self._overflow_used = _store(self.entries, self.overflow, self._overflow_used, numbers, data, byte_offsets)


@kernel
def _store(
    entries: np.ndarray, overflow: np.ndarray, used: int, numbers: np.ndarray, data: np.ndarray, offsets: np.ndarray
) -> int:
    for index in range(len(numbers)):
        size = offsets[index + 1] - offsets[index]
        copy_bytes(data, offsets[index], overflow, used, size)
        if size < _ENTRY_BYTES:
            high = load_eight(overflow, used + 8) & (2**56 - 1) if size > 8 else 0
            entries[2 * numbers[index]], entries[2 * numbers[index] + 1] = load_eight(overflow, used), size << 56 | high
        else:
            entries[2 * numbers[index]], entries[2 * numbers[index] + 1] = used, -size
            used += size
    return used


class IdWriter:
    """Puts the ids of a batch of documents together, in a buffer that the next batch uses again."""

    def __init__(self, dtype: np.dtype, markers: Markers) -> None:
        self._dtype, self._markers = dtype, markers
        self._buffer = np.empty(0, np.uint8)
        self.start(0)

    def start(self, documents: int) -> None:
        self._offsets, self._documents = np.zeros(documents + 1, np.int64), 0
        first = self._markers.prefix.astype(self._dtype).view(np.uint8)
        self._buffer, self._used = _with_room(self._buffer, 0, len(first)), len(first)
        self._buffer[: len(first)] = first

    def add(self, cache: IdCache, numbers: np.ndarray, segment_ends: np.ndarray, followers: np.ndarray) -> None:
        """A block's chunks, and what follows each segment that ends in it."""
        # All that is written but for ids from the overflow. Each store writes 8 bytes, whatever part of them counts.
        reserve = _ENTRY_BYTES * len(numbers) + 8 * len(followers) * (1 + sum(map(len, self._markers))) + 8
        needed, width = self._used + reserve, self._dtype.itemsize
        while True:
            self._buffer = _with_room(self._buffer, self._used, needed)
            spare, ends = len(self._buffer) - self._used - reserve, self._offsets[self._documents + 1 :]
            used, documents = _emit(
                cache.entries, cache.overflow, numbers, segment_ends, followers, self._markers, width,
                self._buffer, self._used, spare, ends,
            )  # fmt: skip
            if used >= 0:
                self._used, self._documents = used, self._documents + documents
                return
            needed = 2 * len(self._buffer)

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the offsets of each document's."""
        return self._buffer[: self._offsets[-1] * self._dtype.itemsize].view(self._dtype), self._offsets


@kernel
def _emit(
    entries: np.ndarray,
    overflow: np.ndarray,
    numbers: np.ndarray,
    segment_ends: np.ndarray,
    followers: np.ndarray,
    markers: Markers,
    width: int,
    out: np.ndarray,
    used: int,
    spare: int,
    document_ends: np.ndarray,
) -> tuple[int, int]:
    """Gives the bytes in `out` and the documents ended; or -1, if the overflow needs more than `spare` bytes."""
    chunk = documents = 0
    for segment in range(len(segment_ends) + 1):
        stop = signed(segment_ends[segment]) if segment < len(segment_ends) else len(numbers)
        while chunk < stop:
            prefetch(entries, 2 * signed(numbers[unsigned(min(chunk + _AHEAD, len(numbers) - 1))]))
            entry = 2 * signed(numbers[unsigned(chunk)])
            chunk += 1
            high = entries[unsigned(entry + 1)]
            if high >= 0:
                copy_sixteen(entries, entry, out, used)
                used += high >> 56
                continue
            low = entries[unsigned(entry)]
            spare += high
            if spare < 0:
                return -1, 0
            for step in range(0, -high, 8):
                store_eight(out, used + step, load_eight(overflow, low + step))
            used -= high
        if segment == len(segment_ends):
            break
        if followers[segment] != DOCUMENT_END:
            used = _put(followers[segment : segment + 1], width, out, used)
            continue
        used = _put(markers.suffix, width, out, used)
        document_ends[documents] = used // width
        documents += 1
        used = _put(markers.prefix, width, out, used)  # of the next document, if there is one
    return used, documents


@inlined
def _put(ids: np.ndarray, width: int, out: np.ndarray, used: int) -> int:
    for index in range(len(ids)):
        store_eight(out, used + index * width, ids[index])
    return used + len(ids) * width
