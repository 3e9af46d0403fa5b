"""From a page's bytes to its text, here or in other processes: resiliparse holds the GIL, so threads would not help.

Those processes run this module. They are not `multiprocessing`'s, which would import the user's main module again, and
which a Dask worker may not have. Each ends when its pipe does, so none outlives a run that is killed.
"""

import io
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import accumulate
from typing import NamedTuple

from tokenmill.core.processes import start_module
from tokenmill.errors import TokenmillError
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


class Extractors:
    """Processes that all the steps of this process share, so that one file can use them all, and many files no more."""

    def __init__(self, count: int) -> None:
        self.users = 0
        self._count = count
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="extractor")
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by thread

    @property
    def share(self) -> int:
        """How many batches each user should have under way, for no process to wait."""
        return 2 * -(-self._count // self.users)

    def submit(self, pages: Sequence[Page], name: str) -> Future[list[str | NoText]]:
        return self._threads.submit(self._extract, pages, name)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self._threads.shutdown()
        for process in self._processes.values():
            with suppress(BrokenPipeError):
                process.communicate()

    def _extract(self, pages: Sequence[Page], name: str) -> list[str | NoText]:
        thread = threading.get_ident()
        if thread not in self._processes:
            # In a session of its own, since Ctrl-C is for the run, which ends them.
            self._processes[thread] = start_module(
                __name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        process = self._processes[thread]
        assert process.stdin and process.stdout
        try:
            pickle.dump(pages, process.stdin)
            process.stdin.flush()
            return list(pickle.load(process.stdout))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            del self._processes[thread]
            process.communicate()
            raise TokenmillError(
                f"The process that extracted pages of {name} ended with status {process.returncode}. "
                "If memory ran out, run again with fewer --workers; otherwise leave that file out."
            ) from None


_lock = threading.Lock()
_shared: dict[int, Extractors] = {}  # by the number of processes


@contextmanager
def shared_extractors(count: int) -> Iterator[Extractors]:
    with _lock:
        extractors = _shared[count] = _shared.get(count) or Extractors(count)
        extractors.users += 1
    try:
        yield extractors
    finally:
        with _lock:
            extractors.users -= 1
            if not extractors.users:
                _shared.pop(count).close()


def serve() -> None:
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump([text_of(page) for page in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    import_module(__spec__.name).serve()  # under its own name, so that the run can unpickle a `NoText`
