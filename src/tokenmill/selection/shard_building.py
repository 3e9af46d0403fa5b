"""The task that turns a unit's pieces into shards."""

import json
from collections import Counter
from contextlib import closing
from functools import cache
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.formats.columnar import rows_before
from tokenmill.formats.file_types import COLUMNAR
from tokenmill.formats.inputs import Input
from tokenmill.formats.lines import lines_before
from tokenmill.job import SelectSettings
from tokenmill.selection.documents import documents_of
from tokenmill.selection.planning import ShardPlan
from tokenmill.selection.rows import read_rows
from tokenmill.selection.scanning import Progress
from tokenmill.selection.writing import ShardWriter
from tokenmill.workspace.steps import StepContext

SKIPPED_NAME = "skipped.jsonl"
_MOST_NOTED_FILES = 3
_LARGE_ALLOCATION_BYTES = 1 << 24


class RowLog(Progress):
    """What a task met. Files are named by position, since a cached result may serve the same file under a new name."""

    def __init__(self, context: StepContext, unit: ShardPlan) -> None:
        super().__init__(context, unit.size)
        self.dropped: Counter[str] = Counter()
        self.surrogates = 0
        self.notes: dict[str, list[tuple[int, str]]] = {}
        self.lines = 0

    def noted(self, input: Input, message: str) -> None:
        places = self.notes.setdefault(message, [])
        if len(places) <= _MOST_NOTED_FILES and self._place(input) not in places:
            places.append(self._place(input))

    def malformed(self, input: Input, row: int, line: int, reason: str, content: bytes) -> None:
        word = "row" if input.kind in COLUMNAR else "line"
        if input.settings.on_error == "stop":
            line += rows_before(input) if input.kind == "parquet" else lines_before(input)
            raise TokenmillError(f"{input.name}, {word} {line}: {reason}. Mend it, or pass --on-error skip.")
        self.dropped["malformed"] += 1
        text = content.rstrip(b"\r\n").decode(errors="surrogateescape")
        with open(self.context.folder / SKIPPED_NAME, "a") as file:
            print(json.dumps([*self._place(input), word, line, reason, text]), file=file)

    def finished(self, rows: int, lines: int) -> None:
        self.lines = lines

    def replaced(self, input: Input, count: int) -> None:
        self.surrogates += count
        if count:
            self.noted(input, "has halves of surrogate pairs, like \\ud83d alone. Each was replaced by U+FFFD.")

    def _place(self, input: Input) -> tuple[int, str]:
        """The piece, and the path inside it if it is an archive."""
        return input.range_index, input.member


def build_shards(unit: ShardPlan, settings: SelectSettings, context: StepContext) -> dict[str, Any]:
    _reuse_freed_memory()
    ledger = RowLog(context, unit)
    with closing(ShardWriter(context, unit.shard_size)) as writer:
        for rows in context.read(read_rows(unit, settings, ledger, context.folder)):
            context.advance(rows=len(rows))
            writer.write(documents_of(rows, unit.choice, settings, ledger.dropped))
    ledger.report()
    return {
        "lines": ledger.lines,
        "files": writer.files,
        "dropped": dict(+ledger.dropped),
        "surrogates": ledger.surrogates,
        "notes": ledger.notes,
    }


@cache
def _reuse_freed_memory() -> None:
    """Once glibc has freed a large allocation, it keeps smaller ones for reuse: blocks stop faulting in new pages."""
    bytes(_LARGE_ALLOCATION_BYTES)
