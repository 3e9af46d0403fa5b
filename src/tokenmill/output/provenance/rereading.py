"""Finding a dropped row's text on the machine that ran the job: in the workspace, or else in its file."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tokenmill.core.workspace.budget import plan_budget
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile, change_of
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.formats.inputs import Input
from tokenmill.corpus.selection.documents import Judge
from tokenmill.corpus.selection.drops import BLANK_REASONS, NO_DOCUMENT, DroppedText, unpack_texts
from tokenmill.corpus.selection.planning import ShardPlan
from tokenmill.corpus.selection.rows import read_rows
from tokenmill.corpus.selection.selecting import plan_selection
from tokenmill.corpus.selection.shard_building import RowCounter, malformed_text
from tokenmill.corpus.selection.shard_reader import TextSeeker
from tokenmill.errors import TokenmillError
from tokenmill.output.provenance.local import LocalSource
from tokenmill.output.provenance.lookup import DroppedRow, Lookup
from tokenmill.settings import SelectSettings

_ELSEWHERE = "An output holds no dropped text. Only the user who ran the job can see it, on the machine that ran it."


class Reread(NamedTuple):
    text: str | None
    detail: str | None = None
    note: str | None = None  # why the text is missing, or is not the one that was dropped


class _Entry(NamedTuple):
    member: str
    row: int
    item: int  # among the results that a query gave for the row


Entries = Iterator[tuple[_Entry, Callable[[], str | None], str | None]]  # each with its text and what is wrong with it


@dataclass
class _Cursor:
    entries: Entries
    passed: tuple[int, int] = (-1, -1)  # the log and the entry that it gave last


class Rereader:
    """Rows are asked for in rising order, so a cursor follows them through each file."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._scratch = ExitStack()
        self._file: tuple[int, str, int | None] | None = None
        self._cursors: dict[bool, list[_Cursor]] = {}  # those of malformed rows apart
        self._failure: str | None = None
        self._stored = lru_cache(maxsize=16)(self._read_stored)
        self._seeker = lru_cache(maxsize=1)(TextSeeker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cursors.clear()
        self._scratch.close()

    def stored(self, row: DroppedRow, most_bytes: int | None = None) -> DroppedText | None:
        """What the workspace has of the row. Of a shard's text, only `most_bytes` are taken."""
        stored = self._stored(row.drops).get(row.position)
        if stored and not stored.is_cut:
            return stored
        if row.reason in NO_DOCUMENT or (row.reason in BLANK_REASONS and row.drops == row.selected):
            return DroppedText("" if row.reason == "empty" else None)
        text = self._from_shard(row, most_bytes)
        return stored if text is None else DroppedText(text, stored.detail if stored else None)

    def text(self, row: DroppedRow) -> Reread:
        stored = self.stored(row)
        if stored and not stored.is_cut:
            return Reread(stored.text, stored.detail)
        if not self._lookup.local:
            return Reread(None, note=_ELSEWHERE)
        detail = stored.detail if stored else None
        again = self._from_file(row, self._lookup.local.sources[self._lookup.trace.drops[row.drops].source])
        if again.text is not None:
            return again._replace(detail=detail or again.detail)
        if stored:
            return Reread(stored.text, detail, f"Only the text's beginning is stored, and {again.note}.")
        return Reread(None, note=f"The text is not stored, and {again.note}.")

    def _read_stored(self, drops: int) -> dict[int, DroppedText]:
        with suppress(OSError):  # the workspace has been pruned
            return unpack_texts(self._lookup.local.texts.get(drops) if self._lookup.local else None)
        return {}

    def _from_shard(self, row: DroppedRow, most_bytes: int | None) -> str | None:
        drops, shards = self._lookup.trace.drops[row.drops], self._lookup.local.shards if self._lookup.local else {}
        if drops.log or drops.shard not in shards:
            return None
        parts = shards[drops.shard]
        with suppress(OSError, TokenmillError):
            return self._seeker(parts).text(row.entry if parts[0].listed else row.position, most_bytes)
        return None

    def _from_file(self, row: DroppedRow, source: LocalSource) -> Reread:
        """Without a text, its note is the end of a sentence."""
        origins, position = self._lookup.origins(row.selected), self._lookup.trace.drops[row.drops].source
        outer, member = origins.member(int(origins.positions(np.array([row.entry]))[0][0]))
        name = origins.log.files[outer]
        # The splits of an archive are read one after the other, so each starts at its beginning.
        if self._file != (file := (position, name, row.selected if member else None)):
            self.__exit__()
            self._file, self._failure = file, _problem(name, source.files.get(name))
        if self._failure:
            return Reread(None, note=self._failure)
        wanted = _Entry(member, row.origin.row, origins.item(row.entry) if "query" in source.settings else 0)
        try:
            for entry, text, detail in self._cursor(source, name, row).entries:
                if entry == wanted:
                    note = "This is the text before the transform." if source.has_transform else None
                    return Reread(text() or "", detail, note)
            self._failure = f"{name} no longer has that row"
        except TokenmillError as error:
            self._failure = f"{name} cannot be read again ({error})"
        return Reread(None, note=self._failure)

    def _cursor(self, source: LocalSource, name: str, row: DroppedRow) -> _Cursor:
        is_malformed = row.reason == "malformed" and row.drops == row.selected
        cursors = self._cursors.setdefault(is_malformed, [])
        behind = [cursor for cursor in cursors if cursor.passed < (row.selected, row.entry)]
        if not behind:
            scratch = Path(self._scratch.enter_context(tempfile.TemporaryDirectory()))
            behind = [_Cursor(_entries(source, name, scratch, is_malformed))]
            cursors += behind
        cursor = max(behind, key=lambda cursor: cursor.passed)
        cursor.passed = (row.selected, row.entry)
        return cursor


def _problem(name: str, file: SourceFile | None) -> str | None:
    if file is None:
        return f"this folder does not say where {name} lies"
    change = change_of(file, strictly=False) if os.path.exists(file.path) else "was removed"  # downloads are pruned
    if change == "was removed":
        return f"{name} is no longer where the run read it"
    return f"{name} has changed since the run" if change else None


class _MalformedRows(RowCounter):
    def __init__(self) -> None:
        self.found: list[tuple[str, int, bytes, str]] = []

    def malformed(self, input: Input, row: int, line: int, reason: str, content: bytes) -> None:
        self.found.append((input.member, row, content, reason))


def _entries(source: LocalSource, name: str, scratch: Path, of_malformed: bool) -> Entries:
    # A folder may come from anywhere, so no function that it names is ever run.
    names = SelectSettings.marked(lambda marks: marks.decides == "rows" and not marks.path)
    given = {name: source.settings[name] for name in names if name in source.settings}
    # No row is left out but by the query, and neither a bad row nor a kept column that this file lacks stops it.
    settings = SelectSettings.model_validate(given | {"on_error": "skip", "keep": []})
    file = replace(source.files[name], source=0, hash="not needed in a new workspace", stamp=None)
    with Run(Workspace.open(scratch / "workspace"), plan_budget(None, None)) as run, run.stage("select"):
        plans = [plan for plan in plan_selection(run, [settings], [file])[0] if isinstance(plan, ShardPlan)]
    first_row = 0
    last = _Entry("", -1, 0)
    for plan in plans:
        first_row = first_row if plan.ranges[0].continues else 0
        observer, judge = _MalformedRows(), Judge(plan, settings, lambda: None)
        for rows in chain(read_rows(plan, settings, observer, scratch), [None]):
            for member, row, content, reason in observer.found if of_malformed else ():
                yield _Entry(member, first_row + row, 0), partial(malformed_text, content), reason
            observer.found.clear()
            if rows is None or of_malformed:
                continue
            members = np.repeat(np.array([input.member for input in rows.inputs], object), rows.counts)
            for judged in judge(rows, lambda position: name):
                chosen = slice(None) if judged.rows is None else judged.rows
                for at, place in enumerate(
                    zip(members[chosen], (first_row + rows.numbers[chosen]).tolist(), strict=True)
                ):
                    last = _Entry(*place, last.item + 1 if last[:2] == place else 0)
                    yield last, partial(judged.text, at), None
        first_row += observer.rows
