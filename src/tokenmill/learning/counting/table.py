"""Files of counts, which are Arrow streams with a `word` and its `count` in each row.

In a shard's file a word may have several rows. The word table has every distinct word of the corpus once.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.strings import Strings, arrow_numbers, gather, offsets_of_lengths, strings_of_arrow

WORDS_NAME = "counts.arrow"
CHUNKS_NAME = "chunks.arrow"  # what is left for `tokenizers` to split, once all the shards are added up
_BATCH_BYTES, _ROW_BYTES = 1 << 20, 16
TABLE_NAME = "words.arrow"
TABLE_SCHEMA = pa.schema({"word": pa.large_binary(), "count": pa.int64()}, metadata={"format_version": "1"})
# Narrow numbers make a shard's file nearly as small as compressing would, and take no time.
SHARD_SCHEMA = pa.schema({"word": pa.binary(), "count": pa.uint32()}, metadata=TABLE_SCHEMA.metadata)
_MOST_IN_ROW = 2**32 - 1  # of a shard's file


class WordTable(NamedTuple):
    """Word `i` is `data[offsets[i]:offsets[i + 1]]`. Words are distinct, not empty, and sorted by their bytes.

    A word is spelled as the model sees it, in UTF-8; but for a byte-level base it is the raw bytes.
    """

    data: np.ndarray  # uint8
    offsets: np.ndarray  # int64
    counts: np.ndarray  # int64

    @classmethod
    def from_counts(cls, counts: Mapping[bytes, int]) -> "WordTable":
        words = sorted(counts)
        offsets = np.cumsum([0, *map(len, words)], dtype=np.int64)
        data = np.frombuffer(bytearray(b"".join(words)), np.uint8)
        return cls(data, offsets, np.array([counts[word] for word in words], np.int64))

    def to_counts(self) -> dict[bytes, int]:
        data, offsets = self.data.tobytes(), self.offsets.tolist()
        return {data[offsets[i] : offsets[i + 1]]: count for i, count in enumerate(self.counts.tolist())}


class CountWriter:
    """Writes small batches, so that a reader holds little.

    A batch ends with the row that fills it, however the rows were handed over. So equal rows make an equal file, and
    equal keys for what is made of it.
    """

    def __init__(self, stream: pa.ipc.RecordBatchStreamWriter, schema: pa.Schema) -> None:
        self._stream, self._schema = stream, schema
        self._held: list[list[np.ndarray]] = []  # bytes, lengths and counts
        self._filled = 0
        self.rows = self.word_bytes = self.largest_batch = 0

    def write(self, words: Strings, counts: np.ndarray) -> None:
        if self._schema is SHARD_SCHEMA and counts.max(initial=0) > _MOST_IN_ROW:
            large = np.flatnonzero(counts > _MOST_IN_ROW)
            self.write(gather(words.data, words.offsets[large], words.offsets[large + 1]), counts[large] - _MOST_IN_ROW)
            counts = np.minimum(counts, _MOST_IN_ROW)
        offsets, lengths, start = words.offsets, words.lengths, 0
        sizes = offsets + np.arange(0, _ROW_BYTES * len(offsets), _ROW_BYTES)
        while start < words.size:
            end = min(words.size, int(sizes.searchsorted(sizes[start] + _BATCH_BYTES - self._filled)))
            part = [words.data[offsets[start] : offsets[end]], lengths[start:end], counts[start:end]]
            self._filled, start = self._filled + int(sizes[end] - sizes[start]), end
            if self._filled < _BATCH_BYTES:
                self._held.append([array.copy() for array in part])  # a view would keep all of its array alive
            else:
                self._held.append(part)
                self.end_batch()
        self.rows += words.size
        self.word_bytes += int(offsets[-1] - offsets[0])

    def end_batch(self) -> None:
        if not self._held:
            return
        data, lengths, counts = map(np.concatenate, zip(*self._held, strict=True))
        offsets = offsets_of_lengths(lengths)
        if self._schema is SHARD_SCHEMA:
            offsets, counts = offsets.astype(np.int32), counts.astype(np.uint32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        columns = [pa.Array.from_buffers(self._schema.types[0], len(counts), buffers), arrow_numbers(counts)]
        self._stream.write_batch(pa.record_batch(columns, schema=self._schema))
        self._held, self._filled, self.largest_batch = [], 0, max(self.largest_batch, self._filled)


@contextmanager
def count_writer(path: Path, schema: pa.Schema = TABLE_SCHEMA) -> Iterator[CountWriter]:
    options = pa.ipc.IpcWriteOptions(use_threads=False)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema, options=options) as stream:
        writer = CountWriter(stream, schema)
        yield writer
        writer.end_batch()


def read_counts(path: Path, mapped: bool = False) -> Iterator[tuple[Strings, np.ndarray]]:
    with pa.memory_map(str(path)) if mapped else pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)):
            yield strings_of_arrow(batch["word"]), np.asarray(np.from_dlpack(batch["count"]), np.int64)


def read_table(path: Path) -> WordTable:
    batches = list(read_counts(path, mapped=True))
    data = np.concatenate([np.empty(0, np.uint8), *(words.data for words, _ in batches)])
    lengths = np.concatenate([np.empty(0, np.int32), *(words.lengths for words, _ in batches)])
    counts = np.concatenate([np.empty(0, np.int64), *(counts for _, counts in batches)])
    return WordTable(data, offsets_of_lengths(lengths), counts)
