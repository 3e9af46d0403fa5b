"""WARC, WET and HTML files as inputs. Each record is a row, and a page has the columns `text`, `url` and `date`."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from tokenmill.core.workspace.process_pool import NoProcess, ProcessEnded, shared_pool
from tokenmill.core.workspace.steps import result_of
from tokenmill.corpus.formats.arrays import parse_table
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES
from tokenmill.corpus.formats.column_choice import FileColumns, FileLayout, Survey
from tokenmill.corpus.formats.column_names import fold
from tokenmill.corpus.formats.encodings import as_utf8
from tokenmill.corpus.formats.extraction import (
    MAX_PAGE_BYTES,
    TOO_LARGE,
    NoText,
    Page,
    or_no_text,
    text_of,
    texts_of,
)
from tokenmill.corpus.formats.file_types import signature
from tokenmill.corpus.formats.inputs import Chunk, Input, Parsed, Unread, explain_damage
from tokenmill.errors import TokenmillError
from tokenmill.wording import install_extra

_COLUMNS = ("text", "url", "date")
_HTML = ("text/html", "application/xhtml+xml")
_RECORD_COST_BYTES = 500


@dataclass(slots=True)
class _Row:
    text: str | NoText | Page  # a page until it is extracted
    url: str | None = None
    date: str | None = None


def check_extra(name: str) -> None:
    if not (find_spec("fastwarc") and find_spec("resiliparse")):
        raise TokenmillError(
            f"Reading the pages of {name} needs the extra for crawls (fastwarc and resiliparse). "
            f"{install_extra('crawl')} To read HTML with its tags, pass --format text."
        )


@cache
def extractor_version() -> str:
    from importlib.metadata import version

    return version("resiliparse")


def columns_of(input: Input, survey: Survey | None = None) -> FileColumns:
    return FileColumns({((name,), pa.string()): None for name in _COLUMNS})


def chunks(input: Input, layout: FileLayout) -> Iterator[Chunk]:
    check_extra(input.name)
    rows, size = [], 0
    for row, length in _records(input) if input.kind == "warc" else [_html_file(input)]:
        input.observer.advanced(length)
        rows.append(row)
        size += _RECORD_COST_BYTES + (0 if isinstance(row.text, NoText) else length)
        if size >= BATCH_BYTES // 2:
            yield Chunk(input, _parse, rows, size)
            rows, size = [], 0
    if rows:
        yield Chunk(input, _parse, rows, size)


def extracted(batches: Iterator[list[Chunk]], processes: int) -> Iterator[list[Chunk]]:
    """The same batches. The pages of the next few are extracted by other processes meanwhile, since
    resiliparse holds the GIL."""
    if processes < 2:
        yield from batches
        return
    waiting: deque[tuple[list[Chunk], list[_Row], Future[list[str | NoText]]]] = deque()

    def finished(leaving: int) -> Iterator[list[Chunk]]:
        while len(waiting) > leaving:
            batch, rows, texts = waiting.popleft()
            try:
                for row, text in zip(rows, result_of(texts), strict=True):
                    row.text = text
            except NoProcess:
                pass  # parsing extracts what is left
            except ProcessEnded as error:
                raise TokenmillError(
                    f"The process that extracted pages of {batch[0].input.name} ended with status {error}. "
                    "If memory ran out, run again with fewer --workers; otherwise leave that file out."
                ) from None
            yield batch

    with ExitStack() as stack:
        extractors = None
        for batch in batches:
            rows = [row for chunk in batch for row in chunk.content] if batch[0].parse is _parse else []
            if not (pages := [row.text for row in rows if isinstance(row.text, Page)]):
                yield from finished(0)
                yield batch
                continue
            extractors = extractors or stack.enter_context(shared_pool(processes))
            rows = [row for row in rows if isinstance(row.text, Page)]
            waiting.append((batch, rows, extractors.submit(partial(texts_of, pages))))
            yield from finished(2 * extractors.share)  # so that no process waits
        yield from finished(0)


def _parse(chunks: Sequence[Chunk], layout: FileLayout) -> Parsed:
    pages = []
    for chunk in chunks:
        left_out = []
        for position, row in enumerate(chunk.content):
            text = text_of(row.text) if isinstance(row.text, Page) else row.text
            if isinstance(text, NoText):
                detail = f"{row.url}: {text.detail}" if row.url else text.detail
                left_out.append(Unread(position, 0, detail, b"", text.reason))
            else:
                pages.append((text, row.url, row.date))
        chunk.rows, chunk.unread = len(chunk.content) - len(left_out), left_out
    own = {name: [page[position] for page in pages] for position, name in enumerate(_COLUMNS)}
    columns = {name: pa.array(own.get(fold(name), [None] * len(pages)), pa.string()) for name in layout.choice.columns}
    return parse_table(pa.table(columns), layout, chunks[0].input.name)


def _html_file(input: Input) -> tuple[_Row, int]:
    is_named = bool(input.settings.encoding)
    body = b""
    with explain_damage(input.name), (as_utf8(input) if is_named else input).open() as file:
        while len(body) <= MAX_PAGE_BYTES and (more := file.read(BATCH_BYTES)):
            body += more
    return _Row(TOO_LARGE if len(body) > MAX_PAGE_BYTES else Page(body, "utf-8" if is_named else None)), len(body)


class _Stream:
    """For fastwarc, which asks any stream for its position, and panics if that or a read fails."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0
        self._failure: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            data = b"" if self._failure else self._file.read(size)
        except Exception as error:
            data, self._failure = b"", error
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + self._position if whence else offset
        while self._position < target and self.read(min(target - self._position, BATCH_BYTES)):
            pass
        return self._position

    def close(self) -> None:
        if self._failure:
            raise self._failure


