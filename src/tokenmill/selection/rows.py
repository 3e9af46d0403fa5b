"""Reading a plan's files as batches of rows in the source's schema, each row with its file and its number there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats import text
from tokenmill.formats.archives import data_files
from tokenmill.formats.arrays import finish, from_cells
from tokenmill.formats.column_names import FILE, partitions_of
from tokenmill.formats.inputs import Chunk, Input, Observer
from tokenmill.formats.layout import ColumnChoice
from tokenmill.formats.schemas import spell
from tokenmill.formats.small_files import read_ahead
from tokenmill.formats.strings import BATCH_BYTES
from tokenmill.selection.file_ranges import READERS, decoded, open_range, path_in_source, plain_text
from tokenmill.selection.planning import ShardPlan
from tokenmill.settings import SelectSettings

_MOST_TRACKED = 100


@dataclass(frozen=True)
class Rows:
    """With a query, only `table` is filled: `arrays.pick` takes the rest from the query's result."""

    texts: pa.Array | None  # joined, and perhaps null or empty; None for examples
    kept: dict[str, pa.Array]
    table: pa.Table  # the top-level columns that a condition or query names; it may have no columns
    examples: dict[str, pa.Array]  # JSON text by role
    inputs: list[Input]  # the first `counts[0]` rows come from `inputs[0]`, and so on
    counts: np.ndarray
    numbers: np.ndarray  # from 0 at the start of each row's range or archive member

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def name(self) -> str:
        return self.inputs[0].name


def read_rows(plan: ShardPlan, settings: SelectSettings, observer: Observer, scratch: Path) -> Iterator[Rows]:
    opened: list[Input] = []  # the latest input
    without_text: dict[int, Input] = {}  # the files in which every row so far lacks the text, by identity
    for chunks in _batches(_chunks(plan, settings, observer, scratch, opened)):
        parsed = chunks[0].parse(chunks, plan.layout)
        _track_missing_text(chunks, parsed.texts, without_text)
        numbers = _number(chunks, observer)
        if len(numbers):
            inputs, counts = [chunk.input for chunk in chunks], np.array([chunk.rows for chunk in chunks], np.int64)
            parsed = parsed._replace(table=_with_partitions(parsed.table, plan, inputs, counts))
            texts, kept, examples = finish(parsed, plan.layout.choice)
            yield Rows(texts, kept, parsed.table, examples, inputs, counts, numbers)
    for input in without_text.values():
        input.note(_lacks_text(plan.layout.choice, input))
    observer.finished(*((opened[0].rows, opened[0].lines) if opened else (0, 0)))


def _chunks(
    plan: ShardPlan, settings: SelectSettings, observer: Observer, scratch: Path, opened: list[Input]
) -> Iterator[Chunk]:
    contents = read_ahead([part.file for part in plan.ranges])
    for index, (part, ahead) in enumerate(zip(plan.ranges, contents, strict=True)):
        # Of many small text files, only the unusual ones take the long way.
        if part.end is None and (input := plain_text(part, settings, observer, index, ahead)) and input.content:
            observer.advanced(len(input.content))
            opened[:] = [input]
            yield text.chunk_of(input, input.content)
            continue
        for input in map(decoded, data_files(open_range(part, settings, observer, index, ahead), scratch)):
            opened[:] = [input]
            yield from READERS[input.kind].chunks(input, plan.layout)


def _batches(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Gather small chunks, so that each file does not pay for a query and a row group of its own."""
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if batch and chunk.parse is not batch[0].parse:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.size
        if size >= BATCH_BYTES // 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _number(chunks: Sequence[Chunk], observer: Observer) -> np.ndarray:
    """Report the malformed rows, and give the numbers of the others."""
    shifts, sizes, malformed, position = [], [], [], 0
    for chunk in chunks:
        input, size = chunk.input, chunk.rows + len(chunk.malformed)
        for row in chunk.malformed:
            if row.left_out:
                observer.left_out(input, input.rows + row.position, row.left_out, row.reason)
            else:
                observer.malformed(input, input.rows + row.position, row.line, row.reason, row.content)
            malformed.append(position + row.position)
        shifts.append(input.rows - position)
        sizes.append(size)
        input.rows += size
        position += size
    numbers = np.arange(position, dtype=np.int64) + np.repeat(shifts, sizes)
    return np.delete(numbers, malformed) if malformed else numbers


def _with_partitions(table: pa.Table, plan: ShardPlan, inputs: Sequence[Input], counts: np.ndarray) -> pa.Table:
    """Where a file lacks a column that its path holds, that gives the value."""
    folders = [
        {FILE: path_in_source(plan.ranges[input.range_index].file, input.member)} | partitions_of(input.name)
        for input in (inputs if plan.partitions else ())
    ]
    for name in plan.partitions:
        cells = pa.array([folder.get(name) or None for folder in folders], pa.string())
        values = from_cells(cells, table[name].type).take(np.repeat(np.arange(len(inputs)), counts))
        filled = values if table[name].null_count == len(table) else pc.coalesce(table[name], values)
        table = table.set_column(table.schema.names.index(name), name, filled)
    return table


def _track_missing_text(chunks: Sequence[Chunk], texts: pa.Array | None, without_text: dict[int, Input]) -> None:
    if texts is None or not (texts.null_count or without_text):
        return
    valid_before = np.concatenate(([0], np.cumsum(texts.is_valid().to_numpy(zero_copy_only=False))))
    valid = np.diff(valid_before[np.cumsum([0, *(chunk.rows for chunk in chunks)])])
    has_text = {id(chunk.input) for chunk, count in zip(chunks, valid.tolist(), strict=True) if count}
    for chunk in chunks:
        if id(chunk.input) in has_text:
            without_text.pop(id(chunk.input), None)
        elif chunk.rows and not chunk.input.rows and len(without_text) < _MOST_TRACKED:
            without_text[id(chunk.input)] = chunk.input


def _lacks_text(choice: ColumnChoice, input: Input) -> str:
    part = "has" if input.end is None or input.member else "has a part with"
    return (
        f'{part} nothing in the column "{spell(choice.texts[0])}", so its rows were dropped as null. '
        "If its text has another name, pass --column once for each name."
    )
