"""Settling a CSV file's delimiter, header and quoting, once for the whole file."""

import codecs
import csv
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tokenmill.corpus.formats.arrow_strings import is_utf8
from tokenmill.corpus.formats.column_names import fold, wanted_names
from tokenmill.corpus.formats.encodings import NOT_UTF8
from tokenmill.corpus.formats.inputs import Input, explain_damage
from tokenmill.corpus.formats.lines import CR, LF, blocks, count_lines, last_line_end, line_ends, whole
from tokenmill.errors import TokenmillError
from tokenmill.units import MB, format_bytes

# Where quoted fields lie in CSV, found for a whole block at once.
# Only runs of quotes matter. An even run changes nothing. An odd run at the start of a field opens or closes a quoted
# field. An odd run anywhere else closes one or is plain text, so after it we are outside, whatever came before. That
# lets a file be cut at a true row boundary without reading it from its start.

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


_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_SAMPLE_BYTES = 120_000  # under the csv module's limit for one field
_SAMPLE_ROWS = 60
_MAX_HEADER_BYTES = 8 * MB
_WIDE_FIELDS = 200  # a line that has so many fields where the sample ends may be the header
_FIRST_LINES = 12  # hold the titles, the header and a few rows
_PLAIN_HEADER = re.compile(rb"([\w.,-]+)\r?\n")
_LONG_FIELD = re.compile(r'([^",;|\t]{1000})[^",;|\t]+')

Row = list[str]


@dataclass(frozen=True)
class CsvDialect:
    syntax: Syntax
    names: tuple[str, ...]
    data_start: int  # the offset after the header, not counting a byte-order mark
    header_line: int  # 0 if the settings name the columns
    has_title: bool


def settle(input: Input) -> tuple[CsvDialect, list[Row]] | None:
    """The dialect, and the first rows if the header does not name the text. None for a file with nothing in it."""
    head = _head(input)
    if dialect := _usual_dialect(input, head):
        return dialect, []
    ends, tables = {}, {}
    for delimiter in _delimiters(input):
        ends[delimiter] = [0, *Quotes(head, Syntax(delimiter)).row_ends()[:_SAMPLE_ROWS].tolist()]
        tables[delimiter] = [_cells(head[start:end], delimiter) for start, end in pairwise(ends[delimiter])]
    if input.settings.column_names:
        return _without_header(input, head, tables)
    if not (found := _named_header(tables, wanted_names(input.settings)) or _likely_header(tables)):
        return None
    delimiter, position = found
    rows, (start, end) = tables[delimiter], ends[delimiter][position : position + 2]
    if end >= _MAX_HEADER_BYTES:
        raise TokenmillError(
            f"The header of {input.name} is over {format_bytes(_MAX_HEADER_BYTES)}, the limit. Save fewer columns."
        )
    header, line = head[start:end], count_lines(head[:start]) + 1
    if not is_utf8(header):
        raise TokenmillError(f"{input.name}, line {line}: {NOT_UTF8}.")
    padded = header.count(f"{delimiter} ".encode()) >= len(rows[position]) - 1 > 0
    syntax = Syntax(delimiter if len(rows[position]) > 1 else NO_DELIMITER, padded=padded)
    if delimiter == "\t":
        syntax = replace(syntax, quoted=_really_quotes(input, syntax, len(rows[position])))
    has_title = any(_filled(row) and not row[0].startswith("sep=") for row in rows[:position])
    names = tuple(cell.strip() for cell in rows[position])
    return CsvDialect(syntax, names, end, line, has_title), rows[position + 1 :]


def _delimiters(input: Input) -> str:
    return input.settings.delimiter or _DELIMITERS[input.kind]


def _without_header(input: Input, head: bytes, tables: dict[str, list[Row]]) -> tuple[CsvDialect, list[Row]] | None:
    """The delimiter is the one that gives the most rows as many fields as there are names."""
    names = tuple(input.settings.column_names)
    delimiter = max(tables, key=lambda delimiter: sum(len(row) == len(names) for row in tables[delimiter]))
    if not head.strip():
        return None
    if [*map(fold, tables[delimiter][0])] == [*map(fold, names)]:
        raise TokenmillError(f"{input.name} has a header, which would become a row. Leave --column-names out.")
    syntax = Syntax(delimiter if len(names) > 1 else NO_DELIMITER)
    if delimiter == "\t":
        syntax = replace(syntax, quoted=_really_quotes(input, syntax, len(names)))
    return CsvDialect(syntax, names, 0, 0, False), tables[delimiter]


