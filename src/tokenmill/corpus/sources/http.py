"""Files behind HTTP and HTTPS."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from email.message import Message
from functools import cache
from urllib.parse import unquote, urlsplit

import httpx2

from tokenmill.core.places.addresses import Address
from tokenmill.core.places.remote import (
    PLAIN_REQUESTS,
    Changed,
    RemoteFile,
    Transient,
    Unsteady,
    changed,
    raise_if_transient,
    retried,
    status_of,
)
from tokenmill.core.places.secrets import guarded_logs, scrub
from tokenmill.core.workspace.keys import make_key
from tokenmill.corpus.formats.file_types import format_of, known_format
from tokenmill.errors import TokenmillError

_PROBE_BYTES = 64
_STEADINESS_PROBES = 5
_CODINGS = {"gzip", "zstd", "deflate", "br", "compress"}
_CODING_SUFFIXES = {"gzip": ".gz", "zstd": ".zst"}
_REMEDIES = {
    401: "Check the password or token.",
    403: "Check your access; a signed URL may have expired.",
    404: "Check the address.",
}
_SUFFIXES = {
    "application/json": ".json",
    "application/jsonl": ".jsonl",
    "application/vnd.apache.parquet": ".parquet",
    "application/x-ndjson": ".jsonl",
    "application/zip": ".zip",
    "text/csv": ".csv",
    "text/plain": ".txt",
    "text/tab-separated-values": ".tsv",
}
# These grant access, and differ each time a URL is signed. All other parameters may choose the content.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token"
    r"|sig|s[eptrv]|spr|sip|sk(oid|tid|[tesv])",
    re.I,
)


@dataclass(frozen=True, repr=False)
class HttpReader:
    """Each response is held against what the first one said of the file."""

    name: str
    url: str
    validator: str | None = None
    size: int | None = None
    has_ranges: bool = True
    stored_coding: str = ""  # the Content-Encoding that the local copy keeps, and that its suffix names

    def read(self, start: int, end: int | None) -> Iterator[bytes]:
        stop = None if end == self.size else end  # read to the real end, which shows a file that has grown
        with _get(self, *((start, stop) if self.has_ranges and self.validator else (0, None))) as response:
            if response.status_code == 416:
                raise changed(self.name)
            position, size = _content_range(response)
            is_stored = _codings(response) == self.stored_coding
            is_same = is_stored and _validator(response) in (self.validator, None)
            if self.validator and not (is_same and (None in (size, self.size) or size == self.size)):
                raise self._mismatch(has_begun=start > 0)
            if not is_stored and self.stored_coding:
                raise changed(self.name)
            if position > start:
                raise Transient("the server sent another part of the file than was asked for")
            for block in response.iter_raw() if is_stored else _decoded(self.name, response):
                yield block[max(start - position, 0) : None if stop is None else stop - position]
                position += len(block)
                if stop is not None and position > stop:
                    return
            if end is None and is_stored and position < (expected := size or self.size or 0):
                raise Transient(f"the server stopped after {position:,} of {expected:,} bytes")

    def confirm_version(self) -> None:
        """Each response was checked as it came."""

    def _mismatch(self, has_begun: bool) -> Changed:
        """Servers behind one name may each give the same file an ETag of their own, and some make up one each time."""
        if has_begun:
            seen = {_probe(HttpReader(self.name, self.url)).reader for _ in range(_STEADINESS_PROBES)}
            if len(seen) == 1 and self not in seen:
                return changed(self.name)
        return Unsteady(str(changed(self.name)))


def without_version(file: RemoteFile) -> RemoteFile:
    """The same file, to be fetched in one request, whatever the server then says of it."""
    assert isinstance(file.reader, HttpReader)
    return replace(file, version=None, etag=None, ranges=None, reader=replace(file.reader, validator=None))


def http_file(address: Address) -> RemoteFile:
    return retried(address.name, lambda: _probe(HttpReader(address.name, address.url)))


def _probe(reader: HttpReader) -> RemoteFile:
    """Ask for the first bytes rather than for HEAD, which a signed URL does not allow."""
    with _get(reader, 0, _PROBE_BYTES) as response:
        if "html" in response.headers.get("content-type", "") and response.status_code != 416:
            is_named_page = format_of(response.url.path).kind == "html" and not response.history
            opening = next(response.iter_raw(_PROBE_BYTES), b"").lstrip().lower()
            if opening.startswith((b"<!doctype html", b"<html")) and not is_named_page:
                raise TokenmillError(
                    f"{reader.name} is a web page, perhaps a login or a listing. Give the URL of the data file itself."
                )
    size = 0 if response.status_code == 416 else _content_range(response)[1]
    has_ranges = _is_range(response)
    if not has_ranges and size == _PROBE_BYTES:  # perhaps only the range, sent as if it were the file
        with _get(reader, 0, None) as response:
            size = _content_range(response)[1]
    file_name, codings, validator = _file_name(reader.url, response), _codings(response), _validator(response)
    suffix = _CODING_SUFFIXES.get(codings, "")
    if suffix and not format_of(file_name).compression:
        file_name += suffix
    elif codings and format_of(file_name).compression != codings:  # decoded as it arrives, so of no known size
        codings, validator, size = "", None, None
    return RemoteFile(
        name=reader.name,
        file_name=file_name,
        size=size,
        version=make_key(_identity(reader.url), validator, size) if validator else None,
        reader=HttpReader(reader.name, reader.url, validator, size, has_ranges, codings),
        ranges=PLAIN_REQUESTS if has_ranges else None,
        etag=validator and validator.strip('"'),
    )


@cache
def _client() -> httpx2.Client:
    return httpx2.Client(
        follow_redirects=True,  # the client drops Authorization when a redirect leaves the origin
        timeout=httpx2.Timeout(60, connect=10, pool=None),
        headers={"User-Agent": "tokenmill"},
    )


@contextmanager
def _get(reader: HttpReader, start: int, end: int | None) -> Iterator[httpx2.Response]:
    span = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end else {}
    headers = {"Accept-Encoding": "identity", **span}
    try:
        with guarded_logs(), _client().stream("GET", reader.url, headers=headers) as response:
            raise_if_transient(response)
            if response.status_code not in (200, 203, 206, 416):
                remedy = _REMEDIES.get(response.status_code, "Check the address and your access.")
                raise TokenmillError(
                    f"Cannot download {reader.name}: the server answered {status_of(response)}. {remedy}"
                )
            yield response
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError, UnicodeError):
        raise TokenmillError(
            f"{reader.name} is not a valid URL. Check it, and percent-encode any / ? # or @ in a password."
        ) from None
    except httpx2.HTTPError as error:
        raise Transient(scrub(str(error) or type(error).__name__, reader.url)) from None


def _validator(response: httpx2.Response) -> str | None:
    return response.headers.get("etag", "").removeprefix("W/") or response.headers.get("last-modified")


def _is_range(response: httpx2.Response) -> bool:
    return response.status_code == 206 or (response.status_code != 416 and "content-range" in response.headers)


def _content_range(response: httpx2.Response) -> tuple[int, int | None]:
    """Where the body starts, and the size of the whole file if the server says it."""
    if not _is_range(response):
        length = response.headers.get("content-length", "")
        return 0, int(length) if length.isdigit() else None
    span = re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", response.headers.get("content-range", ""), re.I)
    if not span:
        raise Transient("the server sent a part of the file without saying which")
    return int(span[1]), None if span[2] == "*" else int(span[2])


def _codings(response: httpx2.Response) -> str:
    """The compressions of the body, in one spelling. Stores also put words like "utf-8" in this header."""
    words = response.headers.get("content-encoding", "").lower().split(",")
    return ", ".join(coding for word in words if (coding := word.strip().removeprefix("x-")) in _CODINGS)


def _decoded(name: str, response: httpx2.Response) -> Iterator[bytes]:
    codings = _codings(response)
    if missing := set(codings.split(", ")) - set(_client().headers["accept-encoding"].split(", ")):
        raise TokenmillError(
            f"{name} is sent with Content-Encoding {codings}, which cannot be decoded here. "
            + ("Run: pip install brotli" if missing == {"br"} else "Download and unpack it first.")
        )
    response.headers["content-encoding"] = codings
    return response.iter_bytes()


def _identity(url: str) -> list[str]:
    parts = urlsplit(url)
    choices = [pair for pair in parts.query.split("&") if pair and not _SIGNING.fullmatch(pair.partition("=")[0])]
    return [parts.netloc.rpartition("@")[2], parts.path, *choices]


def _file_name(url: str, response: httpx2.Response) -> str:
    """The first name that says a format: the URL's, the server's, the redirect's, or one from the content type."""
    header = Message()
    header["content-disposition"] = response.headers.get("content-disposition", "")
    paths = [unquote(urlsplit(url).path), header.get_filename(""), response.url.path]
    names = [path.rpartition("/")[2] for path in paths]
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    return next(filter(known_format, names), (names[0] or "download") + _SUFFIXES.get(media_type, ""))
