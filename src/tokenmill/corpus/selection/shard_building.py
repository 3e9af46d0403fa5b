"""The step that reads some files, or a range of one, and writes their documents as shards; and what it met."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.formats.columnar import rows_before
from tokenmill.corpus.formats.file_types import COLUMNAR
from tokenmill.corpus.formats.inputs import Input, Observer
from tokenmill.corpus.formats.lines import lines_before
from tokenmill.corpus.selection.documents import Judge, Judged
from tokenmill.corpus.selection.drops import BLANK_REASONS, DropFacts, DropLog, Drops, RowLog, text_room
from tokenmill.corpus.selection.origins import Place, RunWriter
from tokenmill.corpus.selection.planning import SELECT_VERSION, ShardPlan
from tokenmill.corpus.selection.querying import gathered
from tokenmill.corpus.selection.rows import Rows, read_rows
from tokenmill.corpus.selection.scanning import Progress
from tokenmill.corpus.selection.shard_writer import ShardWriter, StartFile, WrittenShard
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings
from tokenmill.units import MB

SKIPPED_NAME = "skipped.jsonl"
_RUNS_NAME = "rows.runs"
_MEMBERS_NAME = "rows.members"
_MOST_NOTED_FILES = 3
_LARGE_ALLOCATION_BYTES = 1 << 24
_LARGE_FILE_BYTES = 32 * MB


class BuildFacts(DropFacts):
    files: list[WrittenShard]
    surrogates: int  # that were replaced
    notes: dict[str, list[tuple[int, str]]]  # for each message, the first files that it is about: range and member
    last_file_rows: int  # of the last range, from which the next step may count on
    lines: int  # likewise


class UnsplittableFile(TypedDict):
    """A large file that one task had to read alone."""

    name: str
    bytes: int
    seconds: float


class LocalTransform(TypedDict):
    """One that was slow enough for worker processes, but could not move there."""

    name: str
    reason: str


class Findings(TypedDict):
    unsplittable: list[UnsplittableFile]
    replaced_surrogates: NotRequired[int]
    skipped_file: NotRequired[str]
    local_transforms: NotRequired[list[LocalTransform]]


def build_shards(
    plan: ShardPlan, settings: SelectSettings, context: StepContext, start_file: StartFile | None = None
) -> BuildFacts:
    _reuse_freed_memory()
    log, judge = _StepLog(context, plan, settings), Judge(plan, settings, context.advance)
    with closing(judge), closing(ShardWriter(context, plan.shard_size, start_file)) as writer:
        batches = read_rows(plan, settings, log, context.folder)
        for rows in context.read(gathered(batches) if settings.query else batches):
            context.advance(rows=len(rows))
            for judged in judge(rows, partial(_place, plan, settings, context, rows)):
                log.add(rows, judged)
                if judged.documents is not None:
                    writer.write(judged.documents)
    log.report()
    return log.save(writer.files)


def logged_rows(plans: Sequence[ShardPlan], records: Sequence[Record[BuildFacts]]) -> list[Drops]:
    """What these steps read and dropped, with the files' present names."""
    logs = []
    first_row = 0
    for plan, record in zip(plans, records, strict=True):
        first_row = first_row if plan.ranges[0].continues else 0
        runs, members = (record.path(name) if name in record.files else None for name in (_RUNS_NAME, _MEMBERS_NAME))
        names = tuple(part.file.name for part in plan.ranges)
        log = RowLog(names, runs or (), first_row, members)
        logs.append(Drops.load(record, record.facts["drops"], source=plan.ranges[0].file.source, log=log))
        first_row += record.facts["last_file_rows"]
    return logs


def malformed_text(content: bytes) -> str:
    return content.rstrip(b"\r\n").decode(errors="replace")