def _usual_dialect(input: Input, head: bytes) -> CsvDialect | None:
    """A short cut for most files: the first line is plain names between commas, and one is the text's."""
    if input.settings.delimiter or input.settings.column_names or not (header := _PLAIN_HEADER.match(head)):
        return None
    names = tuple(header[1].decode().split(","))
    if wanted_names(input.settings).isdisjoint(map(fold, names)):
        return None
    return CsvDialect(Syntax("," if len(names) > 1 else NO_DELIMITER), names, header.end(), 1, False)


def _head(input: Input) -> bytes:
    """The first bytes. In a very wide table, as many as hold the first lines."""
    head = _first_bytes(input, _SAMPLE_BYTES)
    if len(head) < _SAMPLE_BYTES:
        return head
    head = head.rstrip(bytes(range(0x80, 0x100)))  # no half of a character is left
    if count_lines(head) >= _FIRST_LINES:
        return head
    if max(head.count(delimiter.encode()) for delimiter in _delimiters(input)) < _WIDE_FIELDS:
        return head
    longer = _first_bytes(input, _MAX_HEADER_BYTES)
    return longer[: line_ends(longer)[:_FIRST_LINES][-1]]


def _first_bytes(input: Input, size: int) -> bytes:
    with explain_damage(input.name), input.open() as file:
        head = b""
        while len(head) < size + len(codecs.BOM_UTF8) and (more := file.read(size)):
            head += more
    return head.removeprefix(codecs.BOM_UTF8)[:size]


def _cells(row: bytes, delimiter: str) -> Row:
    text = row.decode(errors="replace")
    text = _LONG_FIELD.sub(r"\1", text) if len(text) > _SAMPLE_BYTES else text
    try:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [text]


def _filled(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def _named_header(tables: dict[str, list[Row]], wanted: frozenset[str]) -> tuple[str, int] | None:
    """The first row that names the text column and has nothing but titles above it."""
    found = []
    for order, (delimiter, rows) in enumerate(tables.items()):
        for position, row in enumerate(rows):
            if wanted.intersection(map(fold, row)) and _tops_a_table(rows, position):
                found.append((position, -len(row), order, delimiter))
    return (min(found)[3], min(found)[0]) if found else None


def _tops_a_table(rows: list[Row], position: int) -> bool:
    above = [row for row in rows[:position] if _filled(row)]
    width = len(rows[position])
    set_apart = position > 0 and not _filled(rows[position - 1]) and all(map(_filled, rows[position : position + 2]))
    if not above or (set_apart and position < 10):
        return True
    return all(row[0].startswith(("#", "sep=")) or (width > 1 and _is_title(row, width)) for row in above)


def _is_title(row: Row, width: int) -> bool:
    return len(row) < width or not _filled(row[1:])


def _likely_header(tables: dict[str, list[Row]]) -> tuple[str, int] | None:
    """The top row of the most regular table that any delimiter gives; failing that, the first row."""
    regular, irregular = [], []
    for order, (delimiter, rows) in enumerate(tables.items()):
        filled = [(position, row) for position, row in enumerate(rows) if _filled(row)]
        if not filled:
            return None
        irregular.append((len(filled[0][1]) == 1, order, delimiter, filled[0][0]))
        width, count = Counter(len(row) for _, row in reversed(filled)).most_common(1)[0]
        top = next((position for position, row in filled if not _is_title(row, width)), None)
        below = sum(1 for position, _ in filled if top is not None and position >= top)
        below -= count > 2 and len(filled[-1][1]) != width  # a footer, which reading will report
        if top is not None and len(rows[top]) == width and count >= 0.9 * below and below >= len(filled) / 2:
            regular.append((-count, order, delimiter, top))
    return min(regular or irregular)[2:]


def _really_quotes(input: Input, syntax: Syntax, width: int) -> bool:
    """Most TSV has no quoting. Judged by the first block that has a quote, wherever in the file that is."""
    block = next((block for block in blocks(whole(input)) if b'"' in block), b"")
    quotes = Quotes(block, syntax)
    if not block or len(quotes.strays) or quotes.has_bare:
        return False
    ends = line_ends(block)
    if len(quotes.row_ends()) == len(ends):
        return True
    # Some quotes span lines. They are text if each line is a whole row as it stands.
    tabs = np.diff(np.searchsorted(Quotes(block, replace(syntax, quoted=False)).delimiters(), ends), prepend=0)
    is_blank = np.diff(ends, prepend=0) <= 2
    if width > 1:
        return not np.all((tabs == width - 1) | (is_blank & (tabs == 0)))
    return not quotes.left_open or len(quotes.row_ends()) > len(ends) * 0.9 > 100
