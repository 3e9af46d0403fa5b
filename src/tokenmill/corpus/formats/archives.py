"""The data files inside zip and tar archives."""

import io
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tokenmill.corpus.formats import webdataset
from tokenmill.corpus.formats.file_roles import Role, hidden_part, is_archive, role_of
from tokenmill.corpus.formats.file_types import ARCHIVES, COLUMNAR, format_of
from tokenmill.corpus.formats.inputs import Input, Opener, explain_damage, identify
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings
from tokenmill.units import MB

MAX_ARCHIVE_DEPTH = 3
_IN_MEMORY_BYTES = 16 * MB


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
    with _seekable(input, scratch) as file:
        yield from _members(file, scratch, first_rows, depth) if input.kind in ARCHIVES else [file]


def zip_members(input: Input) -> list[zipfile.ZipInfo]:
    with explain_damage(input.name), input.open() as file, zipfile.ZipFile(file) as archive:
        return _in_order(archive)


def member_names(
    input: Input, scratch: Path, is_wanted: Callable[[str], bool], depth: int = 0
) -> Iterator[tuple[str, int, bytes | None]]:
    """The path and size of each file in an archive and in the archives in it, with its content if that is wanted.

    A WebDataset tar is one table, and has none.
    """
    _check_depth(input, depth)
    if _is_webdataset(input):
        return
    with _seekable(input, scratch) as archive:
        for name, size, opener in _zip_files(archive) if input.kind == "zip" else _tar_streams(archive):
            content, inner = None, []
            if is_archive(name) and not hidden_part(name):
                # One that is damaged stays a file, and is refused only if it is to be read.
                with (
                    suppress(TokenmillError),
                    opener() as stream,
                    _copied(_member(input, name, None), stream, scratch) as copy,
                ):
                    inner = list(member_names(identify(copy, format_of(name)), scratch, is_wanted, depth + 1))
            elif is_wanted(name) and size < _IN_MEMORY_BYTES:
                with explain_damage(input.name), opener() as stream:
                    content = stream.read()
            yield from [(f"{name}/{file[0]}", file[1], file[2]) for file in inner] or [(name, size, content)]
            input.observer.advanced(0)


def holds_data(name: str, settings: SelectSettings) -> bool:
    """Which members are read if the source's listing has not said so."""
    is_whole_file = settings.format == "text" and settings.document == "file"
    return not hidden_part(name) and (is_whole_file or role_of(name) not in (Role.PAPERWORK, Role.MEDIA))


def _in_order(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return sorted((info for info in archive.infolist() if not info.is_dir()), key=lambda info: info.filename)


def _check_depth(input: Input, depth: int) -> None:
    if depth == MAX_ARCHIVE_DEPTH:
        raise TokenmillError(f"{input.name} lies inside {depth} archives, the limit. Unpack the outer one.")


def _is_webdataset(input: Input) -> bool:
    return input.kind == "tar" and input.settings.format == "auto" and webdataset.has_samples(_tar_files(input))


@contextmanager
def _seekable(input: Input, scratch: Path) -> Iterator[Input]:
    if input.kind in (*COLUMNAR, "zip") and input.path is None:
        with input.open() as file, _copied(input, file, scratch) as copy:
            yield copy
    else:
        yield input


def _members(input: Input, scratch: Path, first_rows: bool, depth: int) -> Iterator[Input]:
    _check_depth(input, depth)
    if _is_webdataset(input):
        rows = partial(webdataset.open_rows, input.name, partial(_tar_files, input))
        yield replace(input, open=rows, kind="json", head=b"", content=None, path=None, dialect=webdataset.DIALECT)
        return
    for name, member in _zip_entries(input) if input.kind == "zip" else _tar_entries(input, scratch, first_rows):
        yield from data_files(identify(member, format_of(name, input.settings.format)), scratch, first_rows, depth + 1)


def _is_data(input: Input, name: str) -> bool:
    if input.members is None:
        return holds_data(name, input.settings)
    return f"{input.member}/{name}"[1:] in input.members


def _member(input: Input, name: str, opener: Any) -> Input:
    place: dict[str, Any] = {"range_index": input.range_index, "member": f"{input.member}/{name}"}
    return Input(f"{input.name}/{name}", opener, input.settings, input.observer, members=input.members, **place)


def _zip_entries(input: Input) -> Iterator[tuple[str, Input]]:
    for name, _, opener in _zip_files(input):
        if _is_data(input, name):
            yield name, _member(input, name, opener)


def _zip_files(input: Input) -> Iterator[tuple[str, int, Opener]]:
    def opened(info: zipfile.ZipInfo) -> Any:
        try:
            return archive.open(info)
        except (RuntimeError, NotImplementedError):
            raise TokenmillError(
                f"{input.name}/{info.filename} is encrypted, or packed by an unusual method. Unpack it first."
            ) from None

    with explain_damage(input.name), input.open() as file, zipfile.ZipFile(file) as archive:
        for info in _in_order(archive)[input.start : input.end]:
            yield info.filename, info.file_size, partial(opened, info)


def _tar_streams(input: Input) -> Iterator[tuple[str, int, Opener]]:
    for name, size, stream in _tar_files(input, hidden=True):
        yield name, size, partial(nullcontext, stream)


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


def _tar_files(input: Input, hidden: bool = False) -> Generator[tuple[str, int, Any], None, None]:
    """The name, size and stream of each file, but of hidden ones only if asked."""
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
            if info.isfile() and (hidden or not hidden_part(name)):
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
