"""Figures and users' text as people read them, the same in the terminal, in Markdown and in HTML."""

import re

from tokenmill.units import format_bytes

# Control characters drive terminals, direction overrides reorder what follows, and a lone surrogate cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` on one line, with each character that would act rather than show written as its escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, most: int) -> str:
    """Cut from the middle, since both ends of a path tell something."""
    if len(text) <= most:
        return text
    head = (most - 1) // 2
    return f"{text[:head]}…{text[len(text) - (most - 1 - head) :]}"


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.2f} s" if seconds < 9.995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def format_share(share: float, digits: int = 0) -> str:
    """Never rounds something to nothing, or nearly all to all."""
    least = 10 ** -(digits + 2)
    if 0 < share < least:
        return f"<{least:.{digits}%}"
    if 1 - least < share < 1:
        return f">{1 - least:.{digits}%}"
    return f"{share:.{0 if share in (0, 1) else digits}%}"


def format_rate(bytes_per_second: float) -> str:
    return f"{format_bytes(bytes_per_second)}/s"


def format_count(number: int) -> str:
    for unit, name in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if number >= unit:
            return f"{number / unit:.1f} {name}"
    return f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def install_extra(extra: str) -> str:
    """tokenmill is in no registry, so its name there could fetch someone else's package."""
    return (
        f"Install it with `pip install '.[{extra}]'` in tokenmill's folder, "
        f"or from its repository's URL with `pip install 'tokenmill[{extra}] @ git+URL'`."
    )
