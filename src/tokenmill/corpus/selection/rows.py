"""Reading a plan's files as batches of rows in the source's schema, each row with its file and its number there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.late_imports import pc
from tokenmill.core.workspace.budget import machine_cores
from tokenmill.corpus.formats import text, web_pages
from tokenmill.corpus.formats.archives import data_files
from tokenmill.corpus.formats.arrays import finish, from_cells, whole_array
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES
from tokenmill.corpus.formats.column_choice import Survey
from tokenmill.corpus.formats.column_names import FILE, partitions_of
from tokenmill.corpus.formats.columns import ALL_TEXT
from tokenmill.corpus.formats.file_types import ARCHIVES
from tokenmill.corpus.formats.inputs import Chunk, Input, Observer, Parsed
from tokenmill.corpus.formats.lines import whole
from tokenmill.corpus.formats.schemas import spell
from tokenmill.corpus.formats.small_files import read_ahead
from tokenmill.corpus.formats.text_column import has_any, without, without_nulls
from tokenmill.corpus.selection.file_ranges import READERS, decoded, open_range, path_in_source, plain_text
from tokenmill.corpus.selection.planning import ShardPlan
from tokenmill.corpus.selection.shard_reader import as_flags
from tokenmill.settings import SelectSettings

_LEAST_SHARED_BYTES = 1 << 20  # fewer are extracted in the time that a process takes to start


@dataclass(frozen=True)
class Rows:
    """With a query, only `table` is filled: `arrays.pick` takes the rest from the query's result."""

    texts: pa.Array | None  # joined, and perhaps null or empty; None for examples
    kept: dict[str, pa.Array]
    table: pa.Table  # the top-level columns that a condition or query names; it may have no columns
    examples: dict[str, list[Any]]  # by role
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
    without_text: dict[int, Counter[str]] = {}  # by range and member, the rows of those in which none has text so far
    batches = _batches(_chunks(plan, settings, observer, scratch, opened))
    if plan.layout.extractor and plan.size > _LEAST_SHARED_BYTES:
        batches = web_pages.extracted(batches, min(plan.workers, machine_cores()))  # a cluster has more workers
    for chunks in batches:
        parsed = chunks[0].parse(chunks, plan.layout)
        _track_missing_text(chunks, _has_text(parsed, plan), without_text)
        numbers = _number(chunks, observer)
        if len(numbers):
            inputs, counts = [chunk.input for chunk in chunks], np.array([chunk.rows for chunk in chunks], np.int64)
            parsed = parsed._replace(table=_with_partitions(parsed.table, plan, inputs, counts))
            texts, kept, examples = finish(parsed, plan.layout.choice)
            yield Rows(texts, kept, parsed.table, examples, inputs, counts, numbers)
    for index, members in without_text.items():
        if members and not plan.ranges[index].continues:
            _check_files(plan, settings, observer, scratch, index, members)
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
            opened[:], input.memory = [input], plan.memory * plan.workers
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
    """Report the unread rows, and give the numbers of the others."""
    shifts, sizes, unread, position = [], [], [], 0
    for chunk in chunks:
        input, size = chunk.input, chunk.rows + len(chunk.unread)
        for row in chunk.unread:
            if row.left_out:
                observer.left_out(input, input.rows + row.position, row.left_out, row.problem)
            else:
                observer.malformed(input, input.rows + row.position, row.line, row.problem, row.content)
            unread.append(position + row.position)
        shifts.append(input.rows - position)
        sizes.append(size)
        input.rows += size
        position += size
    numbers = np.arange(position, dtype=np.int64) + np.repeat(shifts, sizes)
    return np.delete(numbers, unread) if unread else numbers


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


def _has_text(parsed: Parsed, plan: ShardPlan) -> np.ndarray:
    """For each row, whether it has a value in one of the required fields."""
    if parsed.texts is not None:
        return np.diff(offsets_of(parsed.texts)) > 0
    required = plan.schema.required
    if parsed.examples:
        columns = [parsed.examples[role] for role, path in plan.layout.choice.examples if path in required]
        filled = [np.array([value is not None for value in column], bool) for column in columns]
    else:
        filled = [as_flags(whole_array(parsed.table[path[0]]).is_valid()) for path in required]
    return reduce(np.logical_or, filled, np.array(not filled))


def _track_missing_text(chunks: Sequence[Chunk], has_text: np.ndarray, without_text: dict[int, Counter[str]]) -> None:
    if not has_text.ndim or (has_text.all() and not without_text):
        return
    before = np.concatenate(([0], np.cumsum(has_text)))
    counts = np.diff(before[np.cumsum([0, *(chunk.rows for chunk in chunks)])]).tolist()
    for chunk in chunks:
        input = chunk.input
        if chunk.rows and (not input.rows or input.member in without_text.get(input.range_index, ())):
            without_text.setdefault(input.range_index, Counter())[input.member] += chunk.rows
    for chunk in compress(chunks, counts):
        del without_text.get(chunk.input.range_index, Counter())[chunk.input.member]


def _check_files(
    plan: ShardPlan, settings: SelectSettings, observer: Observer, scratch: Path, index: int, members: Counter[str]
) -> None:
    """Look again at what gave no text. Of a range, that is the whole file, so that no shard size changes the answer."""
    part, required = plan.ranges[index], plan.schema.required
    survey = Survey(frozenset([ALL_TEXT]), True, plan.layout.row_keys)
    opened = open_range(part, settings, Observer(), index)
    is_part = part.end is not None and opened.kind not in ARCHIVES
    for input in map(decoded, data_files(whole(opened) if is_part else opened, scratch)):
        observer.advanced(0)
        if input.member not in members or not (columns := READERS[input.kind].columns_of(input, survey)):
            continue
        if is_part and has_any(without_nulls(columns), required):
            continue
        is_table = is_part or members[input.member] > 1  # one document may well have an empty text
        plan.schema.check_file(without(columns, required) if is_table else columns, input.name)
        if not columns.bare:
            observer.noted(input, f'has nothing in "{spell(required[0])}", so it gave no document.')
