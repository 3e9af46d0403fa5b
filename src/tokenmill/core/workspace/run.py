"""A run: what the stages and the engines are given. It executes steps and keeps the log."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Protocol, Self, cast

from tokenmill.core.collector import release_freed_memory
from tokenmill.core.workspace.budget import Budget
from tokenmill.core.workspace.leases import lease
from tokenmill.core.workspace.records import Facts, Record
from tokenmill.core.workspace.step_processes import StepProcesses
from tokenmill.core.workspace.steps import ProgressCallback, Step
from tokenmill.core.workspace.store import Workspace
from tokenmill.core.workspace.threads import POLL_SECONDS, STOP_SECONDS, DaemonPool
from tokenmill.core.workspace.timings import RunLog, StageLog, measure


class Listener:
    """Told how a run is going. `advanced` is called from worker threads."""

    def stage_started(self, name: str) -> None: ...

    def planned(self, steps: Sequence[Step]) -> None: ...

    def advanced(self, size: int) -> None: ...

    def step_finished(self, step: Step, record: Record) -> None: ...

    def stage_finished(self, stage: StageLog) -> None: ...

    def warned(self, message: str) -> None: ...


class Executor(Protocol):
    def __call__(
        self,
        workspace: Workspace,
        steps: Sequence[Step],
        workers: int,
        progress: ProgressCallback,
        done: Callable[[int, Record], None],
        /,
    ) -> None:
        """Complete the steps, at most `workers` at once, and call `done` with the position and record of each."""


def execute_on_threads(
    workspace: Workspace,
    steps: Sequence[Step],
    workers: int,
    progress: ProgressCallback,
    done: Callable[[int, Record], None],
) -> None:
    pool = DaemonPool(workers, "worker")
    futures: dict[Future[Record], int] = {}
    ended: SimpleQueue[Future[Record]] = SimpleQueue()
    try:
        for index, step in enumerate(steps):
            futures[future := pool.submit(workspace.complete, step, progress)] = index
            future.add_done_callback(ended.put)
        while futures:
            try:
                future = ended.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            done(futures.pop(future), future.result())
    except BaseException as error:
        progress.stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
        wait(futures, STOP_SECONDS if isinstance(error, KeyboardInterrupt) else None)
        raise
    pool.shutdown()


class Run:
    """Use it in a `with` block: until that ends, nothing that the run has used is pruned, and its processes last."""

    def __init__(
        self,
        workspace: Workspace,
        budget: Budget,
        executor: Executor = execute_on_threads,
        listener: Listener | None = None,
    ) -> None:
        self.workspace = workspace
        self.budget = budget
        self.log = RunLog(budget)
        self._executor = executor
        self._listener = listener or Listener()
        self._held = ExitStack()
        self._processes = StepProcesses(workspace, budget)
        self._stage = StageLog("", 0)
        self._last_keys: tuple[str, ...] = ()

    def __enter__(self) -> Self:
        self._held.enter_context(lease(self.workspace.root))
        return self

    def __exit__(self, *error: object) -> None:
        self._processes.close()
        self._held.close()

    @contextmanager
    def stage(self, name: str) -> Iterator[StageLog]:
        """Time a stage, its planning included. Stages do not nest; entering one again adds to it."""
        stage = self._stage = self.log.stages.setdefault(name, StageLog(name, time.time()))
        self._listener.stage_started(name)
        with measure(stage):
            yield stage
            release_freed_memory()
        self._listener.stage_finished(stage)

    def execute(self, steps: Sequence[Step[Facts]]) -> list[Record[Facts]]:
        """Complete the steps in parallel, as part of the current stage. The records come in the order of the steps."""
        if not steps:
            return []
        stage = self._stage
        steps = [replace(step, stage=stage.name, after=step.after or self._last_keys) for step in steps]
        self._last_keys, stage.unit = tuple(step.key for step in steps), steps[0].unit
        finished: dict[int, Record] = {}
        # The largest go first, so that the workers end at about the same time.
        order = sorted(range(len(steps)), key=lambda index: -steps[index].size)

        def done(turn: int, record: Record) -> None:
            index = order[turn]
            finished[index] = record
            self._listener.step_finished(steps[index], record)

        self._listener.planned(steps)
        queue, workers = self._processes.place([steps[index] for index in order])
        self._executor(self.workspace, queue, workers, ProgressCallback(self._listener.advanced), done)
        records = [finished[index] for index in range(len(steps))]
        for record in records:
            stage.records.append(record)
            if record.remote and not record.cached:
                stage.cpu_seconds += record.timing.cpu_seconds
            for message in record.warnings:
                self.warn(message)
        return cast(list[Record[Facts]], records)  # a key stands for one kind of work

    def has(self, step: Step) -> bool:
        """Whether the step's result is stored already."""
        return self.workspace.load(replace(step, stage=self._stage.name)) is not None

    def warn(self, message: str) -> None:
        if message not in self.log.warnings:
            self.log.warnings.append(message)
            self._listener.warned(message)
