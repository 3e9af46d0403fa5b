"""CSV and TSV as inputs. Every field is read as text; `NA` and `007` stay what they are."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tokenmill.errors import TokenmillError
from tokenmill.formats.columns import ColumnChoice, choose, fold
from tokenmill.formats.csv_dialect import Dialect, Row, settle
from tokenmill.formats.csv_quotes import NO_DELIMITER, Quotes, Syntax, last_regular_row_end
from tokenmill.formats.decoding import NOT_UTF8, mend_encoding
from tokenmill.formats.inputs import Chunk, Input, Layout, explain_damage, join_tables
from tokenmill.formats.lines import blocks, count_lines, last_line_end, line_ends, next_line, whole
from tokenmill.formats.schemas import widest
from tokenmill.formats.strings import cut_at, invalid_rows, is_utf8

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


def layout_of(input: Input) -> Layout | None:
    if not (settled := settle(input)):
        return None
    dialect, sample = settled
    # For finding the text, all that counts is which columns hold words.
    kinds = [pa.string() if _has_words(sample, column) else pa.null() for column in range(len(dialect.names))]
    if len(kinds) == 1 or not sample:
        kinds = [pa.string()] * len(kinds)
    choice = choose(pa.schema(zip(dialect.names, kinds, strict=True)), input.settings, input.name)
    _check_header(input, dialect, choice)
    return Layout(pa.schema(dict.fromkeys(choice.columns, pa.string())), choice, dialect)


def chunks(input: Input, layout: Layout) -> Iterator[Chunk]:
    dialect = layout.dialect
    if dialect.has_title:
        input.note("has a title above its header. The title was passed over.")
    # Equal for small files whose headers differ in other columns, so that those are written together.
    shared = replace(layout, dialect=None)
    for rows in _tables(input, layout):
        typed = pa.table({field.name: _as_type(rows[field.name], field.type) for field in layout.schema})
        yield Chunk(input, shared, join_tables, typed, typed.nbytes)


def survey(input: Input, layout: Layout) -> pa.Schema:
    """The types of the columns that are kept or tested, from all the input's rows."""
    names = [name for name in layout.choice.typed if (name,) not in layout.choice.texts]
    return widest(pa.schema({name: _type_of(rows[name]) for name in names}) for rows in _tables(input, layout))


def with_types(input: Input, layout: Layout, surveyed: pa.Schema) -> Layout:
    return replace(layout, schema=pa.schema({field.name: field.type for field in (*layout.schema, *surveyed)}))


def next_row(input: Input, layout: Layout, previous: int, offset: int) -> int:
    """The start of the first row after `offset`. `previous` is the start of an earlier one."""
    syntax, first_row = layout.dialect.syntax, layout.dialect.data_start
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


def _tables(input: Input, layout: Layout) -> Iterator[pa.Table]:
    dialect = layout.dialect
    rows = _Rows(dialect.syntax)
    header_left = 0 if input.start else dialect.data_start
    for block in blocks(input, rows.boundary, _ADVICE):
        is_sound, rows.sound = rows.sound, False  # the file's last block may never have passed `boundary`
        header, block = block[:header_left], block[header_left:]
        header_left -= len(header)
        if not is_utf8(block):
            block = mend_encoding(input, block)
            is_sound &= is_utf8(block)
        table = _parse(block, layout) if is_sound else None
        if table is None:
            table = _parse(_well_formed(input, block, dialect, input.lines + count_lines(header)), layout)
        if table is None:
            raise TokenmillError(f"Cannot read {input.name} from line {input.lines + 1} on. Save it again as CSV.")
        yield table


def _parse(block: bytes, layout: Layout) -> pa.Table | None:
    """None if a row has the wrong number of fields."""
    syntax, names = layout.dialect.syntax, layout.dialect.names
    if not block:
        return pa.schema(dict.fromkeys(layout.schema.names, pa.string())).empty_table()
    block = Quotes(block, syntax).without_padding() if syntax.padded else block
    shielded = block.startswith(codecs.BOM_UTF8)  # from Arrow, which would take it for the mark of a file
    positions = [str(names.index(name)) for name in layout.schema.names]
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
        ).rename_columns(layout.schema.names)
    except pa.ArrowInvalid:
        return None


def _well_formed(input: Input, block: bytes, dialect: Dialect, lines_before: int) -> bytes:
    """Report the block's malformed rows, and give the others."""
    quotes = Quotes(block, dialect.syntax)
    offsets = np.unique(np.concatenate(([0], quotes.row_ends(), [len(block)])))
    widths = np.diff(np.searchsorted(quotes.delimiters(), offsets)) + 1
    misfits: list[int] = np.flatnonzero(widths != len(dialect.names)).tolist()
    problems = {row: _width_problem(int(widths[row]), dialect) for row in misfits}
    problems |= dict.fromkeys((np.searchsorted(offsets, quotes.strays, "right") - 1).tolist(), _STRAY)
    problems |= {len(widths) - 1: _UNCLOSED} if quotes.left_open else {}
    problems |= dict.fromkeys(invalid_rows(cut_at(block, offsets)), NOT_UTF8)
    lines = lines_before + 1 + np.searchsorted(line_ends(block), offsets, "right")
    good, position = [], 0
    for row, problem in sorted(problems.items()):
        good.append(block[position : offsets[row]])
        position = offsets[row + 1]
        if (content := block[offsets[row] : position]).strip():
            input.malformed(int(lines[row]), problem, content)
    return b"".join([*good, block[position:]])


def _width_problem(width: int, dialect: Dialect) -> str:
    if dialect.syntax.delimiter == NO_DELIMITER:
        return "it holds the control character U+001F outside of quotes"
    hint = f" (a field that holds {dialect.syntax.delimiter!r} needs quotes)" if width > len(dialect.names) else ""
    return f"it has {width} field{'s' * (width != 1)} and the header has {len(dialect.names)}{hint}"


def _has_words(sample: list[Row], column: int) -> bool:
    return any(column < len(row) and not _NOT_WORDS.fullmatch(row[column]) for row in sample)


def _check_header(input: Input, dialect: Dialect, choice: ColumnChoice) -> None:
    """A file without a header would lose its first row."""
    name = str(choice.texts[0][0])
    is_data = len(name.split()) > 3 or name.endswith((".", "!")) or any(cell.isdigit() for cell in dialect.names)
    if is_data and not input.settings.column and fold(name) != "text":
        raise TokenmillError(
            f"{input.name} seems to have no header: line {dialect.header_line} looks like a row. Add a line that "
            f"names the columns, or pass --format text. If that line is the header, pass --column {name[:60]!r}."
        )


def _type_of(values: pa.ChunkedArray) -> pa.DataType:
    for kind, pattern in _TYPES.items():
        if pc.all(pc.match_substring_regex(values, f"^({pattern})?$"), min_count=0).as_py():
            return kind
    return pa.string()


def _as_type(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if kind == pa.string():
        return values
    return pa.nulls(len(values)) if kind == pa.null() else pc.if_else(pc.equal(values, ""), None, values).cast(kind)
