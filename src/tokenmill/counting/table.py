"""The word table: every distinct word of the corpus, with its count."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

TABLE_NAME = "words.arrow"
TABLE_SCHEMA = pa.schema({"word": pa.large_binary(), "count": pa.int64()}, metadata={"format_version": "1"})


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


def read_table(path: Path) -> WordTable:
    data, lengths = [np.empty(0, np.uint8)], [np.zeros(1, np.int64)]
    counts: list[np.ndarray] = [np.empty(0, np.int64)]
    with pa.memory_map(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            _, offset_buffer, data_buffer = batch["word"].buffers()
            offsets = np.frombuffer(offset_buffer, np.int64, len(batch) + 1)
            data.append(np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]])
            lengths.append(np.diff(offsets))
            counts.append(np.from_dlpack(batch["count"]))
        return WordTable(np.concatenate(data), np.cumsum(np.concatenate(lengths)), np.concatenate(counts))
