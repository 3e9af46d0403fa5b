"""Writing documents as Parquet shards."""

from typing import TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.formats import schemas
from tokenmill.corpus.formats.arrow_strings import slices, text_bytes

MOST_SHARD_ROWS = 2_000_000  # so that the hashes of one shard can be sorted in a worker's memory


class WrittenShard(TypedDict):
    name: str  # of its file in the step's folder
    rows: int
    bytes: int  # of text
    kept: str  # the schema of the kept columns


class ShardWriter:
    """Starts a new file when one is full, or when the types of the kept columns change."""

    def __init__(self, context: StepContext, shard_size: int) -> None:
        self.files: list[WrittenShard] = []
        self._context = context
        self._shard_size = shard_size
        self._writer: pq.ParquetWriter | None = None

    def write(self, documents: pa.RecordBatch) -> None:
        with self._context.writing():
            for batch in slices(documents, self._shard_size):
                size = text_bytes(batch.column(0))
                writer = self._writer if self._writer and self._has_room(batch, size) else self._start(batch.schema)
                writer.write_batch(batch)
                self.files[-1]["rows"] += len(batch)
                self.files[-1]["bytes"] += size

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def _has_room(self, batch: pa.RecordBatch, size: int) -> bool:
        file = self.files[-1]
        fits = file["bytes"] + size <= self._shard_size and file["rows"] + len(batch) <= MOST_SHARD_ROWS
        return fits and self._schema == batch.schema

    def _start(self, schema: pa.Schema) -> pq.ParquetWriter:
        self.close()
        name = f"{len(self.files):05}.parquet"
        self.files.append({"name": name, "rows": 0, "bytes": 0, "kept": schemas.to_json(schema.remove(0))})
        self._schema = schema
        # LZ4 is written as fast as Snappy, and read twice as fast.
        self._writer = pq.ParquetWriter(
            self._context.folder / name, schema, compression="lz4", use_dictionary=False, write_statistics=False
        )
        return self._writer
