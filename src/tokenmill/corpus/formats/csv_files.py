"""CSV and TSV as inputs. Every field is read as text; `NA` and `007` stay what they are."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats.arrays import parse_table
from tokenmill.corpus.formats.arrow_strings import cut_at, invalid_rows, is_utf8
from tokenmill.corpus.formats.column_choice import WORDLESS, FileColumns, FileLayout, Survey
from tokenmill.corpus.formats.column_names import own_names
from tokenmill.corpus.formats.csv_dialect import (
    NO_DELIMITER,
    CsvDialect,
    Quotes,
    Row,
    Syntax,
    last_regular_row_end,
    settle,
)
from tokenmill.corpus.formats.encodings import NOT_UTF8
from tokenmill.corpus.formats.inputs import Chunk, Input, Parsed, Unread, explain_damage
from tokenmill.corpus.formats.lines import blocks, count_lines, last_line_end, line_ends, next_line, whole
from tokenmill.corpus.formats.schemas import Leaf
from tokenmill.corpus.formats.text_column import with_words
from tokenmill.errors import TokenmillError

_WINDOW_BYTES = 1 << 18
_WHOLE_NUMBER = r"-?(0|[1-9][0-9]{0,17})"
_TYPES = {
    pa.null(): "",
    pa.int64(): _WHOLE_NUMBER,
    pa.float64(): _WHOLE_NUMBER + r"(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?",
    pa.bool_(): "true|True|TRUE|false|False|FALSE",
}
_NOT_WORDS = re.compile(r"[-+\d\s.,:/%]*(e[-+]?\d+)?|true|false|#?n/?a|nan|null|-?inf(inity)?", re.IGNORECASE)
_STRAY = 'a quoted field goes on after its closing quote (write a quote inside one as "")'
_UNCLOSED = "a quote opens a field and never closes"
_ADVICE = "Check it for a quote that never closes."


def columns_of(input: Input, survey: Survey | None = None) -> FileColumns | None:
    """Without `survey`, a column is a string if its first rows hold words, and null if not."""
    if not (settled := settle(input)):
        return None
    dialect, sample = settled
    names = dialect.names
    leaves: dict[Leaf, None]
    if survey is None:
        worded = [len(names) == 1 or not sample or _has_words(sample, column) for column in range(len(names))]
        leaves = {
            ((name,), pa.string() if words else pa.null()): None for name, words in zip(names, worded, strict=True)
        }
        columns = FileColumns(leaves, complete=False, header_line=dialect.header_line)
        return with_words(columns, input.settings, lambda: [dict(zip(names, row, strict=False)) for row in sample])
    unseen = [name for column, name in enumerate(names) if survey.all_columns and sample and _is_empty(sample, column)]
    wanted = [name for name in names if survey.needs_type(name)] + unseen
    wanted = list(dict.fromkeys(wanted))
    kinds = dict.fromkeys(wanted, pa.null())
    leaves = {}
    for rows, _ in _tables(input, dialect, wanted) if wanted else ():
        kinds = {name: narrowest_type(rows[name]) for name, kind in kinds.items() if kind != pa.string()}
        leaves |= {((name,), kind): None for name, kind in kinds.items()}
        if not kinds:  # nothing is wider than text
            break
    return FileColumns(leaves)


def dialect_of(input: Input) -> CsvDialect | None:
    return settled[0] if (settled := settle(input)) else None


def chunks(input: Input, layout: FileLayout) -> Iterator[Chunk]:
    if not (dialect := input.dialect or dialect_of(input)):
        return
    if dialect.has_title:
        input.note("has a title above its header. The title was passed over.")
    own = own_names(dialect.names, layout.choice.columns, input.name)
    for rows, malformed in _tables(input, dialect, list(dict.fromkeys(own.values())) or [dialect.names[0]]):
        missing = pa.nulls(len(rows), pa.string())
        table = pa.table({name: rows[own[name]] if name in own else missing for name in layout.choice.columns})
        size = table.nbytes + sum(len(row.content) for row in malformed)
        yield Chunk(input, _join, table, size, len(rows), malformed)


def _join(chunks: Sequence[Chunk], layout: FileLayout) -> Parsed:
    rows = pa.concat_tables([chunk.content for chunk in chunks])
    return parse_table(rows, layout, chunks[0].input.name, cells=True)


def next_row(input: Input, previous: int, offset: int) -> int:
    """The start of the first row after `offset`. `previous` is the start of an earlier one."""
    syntax, first_row = input.dialect.syntax, input.dialect.data_start
    first_row += len(codecs.BOM_UTF8) if input.head.startswith(codecs.BOM_UTF8) else 0
    position = next_line(input, max(offset, first_row))
    if not syntax.quoted or not _is_inside(input, syntax, max(previous, first_row), position):
        return position
    for block in blocks(replace(whole(input), start=position), size=_WINDOW_BYTES):
        if len(ends := Quotes(b'"\n' + block, syntax).row_ends()):
            return position + int(ends[0]) - 2
        position += len(block)
    return position


def _is_inside(input: Input, syntax: Syntax, row_start: int, line_start: int) -> bool:
    """Whether a line starts inside quotes. Looks back only as far as it must."""
    inside, end, reach = False, line_start, _WINDOW_BYTES
    while end > row_start:
        start = next_line(input, end - reach) if end - reach > row_start else row_start
        if start >= end:
            reach *= 2
            continue
        with explain_damage(input.name), input.open() as file:
            file.seek(start)
            window = file.read(end - start)
        if b'"' in window:
            quotes = Quotes(window, syntax)
            inside ^= quotes.left_open
            if quotes.has_reset:
                break
        end = start
    return inside


class _Rows:
    """Finds the end of a block's last row, and remembers whether the quotes before it were sound."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self.sound = False

    def boundary(self, data: bytes) -> int:
        end = last_line_end(data)
        self.sound = True
        if self._syntax.quoted and b'"' in data:
            if (regular := last_regular_row_end(data, self._syntax.delimiter)) is not None:
                end = regular
            else:
                quotes = Quotes(data, self._syntax)
                ends = quotes.row_ends()
                end = int(ends[ends <= end].max(initial=0))
                self.sound = not np.any(quotes.strays < end)
        self.sound &= end > 0
        return end

    def shortened(self, data: bytes) -> bytes:
        """The last quotes stay, since more may follow, and so does what may make them open a field."""
        before = data.rstrip(b'"')
        run = len(data) - len(before)
        start = b'"' if Quotes(before, self._syntax).left_open else b""
        return start + before[-2:].replace(b'"', b"x") + b'"' * (run % 2 or min(run, 2))


