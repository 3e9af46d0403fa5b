"""A user's file, as it was when the run listed it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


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
    split: str = "train"  # of the dataset, where its documents go