class _StepLog(Progress):
    """What a step met. Files are named by position, since a cached result may serve the same file under a new name."""

    def __init__(self, context: StepContext, plan: ShardPlan, settings: SelectSettings) -> None:
        super().__init__(context, plan.size)
        self._facts: BuildFacts = {"files": [], "surrogates": 0, "notes": {}, "last_file_rows": 0, "lines": 0}
        self._has_warned = False
        names = {"too_short": "min_characters", "too_long": "max_characters"}
        limits = {reason: f"{name}={limit}" for reason, name in names.items() if (limit := getattr(settings, name))}
        self._runs, self._drops = RunWriter(), DropLog(limits, text_room(plan.size))
        self._files = len(plan.ranges)
        self._members: dict[tuple[int, str], int] = {}

    def add(self, rows: Rows, judged: Judged) -> None:
        numbers = rows.numbers
        if judged.rows is None and len(rows.inputs) == 1 and numbers[-1] - numbers[0] == len(rows) - 1:
            self._runs.add(self._file(rows.inputs[0]), int(numbers[0]), len(rows))
        else:
            files = np.array([*map(self._file, rows.inputs)])
            if judged.rows is None:
                self._runs.add_rows(np.repeat(files, rows.counts), numbers)
            else:
                inputs = np.cumsum(rows.counts).searchsorted(judged.rows, "right")
                self._runs.add_rows(files[inputs], numbers[judged.rows])
        first = self._drops.add(judged.size, judged.dropped, judged.values)
        for reason, entries in judged.dropped.items():
            for entry in map(int, entries) if reason not in BLANK_REASONS else ():
                if not self._drops.wants_text(reason):
                    break
                self._drops.add_text(first + entry, reason, judged.text(entry), judged.details.get(entry))
        if judged.details and "transform_error" in judged.dropped and not self._has_warned:
            self._has_warned = True
            self.context.warn(
                "The transform failed on some rows, which were dropped. `tokenmill show --dropped transform_error` "
                f"lists them.\nThe first: {next(iter(judged.details.values()))}"
            )

    def save(self, files: list[WrittenShard]) -> BuildFacts:
        """Write the log into the step's folder. Returns the facts."""
        folder = self.context.folder
        with self.context.writing():
            if runs := self._runs.finish():
                (folder / _RUNS_NAME).write_bytes(runs)
            if self._members:
                (folder / _MEMBERS_NAME).write_text(json.dumps(list(self._members)))
            return {**self._facts, **self._drops.save(self.context), "files": files}

    def noted(self, input: Input, message: str) -> None:
        places = self._facts["notes"].setdefault(message, [])
        if len(places) <= _MOST_NOTED_FILES and (input.range_index, input.member) not in places:
            places.append((input.range_index, input.member))

    def malformed(self, input: Input, row: int, line: int, reason: str, content: bytes) -> None:
        word, line = ("row", line - 1) if input.kind in COLUMNAR else ("line", line)
        if input.settings.on_error == "stop":
            line += rows_before(input) if input.kind == "parquet" else lines_before(input)
            place = Place(input.name, line) if word == "row" else f"{input.name}, line {line}"
            raise TokenmillError(f"{place}: {reason}. Mend it, or pass --on-error skip.")
        self.left_out(input, row, "malformed", reason, malformed_text(content))
        text = content.rstrip(b"\r\n").decode(errors="surrogateescape")
        with open(self.context.folder / SKIPPED_NAME, "a") as file:
            print(json.dumps([input.range_index, input.member, word, line, reason, text]), file=file)

    def left_out(self, input: Input, row: int, reason: str, detail: str | None, text: str | None = None) -> None:
        self._runs.add(self._file(input), row, 1)
        self._drops.add_text(self._drops.add(1, {reason: np.zeros(1, np.int64)}), reason, text, detail)

    def finished(self, rows: int, lines: int) -> None:
        self._facts |= {"last_file_rows": rows, "lines": lines}

    def replaced(self, input: Input, count: int) -> None:
        self._facts["surrogates"] += count
        if count:
            self.noted(input, "has halves of surrogate pairs, like \\ud83d alone. Each was replaced by U+FFFD.")

    def _file(self, input: Input) -> int:
        """The input's position among the log's files. Those inside archives come after the plan's own."""
        if not input.member:
            return input.range_index
        return self._members.setdefault((input.range_index, input.member), self._files + len(self._members))


