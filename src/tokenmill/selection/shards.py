"""What the corpus stages hand on: source files, then shards."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa


class Stamp(NamedTuple):
    """Beside its size, what shows that a local file is not as it was."""

    changed_ns: int
    modified_ns: int
    inode: int


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: Path  # on a local disk; its suffixes say the format
    name: str  # for people: the path as given, or a URL without its secrets
    size: int
    source: int  # the position of its source in the job
    hash: str | None = None  # known for downloads; other files are hashed when they are selected
    stamp: Stamp | None = None  # of those others, when they were listed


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


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Shard]]  # `train`, and `validation` if asked for
    training: list[Shard]  # what the tokenizer learns from: the train split, or a sample of it
