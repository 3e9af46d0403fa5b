"""From a page's bytes to its text. Worker processes import this module alone, so it needs neither Arrow nor NumPy."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from tokenmill.units import MB, format_bytes

MAX_PAGE_BYTES = 10 * MB
MAX_DEPTH = 1000  # of <div>s and <article>s, whose square is the time to find the main content
_BLOCK_TAG = re.compile(r"<(/?)(?:div|article)\b", re.IGNORECASE)
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]+)[^\r\n]*\r\n")
_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff")


class Page(NamedTuple):
    body: bytes
    charset: str | None = None  # as its HTTP header says
    codings: tuple[str, ...] = ()  # of HTTP, in the order in which they were applied


class NoText(NamedTuple):
    reason: str
    detail: str


TOO_LARGE = NoText("page_too_large", f"it is over {format_bytes(MAX_PAGE_BYTES)}")
_EMPTY = NoText("no_text", "it has no text")


def text_of(page: Page) -> str | NoText:
    from resiliparse.extract.html2text import extract_plain_text

    body = page.body
    for coding in reversed(page.codings):
        body = _dechunked(body) if coding == "chunked" else _unpacked(body, coding)
    if len(body) > MAX_PAGE_BYTES:
        return TOO_LARGE
    if body.startswith(b"%PDF-") or (_is_binary(body[:1024]) and not body.startswith(_WIDE_MARKS)):
        return NoText("not_a_page", "it is called HTML, but it is not text")
    html = _decoded(body, page.charset)
    if max(accumulate(-1 if slash else 1 for slash in _BLOCK_TAG.findall(html)), default=0) > MAX_DEPTH:
        return NoText(TOO_LARGE.reason, f"it is nested over {MAX_DEPTH:,} levels deep")
    return or_no_text(extract_plain_text(html, main_content=True))


def texts_of(pages: Sequence[Page]) -> list[str | NoText]:
    return [text_of(page) for page in pages]


def or_no_text(text: str) -> str | NoText:
    return text if text and not text.isspace() else _EMPTY


def _is_binary(head: bytes) -> bool:
    return len(head) - len(head.translate(None, bytes(range(9)))) > max(1, len(head) // 64)


def _dechunked(body: bytes) -> bytes:
    """fastwarc's reader gives nothing of a page that the crawler has cut short, or has already dechunked."""
    chunks, position = [], 0
    while size := _CHUNK_SIZE.match(body, position):
        position = size.end() + int(size[1], 16) + 2
        chunks.append(body[size.end() : position - 2])
        if position > len(body) or body[position - 2 : position] != b"\r\n":
            return b"".join(chunks) if position > len(body) or len(chunks) > 1 else body
    return b"".join(chunks) if chunks else body


def _unpacked(body: bytes, coding: str) -> bytes:
    """Some crawlers store the page unpacked, and leave its header as it was."""
    from fastwarc import stream_io

    readers: dict[str, Callable[[io.BytesIO], stream_io.WarcReader]] = {
        "gzip": stream_io.GzipReader,
        "deflate": lambda stream: stream_io.GzipReader(stream, zlib=True),
        "br": stream_io.BrotliReader,
        "zstd": stream_io.ZstdReader,
    }
    with suppress(KeyError, OSError):
        return bytes(readers[coding.removeprefix("x-")](io.BytesIO(body)).read(MAX_PAGE_BYTES + 1)) or body
    return body


def _decoded(body: bytes, charset: str | None) -> str:
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    if not body.isascii():
        with suppress(UnicodeDecodeError):  # then it is UTF-8, whatever a server's default says
            return body.decode("utf-8-sig")
    own = detect_encoding(body, from_html_meta=True) or "utf-8"
    declared = charset and not body.startswith(_WIDE_MARKS) and map_encoding_to_html5(charset, fallback_utf8=False)
    return bytes_to_str(body, declared or own, errors="replace", fallback_encodings=[own])
