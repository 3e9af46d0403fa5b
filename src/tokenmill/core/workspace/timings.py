"""What a run measures: steps, stages and the whole. The reports are made from these alone."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from tokenmill.core.workspace import process_pool
from tokenmill.core.workspace.budget import Budget
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.source_files import SourceFile

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_CHILD_SEARCH = 20  # listing the children reads all of /proc
_compilations: list[float] = []  # the seconds of each in this process


@dataclass
class StageLog:
    name: str
    started: float  # seconds since the epoch
    wall_seconds: float = 0
    cpu_seconds: float = 0
    peak_memory_bytes: int = 0
    records: list[Record] = field(default_factory=list)
    facts: dict[str, object] = field(default_factory=dict)  # JSON values; report/facts.py has their types
    unit: str = "bytes"  # in which its steps measure their progress
    clocks: tuple[float, float, float] = (0, 0, 0)  # wall, CPU and compiling, when its time was last added up
    compile_seconds: float = 0

    def lap(self) -> None:
        """Add the time that has passed. The last stage calls it early, since the report is written in that stage."""
        (wall, cpu, compiled), self.clocks = self.clocks, _clocks()
        self.wall_seconds += self.clocks[0] - wall
        self.cpu_seconds += self.clocks[1] - cpu
        self.compile_seconds += self.clocks[2] - compiled


@dataclass
class RunLog:
    budget: Budget
    started: float = field(default_factory=time.time)
    stages: dict[str, StageLog] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    hashes: dict[SourceFile, str] = field(default_factory=dict, repr=False)  # of the files read, as METHOD:HASH


@contextmanager
def measure(stage: StageLog) -> Iterator[None]:
    """Add the block's wall and CPU time to `stage`, and the peak memory of this process and its children."""
    done = threading.Event()
    sampler = threading.Thread(target=_sample_memory, args=(stage, done), daemon=True)
    stage.clocks = _clocks()
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
        stage.lap()


@contextmanager
def compiling() -> Iterator[None]:
    """Count the block's time as that of compiling kernels."""
    started = time.perf_counter()
    yield
    _compilations.append(time.perf_counter() - started)


def _clocks() -> tuple[float, float, float]:
    """The CPU time includes that of worker processes, and of other children once they have ended."""
    seconds = time.process_time() + sum(os.times()[2:4])
    for pid in list(process_pool.living):
        with suppress(psutil.Error):
            seconds += sum(psutil.Process(pid).cpu_times()[:4])
    return time.perf_counter(), seconds, sum(_compilations)


def _sample_memory(stage: StageLog, done: threading.Event) -> None:
    own = psutil.Process()
    processes = [own]
    forks: dict[int, int] = {}
    samples = 0
    while True:
        if samples % _SAMPLES_PER_CHILD_SEARCH == 0:
            processes = [own, *own.children(recursive=True)]
            forks = _forks(processes[1:])
        samples += 1
        resident = {}
        for process in processes:
            with suppress(psutil.Error):
                resident[process.pid] = process.memory_info().rss
        shared = sum(min(resident.get(fork, 0), resident.get(parent, 0)) for fork, parent in forks.items())
        stage.peak_memory_bytes = max(stage.peak_memory_bytes, sum(resident.values()) - shared)
        if done.wait(_SAMPLE_SECONDS):
            return


def _forks(children: list[psutil.Process]) -> dict[int, int]:
    """The parent of each child that is a copy of another child, and so shares its memory, such as a fastText model.

    The system could tell which pages are shared, but only by going through all of them for each sample.
    """
    commands, parents = {}, {}
    for child in children:
        with suppress(psutil.Error):
            commands[child.pid], parents[child.pid] = child.cmdline(), child.ppid()
    return {child: parent for child, parent in parents.items() if commands.get(parent) == commands[child]}
