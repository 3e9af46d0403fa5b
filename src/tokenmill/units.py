"""Sizes as people type and read them."""

import re

KB, MB, GB, TB = 10**3, 10**6, 10**9, 10**12
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(size: str | int) -> int:
    """`4GB` and `4g` are 4 * 10**9 bytes; `4GiB` is 4 * 2**30."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or len(match[1].partition(".")[0]) > 18:
        raise ValueError(f'"{size}" is not a size. Write it like 500MB or 4GB.')
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** _POWERS[unit or ""])


def parse_vocab_size(size: str | int) -> int:
    """`32k` is 32,768, as in the names of vocabularies."""
    match = re.fullmatch(r"(\d[\d_]*)(k?)", str(size).strip().lower())
    if not match:
        raise ValueError(f'"{size}" is not a vocabulary size. Write it like 32000 or 32k.')
    return int(match[1]) * (1024 if match[2] else 1)


def format_bytes(size: float) -> str:
    for unit, name in ((TB, "TB"), (GB, "GB"), (MB, "MB"), (KB, "kB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"
