"""The error and the warning that tokenmill addresses to its user."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tokenmill.wording import printable


class TokenmillError(Exception):
    """A mistake that the user can mend. The message says what, where and what to do."""

    def __init__(self, message: str = "") -> None:
        # A file's name may hold a terminal escape, and Python prints an uncaught error as it is.
        super().__init__("\n".join(map(printable, message.split("\n"))))


class TokenmillWarning(UserWarning):
    """The run goes on, but its result may not be what the user expects."""


_held: ContextVar[list[str] | None] = ContextVar("held warnings", default=None)


def warn(message: str, stacklevel: int = 1) -> None:
    """For code that a job may call, but that has no run at hand. The job's run takes the warning over, and so puts it
    on the terminal, in the report and in Prefect's log. Outside a job it is a `TokenmillWarning`."""
    if (held := _held.get()) is None:
        warnings.warn(message, TokenmillWarning, stacklevel=stacklevel + 1)
    else:
        held.append(message)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Around a job, from its settings on. What no run has taken, as after a refusal, is issued at the end."""
    if (outer := _held.get()) is not None:
        yield outer
        return
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
        for message in dict.fromkeys(held):
            warnings.warn(message, TokenmillWarning, stacklevel=3)


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known name of which `word` is a typing mistake. A name that only shares a part with it is no help."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, list(known), n=1, cutoff=0.8)), None)
