"""An input is one data file, or a range of one, wherever it lies: on disk, compressed, or in an archive."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from tokenmill.corpus.formats.column_choice import FileColumns, FileLayout, Survey
from tokenmill.corpus.formats.file_types import HEAD_BYTES, Format, check_compression, settle_kind
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings
from tokenmill.units import MB, format_bytes

MAX_DOCUMENT_BYTES = 256 * MB

Opener = Callable[[], AbstractContextManager[Any]]

_DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
    pa.ArrowInvalid,
    UnicodeDecodeError,
)


class Observer:
    """Told what reading meets. This one, for a first look at a file, ignores it all."""

    def advanced(self, size: int) -> None: ...

    def noted(self, input: "Input", message: str) -> None:
        """A warning, whose sentence goes on from the file's name."""

    def malformed(self, input: "Input", row: int, line: int, reason: str, content: bytes) -> None:
        """`row` counts from 0 and `line` from 1, at the input's start. In Parquet and Arrow, a line is a row."""

    def left_out(self, input: "Input", row: int, reason: str, detail: str) -> None:
        """A row that is sound, but holds no document."""

    def replaced(self, input: "Input", count: int) -> None:
        """Halves of surrogate pairs became U+FFFD."""

    def finished(self, rows: int, lines: int) -> None:
        """Reading is over, and the last input had so many rows and lines."""


@dataclass(slots=True)
class Input:
    name: str
    open: Opener  # as often as needed, each time at the file's start
    settings: SelectSettings
    observer: Observer = field(default_factory=Observer)
    kind: str = ""
    format: Format = Format(None)  # what its name says
    head: bytes = b""
    content: bytes | None = None  # all that `open` gives, for a small file
    path: Path | None = None  # if `open` gives this file's bytes as they are
    start: int = 0  # in bytes; for Parquet in row groups, and for zip in members
    end: int | None = None
    dialect: Any = None  # how the file is written, if the reader has settled that for all its ranges
    lines: int = 0  # read so far, from `start`
    rows: int = 0  # numbered so far, from `start`
    range_index: int = 0  # which of its step's file ranges it comes from
    member: str = ""  # its path inside that file, if that is an archive
    members: frozenset[str] | None = None  # of an archive, the paths that are read
    memory: int | None = None  # for all the run's data, if that is known

    @property
    def document(self) -> str:
        return self.settings.document or self.format.document

    def note(self, message: str) -> None:
        self.observer.noted(self, message)


class Unread(NamedTuple):
    """A row that a reader cannot hand on: it is malformed, or it holds no document."""

    position: int  # among the rows of its chunk, unread ones included
    line: int
    problem: str
    content: bytes
    left_out: str | None = None  # the reason that it is counted under, unless it is malformed


class Parsed(NamedTuple):
    """The sound rows of some chunks."""

    texts: pa.Array | None  # None if no text column is chosen
    table: pa.Table  # the columns of `Layout.schema`
    examples: dict[str, list[Any]]  # by role, except for the roles "text" and "label"


@dataclass(slots=True)
class Chunk:
    """Whole rows. Neighbours with the same `parse` are parsed together, so that small files cost little."""

    input: Input
    parse: Callable[[Sequence["Chunk"], FileLayout], Parsed]
    content: Any
    size: int
    # Both are final after `parse`.
    rows: int = 0  # the sound ones
    unread: Sequence[Unread] = ()


class Reader(Protocol):
    """What each format's module has."""

    def columns_of(self, input: Input, survey: Survey | None = None) -> FileColumns | None:
        """What the first rows show; with `survey`, what all the rows show. None for a file with no rows."""

    def chunks(self, input: Input, layout: FileLayout) -> Iterator[Chunk]: ...


class CuttableReader(Reader, Protocol):
    """The module of a format whose files can be cut by bytes."""

    def dialect_of(self, input: Input) -> Any: ...

    def next_row(self, input: Input, previous: int, offset: int) -> int: ...


def join_parsed(parts: Sequence[Parsed]) -> Parsed:
    if len(parts) == 1:
        return parts[0]
    texts = None if parts[0].texts is None else pa.concat_arrays([part.texts for part in parts])
    examples = {role: [value for part in parts for value in part.examples[role]] for role in parts[0].examples}
    return Parsed(texts, pa.concat_tables([part.table for part in parts]), examples)


def identify(input: Input, format: Format) -> Input:
    """Look through the compression, and check that the content is what the name says."""
    head = input.content or read_head(input)
    if format.compression:
        check_compression(input.name, head, format.compression)
        input = replace(input, open=_decompressing(input.open, format.compression), path=None, content=None)
        head = read_head(input)
    input.format, input.head = format, head[:HEAD_BYTES]
    input.kind = settle_kind(input.name, input.head, format, input.settings)
    return input


def read_head(input: Input, size: int = HEAD_BYTES) -> bytes:
    with explain_damage(input.name), input.open() as file:
        return bytes(file.read(size))


@contextmanager
def explain_damage(name: str) -> Iterator[None]:
    """Name a failure to read. Writes stay outside of this, or a full disk would be blamed on the file."""
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise TokenmillError(f"Cannot read {name}: {error.strerror}. Check the path and its rights.") from None
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "requires too much memory" in cause:
            raise TokenmillError(f"{name} needs a zstd window over 2 GiB, the limit. Pack it again.") from None
        raise TokenmillError(f"{name} is cut short or damaged ({cause}). Download or write it again.") from None


def too_large(where: str, advice: str) -> TokenmillError:
    return TokenmillError(f"{where} is over {format_bytes(MAX_DOCUMENT_BYTES)}, the limit for one document. {advice}")


def _decompressing(opener: Opener, compression: str) -> Opener:
    @contextmanager
    def opened() -> Iterator[Any]:
        with opener() as file, decompressed(file, compression) as stream:
            yield stream

    return opened


# Decompression that reads a file to its very end, or fails.

_BLOCK_BYTES = 1 << 17
_MAX_WINDOW_BITS = 31  # what `zstd --long=31` writes, as in the Reddit dumps


def decompressed(file: Any, compression: str) -> Any:
    if compression == "gzip":
        return gzip.open(file)  # noqa: SIM115
    if compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_BITS}
        return io.BufferedReader(_Streams(file, lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError))
    return io.BufferedReader(_Streams(file, bz2.BZ2Decompressor if compression == "bzip2" else lzma.LZMADecompressor))


class _Streams(io.RawIOBase):
    """Compressed streams one after another, with or without zeros between them.

    `bz2.open` and `lzma.open` take padding, or damage at the start of a later stream, for the end of the file.
    """

    def __init__(self, file: Any, new_decompressor: Callable[[], Any], error: type[Exception] = lzma.LZMAError) -> None:
        self._file, self._new_decompressor, self._error = file, new_decompressor, error
        self._decompressor = new_decompressor()
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ended:
            if self._decompressor.eof:
                data = self._start_next_stream()
                if not data:
                    break
            elif not self._decompressor.needs_input:
                data = b""
            elif not (data := self._file.read(_BLOCK_BYTES)):
                raise EOFError("it ends in the middle of a compressed stream")
            try:
                content = self._decompressor.decompress(data, len(buffer))
            except self._error as error:
                raise OSError(str(error)) from None
            if content:
                buffer[: len(content)] = content
                return len(content)
        return 0

    def _start_next_stream(self) -> bytes:
        """Its first bytes, or none at the end of the file."""
        data: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not data and (more := self._file.read(_BLOCK_BYTES)):
            data = more.lstrip(b"\0")
        self._decompressor, self._ended = self._new_decompressor(), not data
        return data
