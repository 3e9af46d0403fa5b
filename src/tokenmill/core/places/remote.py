"""A file that lies elsewhere, and how to read it patiently: with retries, from where the last attempt stopped."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from tokenmill.errors import TokenmillError
from tokenmill.units import KB, MB

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
LOOKUP_ATTEMPTS = 4  # the address may be mistyped, so say so soon
TRANSFER_ATTEMPTS = 8  # in a row, without a new byte: about a minute
_LONGEST_PAUSE_SECONDS = 900
_PAUSE_SLICE_SECONDS = 0.2
_TRANSIENT_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}


class Transient(Exception):
    """A failure that may pass. Its message holds no secret."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Changed(TokenmillError):
    """What was fetched so far belongs to another version of the file."""


class Unsteady(Changed):
    """The server's versions cannot be relied on, so only a single request gives the file whole."""


class RangesIgnored(TokenmillError):
    """The server answers a request for a range with the whole file."""


def changed(name: str) -> Changed:
    return Changed(f"{name} changed while it was being downloaded. Run again.")


class RemoteReader(Protocol):
    """It may hold secrets, so its repr shows nothing. It must pickle."""

    def read(self, start: int, end: int | None) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, or to the end of the file."""

    def confirm_version(self) -> None:
        """Raise `Changed` if the file is no longer the one that was listed."""


class RequestCost(NamedTuple):
    """When ranges of a file are cheaper than all of it."""

    free: int  # so many requests for one file cost nothing worth saving
    bytes: int  # each further one costs as much as fetching this
    share: float  # ranges must add up to less than this share of the file


PLAIN_REQUESTS = RequestCost(64, 256 * KB, 0.95)
# The Hub allows ten requests a second, and its own client fetches a whole file much faster than ranges come.
HUB_REQUESTS = RequestCost(8, 4 * MB, 0.33)


@dataclass(frozen=True)
class RemoteFile:
    name: str  # for people
    file_name: str  # for the local copy; its suffixes say the format
    size: int | None
    version: str | None  # a key that changes with the content; None if the server gives nothing to go by
    reader: RemoteReader = field(repr=False)
    ranges: RequestCost | None = PLAIN_REQUESTS  # None if the server sends only whole files
    # The store's own way to fetch all of the file into a folder, telling of the bytes as they come.
    download: Callable[[Path, Callable[[int], None]], Path] | None = field(default=None, repr=False)
    etag: str | None = None  # what the server itself calls this version: an ETag, or else a time, or a Git hash


class Retries:
    """Exponential backoff with jitter, never shorter than the server asked for."""

    def __init__(self, name: str, attempts: int, while_waiting: Callable[[], None], action: str = "download") -> None:
        self.failures = 0
        self._doing = f"{action} {name}"
        self._attempts = attempts
        self._while_waiting = while_waiting

    def pause(self, failure: Transient) -> None:
        self.failures += 1
        if failure.retry_after > _LONGEST_PAUSE_SECONDS:
            raise TokenmillError(
                f"Cannot {self._doing}: the server asks to wait {failure.retry_after / 60:.0f} minutes. "
                "Run again then: finished parts are kept."
            ) from None
        if self.failures >= self._attempts:
            raise TokenmillError(
                f"Cannot {self._doing} after {self.failures} attempts: {str(failure).rstrip('.')}. "
                "Check the address and the connection, and run again: finished parts are kept."
            ) from None
        backoff = FIRST_PAUSE_SECONDS * 2 ** (self.failures - 1) * random.uniform(0.75, 1.25)
        deadline = time.monotonic() + max(backoff, failure.retry_after)
        while (left := deadline - time.monotonic()) > 0:
            self._while_waiting()
            time.sleep(min(left, _PAUSE_SLICE_SECONDS))


def raise_if_transient(response: "httpx2.Response") -> None:
    if response.status_code in _TRANSIENT_STATUSES:
        raise Transient(f"the server answered {status_of(response)}", _retry_after(response.headers))


def status_of(response: "httpx2.Response") -> str:
    import httpx2

    return f"{response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip()


def _retry_after(headers: Mapping[str, str]) -> float:
    from email.utils import parsedate_to_datetime

    value = headers.get("retry-after", "").strip()
    if value.isdigit():
        return int(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    reset = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))  # how the Hub says it
    return int(reset[1]) if reset else 0


def retried(
    name: str,
    request: Callable[[], T],
    while_waiting: Callable[[], None] = lambda: None,
    *,
    attempts: int = LOOKUP_ATTEMPTS,
    action: str = "download",
) -> T:
    retries = Retries(name, attempts, while_waiting, action)
    while True:
        try:
            return request()
        except Transient as failure:
            retries.pause(failure)


def read_range(file: RemoteFile, start: int, end: int | None, while_waiting: Callable[[], None]) -> Iterator[bytes]:
    """Exactly the bytes from `start` to `end`, however often the connection breaks."""
    retries = Retries(file.name, TRANSFER_ATTEMPTS, while_waiting)
    position = start
    while end is None or position < end:
        try:
            for block in file.reader.read(position, end):
                position += len(block)
                if end is not None and position > end:
                    raise changed(file.name)
                if block:
                    retries.failures = 0
                yield block
            if end is None:
                return
            if position < end:
                raise Transient(f"the server stopped after {position:,} of {file.size or end:,} bytes")
        except Transient as failure:
            if position > start and file.version is None:  # nothing would show that the rest belongs to the same file
                raise
            retries.pause(failure)


def read_whole(file: RemoteFile) -> bytes:
    """A small file, such as a folder's index."""
    return retried(file.name, lambda: b"".join(read_range(file, 0, file.size, lambda: None)))
