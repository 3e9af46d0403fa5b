"""Parsing JSON rows: by Arrow if they are plain, or else by DuckDB. Only rows that both refuse are seen one by one."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tokenmill.errors import TokenmillError
from tokenmill.formats.decoding import NOT_UTF8
from tokenmill.formats.inputs import Chunk, Layout
from tokenmill.formats.json_types import to_structure
from tokenmill.formats.json_values import Values
from tokenmill.formats.sql import QueryError, literal, query
from tokenmill.formats.strings import all_utf8, invalid_rows, offsets_of

# Escapes are matched from the left, so that an escaped backslash or a whole pair is passed over.
_ESCAPE = re.compile(r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2})|.)")

Problems = dict[int, str]  # by position


def parse(chunks: Sequence[Chunk]) -> pa.Table:
    layout = chunks[0].layout
    texts = chunks[0].content.texts if len(chunks) == 1 else pa.concat_arrays([chunk.content.texts for chunk in chunks])
    if all_utf8(texts) and pc.all(pc.starts_with(texts, "{")).as_py():
        if (rows := _plain_columns(texts, layout)) is not None:
            return rows
        try:
            rows = _columns(texts, layout)
            if not _nested_texts(texts, rows, layout):
                return rows
        except QueryError:
            pass
    return pa.concat_tables(map(_parse_with_care, chunks))


def sound_rows(found: Values) -> tuple[pa.Array, Problems, int]:
    """The rows, with null for each malformed one; what is wrong with those; and the count of lone surrogates."""
    problems = dict.fromkeys(invalid_rows(found.texts), NOT_UTF8)
    texts = _without(found.texts, problems)
    valid = query("SELECT coalesce(json_valid(value) AND value[1] = '{', true) FROM batch", pa.table({"value": texts}))
    refused = ~valid[0].to_numpy()
    mended, surrogates = [], 0
    for position in np.flatnonzero(refused).tolist():
        text = texts[position].as_py().removeprefix("\ufeff")  # left where files were joined
        lone = sum(1 for escape in _ESCAPE.findall(text) if escape)
        text = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text) if lone else text
        if problem := _problem(text):
            problems[position] = problem
        surrogates += 0 if problem else lone
        mended.append(None if problem else text)
    return pc.replace_with_mask(texts, refused, pa.array(mended, pa.string())), problems, surrogates


def _plain_columns(texts: pa.Array, layout: Layout) -> pa.Table | None:
    """None unless the columns are flat and every value has its column's type."""
    if any(pa.types.is_nested(kind) or pa.types.is_null(kind) for kind in layout.schema.types):
        return None
    offsets = offsets_of(texts)
    content = texts.buffers()[2][int(offsets[0]) : int(offsets[-1])]
    try:
        rows = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(explicit_schema=layout.schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowException:
        return None
    return rows if len(rows) == len(texts) else None


def _columns(texts: pa.Array, layout: Layout) -> pa.Table:
    structure = json.dumps(to_structure(pa.struct(layout.schema)))
    parsed = query(f"SELECT from_json(value, {literal(structure)}) FROM batch", pa.table({"value": texts}))[0]
    return pa.Table.from_arrays(parsed.flatten(), names=layout.schema.names)


def _nested_texts(texts: pa.Array, rows: pa.Table, layout: Layout) -> Problems:
    """DuckDB spells out a list or an object that stands where text should be."""
    if (name := layout.choice.plain_text) is None:
        return {}
    starts = pc.or_(pc.starts_with(rows[name], "["), pc.starts_with(rows[name], "{"))
    ends = pc.or_(pc.ends_with(rows[name], "]"), pc.ends_with(rows[name], "}"))
    suspects = np.flatnonzero(pc.and_(starts, ends).fill_null(False).to_numpy())
    if not len(suspects):
        return {}
    pointer = "/" + name.replace("~", "~0").replace("/", "~1")
    kinds = query(f"SELECT json_type(value, {literal(pointer)}) FROM batch", pa.table({"value": texts.take(suspects)}))
    nested = suspects[pc.is_in(kinds[0], pa.array(["ARRAY", "OBJECT"])).to_numpy()]
    return dict.fromkeys(nested.tolist(), f'"{name}" holds a list or an object, not text')


def _parse_with_care(chunk: Chunk) -> pa.Table:
    found, input = chunk.content, chunk.input
    try:
        texts, problems, surrogates = sound_rows(found)
        rows = _columns(texts, chunk.layout)
    except QueryError as error:
        raise TokenmillError(f"Cannot read {input.name} from line {found.lines[0]} on: {error}. Mend it.") from None
    problems |= _nested_texts(texts, rows, chunk.layout)
    for position, problem in sorted(problems.items()):
        input.malformed(int(found.lines[position]), problem, found.texts[position].as_buffer().to_pybytes())
    input.observer.replaced(input, surrogates)
    return rows.take(np.delete(np.arange(len(rows)), list(problems))) if problems else rows


def _without(texts: pa.Array, problems: Problems) -> pa.Array:
    positions = np.arange(len(texts))
    return texts.take(pa.array(positions, mask=np.isin(positions, list(problems)))) if problems else texts


def _problem(text: str) -> str | None:
    try:
        value = json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        return f"it is not valid JSON ({error.msg.removesuffix(' at').lower()} at character {error.pos + 1})"
    except (RecursionError, ValueError):
        return "it is not valid JSON, or is nested too deeply"
    return None if isinstance(value, dict) else "it is not a JSON object"
