"""What does the work of a task: a thread of this process, or a worker of a cluster.

The Prefect task itself always runs in the flow's process, and waits for its worker. So a cluster's workers need no
route to the Prefect server, and a task's state stays true when its worker dies.
"""

import os
import shutil
import socket
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tokenmill.core.workspace.budget import LEAST_WORKER_BYTES, LIBRARY_BYTES, Budget
from tokenmill.core.workspace.files import explain_os_errors
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import Cancelled, ProgressCallback, Step
from tokenmill.core.workspace.store import Workspace
from tokenmill.core.workspace.threads import POLL_SECONDS, STOP_SECONDS, DaemonPool
from tokenmill.errors import TokenmillError
from tokenmill.units import format_bytes
from tokenmill.version import VERSION

RERUN_ADVICE = "Finished steps are kept: run the same command to go on."
_REPORT_SECONDS = 1


class Workers(Protocol):
    @property
    def expected_slots(self) -> int:
        """How many tasks can work at once when all the workers have started."""

    def slots(self) -> int:
        """How many tasks can work at once just now. It raises if there never will be any."""

    def complete(
        self, workspace: Workspace, steps: Sequence[Step], progress: ProgressCallback, done: Callable[[Record], None]
    ) -> None:
        """Have one worker complete the steps, and call `done` with their records, in order."""


class Threads:
    def __init__(self, count: int) -> None:
        self.expected_slots = count
        self._pool = DaemonPool(count, "worker")

    def slots(self) -> int:
        return self.expected_slots

    def complete(
        self, workspace: Workspace, steps: Sequence[Step], progress: ProgressCallback, done: Callable[[Record], None]
    ) -> None:
        def work() -> None:
            for step in steps:
                done(workspace.complete(step, progress))

        future = self._pool.submit(work)
        while wait([future], POLL_SECONDS).not_done:
            if progress.stop.is_set() and wait([future], STOP_SECONDS).not_done:
                raise Cancelled
        future.result()

    def close(self) -> None:
        self._pool.shutdown(wait=False)


@dataclass(frozen=True)
class Requirements:
    """What a cluster's worker must share with the flow's process."""

    workspace: Path
    folder: Path  # made just now, which proves that a worker's workspace is ours and not another with the same path
    sources: list[str]
    release: str

    def fault(self) -> str | None:
        """What is wrong with the process that calls this, if anything."""
        worker = f"The worker on {socket.gethostname()}"
        if self.release != VERSION:
            return f"{worker} has tokenmill {VERSION}, and this machine has {self.release}. Install one version on all."
        if not self.folder.exists():
            return (
                f"{worker} cannot see the workspace {self.workspace}. "
                "Choose a --workspace that all workers mount at the same path."
            )
        if not os.access(self.folder, os.W_OK):
            return f"{worker} cannot write to the workspace {self.workspace}. Run the workers as a user who can."
        if unseen := [path for path in self.sources if not os.access(path, os.R_OK)]:
            return f"{worker} cannot read {unseen[0]}. Put the sources where all workers mount them at the same path."
        return None


@contextmanager
def requirements(workspace: Workspace, sources: Sequence[str]) -> Iterator[Requirements]:
    """Workers write their progress into its folder, and stop once that is gone."""
    parent = workspace.root / "leases"
    with explain_os_errors(workspace.root, "--workspace"):
        parent.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="cluster-", dir=parent))
        shutil.copymode(parent, folder)
    try:
        # One path for each folder is proof enough, and a shell's glob may have given thousands.
        paths = {os.path.dirname(path): path for path in map(os.path.abspath, filter(os.path.exists, sources))}
        yield Requirements(workspace.root, folder, list(paths.values()), VERSION)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Cluster(ABC):
    """Workers in other processes. Only steps and records travel to them: the data goes through the workspace."""

    budget: Budget  # of one worker's machine or process, but for `cores`, which counts the whole cluster

    def __init__(self, required: Requirements) -> None:
        self.required = required

    @property
    def expected_slots(self) -> int:
        return self.budget.cores

    @abstractmethod
    def slots(self) -> int: ...

    @abstractmethod
    def call(self, function: Callable[[], Any], while_waiting: Callable[[], None]) -> Any:
        """Call `function` on a worker, and on another if that one dies."""

    def complete(
        self, workspace: Workspace, steps: Sequence[Step], progress: ProgressCallback, done: Callable[[Record], None]
    ) -> None:
        counter = self.required.folder / f"{os.urandom(8).hex()}.progress"
        reported = 0

        def report(amount: int) -> None:
            nonlocal reported
            progress.on_bytes(amount - reported)
            reported = amount

        def while_waiting() -> None:
            if progress.stop.is_set():
                raise Cancelled
            with suppress(OSError, ValueError):
                report(max(reported, int(counter.read_text())))

        result = self.call(partial(_complete_on_worker, self.required, workspace, steps, counter), while_waiting)
        if isinstance(result, str):
            raise TokenmillError(result)
        report(sum(record.timing.bytes for record in result if not record.cached))
        for record in result:
            done(record.model_copy(update={"remote": True}))


def _complete_on_worker(
    required: Requirements, workspace: Workspace, steps: Sequence[Step], counter: Path
) -> list[Record] | str:
    """The records, or the message of an error. Raised, an error would be logged with causes that may hold a secret."""
    if fault := required.fault():
        return fault
    total, stop, ended = 0, threading.Event(), threading.Event()

    def advance(amount: int) -> None:
        nonlocal total
        total += amount

    def report() -> None:
        """On a thread, so that a step hears of the end of the run inside a long call too."""
        while not ended.wait(_REPORT_SECONDS):
            try:
                counter.write_text(str(total))
            except OSError:
                if not required.folder.exists():
                    stop.set()

    threading.Thread(target=report, daemon=True).start()
    try:
        return [workspace.complete(step, ProgressCallback(advance, stop)) for step in steps]
    except TokenmillError as error:
        return str(error)
    except Cancelled:
        return f"The folder {required.folder} was deleted while the run used it. {RERUN_ADVICE}"
    finally:
        ended.set()


def worker_budget(memory: int, threads: int, cluster_threads: int, remedy: str) -> Budget:
    """The budget of a worker process with several threads."""
    if memory < (least := LIBRARY_BYTES + threads * LEAST_WORKER_BYTES):
        raise TokenmillError(
            f"{format_bytes(memory)} of memory is too little for a worker with {threads} threads: "
            f"it needs {format_bytes(least)}. {remedy}"
        )
    return Budget(memory, memory - LIBRARY_BYTES, threads, cluster_threads)
