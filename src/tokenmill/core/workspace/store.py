"""The workspace on disk: `<stage>/<key>/` holds a step's files and its record.json."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import psutil
from filelock import FileLock, Timeout

from tokenmill.core.workspace.files import explain_os_errors, make_private_folder
from tokenmill.core.workspace.keys import hash_file
from tokenmill.core.workspace.records import Facts, Record, StoredFile, read_record
from tokenmill.core.workspace.source_files import SourceFile, blaming_changes, check_unchanged
from tokenmill.core.workspace.steps import Cancelled, ProgressCallback, Step, StepContext
from tokenmill.core.workspace.threads import POLL_SECONDS

RECORD_NAME = "record.json"
_FLUSH_SECONDS = 600  # by then the system has written a file to its disk
_BOOT_TIME = psutil.boot_time()


def default_workspace() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TOKENMILL_WORKSPACE") or cache / "tokenmill")


@dataclass(frozen=True)
class Workspace:
    root: Path
    verify: bool = False

    @classmethod
    def open(cls, root: str | Path | None = None, verify: bool = False) -> "Workspace":
        path = Path(root or default_workspace()).expanduser().absolute()
        with explain_os_errors(path, "--workspace"):
            if not root and not os.environ.get("TOKENMILL_WORKSPACE"):  # one that is named may be a team's
                make_private_folder(path)
            for name in ("hashes", "locks", "partial"):
                (path / name).mkdir(parents=True, exist_ok=True)
        return cls(path, verify)

    def load(self, step: Step[Facts]) -> Record[Facts] | None:
        """The step's stored result, if it and all its files are whole."""
        folder = self.root / step.stage / step.key
        try:
            record = read_record((folder / RECORD_NAME).read_bytes())
            if not record or (record.stage, record.key) != (step.stage, step.key):
                return None
            if _may_be_unwritten(folder, record) and not _has_its_hashes(folder, record):
                return None
            os.utime(folder / RECORD_NAME)  # the time of last use: from here on, pruning spares the step
            if not all(self._is_whole(folder / name, file) for name, file in record.files.items()):
                return None
        except (OSError, ValueError):
            return None
        check_unchanged(step.inputs)  # the key may stand for a mix of two versions
        used = record.model_copy(update={"label": step.label, "folder": folder, "cached": True})
        return cast(Record[Facts], used)  # a key stands for one kind of work

    def complete(self, step: Step[Facts], progress: ProgressCallback | None = None) -> Record[Facts]:
        """Load the step's result, or build it. Of two runs that want one key, the second waits for the first."""
        if record := self.load(step):
            return record
        progress = progress or ProgressCallback()
        with explain_os_errors(self.root, "--workspace"):
            while not progress.stop.is_set():
                with self.locked(f"{step.stage}-{step.key}", POLL_SECONDS) as acquired:
                    if acquired:
                        return self.load(step) or self._build(step, progress)
        raise Cancelled

    def before_hashing(self, files: Sequence[SourceFile]) -> None:
        """Source files are about to be read whole for their hash. A dry run's view of the workspace stops that."""

    @contextmanager
    def locked(self, name: str, seconds: float = 0) -> Iterator[bool]:
        """Hold the lock `name`, if it can be had within `seconds`. Yields whether it could."""
        path = self.root / "locks" / name
        lock = FileLock(path)
        if not _acquired(lock, seconds):
            yield False
            return
        try:
            yield True
        finally:
            with suppress(OSError):
                path.unlink()  # whoever waits on the unlinked file notices, and locks a new one
            lock.release()

    def _is_whole(self, path: Path, file: StoredFile) -> bool:
        stat = path.stat()
        if stat.st_size != file.size:
            return False
        return (stat.st_mtime_ns == file.mtime_ns and not self.verify) or hash_file(path) == file.hash

    def _build(self, step: Step[Facts], progress: ProgressCallback) -> Record[Facts]:
        partial = self.root / "partial" / f"{step.stage}-{step.key}"
        folder = self.root / step.stage / step.key
        shutil.rmtree(partial, ignore_errors=True)  # left by a killed run
        partial.mkdir(parents=True)
        try:
            with blaming_changes(step.inputs):
                record = _perform(step, StepContext(partial, progress))
            check_unchanged(step.inputs)
            (partial / RECORD_NAME).write_bytes(record.stored())
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(exist_ok=True)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return record.model_copy(update={"label": step.label, "folder": folder})


def _may_be_unwritten(folder: Path, record: Record) -> bool:
    """A power cut can leave a new file with its size and time, but without its content. A later use rules that out."""
    used = (folder / RECORD_NAME).stat().st_mtime
    return used < _BOOT_TIME and any(used - file.mtime_ns / 1e9 < _FLUSH_SECONDS for file in record.files.values())


def _has_its_hashes(folder: Path, record: Record) -> bool:
    return all(hash_file(folder / name) == file.hash for name, file in record.files.items())


def _acquired(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _perform(step: Step[Facts], context: StepContext) -> Record[Facts]:
    wall_start = time.perf_counter()
    with context.clocked():
        facts = context.perform(step.work)
        with context.writing():
            paths = sorted(path for path in context.folder.rglob("*") if path.is_file())
            files = {path.relative_to(context.folder).as_posix(): _describe(path, context) for path in paths}
    context.timing.wall_seconds = time.perf_counter() - wall_start
    return Record(
        stage=step.stage, key=step.key, files=files, facts=facts, warnings=context.warnings, timing=context.timing
    )


def _describe(path: Path, context: StepContext) -> StoredFile:
    stat = path.stat()
    return StoredFile(size=stat.st_size, hash=context.hashes.get(path) or hash_file(path), mtime_ns=stat.st_mtime_ns)
