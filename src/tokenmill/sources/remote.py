"""A file that lies elsewhere, and how to read it patiently: with retries, from where the last attempt stopped."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from tokenmill.errors import TokenmillError

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
_LOOKUP_ATTEMPTS = 4  # the address may be mistyped, so say so soon
_TRANSFER_ATTEMPTS = 8  # in a row, without a new byte: about a minute
_LONGEST_PAUSE_SECONDS = 900
_PAUSE_SLICE_SECONDS = 0.2


class Transient(Exception):
    """A failure that may pass. Its message holds no secret."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Changed(TokenmillError):
    """What was fetched so far belongs to another version of the file."""


def changed(name: str) -> Changed:
    return Changed(f"{name} changed while it was being downloaded. Run again.")


class Reader(Protocol):
    """It may hold secrets, so its repr shows nothing. It must pickle."""

    def read(self, start: int, end: int | None) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, or to the end of the file."""

    def confirm_version(self) -> None:
        """Raise `Changed` if the file is no longer the one that was listed."""


@dataclass(frozen=True)
class RemoteFile:
    name: str  # for people
    file_name: str  # for the local copy; its suffixes say the format
    size: int | None
    version: str | None  # a key that changes with the content; None if the server gives nothing to go by
    reader: Reader = field(repr=False)
    has_ranges: bool = True
    hub_commit: tuple[str, str] | None = None  # the id of its Hub data set, and the commit that was read


class Retries:
    """Exponential backoff with jitter, never shorter than the server asked for."""

    def __init__(self, name: str, attempts: int, while_waiting: Callable[[], None]) -> None:
        self.failures = 0
        self._name = name
        self._attempts = attempts
        self._while_waiting = while_waiting

    def pause(self, failure: Transient) -> None:
        self.failures += 1
        if failure.retry_after > _LONGEST_PAUSE_SECONDS:
            raise TokenmillError(
                f"Cannot download {self._name}: the server asks to wait {failure.retry_after / 60:.0f} minutes. "
                "Run again then: finished parts are kept."
            ) from None
        if self.failures >= self._attempts:
            raise TokenmillError(
                f"Cannot download {self._name} after {self.failures} attempts: {str(failure).rstrip('.')}. "
                "Check the address and the connection, and run again: finished parts are kept."
            ) from None
        backoff = FIRST_PAUSE_SECONDS * 2 ** (self.failures - 1) * random.uniform(0.75, 1.25)
        deadline = time.monotonic() + max(backoff, failure.retry_after)
        while (left := deadline - time.monotonic()) > 0:
            self._while_waiting()
            time.sleep(min(left, _PAUSE_SLICE_SECONDS))


def retried(name: str, look_up: Callable[[], T], while_waiting: Callable[[], None] = lambda: None) -> T:
    retries = Retries(name, _LOOKUP_ATTEMPTS, while_waiting)
    while True:
        try:
            return look_up()
        except Transient as failure:
            retries.pause(failure)


def read_range(file: RemoteFile, start: int, end: int | None, while_waiting: Callable[[], None]) -> Iterator[bytes]:
    """Exactly the bytes from `start` to `end`, however often the connection breaks."""
    retries = Retries(file.name, _TRANSFER_ATTEMPTS, while_waiting)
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
