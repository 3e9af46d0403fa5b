"""The error and the warning that tokenmill addresses to its user."""

from collections.abc import Iterable


class TokenmillError(Exception):
    """A mistake that the user can mend. The message says what, where and what to do."""


class TokenmillWarning(UserWarning):
    """The run goes on, but its result may not be what the user expects."""


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known name of which `word` is a typing mistake. A name that only shares a part with it is no help."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, list(known), n=1, cutoff=0.8)), None)
