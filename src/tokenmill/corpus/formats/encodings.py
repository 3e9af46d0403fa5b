"""Encodings. Everything after this module sees UTF-8."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenmill.corpus.formats.file_types import is_mostly_controls, marked_encoding
from tokenmill.corpus.formats.inputs import Input, read_head
from tokenmill.errors import TokenmillError

NOT_UTF8 = "it is not valid UTF-8 (if the file has another encoding, name it with --encoding)"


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
    encoding = marked_encoding(input.head) or input.settings.encoding
    if encoding is None:
        if is_mostly_controls(input.head):
            raise TokenmillError(
                f"{input.name} is not text: it is full of NUL bytes. "
                "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le."
            )
        return input
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        return input

    @contextmanager
    def transcoded() -> Iterator[_Transcoder]:
        with input.open() as file:
            yield _Transcoder(file, encoding, input.name)

    decoded = replace(input, open=transcoded, path=None, content=None)
    decoded.head = read_head(decoded)
    return decoded
