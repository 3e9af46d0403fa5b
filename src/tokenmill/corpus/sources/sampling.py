"""A sample of a job's files, as smaller files of the same names and formats.

The files of all sources lie end to end on a line. It is divided into equal stretches, and each has one window at a
random place. So every row has the same chance, however the files are sorted, and whatever their sizes and formats.
"""

import io
import random
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenmill.core.places.remote import RangesIgnored, RemoteFile, Unsteady, read_range
from tokenmill.corpus.formats.file_types import format_of, packing_of
from tokenmill.corpus.sources.fetching import FoundSource, explaining_listed
from tokenmill.corpus.sources.listings import LocalFile
from tokenmill.corpus.sources.transfer import safe_name
from tokenmill.corpus.sources.windows import FIRST_ROW, MANY_WINDOWS, Cutting, OpenFile, Window, cut, within
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.units import KB, MB, format_bytes

_WINDOWS, _COSTLY_WINDOWS = 128, 32  # the second where each takes requests, or a slow decompression
_SKIM_BYTES = 600 * MB  # for all windows together, in files on this machine
_FILE_BYTES, _REQUEST_BYTES = 12 * KB, 256 * KB  # what a file costs beside its size, here and at an address
_LEAST_REMOTE_BYTES, _REMOTE_SHARE = 2 * MB, 1 / 30
_MOST_UNRANGED_BYTES = 32 * MB
_LONE_GROUP_BYTES = 32 * MB
_FEW_SOURCES = 64  # each of which gives a row at least, so that its settings are checked


@dataclass(frozen=True)
class ListedFile:
    """A file that the job would read."""

    entry: FoundSource
    path: str  # in its listing
    file: LocalFile | RemoteFile

    @property
    def name(self) -> str:
        assert self.entry.listing
        return self.file.name if isinstance(self.file, RemoteFile) else self.entry.listing.root + self.path

    @property
    def source(self) -> Source:
        """With the settings that its card asks for."""
        return self.entry.contents.source if self.entry.contents else self.entry.source

    @property
    def size(self) -> int:
        return self.file.size or 0

    @property
    def is_remote(self) -> bool:
        return isinstance(self.file, RemoteFile)

    @property
    def is_parquet(self) -> bool:
        return format_of(self.path, self.entry.source.format).kind == "parquet"

    @cached_property
    def text_bytes(self) -> int:
        """A guess from its name."""
        return self.size * packing_of(self.path, self.entry.source.format) + 1

    @property
    def length(self) -> int:
        """On the line, so that a sample of many small files is no slower than one of a few."""
        return self.text_bytes + (_REQUEST_BYTES if self.is_remote else _FILE_BYTES)


def listed_files(found: Sequence[FoundSource]) -> list[ListedFile]:
    with explaining_listed(found):
        return [
            ListedFile(entry, path, _with_size(entry.listing.file(path)))
            for entry in found
            if entry.listing
            for path in dict(entry.chosen)
        ]


def _with_size(file: LocalFile | RemoteFile) -> LocalFile | RemoteFile:
    if file.size is not None or not isinstance(file, RemoteFile):
        return file
    size = 0
    for block in read_range(file, 0, None, lambda: None):
        if (size := size + len(block)) > _MOST_UNRANGED_BYTES:
            raise TokenmillError(f"The server does not tell the size of {file.name}. Download it, and name the copy.")
    return replace(file, size=size)


@dataclass(frozen=True)
class Sample:
    """The rows under a rank between 0 and 1 are a sample too, of that share of its size."""

    found: Sequence[FoundSource]
    cuttings: list[tuple[ListedFile, Cutting]]
    total: int  # the `text_bytes` of all files
    is_whole: bool  # whether it takes all of them
    seconds_per_byte: float  # of a download

    @property
    def is_spread(self) -> bool:
        return all(cutting.is_spread for _, cutting in self.cuttings)

    @property
    def largest_unsplit(self) -> int:
        """The text in the largest file that one worker has to read alone."""
        return max((file.text_bytes for file, cutting in self.cuttings if not cutting.can_split), default=0)

    def share(self, rank: float) -> float:
        """Of the corpus."""
        return sum(cutting.length(rank) * file.text_bytes for file, cutting in self.cuttings) / self.total

    def write(self, rank: float, folder: Path) -> list[FoundSource]:
        """The sources, with files in `folder` in place of their own."""
        places: dict[int, dict[str, Path | None]] = {entry.position: {} for entry in self.found}
        for number, (file, cutting) in enumerate(self.cuttings):
            if cutting.has(rank):
                name = file.path.rpartition("/")[2]
                path = folder / str(number) / (safe_name(name) if file.is_remote else name)
                path.parent.mkdir(parents=True)
                path.write_bytes(cutting.content(rank))
                places[file.entry.position][file.path] = path
        found = [entry.reading_only(places[entry.position]) for entry in self.found]
        for file, cutting in self.cuttings:
            settings: dict[str, object] = {"on_error": "skip"} if cutting.may_start_badly else {}
            # Too large a row group is not read in place. This limit has that effect on the sample, and no other.
            is_alone = file.text_bytes == self.total and not cutting.can_split
            if cutting.group_bytes > (_LONE_GROUP_BYTES if is_alone else 2 * file.source.shard_size):
                settings["min_characters"] = file.source.min_characters or 0
            if settings and (contents := (entry := found[file.entry.position]).contents):
                entry.contents = replace(contents, source=contents.source.model_copy(update=settings))
        return found


