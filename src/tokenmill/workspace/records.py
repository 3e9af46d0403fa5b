"""The small typed records that stages hand each other: files and figures, never data."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

RECORD_FORMAT = 1
USE = {"label", "folder", "cached", "remote"}


class StoredFile(BaseModel):
    size: int
    hash: str
    mtime_ns: int


class TaskTiming(BaseModel):
    """What one task did. Time that is neither reading nor writing is computing."""

    started: float = 0  # seconds since the epoch
    wall_seconds: float = 0
    cpu_seconds: float = 0  # of the task's own thread
    queued_seconds: float = 0  # in which that thread was ready, but had no core
    read_seconds: float = 0
    write_seconds: float = 0
    rows: int = 0
    bytes: int = 0
    spilled_bytes: int = 0
    worker: str = ""


class Record(BaseModel):
    """A finished step. The fields in `USE` describe this run's use of it; the rest is stored."""

    format_version: int = RECORD_FORMAT
    stage: str
    key: str
    files: dict[str, StoredFile]
    facts: dict[str, Any]
    warnings: list[str]
    timing: TaskTiming
    label: str = ""
    folder: Path = Path()
    cached: bool = False
    remote: bool = False  # made by another process, whose CPU time ours does not include

    def path(self, name: str) -> Path:
        return self.folder / name
