"""Parsing JSON rows. Arrow reads them if all have the expected shape; where one has not, Python reads each."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.json
from pydantic_core import from_json

from tokenmill.core.buffers import offsets_of
from tokenmill.core.late_imports import pc
from tokenmill.corpus.formats import json_types
from tokenmill.corpus.formats.arrays import conform, join_texts, parse_bare, texts_at, whole_array
from tokenmill.corpus.formats.arrow_strings import LEAST_KERNEL_BYTES, all_utf8, text_bytes
from tokenmill.corpus.formats.column_choice import ColumnChoice, FileLayout
from tokenmill.corpus.formats.encodings import NOT_UTF8
from tokenmill.corpus.formats.inputs import Chunk, Parsed, Unread, join_parsed
from tokenmill.corpus.formats.json_types import DECODER, WrongShape
from tokenmill.corpus.formats.json_values import without_deep_values
from tokenmill.corpus.formats.schemas import holds_json, is_list, leaves, names_in, spell, type_of

# Escapes are matched from the left, so that an escaped backslash or a whole pair is passed over.
_ESCAPE = re.compile(r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2})|.)")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LAXITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|(,\s*(?=[]}]))|(-?nan\b)|inf(?:inity)?\b', re.IGNORECASE)
_PARTS = 16  # of a batch that Arrow refuses; only the parts that it still refuses are read row by row
_PARSED_DEPTH = 200
_DEEP = "\0too deep"
_BARE = FileLayout(ColumnChoice((("text",),), guessed=True))


class BadRow(Exception):
    """Why a row is malformed."""


class TooDeep(BadRow):
    """Python cannot parse a row that is nested so deeply."""


def parse(chunks: Sequence[Chunk], layout: FileLayout) -> Parsed:
    texts = chunks[0].content.texts if len(chunks) == 1 else pa.concat_arrays([chunk.content.texts for chunk in chunks])
    if (parsed := _by_arrow(texts, layout)) is not None:
        for chunk in chunks:
            chunk.rows = len(chunk.content.texts)
        return parsed
    return join_parsed([part for chunk in chunks for part in _parse_in_parts(chunk, layout)])


def parse_strings(chunks: Sequence[Chunk], layout: FileLayout) -> Parsed:
    """For rows that were bare strings, and have been made into objects with the key "text"."""
    return parse_bare(parse(chunks, _BARE).texts, layout)


def parts_of(texts: pa.Array) -> Iterator[tuple[int, pa.Array]]:
    size = max(_PARTS, -(-len(texts) // _PARTS))
    return ((start, texts.slice(start, size)) for start in range(0, len(texts), size))


def decode(content: bytes) -> tuple[list[Any], int]:
    """The row in `content`, and how many halves of surrogate pairs were replaced in it.

    It is several rows where files were joined without a line end between them.
    """
    try:
        text = content.decode().removeprefix("\ufeff").rstrip(" \t\r\n")  # a mark is left where files were joined
    except UnicodeDecodeError:
        raise BadRow(NOT_UTF8) from None
    lone = sum(1 for escape in _ESCAPE.findall(text) if escape) if _SURROGATE.search(text) else 0
    text = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text) if lone else text
    try:
        try:
            return _values(text), lone
        except json.JSONDecodeError as error:
            problem = f"it is not valid JSON ({error.msg.removesuffix(' at').lower()} at character {error.pos + 1})"
        return _values(without_laxities(text)), lone
    except json.JSONDecodeError:
        raise BadRow(problem) from None
    except RecursionError:
        raise TooDeep(f"it is nested too deeply (the limit is {json_types.MAX_NESTING} levels)") from None
    except ValueError:
        raise BadRow("it holds a number with thousands of digits") from None


def read_exactly(texts: pa.Array, schema: pa.Schema, other_fields: str = "ignore") -> pa.Table | None:
    """The columns, if every row is an object whose values have exactly the schema's types."""
    if not all_utf8(texts) or not pc.all(pc.starts_with(texts, "{")).as_py():
        return None
    offsets = offsets_of(texts)
    content = texts.buffers()[2][int(offsets[0]) : int(offsets[-1])]
    try:
        rows = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_fields),
        )
    except pa.ArrowException:
        return None
    return rows if len(rows) == len(texts) else None


def without_laxities(text: str) -> str:
    """Without commas before closing brackets, and with `nan` and `inf` spelled as Python's parser wants them."""
    return _LAXITY.sub(lambda found: found[1] or ("" if found[2] else "NaN" if found[3] else "Infinity"), text)


def _values(text: str) -> list[Any]:
    value, end = DECODER.raw_decode(text)
    values = [value]
    while end < len(text):
        if not text.startswith("}{", end - 1):
            raise json.JSONDecodeError("Extra data", text, end)
        value, end = DECODER.raw_decode(text, end)
        values.append(value)
    return values


@lru_cache(maxsize=64)
def _expected(layout: FileLayout) -> pa.Schema | None:
    """The schema for Arrow, with the keys as the files spell them. None if Python must read the rows."""
    spellings = dict(layout.spellings)
    if any(len(keys) > 1 for keys in spellings.values()) or any(map(holds_json, layout.schema.types)):
        return None
    found = [leaf for field in layout.schema for leaf in leaves(json_types.json_type(field.type), (field.name,))]
    found += [(path, pa.string()) for path in layout.choice.texts]
    fields = type_of(found) if found else ()
    return pa.schema([field.with_name(spellings.get(field.name, [field.name])[0]) for field in fields])


