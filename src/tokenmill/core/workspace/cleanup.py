"""Listing and pruning the workspace. Only what has the names that we give is touched.

A step is pruned under its lock. Its record is hidden first and checked afterwards: a run that loads the step marks
the record as used, so either the mark is seen here, or the run finds no record and waits for the lock.
"""

import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.leases import running_since
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.store import RECORD_NAME, Workspace

UNFINISHED = "unfinished"
_HIDDEN_RECORD = "record.pruned"
_KEY = re.compile(r"[0-9a-f]{32}")
_CLOCK_TICK_NS = 20 * 10**6


@dataclass(frozen=True)
class Entry:
    """A finished step, or what an unfinished one has left."""

    stage: str
    path: Path
    size: int
    shared: int  # of `size`: the bytes that are also an output's, and stay on the disk as long as that does
    used_ns: int


@dataclass(frozen=True)
class Removal:
    removed: list[Entry]
    in_use: list[Entry]  # due to go, but spared for a running job


def list_entries(workspace: Workspace, stages: Sequence[str]) -> list[Entry]:
    """The least recently used come first."""
    unfinished = re.compile(rf"(?:{'|'.join(stages)})-[0-9a-f]{{32}}(?:\.resume)?|spool-\w+")
    found = [(stage, path) for stage in stages for path in _named(workspace.root / stage, _KEY)]
    found += [(UNFINISHED, path) for path in _named(workspace.root / "partial", unfinished)]
    entries = []
    for stage, path in found:
        with suppress(FileNotFoundError):  # finished or pruned meanwhile
            entries += [entry] if (entry := _entry(stage, path)) else []
    return sorted(entries, key=lambda entry: (entry.used_ns, entry.path))


def prune(
    workspace: Workspace,
    stages: Sequence[str],
    older_than: float | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
) -> Removal:
    """Remove what was last used over `older_than` seconds ago, then the least recently used down to `max_size`."""
    entries = list_entries(workspace, stages)
    cutoff = 0 if older_than is None else time.time_ns() - int(older_than * 10**9)
    left = sum(entry.size for entry in entries)
    result = Removal([], [])
    for entry in entries:
        if entry.used_ns >= cutoff and (max_size is None or 0 < max_size >= left):
            break
        if _in_use(workspace, entry.used_ns) or not (dry_run or _remove(workspace, entry)):
            result.in_use.append(entry)
        else:
            result.removed.append(entry)
            left -= entry.size
    if not dry_run:
        _forget_hashes(workspace, time.time_ns() if max_size == 0 else cutoff)
    return result


def replace_earlier(workspace: Workspace, stage: str, function: str, steps: Sequence[Step]) -> None:
    """For steps that no later run can reuse. Remove those that did the same work before, so that no copies pile up."""
    for step in steps:
        slot = workspace.root / "latest" / make_key(stage, function, step.label, [str(f.path) for f in step.inputs])
        slot.mkdir(parents=True, exist_ok=True)
        for marker in _named(slot, _KEY):
            folder = workspace.root / stage / marker.name
            with suppress(FileNotFoundError):
                entry = _entry(stage, folder) if folder.exists() else None
                if not _in_use(workspace, marker.stat().st_mtime_ns) and (not entry or _remove(workspace, entry)):
                    marker.unlink()
        (slot / step.key).touch()


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.glob("*") if pattern.fullmatch(path.name) and not path.is_symlink()]


def _entry(stage: str, path: Path) -> Entry | None:
    files = {item: item.lstat() for item in (path.rglob("*") if path.is_dir() else [path]) if not item.is_dir()}
    if stage == UNFINISHED:
        used = max(stat.st_mtime_ns for stat in (path.lstat(), *files.values()))
    elif record := files.get(path / RECORD_NAME) or files.get(path / _HIDDEN_RECORD):
        used = record.st_mtime_ns
    else:
        return None
    size = sum(stat.st_size for stat in files.values())
    return Entry(stage, path, size, sum(stat.st_size for stat in files.values() if stat.st_nlink > 1), used)


def _in_use(workspace: Workspace, used_ns: int) -> bool:
    return any(used_ns >= start - _CLOCK_TICK_NS for start in running_since(workspace.root))


def _remove(workspace: Workspace, entry: Entry) -> bool:
    path = entry.path
    name = path.name.removesuffix(".resume") if entry.stage == UNFINISHED else f"{entry.stage}-{path.name}"
    with workspace.locked(name) as acquired, suppress(FileNotFoundError):
        if not acquired or (entry.stage != UNFINISHED and not _withdraw(workspace, path)):
            return False
        trash = workspace.root / "partial" / name  # where a killed pruning leaves it for the next
        if entry.stage != UNFINISHED:
            shutil.rmtree(trash, ignore_errors=True)
            path = path.rename(trash)
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return True


def _withdraw(workspace: Workspace, folder: Path) -> bool:
    record, hidden = folder / RECORD_NAME, folder / _HIDDEN_RECORD
    if record.exists():
        record.replace(hidden)
    if _in_use(workspace, hidden.stat().st_mtime_ns):
        hidden.replace(record)
        return False
    return True


def _forget_hashes(workspace: Workspace, before_ns: int) -> None:
    """Losing a remembered hash costs one more read of its file, and never a result."""
    for memo in _named(workspace.root / "hashes", _KEY):
        with suppress(FileNotFoundError):
            if memo.stat().st_mtime_ns < before_ns:
                memo.unlink()
