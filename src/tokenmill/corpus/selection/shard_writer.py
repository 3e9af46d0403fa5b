"""Writing documents as Parquet shards."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypedDict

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


class ShardFile(Protocol):
    name: str  # in the step's folder

    def write_batch(self, batch: pa.RecordBatch) -> None: ...

    def close(self) -> None: ...


StartFile = Callable[[int, pa.Schema], ShardFile]  # given its position among the step's


class _ParquetShard:
    def __init__(self, context: StepContext, position: int, schema: pa.Schema) -> None:
        self.name, self._context = f"{position:05}.parquet", context
        # LZ4 is written as fast as Snappy, and read twice as fast.
        self._writer = pq.ParquetWriter(
            context.folder / self.name, schema, compression="lz4", use_dictionary=False, write_statistics=False
        )

    def write_batch(self, batch: pa.RecordBatch) -> None:
        with self._context.writing():
            self._writer.write_batch(batch)

    def close(self) -> None:
        self._writer.close()


class ShardWriter:
    """Starts a new file when one is full, or when the types of the kept columns change."""

    def __init__(self, context: StepContext, shard_size: int, start_file: StartFile | None = None) -> None:
        self.files: list[WrittenShard] = []
        self._shard_size = shard_size
        self._start_file = start_file or partial(_ParquetShard, context)
        self._file: ShardFile | None = None

    def write(self, documents: pa.RecordBatch) -> None:
        for batch in slices(documents, self._shard_size):
            size = text_bytes(batch.column(0))
            file = self._file if self._file and self._has_room(batch, size) else self._start(batch.schema)
            file.write_batch(batch)
            self.files[-1]["rows"] += len(batch)
            self.files[-1]["bytes"] += size

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _has_room(self, batch: pa.RecordBatch, size: int) -> bool:
        file = self.files[-1]
        fits = file["bytes"] + size <= self._shard_size and file["rows"] + len(batch) <= MOST_SHARD_ROWS
        return fits and self._schema == batch.schema

    def _start(self, schema: pa.Schema) -> ShardFile:
        self.close()
        self._file, self._schema = self._start_file(len(self.files), schema), schema
        self.files.append({"name": self._file.name, "rows": 0, "bytes": 0, "kept": schemas.to_json(schema.remove(0))})
        return self._file
