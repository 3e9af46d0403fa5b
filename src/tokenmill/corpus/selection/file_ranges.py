"""Files in groups and ranges. Boundaries follow from the files and the shard size alone."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Protocol, TypeVar, cast

import xxhash

from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.formats import columnar, csv_files, json_files, parquet, text, web_pages
from tokenmill.corpus.formats.archives import zip_members
from tokenmill.corpus.formats.arrow_strings import is_utf8
from tokenmill.corpus.formats.encodings import as_utf8
from tokenmill.corpus.formats.file_types import COLUMNAR, PAGES, TEXTUAL, format_of, is_plain_text
from tokenmill.corpus.formats.inputs import CuttableReader, Input, Observer, Reader, explain_damage, identify
from tokenmill.corpus.formats.schemas import FieldPath
from tokenmill.corpus.formats.small_files import SMALL_FILE_BYTES, read_small
from tokenmill.corpus.sources.fingerprints import Hasher
from tokenmill.settings import SelectSettings
from tokenmill.units import KB, MB

READERS: dict[str, Reader] = {
    "parquet": columnar,
    "arrow": columnar,
    "json": json_files,
    "csv": csv_files,
    "tsv": csv_files,
    "text": text,
    "binary": text,
    "warc": web_pages,
    "html": web_pages,
}
LEAST_SHARD_BYTES = 8 * MB
_SHARDS_PER_FILE = 8
_SHARDS_PER_FILE_OF_EXAMPLES = 64  # a byte of those takes some twenty times as long
_FEW_FILES = 32  # the first files of a source, which have shards of their own however small they are
_FILE_COST_BYTES = 16 * KB  # opening a file takes as long as reading this much
_COMPRESSION_RATIO = 4


@dataclass(frozen=True, slots=True)
class FileRange:
    """A file, or a part of one: bytes, Parquet's row groups or a zip's members."""

    file: SourceFile
    start: int = 0
    end: int | None = None
    dialect: Any = None  # settled once for all the ranges of a file
    continues: bool = False  # its rows and lines are counted on from those of the range before it


class FileGroup:
    """A large file, or some small neighbours of one source and split."""

    def __init__(self, files: list[SourceFile], settings: SelectSettings, hasher: Hasher) -> None:
        self.files, self.settings, self._hasher = files, settings, hasher
        self.formats = [format_of(file.path.name, settings.format) for file in files]
        self.label = files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1:,} more"
        self.is_parquet = all(format.kind == "parquet" and not format.compression for format in self.formats)
        self.is_text = all(format.kind == "text" for format in self.formats)
        self.size = sum(  # about what reading gives
            file.size * (_COMPRESSION_RATIO if format.compression else 1)
            for file, format in zip(files, self.formats, strict=True)
        )
        self.is_large = len(files) == 1 and (
            self.size >= 2 * _target(self.size, settings) or self.size > settings.shard_size
        )

    @property
    def format_key(self) -> list[list[object]]:
        """What the files' names say about how they are read."""
        return [
            [format.kind, format.compression]
            + ([] if self.is_parquet else [format.suffix, None if file.members is None else sorted(file.members)])
            for file, format in zip(self.files, self.formats, strict=True)
        ]

    @cached_property
    def whole_hash(self) -> str:
        if self._is_hashed_whole:
            return self._hasher.small_files(self.files)
        return self._hasher.large_file(self.files[0], [(0, self.files[0].size)])

    def hash_of(self, paths: Sequence[FieldPath]) -> str:
        """The hash of the bytes that reading these fields depends on. In a large Parquet file, that is not all."""
        file = self.files[0]
        if self._is_hashed_whole or not (self._first.kind == "parquet" and self._first.path):
            return self.whole_hash
        with explain_damage(file.name), parquet.open_parquet(file.path) as opened:
            columns = parquet.leaf_columns(opened, columnar.own_paths(opened.schema_arrow, paths, file.name))
            return self._hasher.large_file(file, parquet.stored_spans(opened, columns, file.size))

    def cut(self, paths: Sequence[FieldPath] | None = None) -> list[tuple[FileRange, int]]:
        """The ranges of the group's only file, with their sizes. Parquet is cut by the size of the fields `paths`."""
        file, input = self.files[0], self._first
        if input.kind == "parquet" and input.path and paths is not None:
            with explain_damage(file.name), parquet.open_parquet(file.path) as opened:
                own = columnar.own_paths(opened.schema_arrow, paths, file.name)
                return self._runs(parquet.group_sizes(opened, parquet.leaf_columns(opened, own)), continuing=True)
        return self._ranges

    @cached_property
    def _ranges(self) -> list[tuple[FileRange, int]]:
        file, input = self.files[0], self._first
        if not input.path or input.kind in (*COLUMNAR, *PAGES, "tar", "binary"):
            return []
        if input.kind == "zip":
            return self._runs([member.file_size + _FILE_COST_BYTES for member in zip_members(input)], continuing=False)
        reader, cuts = cast(CuttableReader, READERS[input.kind]), [0]
        input.dialect = reader.dialect_of(input)
        target = _target(file.size, self.settings)
        for offset in range(target, file.size, target) if input.dialect else ():
            if offset > cuts[-1]:
                cut = reader.next_row(input, cuts[-1], offset)
                if cut is None or cut >= file.size:
                    break
                cuts.append(cut)
        spans = pairwise([*cuts, file.size])
        return [(FileRange(file, start, end, input.dialect, start > 0), end - start) for start, end in spans]

    def _runs(self, sizes: Sequence[int], continuing: bool) -> list[tuple[FileRange, int]]:
        return [
            (
                FileRange(self.files[0], run.start, run.stop, continues=continuing and run.start > 0),
                sum(sizes[run.start : run.stop]),
            )
            for run in balanced(sizes, self.settings)
        ]

    @property
    def _is_hashed_whole(self) -> bool:
        return len(self.files) > 1 or bool(self.files[0].hash) or self.files[0].size < SMALL_FILE_BYTES

    @cached_property
    def _first(self) -> Input:
        return decoded(open_range(FileRange(self.files[0]), self.settings, Observer()))


