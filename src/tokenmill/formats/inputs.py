"""An input is one data file, or a range of one, wherever it lies: on disk, compressed, or in an archive."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from tokenmill.errors import TokenmillError
from tokenmill.formats.columns import ColumnChoice
from tokenmill.formats.file_types import HEAD_BYTES, Format, check_compression, settle_kind
from tokenmill.job import SelectSettings
from tokenmill.units import MB, format_bytes

MAX_DOCUMENT_BYTES = 256 * MB

Opener = Callable[[], AbstractContextManager[Any]]

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowInvalid)


class Observer:
    """Told what reading meets. This one, for a first look at a file, ignores it all."""

    def advanced(self, size: int) -> None: ...

    def noted(self, input: "Input", message: str) -> None:
        """A warning, whose sentence goes on from the file's name."""

    def malformed(self, input: "Input", line: int, reason: str, content: bytes) -> None:
        """`line` counts from 1 at the input's start. In Parquet and Arrow it is the row."""

    def blank_rows(self, count: int) -> None: ...

    def replaced(self, input: "Input", count: int) -> None:
        """Halves of surrogate pairs became U+FFFD."""


@dataclass(slots=True)
class Input:
    name: str
    open: Opener  # as often as needed, each time at the file's start
    settings: SelectSettings
    observer: Observer = field(default_factory=Observer)
    kind: str = ""
    head: bytes = b""
    content: bytes | None = None  # all that `open` gives, for a small file
    path: Path | None = None  # if `open` gives this file's bytes as they are
    start: int = 0  # in bytes; for Parquet in row groups, and for zip in members
    end: int | None = None
    lines: int = 0  # read so far, from `start`
    encoding: str | None = None  # settled when a byte is not UTF-8
    piece: int = 0  # its position in the step

    def malformed(self, line: int, reason: str, content: bytes) -> None:
        self.observer.malformed(self, line, reason, content)

    def note(self, message: str) -> None:
        self.observer.noted(self, message)


@dataclass(frozen=True)
class Layout:
    """What must be known of a whole file to read any range of it."""

    schema: pa.Schema  # of the needed columns
    choice: ColumnChoice
    dialect: Any = None


@dataclass(slots=True)
class Chunk:
    """Whole rows. Those of small files are parsed together if they have the same `parse` and layout."""

    input: Input
    layout: Layout
    parse: Callable[[Sequence["Chunk"]], pa.Table]
    content: Any
    size: int


class Reader(Protocol):
    """What each format's module has."""

    def layout_of(self, input: Input) -> Layout | None:
        """None for a file with no rows."""

    def chunks(self, input: Input, layout: Layout) -> Iterator[Chunk]: ...


def join_tables(chunks: Sequence[Chunk]) -> pa.Table:
    return pa.concat_tables([chunk.content for chunk in chunks])


def identify(input: Input, format: Format) -> Input:
    """Look through the compression, and check that the content is what the name says."""
    head = input.content or read_head(input)
    if format.compression:
        check_compression(input.name, head, format.compression)
        input = replace(input, open=_decompressing(input.open, format.compression), path=None, content=None)
        head = read_head(input)
    input.kind, input.head = settle_kind(input.name, head[:HEAD_BYTES], format.kind), head[:HEAD_BYTES]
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
            raise TokenmillError(f"{name} needs a very long zstd window. Unpack it with zstd -d --long=31.") from None
        raise TokenmillError(f"{name} is cut short or damaged ({cause}). Download or write it again.") from None


def too_large(where: str, advice: str) -> TokenmillError:
    return TokenmillError(f"{where} is over {format_bytes(MAX_DOCUMENT_BYTES)}, the limit for one document. {advice}")


def _decompressing(opener: Opener, compression: str) -> Opener:
    @contextmanager
    def decompressed() -> Iterator[Any]:
        with opener() as file, _DECOMPRESSORS[compression](file) as stream:
            yield stream

    return decompressed
