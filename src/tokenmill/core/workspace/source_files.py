"""A user's file, as it was when the run listed it, and holding the run to that."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tokenmill.errors import TokenmillError

_FINE_TICK_NS = 16 * 10**6
_COARSE_TICK_NS = 2 * 10**9  # of FAT; others that keep whole seconds tick once a second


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
    relative: str = ""  # its path within the source's folder or glob; empty if the source is this very file
    members: frozenset[str] | None = None  # of an archive, the paths that are read; None for all that hold data


def stamp_of(stat: os.stat_result) -> Stamp:
    return Stamp(stat.st_ctime_ns, stat.st_mtime_ns, stat.st_ino)


def wait_until_stamps_tell(stamps: Sequence[Stamp]) -> None:
    """A file that is written twice within one tick of its file system's clock keeps its stamp. Let that tick end."""
    latest = max((stamp.changed_ns for stamp in stamps), default=0)
    tick = _FINE_TICK_NS if latest % 10**9 else _COARSE_TICK_NS
    if 0 < (wait := latest + tick - time.time_ns()) <= 2 * tick:  # a longer one only shows that two clocks differ
        time.sleep(wait / 1e9)


def change_of(file: SourceFile, strictly: bool = True) -> Literal["changed", "was removed"] | None:
    """What has become of a user's file since it was listed. None if nothing has; a download never changes.

    Long after a run, do not ask `strictly`: a chmod or a restored backup keeps only the size and the time of writing.
    """
    if file.stamp is None:
        return None
    try:
        stat = os.stat(file.path)
    except OSError:
        return "was removed"
    is_same = stamp_of(stat) == file.stamp if strictly else stat.st_mtime_ns == file.stamp.modified_ns
    return None if is_same and stat.st_size == file.size else "changed"


def check_unchanged(files: Iterable[SourceFile], strictly: bool = True) -> None:
    for file in files:
        if change := change_of(file, strictly):
            raise TokenmillError(
                f"{file.name} {change} while this run was reading it, so what was read since is discarded. "
                "Run again when nothing is writing to it."
            ) from None


@contextmanager
def blaming_changes(files: Iterable[SourceFile]) -> Iterator[None]:
    """A file that is cut while it is read looks malformed. If the block fails, name the change as the cause."""
    try:
        yield
    except Exception:
        check_unchanged(files)
        raise
