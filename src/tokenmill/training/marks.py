"""Noticing a split pattern that cuts combining marks, such as Indic vowel signs, off their letters."""

import unicodedata
from bisect import bisect_left
from functools import cache, partial
from itertools import groupby

from tokenmill.counting.table import WordTable

# The blocks of scripts that write with marks. Variation selectors, which follow emoji, are left out.
_SEARCHED = (range(0x300, 0x2000), range(0x3000, 0x3100), range(0xA600, 0xAC00), range(0x11000, 0x12000))


def share_of_cut_marks(table: WordTable) -> float:
    """The share of the text's words that begin with a combining mark."""
    find = partial(bisect_left, range(len(table.counts)), key=partial(_beginning, table))
    cut = sum(table.counts[find(first) : find(beyond)].sum(dtype=float) for first, beyond in _mark_ranges())
    return float(cut / table.counts.sum(dtype=float)) if cut else 0.0


def _beginning(table: WordTable, index: int) -> bytes:
    return table.data[table.offsets[index] : table.offsets[index + 1]][:4].tobytes()


@cache
def _mark_ranges() -> list[tuple[bytes, bytes]]:
    """In UTF-8, which sorts like the code points: the first mark of each run, and the character after its last."""
    runs = (
        list(run)
        for codes in _SEARCHED
        for is_mark, run in groupby(codes, lambda code: unicodedata.category(chr(code)) in ("Mn", "Mc"))
        if is_mark
    )
    return [(chr(run[0]).encode(), chr(run[-1] + 1).encode()) for run in runs]
