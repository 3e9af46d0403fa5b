"""Files behind HTTP and HTTPS."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from email.utils import parsedate_to_datetime
from functools import cache
from urllib.parse import unquote, urlsplit

import httpx2

from tokenmill.errors import TokenmillError
from tokenmill.formats.file_types import known_format
from tokenmill.sources.remote import RemoteFile, Transient, changed, retried
from tokenmill.sources.secrets import scrub
from tokenmill.workspace.keys import make_key

_PROBE_BYTES = 64
_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}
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
    name: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    validator: str | None = None  # every response must carry it

    def read(self, start: int, end: int | None) -> Iterator[bytes]:
        with _get(self, start, end) as response:
            if response.status_code == 416 or (self.validator and _validator(response) not in (self.validator, None)):
                raise changed(self.name)
            position = _content_range(response)[0]  # a server may ignore the range and send everything
            if position > start:
                raise Transient("the server sent another part of the file than was asked for")
            for block in response.iter_raw():
                yield block[max(start - position, 0) : None if end is None else end - position]
                position += len(block)
                if end is not None and position > end:
                    return

    def confirm_version(self) -> None:
        """Each response was checked as it came."""


def http_file(url: str, name: str) -> RemoteFile:
    return retried(name, lambda: _probe(HttpReader(name, url)))


def raise_if_transient(response: httpx2.Response) -> None:
    if response.status_code in _TRANSIENT_STATUSES:
        raise Transient(f"the server answered {_status(response)}", _retry_after(response.headers))


def _probe(reader: HttpReader) -> RemoteFile:
    """Ask for the first bytes rather than for HEAD, which a signed URL does not allow."""
    with _get(reader, 0, _PROBE_BYTES) as response:
        if "html" in response.headers.get("content-type", "") and response.status_code != 416:
            opening = next(response.iter_raw(_PROBE_BYTES), b"").lstrip().lower()
            if opening.startswith((b"<!doctype html", b"<html")):
                raise TokenmillError(
                    f"{reader.name} is a web page, perhaps a login or a listing. Give the URL of the data file itself."
                )
    size = 0 if response.status_code == 416 else _content_range(response)[1]
    validator = _validator(response)
    return RemoteFile(
        name=reader.name,
        file_name=_file_name(reader.url, response),
        size=size,
        version=make_key(_identity(reader.url), validator, size) if validator else None,
        reader=HttpReader(reader.name, reader.url, reader.headers, validator),
        has_ranges=response.status_code == 206,
    )


@cache
def _client() -> httpx2.Client:
    return httpx2.Client(
        follow_redirects=True,  # the client drops Authorization when a redirect leaves the origin
        timeout=httpx2.Timeout(60, connect=10, pool=None),
        headers={"Accept-Encoding": "identity", "User-Agent": "tokenmill"},
    )


@contextmanager
def _get(reader: HttpReader, start: int, end: int | None) -> Iterator[httpx2.Response]:
    span = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end else {}
    try:
        with _client().stream("GET", reader.url, headers={**reader.headers, **span}) as response:
            raise_if_transient(response)
            if response.status_code not in (200, 203, 206, 416):
                remedy = _REMEDIES.get(response.status_code, "Check the address and your access.")
                raise TokenmillError(
                    f"Cannot download {reader.name}: the server answered {_status(response)}. {remedy}"
                )
            yield response
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError, UnicodeError):
        raise TokenmillError(
            f"{reader.name} is not a valid URL. Check it, and percent-encode any / ? # or @ in a password."
        ) from None
    except httpx2.HTTPError as error:
        raise Transient(scrub(str(error) or type(error).__name__, reader.url)) from None


def _status(response: httpx2.Response) -> str:
    return f"{response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip()


def _validator(response: httpx2.Response) -> str | None:
    return response.headers.get("etag", "").removeprefix("W/") or response.headers.get("last-modified")


def _content_range(response: httpx2.Response) -> tuple[int, int | None]:
    """Where the body starts, and the size of the whole file if the server says it."""
    if response.status_code != 206:
        length = response.headers.get("content-length", "")
        return 0, int(length) if length.isdigit() else None
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("content-range", ""))
    if not span:
        raise Transient("the server sent a part of the file without saying which")
    return int(span[1]), None if span[2] == "*" else int(span[2])


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "").strip()
    if value.isdigit():
        return int(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    reset = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))  # how the Hub says it
    return int(reset[1]) if reset else 0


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
    name = next(filter(known_format, names), (names[0] or "download") + _SUFFIXES.get(media_type, ""))
    is_stored_gzipped = response.headers.get("content-encoding") == "gzip" and not name.lower().endswith("gz")
    return name + ".gz" if is_stored_gzipped else name
