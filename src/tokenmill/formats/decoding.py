"""Encodings. Everything after this module sees UTF-8."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.formats.inputs import Input, read_head
from tokenmill.formats.lines import blocks, whole

NOT_UTF8 = "it is not valid UTF-8 (if the file has another encoding, name it with --encoding)"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


class _Transcoder:
    def __init__(self, file: Any, encoding: str, name: str) -> None:
        self._file, self._encoding, self._name = file, encoding, name
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._lines = 0

    def read(self, size: int) -> bytes:
        while True:
            data = self._file.read(size)
            try:
                text = self._decoder.decode(data, final=not data)
            except UnicodeError as error:
                valid = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
                raise TokenmillError(
                    f"{self._name}, near line {self._lines + valid.count(10) + 1}: it is not valid {self._encoding}. "
                    "Name the right encoding with --encoding, or save the file as UTF-8."
                ) from None
            if text or not data:
                self._lines += text.count("\n")
                return text.encode()


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise TokenmillError(f'There is no encoding "{encoding}". Try one like utf-8, cp1252 or shift-jis.') from None


def as_utf8(input: Input) -> Input:
    """Decode the input as its byte-order mark or the settings say."""
    marked = (
        None if input.head.isascii() else next((name for mark, name in _MARKS if input.head.startswith(mark)), None)
    )
    encoding = marked or input.settings.encoding
    if encoding is None:
        if 0 in input.head and input.head.count(0) > max(2, len(input.head) // 4):
            raise TokenmillError(
                f"{input.name} is not text: it is full of NUL bytes. "
                "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le."
            )
        return input
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        return replace(input, encoding="utf-8")

    @contextmanager
    def transcoded() -> Iterator[_Transcoder]:
        with input.open() as file:
            yield _Transcoder(file, encoding, input.name)

    decoded = replace(input, open=transcoded, path=None, content=None, encoding="utf-8")
    decoded.head = read_head(decoded)
    return decoded


def mend_encoding(input: Input, block: bytes) -> bytes:
    """If the file looks like Windows-1252, read as such the lines of `block` that are not UTF-8."""
    input.encoding = input.encoding or _guess(input)
    if input.encoding == "utf-8":
        return block
    input.note("is not UTF-8, and was read as Windows-1252. If that is wrong, name its encoding with --encoding.")
    return b"".join(map(_from_windows, block.splitlines(keepends=True)))


def _from_windows(line: bytes) -> bytes:
    for encoding in ("utf-8", "cp1252"):
        try:
            return line.decode(encoding).encode()
        except UnicodeDecodeError:
            continue
    return line


def _guess(input: Input) -> str:
    """Judged by the file's first block that is not ASCII, so that every shard comes to the same answer."""
    import chardetng_py

    block = next((block for block in blocks(whole(input)) if not block.isascii()), b"")
    sound = block.decode(errors="ignore").encode()
    if len(sound) - len(sound.decode("ascii", "ignore")) >= len(block) - len(sound):
        return "utf-8"  # with some damage, which a detector would take for another encoding
    # Firefox's detector. The domain makes it prefer Western European where a few letters cannot tell.
    return "cp1252" if chardetng_py.detect(block, tld=b"fr") == "windows-1252" else "utf-8"
