"""The rows that start within some windows of a file, and a smaller file of the same format that holds just those.

Every place and length here is a share of its file, from 0 to 1. A row has a rank, which says how far into its window
it starts, so the rows under the rank 0.25 are a sample of a quarter of the size.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.corpus.formats import csv_files, json_values, parquet
from tokenmill.corpus.formats.columns import needed_columns
from tokenmill.corpus.formats.csv_dialect import Quotes
from tokenmill.corpus.formats.encodings import as_utf8
from tokenmill.corpus.formats.file_types import TEXTUAL, format_of, known_format
from tokenmill.corpus.formats.inputs import Input, explain_damage, identify, read_head
from tokenmill.corpus.formats.lines import blocks, line_ends, next_line
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings
from tokenmill.units import KB, MB

_BLOCK_BYTES = 64 * KB
_TRICKLE_BYTES = 8 * KB  # a decompressor gets no more at once, so that its place in the file tells what it has used
_STRETCH_BYTES = 400 * KB  # over which the ratio of compression is measured
_SKIMMING = 12  # times larger blocks and stretches, on a long way through a file
_MOST_HELD_BLOCKS = 100
_LOOK_BACK_BYTES = 256 * KB  # for whether a line of CSV starts inside quotes
_SMALL_MEMBER_BYTES = 256 * KB
_IN_MEMORY_BYTES = 16 * MB
_FEW_MEMBERS = 64  # each of which gives a row at least, since their names may make splits
MANY_WINDOWS = 4  # a file that has so many is much of the corpus
_MANY_GROUPS = 8
# How many times longer it takes to pass over a stored byte than with zstd.
_SLOWNESS = {"gzip": 4, "xz": 15, "bzip2": 40}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": partial(gzip.compress, compresslevel=1, mtime=0),
    "zstd": partial(pa.compress, codec="zstd", asbytes=True),
    "bzip2": partial(bz2.compress, compresslevel=1),
    "xz": partial(lzma.compress, preset=0),
}
_LONGEST_MARK_BYTES = 32
_RECORD_START = re.compile(rb"\r\n\r\n(?=WARC/\d\.\d+\r\n)")


class Window(NamedTuple):
    start: float
    end: float
    first_rank: float = 0
    last_rank: float = 1

    def rank_at(self, place: Any) -> Any:
        return self.first_rank + (self.last_rank - self.first_rank) * (place - self.start) / (self.end - self.start)


FIRST_ROW = Window(0, 1e-15, 0, 0)


def within(windows: Iterable[Window], start: float, end: float) -> list[Window]:
    """The windows as a part of the file sees them."""
    inside = [(own, max(own.start, start), min(own.end, end)) for own in windows if own.start < end and own.end > start]
    return [
        Window((low - start) / (end - start), (high - start) / (end - start), own.rank_at(low), own.rank_at(high))
        for own, low, high in inside
        if low < high
    ]


@dataclass(frozen=True)
class OpenFile:
    name: str  # for people
    file_name: str
    size: int
    open: Callable[[], Any]
    settings: SelectSettings
    can_seek: bool = True
    skim_bytes: int = 0  # for each window, how much may be read only to get to it


@dataclass(frozen=True)
class Cutting:
    """What was taken of a file."""

    ranks: np.ndarray  # of its rows
    lengths: np.ndarray
    content: Callable[[float], bytes]  # a file of the rows under this rank
    is_spread: bool = True  # False if a window was out of reach, and was moved towards the start
    excerpt: tuple[float, float] | None = None  # what its needed columns take in it, and as a file of their own
    can_split: bool = False  # whether several workers can read the file
    group_bytes: int = 0  # of Parquet: the text in its largest row group
    may_start_badly: bool = False  # a window's first rows may be the rest of an earlier one

    def has(self, rank: float) -> bool:
        return bool((self.ranks < rank).any())

    def length(self, rank: float) -> float:
        return float(self.lengths[self.ranks < rank].sum())


def cut(file: OpenFile, windows: Sequence[Window], as_one_row: bool = False) -> Cutting | None:
    """None if no row starts in a window."""
    if as_one_row or not file.size:
        return _whole(file, windows)
    format = format_of(file.file_name, file.settings.format)
    opener = _Watched(file.open, bool(format.compression))
    input = identify(Input(file.name, opener, file.settings), format)
    if format.compression:
        file = replace(file, can_seek=False, skim_bytes=file.skim_bytes // _SLOWNESS.get(format.compression, 1))
    is_one_document = input.kind in ("html", "binary") or (input.kind == "text" and input.document == "file")
    if is_one_document or (input.kind in ("parquet", "zip") and format.compression):
        return _whole(file, windows)
    with explain_damage(file.name):
        cutting = _CUTTERS.get(input.kind, _cut_rows)(file, input, opener, windows)
    if not (cutting and len(cutting.ranks)):
        return None
    pack = _COMPRESSORS.get(format.compression or "", bytes)
    return replace(cutting, content=lambda rank: pack(cutting.content(rank)))


def _whole(file: OpenFile, windows: Sequence[Window]) -> Cutting | None:
    if windows[0].start > 0:
        return None
    with explain_damage(file.name), file.open() as stream:
        content = stream.read()
    return Cutting(np.array([windows[0].first_rank]), np.ones(1), lambda rank: content, can_split=True)


class _Watched:
    """Opens a file, and tells how far the latest reader has got."""

    def __init__(self, opener: Callable[[], Any], trickles: bool) -> None:
        self._opener, self._trickles = opener, trickles

    def __call__(self) -> Any:
        self._file = self._opener()
        return _Trickle(self._file) if self._trickles else self._file

    def tell(self) -> int | None:
        """None once it has finished."""
        return None if self._file.closed else int(self._file.tell())


class _Trickle(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        return bytes(self._file.read(min(size, _TRICKLE_BYTES)))

    def close(self) -> None:
        self._file.close()


# Picking rows, of any format.


class _Block(NamedTuple):
    edges: np.ndarray  # where each row starts, and where the last ends
    take: Callable[[np.ndarray], Any]  # the rows with these numbers


class _Picked:
    def __init__(self) -> None:
        self.ranks, self.lengths = [np.zeros(0)], [np.zeros(0)]
        self.rows: list[Any] = []
        self.is_spread = True

    def pick(self, found: Iterable[_Block], windows: Sequence[Window], scale: float = 1) -> None:
        """It reads no further than the last window."""
        for edges, take in found:
            for window in windows:
                first, stop = edges[:-1].searchsorted([window.start, window.end])
                if first < stop:
                    self.rows.append(take(np.arange(first, stop)))
                    self.ranks.append(window.rank_at(edges[first:stop]))
                    self.lengths.append(np.diff(edges[first : stop + 1]) * scale)
            if edges[-1] >= windows[-1].end:
                return

    def reachable(self, windows: Sequence[Window], size: int, skim_bytes: int) -> Sequence[Window]:
        """For what can only be read from its start. If that takes too long, the windows move closer to it.

        Reading a part of the way gains little, unless this is much of the corpus.
        """
        reach = skim_bytes * len(windows) / max(size, 1)
        if windows[-1].start <= reach:
            return windows
        self.is_spread = False
        moved, end = [], 0.0
        for window in windows:
            start = max(end, window.start * reach * (len(windows) >= MANY_WINDOWS))
            end = start + window.end - window.start
            moved.append(window._replace(start=start, end=end))
        return moved

    def cutting(self, write: Callable[[list[Any]], bytes], **facts: Any) -> Cutting:
        def content(rank: float) -> bytes:
            counts = (int(np.count_nonzero(ranks < rank)) for ranks in self.ranks[1:])
            return write([rows[:count] for rows, count in zip(self.rows, counts, strict=True) if count])

        return Cutting(np.concatenate(self.ranks), np.concatenate(self.lengths), content, self.is_spread, **facts)


Sized = tuple[np.ndarray, Callable[[np.ndarray], Any]]  # the sizes of some rows, and how to take them


def _by_sizes(found: Iterable[Sized], start: int, size: float) -> Iterator[_Block]:
    for sizes, take in found:
        yield _Block((start + np.concatenate(([0], np.cumsum(sizes)))) / size, take)
        start += int(sizes.sum())


def _by_reading(found: Iterable[Sized], opener: _Watched, size: int, stretch: int = _STRETCH_BYTES) -> Iterator[_Block]:
    """Rows share out the stored bytes that it took to get them.

    A decompressor takes a block, and then gives its rows. So a stretch ends just before it asks for more.
    """
    held: list[Sized] = []
    start = before = 0

    def placed(end: int) -> Iterator[_Block]:
        stored_per_byte = (end - start) / max(1, sum(int(sizes.sum()) for sizes, _ in held))
        for edges, take in _by_sizes(held, 0, 1):
            yield _Block((start + edges * stored_per_byte) / size, take)

    for rows in found:
        now = opener.tell() or size
        if now > before and before - start >= stretch:
            yield from placed(before)
            held, start = [], before
        held.append(rows)
        before = now
        if len(held) > _MOST_HELD_BLOCKS and now > start:
            yield from placed(now)  # it compresses so well that a stretch would fill the memory
            held, start = [], now
    yield from placed(size)


# Text, JSON, CSV and WARC.


def _cut_rows(file: OpenFile, input: Input, opener: _Watched, windows: Sequence[Window]) -> Cutting | None:
    stored, input = input, as_utf8(input) if input.kind in TEXTUAL else input
    mark = b"" if input is stored else codecs.BOM_UTF8  # it overrules the job's encoding
    shape = json_values.shape_of(input) if input.kind == "json" else json_values.LINES
    start, between, end, dialect = mark, b"", b"", None
    if input.kind == "json":
        start, between, end = (mark + b"[", b",", b"]") if shape == json_values.ARRAY else (mark, b"\n", b"\n")
    elif input.kind in ("csv", "tsv"):
        if not (dialect := csv_files.dialect_of(input)):
            return None
        start += _first_bytes(input, dialect.data_start)
    input = replace(input, dialect=dialect)
    picked = _Picked()
    can_split = shape == json_values.LINES and not (mark or input.format.compression or input.kind == "warc")
    if can_split and file.can_seek:
        for window in windows:
            offset = _row_from(input, int(window.start * file.size))
            with closing(_rows(replace(input, start=offset), shape)) as found:
                picked.pick(_by_sizes(found, offset, file.size), [window])
    else:
        windows = picked.reachable(windows, file.size, file.skim_bytes)
        coarseness = _SKIMMING if windows[-1].start * file.size > _SKIMMING * _STRETCH_BYTES else 1
        with closing(_rows(input, shape, coarseness * _BLOCK_BYTES)) as found:
            picked.pick(_by_reading(found, opener, file.size, coarseness * _STRETCH_BYTES), windows)

    def write(parts: list[list[bytes]]) -> bytes:
        return start + between.join(row for rows in parts for row in rows) + end

    return picked.cutting(write, can_split=can_split, may_start_badly=bool(dialect and can_split))


def _first_bytes(input: Input, size: int) -> bytes:
    """After a byte-order mark."""
    head = b""
    while len(head) < size + len(codecs.BOM_UTF8) and len(more := read_head(input, 4 * (len(head) + size))) > len(head):
        head = more
    return head.removeprefix(codecs.BOM_UTF8)[:size]


def _row_from(input: Input, offset: int) -> int:
    if not offset:
        return 0
    if not input.dialect:
        return next_line(input, offset - 1)
    earlier = next_line(input, offset - _LOOK_BACK_BYTES) if offset > _LOOK_BACK_BYTES else 0
    return csv_files.next_row(input, earlier, offset - 1)


def _rows(input: Input, shape: str, size: int = _BLOCK_BYTES) -> Generator[Sized, None, None]:
    if input.kind == "json":
        for values in json_values.values(input, shape, size):
            texts = values.texts.view(pa.binary())
            yield _sizes(texts) - 4, partial(_json_rows, texts)
        return
    ends_of: Callable[[bytes], np.ndarray] = line_ends
    if input.kind == "warc":
        ends_of = _record_ends
    elif input.dialect:
        ends_of = lambda data: Quotes(data, input.dialect.syntax).row_ends()  # noqa: E731
    header = input.dialect.data_start if input.dialect and not input.start else 0

    def boundary(data: bytes) -> int:
        ends = ends_of(data)
        return int(ends[ends < len(data)].max(initial=0))

    def shorten(data: bytes) -> bytes:
        """A long row is not searched again and again, unless its quotes must be counted."""
        return data if input.dialect else data[-_LONGEST_MARK_BYTES:]

    for block in blocks(input, boundary, size=size, shorten=shorten):
        block, header = block[header:], max(0, header - len(block))
        if block:
            edges = np.union1d([0, len(block)], ends_of(block))
            yield np.diff(edges), partial(_byte_rows, block, edges, input.kind != "warc")


def _record_ends(data: bytes) -> np.ndarray:
    return np.array([found.end() for found in _RECORD_START.finditer(data)], np.int64)


def _json_rows(texts: pa.Array, numbers: np.ndarray) -> list[bytes]:
    return [row.rstrip() for row in texts.take(numbers).to_pylist()]


def _byte_rows(block: bytes, edges: np.ndarray, are_lines: bool, numbers: np.ndarray) -> list[bytes]:
    rows = [block[start:end] for start, end in zip(edges[numbers].tolist(), edges[numbers + 1].tolist(), strict=True)]
    rows[-1] += b"\n" if are_lines and not rows[-1].endswith((b"\n", b"\r")) else b""
    return rows


# Parquet and Arrow.


def _cut_parquet(file: OpenFile, input: Input, opener: _Watched, windows: Sequence[Window]) -> Cutting | None:
    """A row group can only be read from its start."""
    picked = _Picked()
    with input.open() as source, input.open() as raw:
        opened = parquet.open_parquet(source)
        names = opened.schema_arrow.names
        with suppress(TokenmillError):  # another file may have the column. If none has, selection says so
            names = needed_columns(opened.schema_arrow, file.settings, file.name) or names
        leaves = [leaf for leaf, path in enumerate(opened.reader.column_paths) if path[0] in names]
        groups = [opened.metadata.row_group(index) for index in range(opened.num_row_groups)]
        stored = [sum(group.column(leaf).total_compressed_size for leaf in leaves) for group in groups]
        if not opened.metadata.num_rows or not leaves:
            return None
        edges = np.cumsum([0, *stored]) / sum(stored)
        for index, group in enumerate(groups):
            if group.num_rows and (own := within(windows, edges[index], edges[index + 1])):
                size = sum(_text_bytes(raw, group.column(leaf)) for leaf in leaves) + group.num_rows
                rows = max(1, 4 * _BLOCK_BYTES * group.num_rows // size)
                batches = opened.reader.iter_batches(rows, [index], column_indices=leaves, use_threads=False)
                found = _by_sizes(((_sizes(batch) + 1, batch.take) for batch in batches), 0, size)
                picked.pick(
                    found, picked.reachable(own, stored[index], file.skim_bytes), edges[index + 1] - edges[index]
                )
        codec = groups[0].column(leaves[0]).compression.removesuffix("_RAW").replace("UNCOMPRESSED", "NONE")
        metadata, largest = opened.schema_arrow.metadata, max(parquet.group_sizes(opened, leaves))

    def write(batches: list[pa.RecordBatch], codec: str = codec) -> bytes:
        schema, buffer = batches[0].schema.with_metadata(metadata or {}), io.BytesIO()
        with pq.ParquetWriter(
            buffer, schema, compression=codec, use_dictionary=False, write_statistics=False
        ) as writer:
            sizes = np.cumsum([batch.nbytes for batch in batches]) // MB  # row groups of about that size
            for _, group in groupby(zip(sizes, batches, strict=True), lambda pair: pair[0]):
                writer.write_table(pa.Table.from_batches([batch for _, batch in group]))
        return buffer.getvalue()

    picked.is_spread |= len(groups) >= _MANY_GROUPS  # in a sorted file, each of so many is much alike
    cutting = picked.cutting(write, can_split=len(groups) > 1, group_bytes=largest)
    if not picked.rows or len(leaves) == groups[0].num_columns:
        return cutting
    written = len(write(picked.rows, "snappy")) / cutting.length(1)
    return replace(cutting, excerpt=(sum(stored) / file.size, written / file.size))


def _text_bytes(raw: Any, chunk: Any) -> int:
    """What `_sizes` adds up to for a stored column. The footer counts a text of the dictionary only once."""
    if chunk.physical_type != "BYTE_ARRAY":
        return 0
    found = parquet.pages(raw, parquet.chunk_start(chunk), chunk.total_compressed_size)
    start = list(takewhile(lambda page: page.is_dictionary or page.uses_dictionary, found))
    if not (start and (dictionary := start[0]).values):
        return int(chunk.total_uncompressed_size)
    filled = 1 - chunk.statistics.null_count / chunk.num_values if chunk.is_stats_set else 1
    uses = filled * sum(page.values for page in start[1:]) / dictionary.values
    return int(chunk.total_uncompressed_size + max(0, uses - 1) * dictionary.size)


def _sizes(rows: pa.Array | pa.RecordBatch) -> np.ndarray:
    """The bytes of text in each row, and 4 for each text, as Parquet stores them."""
    none = np.zeros(len(rows), np.int64)
    if isinstance(rows, pa.RecordBatch | pa.StructArray):
        return sum(map(_sizes, rows.columns if isinstance(rows, pa.RecordBatch) else rows.flatten()), none)
    if isinstance(rows, pa.ExtensionArray | pa.DictionaryArray):
        return _sizes(rows.storage if isinstance(rows, pa.ExtensionArray) else rows.dictionary_decode())
    if isinstance(rows, pa.ListArray | pa.LargeListArray):
        offsets = rows.offsets.to_numpy()
        inner = _sizes(rows.values[offsets[0] : offsets[-1]])
        return np.diff(np.concatenate(([0], np.cumsum(inner)))[offsets - offsets[0]])
    if "string" in str(rows.type) or "binary" in str(rows.type):
        with suppress(pa.ArrowException):
            lengths = pc.binary_length(rows.cast(pa.large_binary()) if "view" in str(rows.type) else rows)
            return np.asarray(lengths.fill_null(-4), np.int64) + 4
    return none


def _cut_arrow(file: OpenFile, input: Input, opener: _Watched, windows: Sequence[Window]) -> Cutting | None:
    """Arrow's file is its stream, after 8 bytes and before an index."""
    picked = _Picked()
    with input.open() as source:
        source.read(8 if input.head.startswith(b"ARROW1") else 0)
        reader = pa.ipc.open_stream(source)
        found = _by_reading(((_sizes(batch) + 1, batch.take) for batch in reader), opener, file.size)
        picked.pick(found, picked.reachable(windows, file.size, 4 * file.skim_bytes))

    def write(batches: list[pa.RecordBatch]) -> bytes:
        with pa.ipc.new_stream(buffer := io.BytesIO(), reader.schema) as writer:
            writer.write_table(pa.Table.from_batches(batches, reader.schema))
        return buffer.getvalue()

    return picked.cutting(write)


