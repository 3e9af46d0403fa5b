"""Shards of documents, which selection makes and the later stages read."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.steps import Step, Work


@dataclass(frozen=True)
class RowGroups:
    """Row groups of a Parquet file: one that selection wrote, or a source that needed no change."""

    path: Path
    name: str
    row_groups: tuple[int, ...] | None = None  # None: all
    column: str = "text"
    kept: tuple[str, ...] = ()  # the file's names for the kept columns
    modified_ns: int | None = None  # of a source, whose texts are yet unchecked and which must not change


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

    def step(self, key: str, work: Work, verb: str = "", after: tuple[str, ...] = ()) -> Step:
        """A step that reads this shard."""
        label = f"{verb} {self.label}" if verb else self.label
        return Step(label, key, work, self.text_bytes, after=self.made_by + after, inputs=self.inputs)


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Shard]]  # each in the order of the sources
    training: list[Shard]  # what the tokenizer learns from: the train split, or a sample of it
