"""Some columns of a remote Parquet file: which bytes hold them, and how those bytes become a file of their own."""

import io
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.places.remote import RequestCost
from tokenmill.core.workspace.steps import StepContext
from tokenmill.errors import TokenmillError
from tokenmill.units import KB, MB

_MAGIC = b"PAR1"
_TAIL_BYTES = 8  # the length of the footer, then the magic
_GAP_BYTES = 1 * KB  # about what the headers of one more request cost
_BATCH_BYTES = 16 * MB


@dataclass(frozen=True)
class ColumnRanges:
    footer: Path
    columns: list[str]
    spans: list[tuple[int, int]]  # in order, and apart

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)


def read_footer(last: Callable[[int], bytes], size: int) -> bytes | None:
    """A file that holds only the footer, given a way to read the `last` bytes. None if that is not Parquet."""
    tail = last(_TAIL_BYTES)
    length = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
    if tail[4:] != _MAGIC or length > size:
        return None
    footer = _MAGIC + last(length)
    try:
        pq.read_metadata(pa.BufferReader(footer))
    except (pa.ArrowException, OSError):
        return None
    return footer


def plan_excerpt(footer: Path, columns: list[str], file_size: int, cost: RequestCost) -> ColumnRanges | None:
    """The requests that bring these columns, or None if the whole file is cheaper."""
    with pq.ParquetFile(footer) as file:
        metadata, paths = file.metadata, file.reader.column_paths
    leaves = [leaf for leaf, path in enumerate(paths) if path[0] in columns]
    if len(leaves) in (0, len(paths)):
        return None
    chunks = [metadata.row_group(group).column(leaf) for group in range(metadata.num_row_groups) for leaf in leaves]
    spans = _joined(sorted(_span(chunk) for chunk in chunks if chunk.num_values), cost)
    excerpt = ColumnRanges(footer, columns, spans)
    return excerpt if excerpt.size < cost.share * file_size else None


def _joined(spans: list[tuple[int, int]], cost: RequestCost) -> list[tuple[int, int]]:
    """Neighbours become one request, unless the gap between them is worth another. The widest gaps are left out."""
    gaps = {position: spans[position][0] - spans[position - 1][1] for position in range(1, len(spans))}
    widest = sorted(gaps, key=gaps.__getitem__, reverse=True)
    cuts = [at for rank, at in enumerate(widest, 1) if gaps[at] > (_GAP_BYTES if rank < cost.free else cost.bytes)]
    bounds = [0, *sorted(cuts), len(spans)] if spans else []
    return [(spans[first][0], spans[stop - 1][1]) for first, stop in pairwise(bounds)]


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def write_excerpt(excerpt: ColumnRanges, fetched: Path, target: Path, name: str, context: StepContext) -> None:
    metadata = pq.read_metadata(excerpt.footer)
    whole = pq.read_schema(excerpt.footer)
    schema = pa.schema([whole.field(column) for column in excerpt.columns])
    with open(fetched, "rb") as spans, pq.ParquetWriter(target, schema, write_statistics=False) as writer:
        source = pq.ParquetFile(_Spread(spans, excerpt.spans), metadata=metadata, pre_buffer=False, buffer_size=MB)
        leaves = [leaf for leaf, path in enumerate(source.reader.column_paths) if path[0] in excerpt.columns]
        for group in range(metadata.num_row_groups):
            details = metadata.row_group(group)
            size = sum(details.column(leaf).total_uncompressed_size for leaf in leaves)
            rows = max(1, min(details.num_rows, details.num_rows * _BATCH_BYTES // max(size, 1)))
            try:
                for batch in source.reader.iter_batches(rows, [group], column_indices=leaves, use_threads=False):
                    with context.writing():
                        writer.write_batch(batch)
                    context.advance()
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None):  # our disk, not their file
                    raise
                raise TokenmillError(f"{name} is damaged: {str(error).strip()} Get a whole copy.") from None


class _Spread(io.RawIOBase):
    """Shows spans that are stored end to end at their first offsets, with zeros between them."""

    def __init__(self, stored: BinaryIO, spans: list[tuple[int, int]]) -> None:
        self._stored = stored
        self._spans = spans
        self._offsets = [0, *accumulate(end - start for start, end in spans)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        size = self._spans[-1][1] if self._spans else 0
        self._position = offset + (0, self._position, size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        index = max(bisect_right(self._spans, self._position, key=lambda span: span[0]) - 1, 0)
        start, end = self._spans[index]
        block = b""
        if start <= self._position < end:
            self._stored.seek(self._offsets[index] + self._position - start)
            block = self._stored.read(min(size, end - self._position))
        self._position += size
        return block.ljust(size, b"\0")
