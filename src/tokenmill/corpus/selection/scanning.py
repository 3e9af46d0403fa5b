"""Finding out which columns some files have. The answer is stored by their content, so no file is scanned twice.

A look reads the first rows of each file. A survey reads all rows, and is made only where the answer depends on them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.formats import schemas
from tokenmill.corpus.formats.archives import data_files
from tokenmill.corpus.formats.column_choice import WORDLESS, FileColumns, Survey
from tokenmill.corpus.formats.column_names import partitions_of
from tokenmill.corpus.formats.file_types import ARCHIVES
from tokenmill.corpus.formats.inputs import Observer
from tokenmill.corpus.formats.json_types import TOO_DEEP
from tokenmill.corpus.formats.schemas import FieldPath, Leaf
from tokenmill.corpus.formats.small_files import read_ahead
from tokenmill.corpus.selection.file_ranges import READERS, FileGroup, FileRange, decoded, numbered_label, open_range
from tokenmill.settings import SelectSettings

SCAN_VERSION = 2
_FIRST_MEMBERS = 200  # of an archive, in a look
_PROGRESS_BYTES = 1 << 18
_KINDS = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string(), pa.struct([]), WORDLESS, TOO_DEEP)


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


StoredLeaves = list[tuple[FieldPath, int]]  # each with its place in `_KINDS`


class StoredColumns(TypedDict):
    """A `FileColumns` as JSON."""

    leaves: StoredLeaves  # without those that `declared` gives
    declared: str | None
    complete: bool
    bare: bool
    header_line: int
    kind: str
    words: dict[str, int]
    keys: Sequence[str]
    leaves_as_row: StoredLeaves | None


class ScanFacts(TypedDict):
    entries: list[StoredColumns]
    places: list[tuple[int, str]]
    partitions: dict[str, list[str]]
    complete: bool


@dataclass
class Scan:
    """What some files showed. Files with the same top-level columns share an entry."""

    entries: list[FileColumns] = field(default_factory=list)
    # For each entry, its first file. That is a position and a member, since a stored scan may serve under new names.
    places: list[tuple[int, str]] = field(default_factory=list)
    partitions: dict[str, list[str]] = field(default_factory=dict)  # the values in the folder names inside archives
    complete: bool = True

    def to_facts(self) -> ScanFacts:
        entries = [*map(_to_json, self.entries)]
        return {"entries": entries, "places": self.places, "partitions": self.partitions, "complete": self.complete}

    @classmethod
    def from_facts(cls, facts: ScanFacts) -> "Scan":
        return cls([*map(_from_json, facts["entries"])], facts["places"], facts["partitions"], facts["complete"])


def look_at(workspace: Workspace, group: FileGroup) -> Scan:
    """A look is too quick to be shown as a step. A Parquet file's footer is read again each time."""
    if group.is_text:
        return Scan([FileColumns(bare=True, kind="text")], [(0, "")])
    ranges = tuple(map(FileRange, group.files))
    if group.is_parquet:
        return _scan(ranges, group.settings, None, Observer(), workspace.root)
    work = partial(_scan_step, ranges, group.settings, None, 0)
    step = Step(group.label, _key(group, "look"), work, inputs=tuple(group.files), stage="select")
    return Scan.from_facts(workspace.complete(step).facts)


def survey_steps(group: FileGroup, survey: Survey) -> list[Step[ScanFacts]]:
    key = _key(group, sorted(survey.typed), survey.all_columns, sorted(survey.row_keys))
    cut = group.cut() if group.is_large else []
    parts = (
        [((part,), size) for part, size in cut] if len(cut) > 1 else [(tuple(map(FileRange, group.files)), group.size)]
    )
    return [
        Step(
            f"types of {numbered_label(group.label, position, len(parts))}",
            make_key(key, ranges[0].start, ranges[0].end),
            partial(_scan_step, ranges, group.settings, survey, size),
            size,
            inputs=tuple(group.files),
        )
        for position, (ranges, size) in enumerate(parts)
    ]


def _key(group: FileGroup, *purpose: Any) -> str:
    reading = group.settings.changed(lambda marks: marks.decides == "rows")
    return make_key("columns", SCAN_VERSION, purpose, reading, group.format_key, group.whole_hash)