# Archives. A member is cut as a file is.


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]
    start: float
    end: float


def _cut_zip(file: OpenFile, input: Input, opener: _Watched, windows: Sequence[Window]) -> Cutting | None:
    with input.open() as source, zipfile.ZipFile(source) as archive:
        infos = [info for info in archive.infolist() if not info.is_dir()]
        edges = np.cumsum([0, *(info.file_size + 1 for info in infos)])
        members = [
            _Member(info.filename, info.file_size, partial(archive.open, info), start / edges[-1], end / edges[-1])
            for info, start, end in zip(infos, edges, edges[1:], strict=False)
        ]
        try:
            cuttings = _cut_members(file, members, windows, len(infos) <= _FEW_MEMBERS)
        except (RuntimeError, NotImplementedError):
            raise TokenmillError(
                f"{file.name} is encrypted, or packed by an unusual method. Unpack it first."
            ) from None

    def write(contents: Iterable[tuple[str, bytes]]) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in contents:
                archive.writestr(name, content)
        return buffer.getvalue()

    return replace(_joined(cuttings, write, True), can_split=len(infos) > 1)


def _cut_tar(file: OpenFile, input: Input, opener: _Watched, windows: Sequence[Window]) -> Cutting | None:
    """A compressed tar does not tell its size, so that is scaled up from its start."""
    size = 0
    with input.open() as source:
        while (opener.tell() or 0) < 2 * _STRETCH_BYTES and (block := source.read(_BLOCK_BYTES)):
            size += len(block)
        size = size * file.size // (opener.tell() or file.size)
    picked = _Picked()
    windows = picked.reachable(windows, file.size, file.skim_bytes // 4)

    @contextmanager
    def reopened(offset: int) -> Iterator[Any]:
        with input.open() as source, tarfile.open(fileobj=source, mode="r|") as archive:
            yield archive.extractfile(next(info for info in archive if info.offset == offset))

    def members() -> Iterator[_Member]:
        with input.open() as source, tarfile.open(fileobj=source, mode="r|") as archive:
            for info in takewhile(lambda info: info.offset / size < windows[-1].end, archive):
                start, end = info.offset / size, archive.offset / size
                if info.isfile() and within(windows, start, end) and (stream := archive.extractfile(info)):
                    is_small = info.size < _IN_MEMORY_BYTES
                    opener = partial(io.BytesIO, stream.read()) if is_small else partial(reopened, info.offset)
                    yield _Member(info.name, info.size, opener, start, end)
                if end >= windows[-1].end:  # getting past a large one would mean reading it
                    return

    def write(contents: Iterable[tuple[str, bytes]]) -> bytes:
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for name, content in contents:
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        return buffer.getvalue()

    endless = replace(file, skim_bytes=size)  # the windows are within reach now
    return _joined(_cut_members(endless, members(), windows, False), write, picked.is_spread)


def _cut_members(
    file: OpenFile, members: Iterable[_Member], windows: Sequence[Window], from_each: bool
) -> list[tuple[str, Cutting]]:
    cuttings = []
    for name, size, opener, start, end in members:
        if own := within(windows, start, end) or [FIRST_ROW] * from_each:
            member = OpenFile(f"{file.name}/{name}", name, size, opener, file.settings, False, file.skim_bytes // 4)
            if cutting := cut(member, own, size < _SMALL_MEMBER_BYTES or not known_format(name)):
                cuttings.append((name, replace(cutting, lengths=cutting.lengths * (end - start))))
    return cuttings


def _joined(
    cuttings: list[tuple[str, Cutting]], write: Callable[[Iterable[tuple[str, bytes]]], bytes], is_spread: bool
) -> Cutting:
    return Cutting(
        np.concatenate([np.zeros(0), *(own.ranks for _, own in cuttings)]),
        np.concatenate([np.zeros(0), *(own.lengths for _, own in cuttings)]),
        lambda rank: write((name, own.content(rank)) for name, own in cuttings if own.has(rank)),
        is_spread and all(own.is_spread for _, own in cuttings),
    )


_CUTTERS = {"parquet": _cut_parquet, "arrow": _cut_arrow, "zip": _cut_zip, "tar": _cut_tar}
