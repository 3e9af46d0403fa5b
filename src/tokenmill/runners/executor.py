"""Executing a run's steps as Prefect tasks, each with the tasks whose results it uses as its upstream."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Listener
from tokenmill.core.workspace.steps import ProgressCallback, Step
from tokenmill.core.workspace.store import Workspace
from tokenmill.core.workspace.threads import POLL_SECONDS, STOP_SECONDS
from tokenmill.core.workspace.timings import StageLog
from tokenmill.runners.prefect_tasks import StepBatch, task_of
from tokenmill.runners.workers import Threads, Workers
from tokenmill.units import MB

EDGES_PER_BATCH = 256  # or FEWEST_EDGES for each task, if that is more
FEWEST_EDGES = 4
_MOST_TASKS_AT_ONCE = 4096  # each waits for its worker on a thread


class TaskGraph:
    """Remembers which task completed each step."""

    def __init__(self) -> None:
        self.tasks = 0
        self.stages: set[str] = set()
        self._task_of_key: dict[str, PrefectFuture[Any]] = {}
        self._new_keys: dict[str, PrefectFuture[Any]] = {}
        self._previous: list[PrefectFuture[Any]] = []  # the tasks of the last batch of steps
        self._current: list[PrefectFuture[Any]] = []
        self._skipped: list[PrefectFuture[Any]] = []  # the task of a stage without steps, just before this batch

    def upstream(self, steps: Sequence[Step], tasks_in_batch: int) -> list[PrefectFuture[Any]]:
        """Where there are too many to draw, each task of the batch gets another slice of them."""
        key_lists = {id(step.after): step.after for step in steps}.values()  # thousands of steps may share one
        known = [self._task_of_key[key] for keys in key_lists for key in keys if key in self._task_of_key]
        found = list({id(task): task for task in self._skipped + (known or self._previous)}.values())
        stride = -(-len(found) // max(FEWEST_EDGES, EDGES_PER_BATCH // tasks_in_batch))
        return found[len(self._current) % stride :: stride] if found else []

    def add(self, batch: StepBatch, task: PrefectFuture[Any]) -> None:
        self.tasks += 1
        self.stages.add(batch.stage)
        self._current.append(task)
        self._new_keys |= {step.key: task for step in batch.steps}

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Tasks of one batch never wait for each other."""
        self._new_keys = {}
        yield
        self._task_of_key |= self._new_keys
        self._skipped = [] if self._new_keys else self._current
        self._previous, self._current = self._current, []


