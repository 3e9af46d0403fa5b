"""Where quoted fields lie in CSV, found for a whole block at once.

Only runs of quotes matter. An even run changes nothing. An odd run at the start of a field opens or closes a
quoted field. An odd run anywhere else closes one or is plain text, so after it we are outside, whatever came
before. That lets a file be cut at a true row boundary without reading it from its start.
"""

from dataclasses import dataclass

import numpy as np

from tokenmill.formats.lines import CR, LF, last_line_end, line_ends

QUOTE, SPACE = b'" '
NO_DELIMITER = "\x1f"  # for files of one column, in which a comma is text
_MOST_LINES_BACK = 1000  # with quotes in each. In a longer field, `Quotes` is faster.


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


def last_regular_row_end(data: bytes, delimiter: str) -> int | None:
    """A short cut for CSV as programs write it, where quotes open and close fields by turns. None for any other."""
    codes = np.frombuffer(data, np.uint8, last_line_end(data))
    quotes = np.flatnonzero(codes == QUOTE)
    may_touch = np.zeros(256, bool)
    may_touch[[QUOTE, LF, CR, ord(delimiter)]] = True
    # Before a quote at the very start, this looks at the last byte, which ends a line.
    if not (may_touch[codes[quotes[::2] - 1]].all() and may_touch[codes[quotes[1::2] + 1]].all()):
        return None
    end = len(codes)
    for _ in range(_MOST_LINES_BACK):
        if (before := int(quotes.searchsorted(end))) % 2 == 0:
            return end
        opening = int(quotes[before - 1])
        end = data.rfind(b"\n", 0, opening) + 1
        end = max(end, data.rfind(b"\r", end, opening) + 1)
    return None


class Quotes:
    """The quotes of some bytes that start at the start of a line, outside of quotes."""

    def __init__(self, data: bytes, syntax: Syntax) -> None:
        self._data, self._syntax = data, syntax
        self._codes = codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == QUOTE) if syntax.quoted and b'"' in data else np.zeros(0, np.int64)
        self._starts = starts = quotes[np.diff(quotes, prepend=-2) != 1]
        ends = quotes[np.diff(quotes, append=-2) != 1] + 1
        opens = (starts == 0) | self._separates(codes[starts - 1])
        if syntax.padded:
            opens |= (starts > 1) & (codes[starts - 1] == SPACE) & (codes[starts - 2] == ord(syntax.delimiter))
        odd = (ends - starts) % 2 == 1
        toggles = np.cumsum(odd & opens)
        since_reset = toggles - np.maximum.accumulate(np.where(odd & ~opens, toggles, 0))
        self._inside = np.concatenate(([False], since_reset % 2 == 1))  # before each run, and after the last
        was_inside = self._inside[:-1]
        closes = np.where(was_inside, odd, opens & ~odd)
        ends_field = (ends == len(codes)) | self._separates(codes[np.minimum(ends, len(codes) - 1)])
        self.strays = starts[closes & ~ends_field]  # closing quotes with text after them
        self.has_bare = bool(np.any(~was_inside & ~opens))
        self.has_reset = bool(np.any(odd & ~opens))  # then `left_open` holds even if the bytes start inside quotes
        self.left_open = bool(self._inside[-1])

    def outside(self, positions: np.ndarray) -> np.ndarray:
        return positions[~self._inside[np.searchsorted(self._starts, positions)]]

    def row_ends(self) -> np.ndarray:
        return self.outside(line_ends(self._data))

    def delimiters(self) -> np.ndarray:
        return self.outside(np.flatnonzero(self._codes == ord(self._syntax.delimiter)))

    def without_padding(self) -> bytes:
        after = self.delimiters() + 1
        after = after[after < len(self._codes)]
        return np.delete(self._codes, after[self._codes[after] == SPACE]).tobytes()

    def _separates(self, codes: np.ndarray) -> np.ndarray:
        return (codes == ord(self._syntax.delimiter)) | (codes == LF) | (codes == CR)
