"""A transcript tells what a run does, as it happens: its tasks with their edges and times, its log and its end.

The run appends entries to a file, and needs neither Prefect nor a server for that. flows/relay.py reads them, at once
or days later, and shows them as a flow run. It answers in a second file, which is how a Cancel reaches the run.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from filelock import FileLock, Timeout

from tokenmill.core.workspace.files import write_atomically

TRANSCRIPT_FORMAT = 1
READ_SECONDS = 0.03  # between two looks at a file that the other side writes
Ending = Literal["Completed", "Cached", "Skipped", "Written", "Failed", "Cancelled", "Crashed"]
Stop = Literal["cancelled", "deleted", "suspended"]


@dataclass(kw_only=True)
class Entry:
    at: float = field(default_factory=time.time)


@dataclass
class RunBegan(Entry):
    flow: str
    name: str
    tags: list[str]
    settings: dict[str, Any]
    format_version: int = TRANSCRIPT_FORMAT


@dataclass
class TaskBegan(Entry):
    number: int
    stage: str
    description: str | None
    name: str
    upstream: list[int]


@dataclass
class TaskEnded(Entry):
    number: int
    state: Ending
    message: str | None = None
    summary: str | None = None  # for its log, as the warnings are
    warnings: list[str] = field(default_factory=list)


@dataclass
class Logged(Entry):
    level: int
    message: str


@dataclass
class Progressed(Entry):
    percent: int
    text: str


@dataclass
class Reported(Entry):
    key: str
    markdown: str
    description: str | None


@dataclass
class LastLook(Entry):
    """The run is about to write its output, and waits to hear whether it should."""


@dataclass
class RunEnded(Entry):
    state: Ending
    message: str | None = None


_KINDS = {kind.__name__: kind for kind in Entry.__subclasses__()}


@dataclass(frozen=True)
class Answer:
    """What the relay has to tell the run."""

    run_id: str | None = None
    stop: Stop | None = None
    is_paused: bool = False
    fault: str | None = None  # why the server cannot be told
    has_looked: bool = False
    is_done: bool = False


class Transcript:
    """The reader's side. A transcript's writer holds a lock, which the system frees however that process ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock_path, self._answer_path = path, path.with_suffix(".lock"), path.with_suffix(".answer")
        self._read = 0

    @classmethod
    def new(cls, folder: Path) -> "Transcript":
        return cls(folder / f"{time.time_ns()}-{os.urandom(4).hex()}.jsonl")

    @classmethod
    def all_in(cls, folder: Path) -> list["Transcript"]:
        """The oldest comes first."""
        return [cls(path) for path in sorted(folder.glob("*.jsonl"))]

    def is_being_written(self) -> bool:
        return is_locked(self.lock_path)

    def new_entries(self) -> list[Entry]:
        """A line that a full disk or a power cut has damaged is passed over."""
        with open(self.path, "rb") as file:
            file.seek(self._read)
            *lines, rest = file.read().split(b"\n")
            self._read = file.tell() - len(rest)
        entries = []
        for line in lines:
            with suppress(ValueError):
                kind, fields = json.loads(line, parse_constant=str)  # no server takes Infinity
                entries.append(_KINDS[kind](**fields))
        return entries

    def answer(self) -> Answer | None:
        with suppress(OSError, ValueError, TypeError):
            return Answer(**json.loads(self._answer_path.read_bytes()))
        return None

    def give(self, answer: Answer) -> None:
        write_atomically(self._answer_path, json.dumps(vars(answer)).encode())

    def delete(self) -> None:
        for path in (self.path, self.lock_path, self._answer_path):
            path.unlink(missing_ok=True)


class TranscriptWriter:
    """The run's side. Without a transcript it keeps nothing. `is_heard` says whether a relay is at work just now."""

    def __init__(self, transcript: Transcript | None = None, is_heard: Callable[[], bool] = lambda: False) -> None:
        self.transcript, self._is_heard = transcript, is_heard
        self._answer, self._writing = Answer(), threading.Lock()
        self.has_begun = False
        self._file: BinaryIO | None = None
        if transcript:
            self._lock = FileLock(transcript.lock_path, thread_local=False)
            self._lock.acquire()
            self._file = open(transcript.path, "xb", buffering=0)  # noqa: SIM115

    def write(self, entry: Entry) -> None:
        self.has_begun = True
        line = json.dumps([type(entry).__name__, vars(entry)], ensure_ascii=False, default=str)
        with self._writing, suppress(OSError):  # the history is not worth the run
            if self._file:
                self._file.write(f"{line}\n".encode(errors="replace"))  # a file's name may not be text

    def answer(self) -> Answer:
        self._answer = (self.transcript and self.transcript.answer()) or self._answer
        return self._answer

    def is_heard(self) -> bool:
        return self.transcript is not None and self._is_heard() and self.transcript.path.exists()

    def wait_for(self, is_enough: Callable[[Answer], object], seconds: float) -> Answer:
        deadline = time.monotonic() + seconds
        while not is_enough(self.answer()) and self.is_heard() and time.monotonic() < deadline:
            time.sleep(READ_SECONDS)
        return self.answer()

    def close(self) -> None:
        with self._writing:
            if self._file:
                self._file.close()
                self._file = None
                self._lock.release()


def relay_lock(folder: Path) -> Path:
    """Held by the one relay that reads the transcripts in this folder."""
    return folder / "relay.lock"


def is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