def draw_sample(found: Sequence[FoundSource], files: Sequence[ListedFile], size: int, workers: int) -> Sample:
    """`size` is about the most text that it holds. Of what lies at an address, it takes only a small share."""
    edges = [0, *accumulate(file.length for file in files)]
    if 2 * sum(file.length for file in files if file.is_remote) > edges[-1]:
        size = min(size, max(_LEAST_REMOTE_BYTES, int(edges[-1] * _REMOTE_SHARE)))
    costly = sum(file.length for file in files if file.is_remote or file.path.endswith((".bz2", ".xz")))
    count = _COSTLY_WINDOWS if 4 * costly > edges[-1] else _WINDOWS
    stride, draw = edges[-1] / count, random.Random(0)
    width = min(stride, size / count)
    windows: dict[int, list[Window]] = {}
    for start in (number * stride + draw.random() * (stride - width) for number in range(count)):
        for at in range(bisect_right(edges, start) - 1, min(len(files), bisect_right(edges, start + width))):
            if own := within([Window(start, start + width)], edges[at], edges[at + 1]):
                windows.setdefault(at, []).extend(own)
    firsts: dict[tuple[int, str], int] = {}
    splits = {entry.position: dict(entry.chosen) for entry in found}
    for at, file in enumerate(files):
        firsts.setdefault((file.entry.position, splits[file.entry.position][file.path]), at)
    for at in firsts.values() if len(firsts) <= _FEW_SOURCES else [0]:
        own = windows.setdefault(at, [])
        own[:0] = [] if own and own[0].start == 0 else [FIRST_ROW]
    block = int(min(_REQUEST_BYTES, max(_REQUEST_BYTES // 8, width / 4)))
    remote = {at: _RemoteBytes(far, block) for at in windows if isinstance(far := files[at].file, RemoteFile)}

    is_small = sum(file.size for file in files) < 2 * _SKIM_BYTES

    def cutting_of(at: int) -> Cutting | None:
        file = files[at]
        opened = OpenFile(file.name, file.path, file.size, partial(open, file.name, "rb"), file.source.selection)
        if at in remote:
            opened = replace(opened, open=partial(_RemoteReader, remote[at]), can_seek=remote[at].has_ranges)
        elif is_small or len(windows[at]) >= MANY_WINDOWS:
            opened = replace(opened, skim_bytes=_SKIM_BYTES // count)
        return cut(opened, windows[at], as_one_row=file.length <= width or file.size < 4 * KB)

    with ThreadPoolExecutor(8 if remote else workers, "sampler") as pool:
        cuttings = [
            (files[at], own)
            for at, own in zip(sorted(windows), pool.map(cutting_of, sorted(windows)), strict=True)
            if own
        ]
    requests = [request for own in remote.values() for request in own.requests]
    fetched, wait = sum(size for size, _ in requests), min((seconds for _, seconds in requests), default=0)
    seconds = sum(seconds - wait for _, seconds in requests) / min(8, len(remote) or 1)
    return Sample(found, cuttings, sum(file.text_bytes for file in files), size >= edges[-1], seconds / max(fetched, 1))


class _RemoteBytes:
    """The parts of a remote file that have been asked for. Each is fetched once."""

    def __init__(self, file: RemoteFile, block_bytes: int) -> None:
        self.file, self.size, self._block_bytes = file, file.size or 0, block_bytes
        self.has_ranges = bool(file.ranges and file.version)
        self.requests: list[tuple[int, float]] = []  # the bytes and seconds of each
        self._blocks: dict[int, bytes] = {}
        self._stream: Iterator[bytes] | None = None
        self._start = bytearray()  # what a server without ranges has sent

    def read(self, start: int, end: int) -> bytes:
        if self.has_ranges:
            try:
                return self._from_blocks(start, end)
            except (Unsteady, RangesIgnored):
                self.has_ranges = False
        if end > _MOST_UNRANGED_BYTES:
            raise TokenmillError(
                f"The server sends {self.file.name} only whole, and a sample needs more than its first "
                f"{format_bytes(_MOST_UNRANGED_BYTES)}. Download it, and name the copy."
            )
        began, before = time.perf_counter(), len(self._start)
        self._stream = self._stream or read_range(_unranged(self.file), 0, None, lambda: None)
        while len(self._start) < end and (block := next(self._stream, None)) is not None:
            self._start += block
        self.requests.append((len(self._start) - before, time.perf_counter() - began))
        return bytes(self._start[start:end])

    def _from_blocks(self, start: int, end: int) -> bytes:
        size = self._block_bytes
        numbers = range(start // size, (end - 1) // size + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            began, first = time.perf_counter(), missing[0] * size
            stop = min(self.size, (missing[-1] + 1) * size)
            content = b"".join(read_range(self.file, first, stop, lambda: None))
            self.requests.append((len(content), time.perf_counter() - began))
            for offset in range(0, len(content), size):
                self._blocks[(first + offset) // size] = content[offset : offset + size]
        offset = start - numbers[0] * size
        return b"".join(self._blocks[number] for number in numbers)[offset : offset + end - start]


def _unranged(file: RemoteFile) -> RemoteFile:
    if not file.name.startswith("http"):
        return file
    from tokenmill.corpus.sources.http import without_version

    return without_version(file)


class _RemoteReader(io.RawIOBase):
    def __init__(self, content: _RemoteBytes) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._content.size)[whence]
        return self._position

    def read(self, size: Any = -1) -> bytes:
        start, total = self._position, self._content.size
        self._position = max(start, total if size is None or size < 0 else min(total, start + size))
        return self._content.read(start, self._position) if start < self._position else b""
