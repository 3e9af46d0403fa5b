"""The data files inside zip and tar archives."""

import io
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.formats import webdataset
from tokenmill.formats.file_types import ARCHIVES, COLUMNAR, format_of, known_format
from tokenmill.formats.inputs import Input, explain_damage, identify
from tokenmill.units import MB

MAX_ARCHIVE_DEPTH = 3
_IN_MEMORY_BYTES = 16 * MB
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")
_PAPERWORK = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice)(\.\w+)?|dataset_infos?\.json|dataset_dict\.json|state\.json)$", re.I
)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def data_files(input: Input, scratch: Path, first_rows: bool = False, depth: int = 0) -> Generator[Input, None, None]:
    """The input itself, or its members. Each can be read until the next is asked for.

    With `first_rows`, the caller reads only the start of each, so a large member of a tar is not unpacked.
    """
    if input.kind in (*COLUMNAR, "zip") and input.path is None:  # these need to seek
        with input.open() as file, _copied(input, file, scratch) as copy:
            yield from [copy] if input.kind in COLUMNAR else _members(copy, scratch, first_rows, depth)
    else:
        yield from _members(input, scratch, first_rows, depth) if input.kind in ARCHIVES else [input]


def zip_members(input: Input) -> list[zipfile.ZipInfo]:
    with explain_damage(input.name), input.open() as file, zipfile.ZipFile(file) as archive:
        return _in_order(archive)


def _in_order(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return sorted((info for info in archive.infolist() if not info.is_dir()), key=lambda info: info.filename)


def _members(input: Input, scratch: Path, first_rows: bool, depth: int) -> Iterator[Input]:
    if depth == MAX_ARCHIVE_DEPTH:
        raise TokenmillError(f"{input.name} lies inside {depth} archives, the limit. Unpack the outer one.")
    if input.kind == "tar" and input.settings.format == "auto" and webdataset.has_samples(_tar_files(input)):
        rows = partial(webdataset.open_rows, input.name, partial(_tar_files, input))
        yield replace(input, open=rows, kind="json", head=b"", content=None, path=None, dialect=webdataset.DIALECT)
        return
    for name, member in _zip_entries(input) if input.kind == "zip" else _tar_entries(input, scratch, first_rows):
        yield from data_files(identify(member, format_of(name, input.settings.format)), scratch, first_rows, depth + 1)


def _is_data(input: Input, name: str) -> bool:
    if _HIDDEN.search(name) or _PAPERWORK.search(name):
        return False
    if known_format(name) or input.settings.format != "auto":
        return True
    input.note("holds files whose names show no known format; they were left out. To read them, pass --format text.")
    return False


def _member(input: Input, name: str, opener: Any) -> Input:
    place: dict[str, Any] = {"range_index": input.range_index, "member": f"{input.member}/{name}"}
    return Input(f"{input.name}/{name}", opener, input.settings, input.observer, **place)


def _zip_entries(input: Input) -> Iterator[tuple[str, Input]]:
    with explain_damage(input.name), input.open() as file, zipfile.ZipFile(file) as archive:
        for info in _in_order(archive)[input.start : input.end]:
            if _is_data(input, info.filename):
                try:
                    archive.open(info).close()
                except (RuntimeError, NotImplementedError):
                    raise TokenmillError(
                        f"{input.name}/{info.filename} is encrypted, or packed by an unusual method. Unpack it first."
                    ) from None
                yield info.filename, _member(input, info.filename, partial(archive.open, info))


def _tar_entries(input: Input, scratch: Path, first_rows: bool) -> Iterator[tuple[str, Input]]:
    for position, (name, size, stream) in enumerate(_tar_files(input)):
        if not _is_data(input, name):
            continue
        if first_rows and size >= _IN_MEMORY_BYTES:
            yield name, _member(input, name, partial(_reopened, input, position))
            return  # getting past it would mean unpacking it
        with _copied(_member(input, name, None), stream, scratch) as member:
            yield name, member


@contextmanager
def _reopened(input: Input, position: int) -> Iterator[Any]:
    with closing(_tar_files(input)) as files:
        yield next(islice(files, position, None))[2]


def _tar_files(input: Input) -> Generator[tuple[str, int, Any], None, None]:
    """The name, size and stream of each file that is not hidden."""
    with input.open() as file:
        with explain_damage(input.name):
            archive: Any = tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictHeader)  # noqa: SIM115
        while True:
            with explain_damage(input.name):
                if (info := archive.next()) is None:
                    while file.read(MB):  # the checksum of a compressed stream is at its end
                        pass
                    return
            archive.members.clear()
            name = info.name.removeprefix("./")
            if info.isfile() and not _HIDDEN.search(name):
                yield name, info.size, archive.extractfile(info)


@contextmanager
def _copied(input: Input, stream: Any, scratch: Path) -> Iterator[Input]:
    """The input with its content, which `stream` gives only once, in memory or in a file."""

    def read() -> bytes:
        input.observer.advanced(0)
        with explain_damage(input.name):
            return bytes(stream.read(_IN_MEMORY_BYTES))

    content = read()
    if len(content) < _IN_MEMORY_BYTES:
        yield replace(input, open=partial(io.BytesIO, content), content=content if len(content) < MB else None)
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "member")
        with path.open("wb") as copy:
            while content:
                copy.write(content)
                content = read()
        yield replace(input, open=partial(open, path, "rb"), path=path)
