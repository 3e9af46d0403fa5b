"""Decompression that reads a file to its very end, or fails."""

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Callable
from typing import Any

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
