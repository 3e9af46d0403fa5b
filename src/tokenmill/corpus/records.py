"""What the corpus stages hand on: source files, then shards."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: Path  # on a local disk; its suffixes say the format
    name: str  # for people: the path as given, or a URL without its secrets
    size: int
    source: int  # the position of its source in the job
    hash: str | None = None  # known for downloads; other files are hashed when they are selected


@dataclass(frozen=True)
class Shard:
    """Some of the selected documents, in order. Read them with `reading.ShardReader`."""

    key: str  # equal keys mean equal documents and kept columns
    label: str
    source: int
    text_bytes: int  # about


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Shard]]  # `train`, and `validation` if asked for
    training: list[Shard]  # what the tokenizer learns from: the train split, or a sample of it