def _by_arrow(texts: pa.Array, layout: FileLayout) -> Parsed | None:
    choice = layout.choice
    if any(role != "label" for role, _ in choice.examples) or (schema := _expected(layout)) is None:
        return None
    if (rows := _read_lifting(texts, schema, _longest_key(layout))) is None:
        return None
    spellings = dict(layout.spellings)
    columns = {name: whole_array(rows[spellings.get(name, [name])[0]]) for name in choice.columns}
    if any(map(_has_nan, columns.values())):
        return None
    try:
        parts = [texts_at(columns[str(path[0])], names_in(path)[1:], not choice.guessed) for path in choice.texts]
        typed = {field.name: conform(columns[field.name], field.type) for field in layout.schema}
    except (WrongShape, pa.ArrowException):
        return None
    return Parsed(join_texts(parts), pa.table(typed), {})


def _longest_key(layout: FileLayout) -> str:
    """The key that probably holds most of a row, as the files spell it."""
    name = str(layout.choice.texts[-1][0]) if layout.choice.texts else "text"
    return dict(layout.spellings).get(name, [name])[0]


def _read_lifting(texts: pa.Array, schema: pa.Schema, key: str) -> pa.Table | None:
    """As `read_exactly`, with a kernel for the strings under `key`."""
    position = schema.get_field_index(key)
    is_plain = position >= 0 and schema.types[position] == pa.string() and "\\" not in key
    if not is_plain or text_bytes(texts) < LEAST_KERNEL_BYTES:
        return read_exactly(texts, schema)
    from tokenmill.corpus.formats.json_strings import lift

    if (parts := lift(texts, key)) is None or (rows := read_exactly(parts[0], schema)) is None:
        return None
    left, lifted = whole_array(rows[position]), parts[1]
    if text_bytes(left):  # the key was spelled with escapes
        return read_exactly(texts, schema)
    values = pa.Array.from_buffers(pa.string(), len(lifted), [left.buffers()[0], *lifted.buffers()[1:]])
    return rows.set_column(position, key, values)


def _has_nan(values: pa.Array) -> bool:
    if pa.types.is_struct(values.type):
        return any(map(_has_nan, values.flatten()))
    if is_list(values.type):
        return _has_nan(values.flatten())
    return pa.types.is_floating(values.type) and bool(pc.any(pc.is_nan(values)).as_py())


def _parse_in_parts(chunk: Chunk, layout: FileLayout) -> Iterator[Parsed]:
    malformed: list[Unread] = []
    chunk.rows, chunk.unread = 0, malformed
    for start, texts in parts_of(chunk.content.texts):
        if (parsed := _by_arrow(texts, layout)) is not None:
            chunk.rows += len(texts)
            yield parsed
            continue
        builder = _RowBuilder(layout)
        for position, content in enumerate(texts.view(pa.binary()).to_pylist()):
            problems, surrogates = builder.add(content)
            chunk.input.observer.replaced(chunk.input, surrogates)
            for problem in problems:
                if problem is None:
                    chunk.rows += 1
                else:
                    line = int(chunk.content.lines[start + position])
                    malformed.append(Unread(chunk.rows + len(malformed), line, problem, content))
        yield builder.parsed()


class _RowBuilder:
    """Holds each row against the layout, and collects the values of those that fit."""

    def __init__(self, layout: FileLayout) -> None:
        self._layout = layout
        self._examples = [(role, path) for role, path in layout.choice.examples if role != "label"]
        self._texts = [(path, names_in(path)) for path in layout.choice.texts]
        self._typed = [(field.name, json_types.converter(field.type)) for field in layout.schema]
        self._rows: list[list[Any]] = []

    def add(self, content: bytes) -> tuple[list[str | None], int]:
        """What is wrong with each row in `content` (None if nothing), and the count of replaced surrogates."""
        if self._examples and not self._texts and not self._typed:  # so it does not matter how a number is written
            try:
                return [self._add_row(from_json(content, allow_inf_nan=False, cache_strings="keys"))], 0
            except ValueError:
                pass  # `decode` takes more, and says what is wrong
        try:
            try:
                rows, surrogates = decode(content)
            except TooDeep:  # which does no harm in a column that is not chosen
                rows, surrogates = decode(without_deep_values(content, _PARSED_DEPTH, json.dumps(_DEEP).encode()))
                if any(type(row) is not dict or _DEEP in map(row.get, self._layout.choice.columns) for row in rows):
                    raise
        except BadRow as error:
            return [str(error)], 0
        problems = list(map(self._add_row, rows))
        return problems, surrogates if None in problems else 0

    def _add_row(self, row: Any) -> str | None:
        if type(row) is not dict:
            return "it is not a JSON object"
        for name, keys in self._layout.spellings:
            row[name] = next((row[key] for key in keys if row.get(key) is not None), None)
        values = []
        try:
            for path, names in self._texts:  # noqa: B007
                values.append(json_types.text_at(row, names, not self._layout.choice.guessed))
            for name, convert in self._typed:
                path = (name,)
                values.append(convert(row.get(name)))
        except WrongShape as error:
            return f'"{spell(path)}" {error}'
        self._rows.append(values + [json_types.value_at(row, path) for _, path in self._examples])
        return None

    def parsed(self) -> Parsed:
        width = len(self._texts) + len(self._typed) + len(self._examples)
        columns = iter([[row[position] for row in self._rows] for position in range(width)])
        texts = join_texts([pa.array(next(columns), pa.string()) for _ in self._texts])
        typed = {
            field.name: conform(pa.array(next(columns), json_types.json_type(field.type)), field.type)
            for field in self._layout.schema
        }
        return Parsed(texts, pa.table(typed), {role: next(columns) for role, _ in self._examples})
