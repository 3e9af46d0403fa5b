"""A step is one cacheable piece of a stage. It knows nothing of what executes it."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, TypeVar

from tokenmill.core.workspace.budget import Pace
from tokenmill.core.workspace.keys import HashedFile
from tokenmill.core.workspace.process_pool import cpu_account
from tokenmill.core.workspace.records import Facts, TaskTiming
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.threads import POLL_SECONDS

T = TypeVar("T")

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)  # of the step that this thread works on


class Cancelled(BaseException):
    """The run has failed elsewhere or was interrupted, so this step stops too."""


@dataclass
class ProgressCallback:
    """How steps report their progress, and learn that they must stop."""

    on_bytes: Callable[[int], None] = lambda size: None
    stop: threading.Event = field(default_factory=threading.Event)


def check_stop() -> None:
    """For a long loop in Python, however deep inside a step: it raises `Cancelled` once the step must stop."""
    if (stop := _stop.get()) and stop.is_set():
        raise Cancelled


def result_of(future: Future[T]) -> T:
    """Wait for it inside a step, as long as that need not stop."""
    while wait([future], POLL_SECONDS).not_done:
        check_stop()
    check_stop()
    return future.result()


@contextmanager
def on_stop(interrupt: Callable[[], object]) -> Iterator[None]:
    """For a long call into a library. Once the step must stop, another thread calls `interrupt` until the block has
    ended, since a library may miss one call. The block then raises `Cancelled`. Outside a step this does nothing."""
    if (stop := _stop.get()) is None:
        yield
        return
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(POLL_SECONDS):
            if stop.is_set():
                interrupt()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        if stop.is_set():
            raise Cancelled


class StepContext:
    """A step while it runs: its folder, and its meters. Files left in `folder` become its result."""

    def __init__(self, folder: Path, progress: ProgressCallback | None = None) -> None:
        self.folder = folder
        self.warnings: list[str] = []
        self.hashes: dict[Path, str] = {}  # of the files from `create`
        self.timing = TaskTiming(started=time.time(), worker=f"{os.getpid()}/{threading.current_thread().name}")
        self.progress = progress or ProgressCallback()

    def perform(self, work: "Work[Facts]") -> Facts:
        def charge(seconds: float) -> None:
            self.timing.cpu_seconds += seconds

        stop, account = _stop.set(self.progress.stop), cpu_account.set(charge)
        try:
            return work(self)
        finally:
            _stop.reset(stop)
            cpu_account.reset(account)

    @contextmanager
    def clocked(self) -> Iterator[None]:
        """Add what this thread spends in the block, on a core and waiting for one."""
        cpu_start, queued_start = time.thread_time(), _queued_seconds()
        yield
        self.timing.cpu_seconds += time.thread_time() - cpu_start
        self.timing.queued_seconds += _queued_seconds() - queued_start

    def advance(self, rows: int = 0, size: int = 0) -> None:
        """Count work done. Call it every second or so: it is also where a cancelled step stops."""
        if self.progress.stop.is_set():
            raise Cancelled
        self.timing.rows += rows
        self.timing.bytes += size
        self.progress.on_bytes(size)

    def warn(self, message: str) -> None:
        """Stored with the result, so that a cached rerun repeats it."""
        if message not in self.warnings:
            self.warnings.append(message)

    @contextmanager
    def create(self, name: str) -> Iterator[HashedFile]:
        """For a large file of the result, which is hashed as it is written. Do not change it afterwards."""
        with HashedFile(self.folder / name) as file:
            yield file
        self.hashes[self.folder / name] = file.digest.hexdigest()

    @contextmanager
    def reading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timing.read_seconds += time.perf_counter() - start

    @contextmanager
    def writing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timing.write_seconds += time.perf_counter() - start

    def read(self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, counting the wait for each as reading."""
        start = time.perf_counter()
        for item in items:
            self.timing.read_seconds += time.perf_counter() - start
            yield item
            start = time.perf_counter()


def _queued_seconds() -> float:
    """How long this thread has waited for a core. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0


Work = Callable[[StepContext], Facts]


@dataclass(frozen=True)
class Step(Generic[Facts]):
    """`work` fills the step's folder and returns JSON facts. It must pickle: use `partial` on a module's function."""

    label: str  # for people; never holds a secret
    key: str
    work: Work[Facts] = field(repr=False)
    size: int = 0  # about what `StepContext.advance` will add up to
    unit: Literal["bytes", "tokens"] = "bytes"  # of `size`
    after: tuple[str, ...] = ()  # the keys of the steps whose results it uses; default: the run's last batch of steps
    inputs: tuple[SourceFile, ...] = field(default=(), repr=False)  # the users' files that it reads
    stage: str = ""  # the run fills it in
    pace: Pace | None = None  # if the work may move to a worker process
