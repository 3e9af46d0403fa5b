"""How many workers a run has, and how much memory each may use."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tokenmill.errors import TokenmillError
from tokenmill.units import GB, MB, format_bytes

LIBRARY_BYTES = 450 * MB  # the interpreter with Arrow, DuckDB, Numba and transformers loaded
LEAST_WORKER_BYTES = 250 * MB
_LOADED_PER_JSON_BYTE = 100  # of a tokenizer, with its tables and in `tokenizers`: 80 for a BPE, 100 for a Unigram
_DEFAULT_SHARE = 0.75


@dataclass(frozen=True)
class Pace:
    """How much a kind of step holds the GIL, told as what follows from it."""

    threads: int  # so many such steps can share a process without waiting for each other
    least_bytes: int  # on fewer, the GIL costs less time than starting processes does
    process_bytes: int = 150 * MB  # what a process holds beside its steps' data

    def with_tokenizer(self, text: str) -> "Pace":
        """For steps that load this tokenizer.json, once in each process."""
        return replace(self, process_bytes=self.process_bytes + _LOADED_PER_JSON_BYTE * len(text))


PYTHON = Pace(threads=1, least_bytes=24 * MB)  # a loop over rows, such as rendering chats
COMPILED = Pace(threads=4, least_bytes=4 * GB)  # kernels and Arrow, with some Python for each batch


@dataclass(frozen=True)
class Budget:
    total: int  # for all the run's processes together
    working: int  # what is left for data; a stage with one step may use it all
    workers: int
    cores: int
    starts_processes: bool = False  # a cluster has its own

    @property
    def per_worker(self) -> int:
        return self.per_worker_at(COMPILED)

    def per_worker_at(self, pace: Pace) -> int:
        """It fits whether such steps run in this process or in others."""
        on_threads = self.working // self.workers
        if not (processes := self.processes(pace)):
            return on_threads
        return min(on_threads, (self.working - processes * pace.process_bytes) // self.workers_in_processes(pace))

    def processes(self, pace: Pace) -> int:
        """How many worker processes such steps can have. One would gain nothing."""
        fitting = self.working // (pace.process_bytes + pace.threads * LEAST_WORKER_BYTES)
        count = min(-(-self.workers // pace.threads), fitting)
        return count if self.starts_processes and count > 1 else 0

    def workers_in_processes(self, pace: Pace) -> int:
        return min(self.workers, self.processes(pace) * pace.threads)


def plan_budget(memory: int | None, workers: int | None, reserved: int = 0) -> Budget:
    """`reserved` is what the executor needs for itself. Workers that do not fit the memory are left out."""
    total = memory or int(machine_memory() * _DEFAULT_SHARE)
    working = total - LIBRARY_BYTES - reserved
    if working < LEAST_WORKER_BYTES:
        least = -(-(LIBRARY_BYTES + reserved + LEAST_WORKER_BYTES) // MB)
        raise TokenmillError(f"{format_bytes(total)} of memory is too little. The least is --memory {least}MB.")
    cores = machine_cores()
    return Budget(total, working, min(workers or cores, working // LEAST_WORKER_BYTES), cores, starts_processes=True)


def machine_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for words in _cgroup_values("memory.max", "memory.limit_in_bytes"):
        limits += [int(words[0])] if words[0].isdigit() else []
    return min(limits)


def machine_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for words in _cgroup_values("cpu.max"):
        limits += [-(-int(words[0]) // int(words[1]))] if words[0].isdigit() else []
    return min(limits)


def _cgroup_values(
    *names: str, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[list[str]]:
    """The named control files of our cgroups and of their ancestors, whose limits bind us too."""
    values = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            for name in names:
                with suppress(OSError):
                    values.append((root / controller / folder / name).read_text().split())
    return [words for words in values if words]
