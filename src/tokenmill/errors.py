"""The error and the warning that tokenmill addresses to its user."""

from collections.abc import Iterable

from tokenmill.wording import printable


class TokenmillError(Exception):
    """A mistake that the user can mend. The message says what, where and what to do."""

    def __init__(self, message: str = "") -> None:
        # A file's name may hold a terminal escape, and Python prints an uncaught error as it is.
        super().__init__("\n".join(map(printable, message.split("\n"))))


class TokenmillWarning(UserWarning):
    """The run goes on, but its result may not be what the user expects."""


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known name of which `word` is a typing mistake. A name that only shares a part with it is no help."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, list(known), n=1, cutoff=0.8)), None)
