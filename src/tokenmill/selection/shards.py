"""Shards of documents, which selection makes and the later stages read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from tokenmill.selection.drops import Drops
from tokenmill.selection.origins import RowLog
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.steps import Step, Work


@dataclass(frozen=True)
class RowGroups:
    """Row groups of a Parquet file: one that selection wrote, or a source that needed no change."""

    path: Path
    name: str
    row_groups: tuple[int, ...] | None = None  # None: all
    column: str = "text"
    kept: tuple[str | None, ...] = ()  # the file's names for the kept columns; None for one that it lacks
    modified_ns: int | None = None  # of a source, whose texts are yet unchecked and which must not change
    first_row: int = 0  # of a source: how many rows come before these row groups
    rows: int = 0  # of a source: how many rows they hold


@dataclass(frozen=True)
class Mask:
    path: Path  # one byte per document of the shard's parts: its role
    roles: tuple[int, ...]  # those that belong to the shard


@dataclass(frozen=True)
class Shard:
    """Some of the selected documents, in order. Read them with `reading.ShardReader`."""

    key: str  # equal keys mean equal documents and kept columns
    label: str
    source: int
    text_bytes: int  # about
    parts: tuple[RowGroups, ...] = ()
    rows: int = 0  # at most: a source's null and empty texts are found when it is read
    position: int = 0  # in the corpus; the masked shards of the same parts share it
    kept: pa.Schema = pa.schema([])
    mask: Mask | None = None
    split: str = "train"  # that its files were given
    inputs: tuple[SourceFile, ...] = ()  # the users' files that reading it opens
    made_by: tuple[str, ...] = ()  # the keys of the steps that made it
    log: RowLog | None = field(default=None, compare=False, repr=False)  # None if the parts are a source's own files
    first_document: int = 0  # among those that the log's rows gave

    def step(self, key: str, work: Work, verb: str = "", after: tuple[str, ...] = ()) -> Step:
        """A step that reads this shard."""
        label = f"{verb} {self.label}" if verb else self.label
        return Step(label, key, work, self.text_bytes, after=self.made_by + after, inputs=self.inputs)

    def row_log(self, blanks: Drops) -> RowLog:
        """Where the documents came from. `blanks` are the null and empty texts that were found in a source's files."""
        runs = tuple((position, part.first_row, part.rows) for position, part in enumerate(self.parts))
        return self.log or RowLog(self.source, tuple(part.name for part in self.parts), runs, blanks)


@dataclass(frozen=True)
class Verdicts:
    """What the masks decided about each document of one shard."""

    shard: Shard  # without a mask
    mask: Path
    originals: Path | None  # an array with a row for each copy: its document, and its original's shard and document
    reasons: Mapping[int, str]  # the mask's bytes that mean "dropped"


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Shard]]  # each in the order of the sources
    training: list[Shard]  # what the tokenizer learns from: the train split, or a sample of it
    verdicts: tuple[Verdicts, ...] = ()  # for every selected shard, if any mask applies