def _scan_step(
    ranges: Sequence[FileRange], settings: SelectSettings, survey: Survey | None, size: int, context: StepContext
) -> ScanFacts:
    progress = Progress(context, size)
    with context.reading():
        scan = _scan(ranges, settings, survey, progress, context.folder)
    progress.report()
    return scan.to_facts()


def _scan(
    ranges: Sequence[FileRange], settings: SelectSettings, survey: Survey | None, observer: Observer, scratch: Path
) -> Scan:
    scan = Scan()
    alike: dict[Any, FileColumns] = {}
    partitions: dict[str, set[str]] = {}
    for index, member, columns in _columns(ranges, settings, survey, observer, scratch):
        scan.complete &= columns.complete
        for key, value in partitions_of(member).items():
            partitions.setdefault(key, set()).add(value)
        declared = columns.declared and columns.declared.serialize().to_pybytes()
        kind = (
            declared,
            columns.kind,
            columns.bare,
            columns.header_line,
            columns.keys,
            columns.leaves_as_row is None,
            *(columns.leaves if declared else columns.names),
        )
        if (entry := alike.setdefault(kind, columns)) is columns:
            scan.entries.append(columns)
            scan.places.append((index, member))
        else:
            entry.leaves |= columns.leaves
            entry.words = dict(Counter(entry.words) + Counter(columns.words)) if columns.words else entry.words
    scan.partitions = {key: sorted(values) for key, values in partitions.items()}
    return scan


def _columns(
    ranges: Sequence[FileRange], settings: SelectSettings, survey: Survey | None, observer: Observer, scratch: Path
) -> Iterator[tuple[int, str, FileColumns]]:
    for index, (part, ahead) in enumerate(zip(ranges, read_ahead([part.file for part in ranges]), strict=True)):
        opened = open_range(part, settings, observer, index, ahead)
        seen, input = 0, opened
        with closing(data_files(opened, scratch, first_rows=survey is None)) as inputs:
            for input in islice(inputs, _FIRST_MEMBERS if survey is None else None):
                seen += 1
                if columns := READERS[input.kind].columns_of(decoded(input), survey):
                    columns.kind = input.kind
                    yield index, input.member, columns
        if opened.kind in ARCHIVES and survey is None:
            # It stands for the members that were not seen. A look at a tar also ends at a large one.
            has_more = seen == _FIRST_MEMBERS or (opened.kind == "tar" and input.content is None)
            yield index, "", FileColumns(complete=False, kind="" if has_more else opened.kind)


def _to_json(entry: FileColumns) -> StoredColumns:
    return {
        "leaves": _leaves_to_json(entry.leaves, entry.declared),
        "declared": schemas.to_json(entry.declared) if entry.declared else None,
        "complete": entry.complete,
        "bare": entry.bare,
        "header_line": entry.header_line,
        "kind": entry.kind,
        "words": entry.words,
        "keys": entry.keys,
        "leaves_as_row": _leaves_to_json(entry.leaves_as_row, None) if entry.leaves_as_row else None,
    }


def _from_json(stored: StoredColumns) -> FileColumns:
    declared = schemas.from_json(stored["declared"]) if stored["declared"] else None
    return FileColumns(
        dict.fromkeys(_plain_leaves(declared)) | _leaves_from_json(stored["leaves"]),
        declared,
        stored["complete"],
        stored["bare"],
        stored["header_line"],
        stored["kind"],
        stored["words"],
        tuple(stored["keys"]),
        _leaves_from_json(stored["leaves_as_row"]) if stored["leaves_as_row"] else None,
    )


def _plain_leaves(declared: pa.Schema | None) -> list[Leaf]:
    return schemas.leaves_of(pa.schema([field for field in declared or () if not schemas.holds_json(field.type)]))


def _leaves_to_json(leaves: dict[Leaf, None], declared: pa.Schema | None) -> StoredLeaves:
    known = set(_plain_leaves(declared))
    return [(path, _KINDS.index(kind)) for path, kind in leaves if (path, kind) not in known]


def _leaves_from_json(stored: StoredLeaves) -> dict[Leaf, None]:
    return {(tuple(path), _KINDS[kind]): None for path, kind in stored}
