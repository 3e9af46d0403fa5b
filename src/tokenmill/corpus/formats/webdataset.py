"""WebDataset: a tar in which neighbours such as 0001.txt, 0001.json and 0001.jpg are one sample.

A sample becomes a JSON row with the columns `__key__`, `txt`, `json` and `cls`, the names that `datasets` gives them.
"""

import io
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from itertools import groupby, islice, takewhile
from typing import Any

from tokenmill.corpus.formats.inputs import MAX_DOCUMENT_BYTES, explain_damage, too_large
from tokenmill.corpus.formats.json_values import LINES, JsonDialect
from tokenmill.units import MB

DIALECT = JsonDialect(LINES)
_FIRST_FILES = 24
_LARGE_BYTES = 4 * MB
_SIDE_FILES = {"json", "cls"}

TarFiles = Generator[tuple[str, int, Any], None, None]  # the name, size and stream of each file


def has_samples(files: TarFiles) -> bool:
    """Whether the first texts have side files. Without this rule, each side file would be read as a document."""
    samples: dict[str, set[str]] = {}
    with closing(files):
        for name, _, stream in takewhile(lambda file: file[1] < _LARGE_BYTES, islice(files, _FIRST_FILES)):
            key, ending = _split(name)
            if ending != "json" or _is_one_object(name, stream):
                samples.setdefault(key, set()).add(ending)
    texts = [endings for endings in samples.values() if "txt" in endings]
    return 2 * sum(1 for endings in texts if endings & _SIDE_FILES) >= len(texts) > 0


def open_rows(name: str, files: Callable[[], TarFiles]) -> io.BufferedReader:
    """The samples as JSON Lines."""
    return io.BufferedReader(_LineStream(_rows(name, files())))


class _LineStream(io.RawIOBase):
    def __init__(self, lines: Generator[bytes, None, None]) -> None:
        self._lines = lines
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(next(self._lines, b""))
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size

    def close(self) -> None:
        self._lines.close()
        super().close()


def _rows(archive: str, files: TarFiles) -> Generator[bytes, None, None]:
    with closing(files):
        for key, members in groupby(files, lambda file: _split(file[0])[0]):
            if fields := list(_fields(archive, members)):
                yield b'{"__key__":%s,%s}\n' % (json.dumps(key).encode(), b",".join(fields))


def _fields(archive: str, members: Iterator[tuple[str, int, Any]]) -> Iterator[bytes]:
    """Damage is passed on as it is, so that it makes the sample a malformed row."""
    for name, size, stream in members:
        ending = _split(name)[1]
        if ending.rpartition(".")[2] not in ("txt", *_SIDE_FILES):
            continue
        if size > MAX_DOCUMENT_BYTES:
            raise too_large(f"{archive}/{name}", "Split it.")
        content = stream.read().removeprefix(b"\xef\xbb\xbf")
        if ending.endswith("txt"):
            text = content.decode(errors="surrogateescape").removesuffix("\n").removesuffix("\r")
            content = json.dumps(text, ensure_ascii=False).encode(errors="surrogateescape")
        yield b"%s:%s" % (json.dumps(ending).encode(), b" ".join(content.splitlines()) or b"null")


def _split(name: str) -> tuple[str, str]:
    """The sample's key, and what follows the first dot of the file's name."""
    folder, slash, file = name.rpartition("/")
    stem, _, ending = file.partition(".")
    return folder + slash + stem, ending.lower()


def _is_one_object(name: str, stream: Any) -> bool:
    with explain_damage(name), suppress(ValueError, RecursionError):
        return isinstance(json.loads(stream.read()), dict)
    return False
