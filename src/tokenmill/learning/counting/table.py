"""Files of counts, which are Arrow streams with a `word` and its `count` in each row.

In a shard's file a word may have several rows. The word table has every distinct word of the corpus once.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.strings import arrow_numbers, offsets_of_lengths, strings_of_arrow

WORDS_NAME = "counts.arrow"
CHUNKS_NAME = "chunks.arrow"  # what is left for `tokenizers` to split, once all the shards are added up
_BATCH_BYTES = 1 << 20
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


def count_batch(words: pa.Array, counts: np.ndarray, schema: pa.Schema = TABLE_SCHEMA) -> pa.RecordBatch:
    """Arrow's own casts would import pyarrow.compute, and keep the bytes after a slice to pad it in a file."""
    is_wide = schema is TABLE_SCHEMA
    found = strings_of_arrow(words)
    buffers = [
        None,
        pa.py_buffer(found.offsets.astype(np.int64) if is_wide else found.offsets),
        pa.py_buffer(found.data),
    ]
    spelled = pa.Array.from_buffers(schema.types[0], len(words), buffers)
    numbers = arrow_numbers(np.ascontiguousarray(counts, np.int64 if is_wide else np.uint32))
    return pa.record_batch([spelled, numbers], schema=schema)


class CountWriter:
    def __init__(self, stream: pa.ipc.RecordBatchStreamWriter, schema: pa.Schema) -> None:
        self._stream, self._schema = stream, schema
        self.rows = self.word_bytes = 0

    def write(self, words: pa.Array, counts: np.ndarray) -> None:
        """In small batches, so that a reader holds little."""
        if self._schema is SHARD_SCHEMA and counts.max(initial=0) > _MOST_IN_ROW:
            large = np.flatnonzero(counts > _MOST_IN_ROW)
            self.write(words.take(arrow_numbers(large)), counts[large] - _MOST_IN_ROW)
            counts = np.minimum(counts, _MOST_IN_ROW)
        batch = count_batch(words, counts, self._schema)
        step = max(1, len(batch) * _BATCH_BYTES // (batch.nbytes + 1))
        for start in range(0, len(batch), step):
            self._stream.write_batch(batch.slice(start, step))
        self.rows += len(batch)
        self.word_bytes += batch["word"].total_values_length


@contextmanager
def count_writer(path: Path, schema: pa.Schema = TABLE_SCHEMA) -> Iterator[CountWriter]:
    options = pa.ipc.IpcWriteOptions(use_threads=False)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema, options=options) as stream:
        yield CountWriter(stream, schema)


def read_counts(path: Path, mapped: bool = False) -> Iterator[tuple[pa.Array, np.ndarray]]:
    with pa.memory_map(str(path)) if mapped else pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)):
            yield batch["word"], np.asarray(np.from_dlpack(batch["count"]), np.int64)


def read_table(path: Path) -> WordTable:
    batches = [(strings_of_arrow(words), counts) for words, counts in read_counts(path, mapped=True)]
    data = np.concatenate([np.empty(0, np.uint8), *(words.data for words, _ in batches)])
    lengths = np.concatenate([np.empty(0, np.int32), *(words.lengths for words, _ in batches)])
    counts = np.concatenate([np.empty(0, np.int64), *(counts for _, counts in batches)])
    return WordTable(data, offsets_of_lengths(lengths), counts)
