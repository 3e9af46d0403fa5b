"""Files of counts: Arrow streams with a `word` and its `count` in each row. A word may have several rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from tokenmill.counting.table import TABLE_SCHEMA
from tokenmill.kernels.strings import arrow_numbers

WORDS_NAME = "counts.arrow"
CHUNKS_NAME = "chunks.arrow"  # what is left for `tokenizers` to split, once all the shards are added up
_BATCH_BYTES = 1 << 20


def count_batch(words: pa.Array, counts: np.ndarray) -> pa.RecordBatch:
    numbers = arrow_numbers(np.ascontiguousarray(counts, np.int64))
    return pa.record_batch([words.cast(pa.large_binary()), numbers], schema=TABLE_SCHEMA)


class CountWriter:
    def __init__(self, stream: pa.ipc.RecordBatchStreamWriter) -> None:
        self._stream = stream
        self.rows = self.word_bytes = 0

    def write(self, words: pa.Array, counts: np.ndarray) -> None:
        """In small batches, so that a reader holds little."""
        batch = count_batch(words, counts)
        step = max(1, len(batch) * _BATCH_BYTES // (batch.nbytes + 1))
        for start in range(0, len(batch), step):
            self._stream.write_batch(batch.slice(start, step))
        self.rows += len(batch)
        self.word_bytes += batch["word"].total_values_length


@contextmanager
def count_writer(path: Path, compressed: bool = True) -> Iterator[CountWriter]:
    options = pa.ipc.IpcWriteOptions(compression="lz4" if compressed else None, use_threads=False)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, TABLE_SCHEMA, options=options) as stream:
        yield CountWriter(stream)


def read_counts(path: Path) -> Iterator[tuple[pa.Array, np.ndarray]]:
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)):
            yield batch["word"], np.from_dlpack(batch["count"])
