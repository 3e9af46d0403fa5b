"""The task that turns a unit's pieces into shards."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.formats import schemas, text
from tokenmill.formats.archives import data_files
from tokenmill.formats.columnar import rows_before
from tokenmill.formats.file_types import COLUMNAR
from tokenmill.formats.inputs import Chunk, Input, Layout, Observer
from tokenmill.formats.lines import lines_before, whole
from tokenmill.formats.small_files import read_ahead
from tokenmill.formats.strings import BATCH_BYTES
from tokenmill.job import SelectSettings
from tokenmill.selection.documents import documents_of
from tokenmill.selection.file_ranges import READERS, FileRange, decoded, needs_survey, open_piece, plain_text
from tokenmill.selection.planning import ShardPlan
from tokenmill.selection.writing import ShardWriter
from tokenmill.workspace.steps import StepContext

SKIPPED_NAME = "skipped.jsonl"
_MOST_NOTED_FILES = 3
_PROGRESS_BYTES = 1 << 18
_LARGE_ALLOCATION_BYTES = 1 << 24


class Progress(Observer):
    """Reports no more bytes than the step announced, which for a compressed file is a guess."""

    def __init__(self, context: StepContext, size: int) -> None:
        self.context = context
        self._left = size
        self._unreported = 0

    def advanced(self, size: int) -> None:
        self._unreported += size
        if not size or self._unreported >= _PROGRESS_BYTES:
            self.report(min(self._unreported, self._left))

    def report(self, size: int | None = None) -> None:
        size = self._left if size is None else size
        self.context.advance(size=size)
        self._left, self._unreported = self._left - size, 0


class RowLog(Progress):
    """What a task met. Files are named by position, since a cached result may serve the same file under a new name."""

    def __init__(self, context: StepContext, unit: ShardPlan) -> None:
        super().__init__(context, unit.size)
        self.dropped: Counter[str] = Counter()
        self.surrogates = 0
        self.notes: dict[str, list[tuple[int, str]]] = {}
        self._pieces = unit.pieces

    def noted(self, input: Input, message: str) -> None:
        places = self.notes.setdefault(message, [])
        if len(places) <= _MOST_NOTED_FILES and self._place(input) not in places:
            places.append(self._place(input))

    def malformed(self, input: Input, line: int, reason: str, content: bytes) -> None:
        word = "row" if input.kind in COLUMNAR else "line"
        if input.settings.on_error == "stop":
            line += rows_before(input) if input.kind == "parquet" else lines_before(input)
            raise TokenmillError(f"{input.name}, {word} {line}: {reason}. Mend it, or pass --on-error skip.")
        self.dropped["malformed"] += 1
        row = content.rstrip(b"\r\n").decode(errors="surrogateescape")
        with open(self.context.folder / SKIPPED_NAME, "a") as file:
            print(json.dumps([*self._place(input), word, line, reason, row]), file=file)

    def blank_rows(self, count: int) -> None:
        self.dropped["empty"] += count

    def replaced(self, input: Input, count: int) -> None:
        self.surrogates += count
        if count:
            self.noted(input, "has halves of surrogate pairs, like \\ud83d alone. Each was replaced by U+FFFD.")

    def _place(self, input: Input) -> tuple[int, str]:
        """The piece, and the path inside it if it is an archive."""
        return input.piece, input.name.removeprefix(self._pieces[input.piece].file.name)


def build_shards(unit: ShardPlan, settings: SelectSettings, context: StepContext) -> dict[str, Any]:
    _reuse_freed_memory()
    ledger = RowLog(context, unit)
    facts: dict[str, Any] = {"lines": 0, "columns": []}
    with closing(ShardWriter(context, unit.shard_size)) as writer:
        for chunks in context.read(_batches(_chunks(unit, settings, ledger, facts))):
            first = chunks[0]
            with context.reading():
                rows = first.parse(chunks)
            context.advance(rows=len(rows))
            if len(rows):
                writer.write(documents_of(rows, first.layout.choice, settings, first.input.name, ledger.dropped))
    ledger.report()
    return facts | {
        "files": writer.files,
        "dropped": dict(+ledger.dropped),
        "surrogates": ledger.surrogates,
        "notes": ledger.notes,
    }


def survey(unit: ShardPlan, settings: SelectSettings, context: StepContext) -> dict[str, Any]:
    """The types that one range of a file needs."""
    (piece,) = unit.pieces
    progress = Progress(context, unit.size)
    input = decoded(open_piece(piece, settings, progress))
    with context.reading():
        schema = READERS[input.kind].survey(input, piece.layout)
    progress.report()
    return {"schema": schemas.to_json(schema)}


@cache
def _reuse_freed_memory() -> None:
    """Once glibc has freed a large allocation, it keeps smaller ones for reuse: blocks stop faulting in new pages."""
    bytes(_LARGE_ALLOCATION_BYTES)


def _chunks(unit: ShardPlan, settings: SelectSettings, ledger: RowLog, facts: dict[str, Any]) -> Iterator[Chunk]:
    last_layout = None
    last_text = None
    contents = read_ahead([piece.file for piece in unit.pieces])
    for position, (piece, ahead) in enumerate(zip(unit.pieces, contents, strict=True)):
        # Of many small text files, only the first and the unusual ones take the long way.
        if last_text and (content := plain_text(piece, settings, ahead)):
            ledger.advanced(len(content))
            yield text.chunk_of(*last_text, content)
            continue
        opened = open_piece(piece, settings, ledger, position, ahead)
        for input in map(decoded, data_files(opened, ledger.context.folder)):
            if (layout := _layout(piece, input)) is None:
                continue
            if layout is not last_layout:
                last_layout = layout
                facts["columns"] = sorted({*facts["columns"], *map(schemas.spell, layout.choice.texts)})
            yield from READERS[input.kind].chunks(input, layout)
            facts["lines"] = input.lines
            last_text = (input, layout) if input.kind == "text" else last_text


def _layout(piece: FileRange, input: Input) -> Layout | None:
    if piece.layout:
        return piece.layout
    reader = READERS[input.kind]
    layout: Layout | None = reader.layout_of(input)
    if layout and needs_survey(input, layout):
        return reader.with_types(input, layout, reader.survey(whole(input), layout))
    return layout


def _batches(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Gather small chunks, so that each file does not pay for a query and a row group of its own."""
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if batch and not (
            chunk.parse is batch[0].parse and (chunk.layout is batch[0].layout or chunk.layout == batch[0].layout)
        ):
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.size
        if size >= BATCH_BYTES // 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