class NamedFile(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...


File = TypeVar("File", bound=NamedFile)


def file_groups(files: Sequence[File], shard_size: int) -> Iterator[list[File]]:
    """Large files alone, small ones together. A hash of the name ends a group, so a new file changes only its own."""
    yield from ([file] for file in files[:_FEW_FILES])
    group: list[File] = []
    filled = 0
    for file in files[_FEW_FILES:]:
        cost = file.size + _FILE_COST_BYTES
        is_large = file.size > shard_size // 32
        if group and (is_large or filled + cost > shard_size):
            yield group
            group, filled = [], 0
        group.append(file)
        filled += cost
        if is_large or _draw(file.name) < 4 * cost / shard_size:
            yield group
            group, filled = [], 0
    if group:
        yield group


def balanced(sizes: Sequence[int], settings: SelectSettings) -> list[range]:
    """Runs of neighbours, each of about the target size. An item goes where its middle lies."""
    target = _target(sum(sizes), settings)
    starts: list[int] = []
    filled, slot, passed = 0, -1, 0
    for position, size in enumerate(sizes):
        middle = (passed + size // 2) // target
        if not starts or (size and (middle != slot or filled + size > settings.shard_size * 5 // 4)):
            starts.append(position)
            filled, slot = 0, middle
        filled += size
        passed += size
    return [range(start, end) for start, end in pairwise([*starts, len(sizes)])]


def numbered_label(name: str, position: int, count: int) -> str:
    return name if count == 1 else f"{name} ({position + 1}/{count})"


def path_in_source(file: SourceFile, member: str = "") -> str:
    """`member` is empty, or starts with a slash. A byte that is not UTF-8 is written as an escape."""
    path = (file.relative + member).removeprefix("/") or file.name.rpartition("/")[2]
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def open_range(
    part: FileRange, settings: SelectSettings, observer: Observer, index: int = 0, content: bytes | None = None
) -> Input:
    """`content` is the file's, if that has been read ahead."""
    file = part.file
    input = Input(file.name, partial(open, file.path, "rb"), settings, observer, path=file.path, range_index=index)
    format = format_of(file.path.name, settings.format)
    if file.size < SMALL_FILE_BYTES:
        input.content = content or read_small(file)
        input.open = partial(io.BytesIO, input.content)
    input = identify(input, format)
    input.start, input.end, input.dialect, input.members = part.start, part.end, part.dialect, file.members
    return input


def plain_text(
    part: FileRange, settings: SelectSettings, observer: Observer, index: int, content: bytes | None
) -> Input | None:
    """A short cut for a small text file in which there is nothing to decompress, decode or report."""
    file, format = part.file, format_of(part.file.path.name, settings.format)
    if file.size >= SMALL_FILE_BYTES or settings.encoding or format.compression or format.kind not in (None, "text"):
        return None
    content = content or read_small(file)
    if not (content and is_plain_text(content) and is_utf8(content)):
        return None
    opener = partial(io.BytesIO, content)
    return Input(file.name, opener, settings, observer, "text", format, content=content, range_index=index)


def decoded(input: Input) -> Input:
    return as_utf8(input) if input.kind in TEXTUAL else input


def _draw(name: str) -> float:
    """A number in [0, 1) from the file's name and its folder's, so that it does not matter where a corpus lies."""
    return xxhash.xxh3_64_intdigest(os.fsencode("/".join(name.split("/")[-2:]))) / 2**64


def shards_per_file(settings: SelectSettings) -> int:
    """A file that is large enough has at least so many, so that it spreads over the workers."""
    return _SHARDS_PER_FILE_OF_EXAMPLES if settings.example_columns else _SHARDS_PER_FILE


def _target(size: int, settings: SelectSettings) -> int:
    """The size of equal shards for a file with so much text."""
    count = max(1, min(shards_per_file(settings), size // LEAST_SHARD_BYTES), -(-size // settings.shard_size))
    if count > _SHARDS_PER_FILE:
        count += -count % 4  # so that the last round leaves no worker idle on 2 or 4 cores
    return max(1, -(-size // count))