def _tables(input: Input, dialect: CsvDialect, columns: list[str]) -> Iterator[tuple[pa.Table, list[Unread]]]:
    """For each block, the sound rows with all cells as text, and the malformed rows."""
    rows = _Rows(dialect.syntax)
    header_left = 0 if input.start else dialect.data_start
    for block in blocks(input, rows.boundary, _ADVICE, shorten=rows.shortened):
        is_sound, rows.sound = rows.sound, False  # the file's last block may never have passed `boundary`
        header, block = block[:header_left], block[header_left:]
        header_left -= len(header)
        table = _parse(block, dialect, columns) if is_sound and is_utf8(block) else None
        malformed: list[Unread] = []
        if table is None:
            block, malformed = _sort_out(block, dialect, input.lines + count_lines(header))
            table = _parse(block, dialect, columns)
        if table is None:
            raise TokenmillError(f"Cannot read {input.name} from line {input.lines + 1} on. Save it again as CSV.")
        yield table, malformed


def _parse(block: bytes, dialect: CsvDialect, columns: list[str]) -> pa.Table | None:
    """None if a row has the wrong number of fields."""
    syntax, names = dialect.syntax, dialect.names
    if not block:
        return pa.schema(dict.fromkeys(columns, pa.string())).empty_table()
    block = Quotes(block, syntax).without_padding() if syntax.padded else block
    shielded = block.startswith(codecs.BOM_UTF8)  # from Arrow, which would take it for the mark of a file
    positions = [str(names.index(name)) for name in columns]
    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(b"\n" + block if shielded else block),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(block) + 16,
                column_names=list(map(str, range(len(names)))),
                skip_rows=int(shielded),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=syntax.delimiter,
                quote_char=syntax.quoted and '"',
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(positions, pa.string()), include_columns=positions
            ),
        ).rename_columns(columns)
    except pa.ArrowInvalid:
        return None


def _sort_out(block: bytes, dialect: CsvDialect, lines_before: int) -> tuple[bytes, list[Unread]]:
    """The block's sound rows, and its malformed ones."""
    quotes = Quotes(block, dialect.syntax)
    offsets = np.unique(np.concatenate(([0], quotes.row_ends(), [len(block)])))
    widths = np.diff(np.searchsorted(quotes.delimiters(), offsets)) + 1
    misfits: list[int] = np.flatnonzero(widths != len(dialect.names)).tolist()
    problems = {row: _width_problem(int(widths[row]), dialect) for row in misfits}
    problems |= dict.fromkeys((np.searchsorted(offsets, quotes.strays, "right") - 1).tolist(), _STRAY)
    problems |= {len(widths) - 1: _UNCLOSED} if quotes.left_open else {}
    problems |= dict.fromkeys(invalid_rows(cut_at(block, offsets)), NOT_UTF8)
    lines = lines_before + 1 + np.searchsorted(line_ends(block), offsets, "right")
    good, malformed, position, blank_lines = [], [], 0, 0
    for row, problem in sorted(problems.items()):
        good.append(block[position : offsets[row]])
        position = offsets[row + 1]
        if (content := block[offsets[row] : position]).strip():
            malformed.append(Unread(row - blank_lines, int(lines[row]), problem, content))
        else:
            blank_lines += 1
    return b"".join([*good, block[position:]]), malformed


def _width_problem(width: int, dialect: CsvDialect) -> str:
    if dialect.syntax.delimiter == NO_DELIMITER:
        return "it holds the control character U+001F outside of quotes"
    hint = f" (a field that holds {dialect.syntax.delimiter!r} needs quotes)" if width > len(dialect.names) else ""
    return f"it has {width} field{'s' * (width != 1)} and the header has {len(dialect.names)}{hint}"


def _has_words(sample: list[Row], column: int) -> bool:
    return any(column < len(row) and not _NOT_WORDS.fullmatch(row[column]) for row in sample)


def _is_empty(sample: list[Row], column: int) -> bool:
    return not any(column < len(row) and row[column] for row in sample)


def narrowest_type(cells: pa.ChunkedArray | pa.Array) -> pa.DataType:
    """The type that holds all the cells as they are meant: `7` is a number, and `007` is not."""
    for kind, pattern in _TYPES.items():
        if pc.all(pc.match_substring_regex(cells, f"^({pattern})?$"), min_count=0).as_py():
            return kind
    wordless = pc.match_substring_regex(cells, f"^({_NOT_WORDS.pattern})$", ignore_case=True)
    return WORDLESS if pc.all(wordless).as_py() else pa.string()