def _records(input: Input) -> Iterator[tuple[_Row, int]]:
    """Each with its size. fastwarc takes a record that is cut short for a whole one."""
    from fastwarc.warc import ArchiveIterator

    with explain_damage(input.name), input.open() as file, closing(_Stream(file)) as stream:
        for number, record in enumerate(ArchiveIterator(stream, parse_http=False, stream_detect=False), 1):
            headers, size = record.headers, record.content_length
            if record.is_http:
                with suppress(OSError):  # a header without end: it is no page
                    record.parse_http(auto_decode="none")
            body = record.reader.read(min(record.content_length, MAX_PAGE_BYTES + 1))
            is_whole = len(body) + record.consume() == record.content_length or record.is_http != record.is_http_parsed
            if not is_whole or "Content-Length" not in headers:
                raise EOFError(f"record {number:,} is not whole")
            url = headers.get("WARC-Target-URI")
            yield _Row(_content(record, body), url and url.strip("<>"), headers.get("WARC-Date")), size


def _content(record: Any, body: bytes) -> str | NoText | Page:
    kind = (record.headers.get("WARC-Type") or "unknown").lower()
    if kind not in ("response", "resource", "conversion"):
        return NoText("not_a_page", f"it is a {kind} record")
    headers = record.http_headers if record.is_http_parsed else record.headers
    if record.is_http_parsed and not 200 <= (headers.status_code or 200) < 300:
        return NoText("not_a_page", f"it has the status {headers.status_code}")
    declared, _, options = (headers.get("Content-Type") or "").lower().partition(";")
    identified = (record.headers.get("WARC-Identified-Payload-Type") or "text/plain").lower()
    # What the crawler saw in the bytes overrules what the server said, unless it only saw text.
    media = declared.strip() if identified == "text/plain" else identified
    is_text = kind == "conversion" and media in ("text/plain", "")
    if not (is_text or media in _HTML or (not media and signature(body) == "html")):
        return NoText("not_a_page", f"it is {media or 'of no stated type'}")
    if len(body) > MAX_PAGE_BYTES:
        return TOO_LARGE
    if is_text:
        return or_no_text(body.decode(errors="replace"))
    codings = ",".join(filter(None, map(headers.get, ("Content-Encoding", "Transfer-Encoding"))))
    charset = options.partition("charset=")[2].partition(";")[0].strip("\"' ")
    return Page(body, charset, tuple(codings.lower().replace(",", " ").split()))
