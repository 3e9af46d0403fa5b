"""The small typed records that stages hand each other: files and figures, never data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Generic

import xxhash
from pydantic import BaseModel, ValidationError
from typing_extensions import TypeVar

# A step's facts are JSON values, described by a TypedDict. Who does not name that type can read nothing from them.
Facts = TypeVar("Facts", bound=Mapping[str, object], default=Mapping[str, object], covariant=True)

RECORD_FORMAT = 2
USE = {"label", "folder", "cached", "remote"}
_CHECKSUM = b'{"checksum":"%s",'  # the start of a record, with the hash of the rest
_CHECKSUM_BYTES = len(_CHECKSUM % xxhash.xxh3_64_hexdigest(b"").encode())


class StoredFile(BaseModel):
    size: int
    hash: str
    mtime_ns: int


class TaskTiming(BaseModel):
    """What one step did. Time that is neither reading nor writing is computing."""

    started: float = 0  # seconds since the epoch
    wall_seconds: float = 0
    cpu_seconds: float = 0  # of the step's own thread
    queued_seconds: float = 0  # in which that thread was ready, but had no core
    read_seconds: float = 0
    write_seconds: float = 0
    rows: int = 0
    bytes: int = 0
    spilled_bytes: int = 0
    worker: str = ""


class Record(BaseModel, Generic[Facts]):
    """A finished step. The fields in `USE` describe this run's use of it; the rest is stored."""

    format_version: int = RECORD_FORMAT
    stage: str
    key: str
    files: dict[str, StoredFile]
    facts: Facts
    warnings: list[str]
    timing: TaskTiming
    checked: bool = True  # False if an earlier release made it from a result of format 1, which may have been stale
    label: str = ""
    folder: Path = Path()
    cached: bool = False
    remote: bool = False  # made by another process, whose CPU time ours does not include

    def __class_getitem__(cls, facts: object) -> type["Record"]:  # type: ignore[override]
        """Only mypy reads the type of the facts. Pydantic would build a model for each, while modules are imported."""
        return cls

    def path(self, name: str) -> Path:
        return self.folder / name

    def stored(self) -> bytes:
        rest = self.model_dump_json(exclude=USE).encode().removeprefix(b"{")
        return _checksum(rest) + rest


def read_record(content: bytes) -> Record | None:
    """None if the record is damaged, of another format, or not to be trusted."""
    try:
        record = Record.model_validate_json(content)
    except ValidationError:
        return None
    is_whole = content[:_CHECKSUM_BYTES] == _checksum(content[_CHECKSUM_BYTES:])
    return record if is_whole and record.format_version == RECORD_FORMAT and record.checked else None


def _checksum(rest: bytes) -> bytes:
    return _CHECKSUM % xxhash.xxh3_64_hexdigest(rest).encode()