class TaskExecutor(Listener):
    """A run's executor. As its listener, it also gives a stage without steps a task, so that the graph has no gap."""

    def __init__(
        self,
        graph: TaskGraph,
        output_stage: str,
        check_stop: Callable[[], None],
        waiting: Callable[[str], AbstractContextManager[None]],
        cluster: Workers | None = None,
        most_at_once: int | None = None,
    ) -> None:
        self._graph, self._check_stop, self._waiting = graph, check_stop, waiting
        self._cluster, self._most_at_once = cluster, most_at_once or _MOST_TASKS_AT_ONCE
        self._output_stage = output_stage  # it has no steps, but writes in the flow's own process
        self._running: set[Future[Any]] = set()

    def stage_finished(self, stage: StageLog) -> None:
        self._check_stop()
        if stage.name not in self._graph.stages:
            with self._task_runner() as runner:
                self._submit(runner, StepBatch(stage.name, [], list, writes=stage.name == self._output_stage), 1)
                while self._running:
                    self._wait_a_moment()

    def __call__(
        self,
        workspace: Workspace,
        steps: Sequence[Step],
        workers: int,
        watch: ProgressCallback,
        done: Callable[[int, Record], None],
    ) -> None:
        """Cached steps get tasks of their own: they must neither travel to a cluster nor unbalance the bundles."""
        self._check_stop()
        stored = _load_all(workspace, steps, workers)
        finished: SimpleQueue[tuple[int, Record]] = SimpleQueue()

        def complete(positions: list[int]) -> list[Record]:
            records: list[Record] = []

            def on_record(record: Record) -> None:
                finished.put((positions[len(records)], record))
                records.append(record)

            if positions[0] in stored:
                for position in positions:
                    on_record(stored[position])
            else:
                pool.complete(workspace, [steps[position] for position in positions], watch, on_record)
            return records

        def submit(positions: list[int]) -> None:
            batch = StepBatch(steps[0].stage, [steps[position] for position in positions], partial(complete, positions))
            self._submit(runner, batch, task_count)

        with closing(Threads(workers)) as threads, self._task_runner(watch) as runner:
            pool = self._cluster or threads
            missing = [position for position in range(len(steps)) if position not in stored]
            cached = _bundled(steps, list(stored), 1)
            waiting = deque(_bundled(steps, missing, self._planned_slots(pool)) if missing else [])
            task_count = len(cached) + len(waiting)
            for positions in cached:
                submit(positions)
            while waiting or self._running:
                slots = self._slots(pool) if missing else 0
                while waiting and len(self._running) < slots:
                    submit(waiting.popleft())
                self._wait_a_moment()
                while not finished.empty():
                    done(*finished.get())

    @contextmanager
    def _task_runner(self, watch: ProgressCallback | None = None) -> Iterator[TaskRunner[Any]]:
        runner: TaskRunner[Any] = ThreadPoolTaskRunner(max_workers=_MOST_TASKS_AT_ONCE).__enter__()
        try:
            with self._graph.batch():
                yield runner
        except BaseException:
            if watch:
                watch.stop.set()
            wait(self._running, 2 * STOP_SECONDS)
            raise
        runner.__exit__(None, None, None)  # it waits for every task without a limit, so a failed run leaves it out

    def _submit(self, runner: TaskRunner[Any], batch: StepBatch, tasks_in_batch: int) -> None:
        upstream = self._graph.upstream(batch.steps, tasks_in_batch)
        task = runner.submit(task_of(batch.stage), {"batch": batch}, wait_for=upstream)
        self._running.add(task.wrapped_future)
        self._graph.add(batch, task)

    def _wait_a_moment(self) -> None:
        """Never without a limit. Python acts on Ctrl-C only in this thread, and a signal that arrives just before a
        wait begins, or in another thread, does not end that wait."""
        ended, self._running = wait(self._running, POLL_SECONDS, FIRST_COMPLETED)
        self._check_stop()
        for future in ended:
            future.result().result()  # raises what the task has failed with

    def _planned_slots(self, pool: Workers) -> int:
        return min(max(self._slots(pool), pool.expected_slots), self._most_at_once)

    def _slots(self, pool: Workers) -> int:
        with ExitStack() as stack:
            if not pool.slots():
                stack.enter_context(self._waiting("Waiting for the cluster's workers to start"))
            while not (slots := pool.slots()):
                self._check_stop()
                time.sleep(POLL_SECONDS)
        return min(slots, self._most_at_once)


def _load_all(workspace: Workspace, steps: Sequence[Step], workers: int) -> dict[int, Record]:
    if workspace.verify:  # then loading hashes every file
        with ThreadPoolExecutor(workers) as pool:
            records = list(pool.map(workspace.load, steps))
    else:
        records = [workspace.load(step) for step in steps]
    return {position: record for position, record in enumerate(records) if record}


def _bundled(steps: Sequence[Step], positions: list[int], workers: int) -> list[list[int]]:
    runs = bundles([steps[position].size for position in positions], workers)
    return [positions[run.start : run.stop] for run in runs]


# Which steps share a Prefect task. A server spends as long on recording one task as a core on counting 20 MB.

SINGLE_STEPS = 24  # up to this many steps get a task each, however few the workers are
_STEP_OVERHEAD = MB  # starting and storing a step takes about as long as working on this much text
_SMALLEST_SHARE = 32  # no bundle aims at less than one part in this many of a worker's share of the work


def bundles(sizes: Sequence[int], workers: int) -> list[range]:
    """The positions of the steps, cut into runs: about eight for each worker, however many steps there are.

    Each run takes half of one worker's share of what is left. So the runs shrink, and the workers end together.
    """
    if len(sizes) <= max(SINGLE_STEPS, 4 * workers):
        return [range(position, position + 1) for position in range(len(sizes))]
    total = left = sum(sizes) + _STEP_OVERHEAD * len(sizes)
    found, start, filled = [], 0, 0
    for position, size in enumerate(sizes):
        cost = size + _STEP_OVERHEAD
        if filled and filled + cost > max(left / 2, total / _SMALLEST_SHARE) / workers:
            found.append(range(start, position))
            start, left, filled = position, left - filled, 0
        filled += cost
    return [*found, range(start, len(sizes))]