def _place(plan: ShardPlan, settings: SelectSettings, context: StepContext, rows: Rows, position: int) -> Place:
    """A row's place, for an error. A step does not know how many rows the earlier ranges have, so it counts them."""
    input = rows.inputs[int(np.cumsum(rows.counts).searchsorted(position, "right"))]
    part, row = plan.ranges[input.range_index], int(rows.numbers[position])
    if not part.continues:
        return Place(input.name, row)
    if input.kind == "parquet":
        return Place(input.name, rows_before(input) + row)
    counter = RowCounter()
    earlier = replace(plan, ranges=(replace(part, start=0, end=part.start, continues=False),))
    for _ in read_rows(earlier, settings, counter, context.folder):
        context.advance()
    return Place(input.name, counter.rows + row)


class RowCounter(Observer):
    rows = 0

    def finished(self, rows: int, lines: int) -> None:
        self.rows = rows


@cache
def _reuse_freed_memory() -> None:
    """Once glibc has freed a large allocation, it keeps smaller ones for reuse: blocks stop faulting in new pages."""
    bytes(_LARGE_ALLOCATION_BYTES)


# Telling the user what the steps met.


def report_findings(run: Run, plans: Sequence[ShardPlan], records: Sequence[Record[BuildFacts]]) -> Findings:
    """Give the warnings, and return the figures for the report."""
    done = list(zip(plans, records, strict=True))
    unsplittable: list[UnsplittableFile] = [
        {"name": plan.label, "bytes": plan.ranges[0].file.size, "seconds": record.timing.wall_seconds}
        for plan, record in done
        if plan.unsplittable and plan.size >= _LARGE_FILE_BYTES
    ]
    facts: Findings = {"unsplittable": unsplittable}
    if surrogates := sum(record.facts["surrogates"] for record in records):
        facts["replaced_surrogates"] = surrogates
    if stayed := {str(plan.transform): why for plan in plans if plan.placement and (why := plan.placement.reason)}:
        facts["local_transforms"] = [{"name": name, "reason": reason} for name, reason in stayed.items()]
    _warn(run, done)
    if skipped := sum(dict(record.facts["drops"]["counts"]).get("malformed", 0) for record in records):
        path = _save_skipped(run, done)
        facts["skipped_file"] = str(path)
        rows = "1 malformed row was" if skipped == 1 else f"{skipped:,} malformed rows were"
        run.warn(f"{rows} skipped, and saved to {path}")
    return facts


def _warn(run: Run, done: Sequence[tuple[ShardPlan, Record[BuildFacts]]]) -> None:
    """One warning for each kind of finding, however many files share it."""
    names: dict[str, dict[str, None]] = {}
    for plan, record in done:
        for message, places in record.facts["notes"].items():
            names.setdefault(message, {}).update({plan.ranges[i].file.name + member: None for i, member in places})
    for message, files in names.items():
        run.warn(f"{next(iter(files))}{', like other files,' if len(files) > 1 else ''} {message}")


def _save_skipped(run: Run, done: Sequence[tuple[ShardPlan, Record[BuildFacts]]]) -> Path:
    lists, keys = [], []
    first_line = 0
    for plan, record in done:
        first_line = first_line if plan.ranges[0].continues else 0
        if SKIPPED_NAME in record.files:
            names = [part.file.name for part in plan.ranges]
            lists.append((record.path(SKIPPED_NAME), names, first_line))
            keys.append((record.key, names, first_line))
        first_line += record.facts["lines"]
    step = Step("skipped rows", make_key("skipped", SELECT_VERSION, keys), partial(_join_skipped, lists))
    return run.execute([step])[0].path(SKIPPED_NAME)


def _join_skipped(lists: Sequence[tuple[Path, list[str], int]], context: StepContext) -> dict[str, object]:
    # A byte that is not UTF-8 is written as the JSON escape of its lone surrogate, so that nothing is lost.
    with open(context.folder / SKIPPED_NAME, "w", encoding="utf-8", errors="backslashreplace") as joined:
        for path, names, first_line in lists:
            context.advance()
            with open(path) as file:
                for index, member, word, line, reason, content in map(json.loads, file):
                    row = {"file": names[index] + member, word: first_line + line, "reason": reason}
                    print(json.dumps(row | {"content": content}, ensure_ascii=False), file=joined)
    return {}
