"""Executing a run's steps in tasks, each with the tasks whose results it uses as its upstream.

The tasks go into the run's transcript, from which prefect_tasks.py makes Prefect's.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from importlib import import_module
from queue import SimpleQueue

from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Listener
from tokenmill.core.workspace.steps import Cancelled, ProgressCallback, Step
from tokenmill.core.workspace.store import Workspace
from tokenmill.core.workspace.threads import POLL_SECONDS, STOP_SECONDS, DaemonPool
from tokenmill.core.workspace.timings import StageLog
from tokenmill.errors import TokenmillError
from tokenmill.runners.transcripts import Entry, TaskBegan, TaskEnded
from tokenmill.runners.workers import Threads, Workers
from tokenmill.units import MB, format_bytes
from tokenmill.wording import counted, format_seconds, printable, shorten

EDGES_PER_BATCH = 256  # or FEWEST_EDGES for each task, if that is more
FEWEST_EDGES = 4
MOST_TASKS_AT_ONCE = 4096  # each waits for its worker on a thread
_LONGEST_LABEL = 100
_LEADING_FOLDERS = re.compile(r"^((?:\w+ )?)/.*/(?=[^/]+/[^/]+$)")


class TaskGraph:
    """Numbers the tasks, and remembers which of them completed each step."""

    def __init__(self) -> None:
        self.tasks = 0
        self.stages: set[str] = set()
        self._task_of_key: dict[str, int] = {}
        self._new_keys: dict[str, int] = {}
        self._previous: list[int] = []  # the tasks of the last batch of steps
        self._current: list[int] = []
        self._skipped: list[int] = []  # the task of a stage without steps, just before this batch

    def upstream(self, steps: Sequence[Step], tasks_in_batch: int) -> list[int]:
        """Where there are too many to draw, each task of the batch gets another slice of them."""
        key_lists = {id(step.after): step.after for step in steps}.values()  # thousands of steps may share one
        known = [self._task_of_key[key] for keys in key_lists for key in keys if key in self._task_of_key]
        found = list(dict.fromkeys(self._skipped + (known or self._previous)))
        stride = -(-len(found) // max(FEWEST_EDGES, EDGES_PER_BATCH // tasks_in_batch))
        return found[len(self._current) % stride :: stride] if found else []

    def add(self, stage: str, steps: Sequence[Step]) -> int:
        self.tasks += 1
        self.stages.add(stage)
        self._current.append(self.tasks)
        self._new_keys |= {step.key: self.tasks for step in steps}
        return self.tasks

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
        write: Callable[[Entry], None],
        output_stage: str,
        check_stop: Callable[[], None],
        waiting: Callable[[str], AbstractContextManager[None]],
        cluster: Workers | None = None,
        most_at_once: int | None = None,
    ) -> None:
        self._graph, self._write, self._check_stop, self._waiting = TaskGraph(), write, check_stop, waiting
        self._cluster, self._most_at_once = cluster, most_at_once or MOST_TASKS_AT_ONCE
        self._output_stage = output_stage  # it has no steps, but writes in the flow's own process
        self._running: set[Future[None]] = set()

    def stage_finished(self, stage: StageLog) -> None:
        self._check_stop()
        if stage.name in self._graph.stages:
            return
        with self._graph.batch():
            if stage.name == self._output_stage:
                number = self._begin(stage.name, f"{stage.name} the output", [], 1, stage.started)
                self._write(TaskEnded(number, "Written"))
            else:
                number = self._begin(stage.name, f"{stage.name} (nothing to do)", [], 1, stage.started)
                self._write(TaskEnded(number, "Skipped", "The files are used as they are."))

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
            own = [steps[position] for position in positions]
            number = self._begin(own[0].stage, _name(own), own, task_count, time.time())
            self._running.add(runner.submit(self._perform, number, own[0].unit, lambda: complete(positions)))

        with closing(Threads(workers)) as threads, self._task_threads(watch) as runner:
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
    def _task_threads(self, watch: ProgressCallback) -> Iterator[DaemonPool]:
        runner = DaemonPool(MOST_TASKS_AT_ONCE, "task")
        try:
            with self._graph.batch():
                yield runner
        except BaseException:
            watch.stop.set()
            wait(self._running, 2 * STOP_SECONDS)
            raise
        finally:
            runner.shutdown(wait=False)

    def _begin(self, stage: str, name: str, steps: Sequence[Step], tasks_in_batch: int, at: float) -> int:
        upstream = self._graph.upstream(steps, tasks_in_batch)
        number, description = self._graph.add(stage, steps), import_module(f"tokenmill.tasks.{stage}").__doc__
        self._write(TaskBegan(number, stage, description, name, upstream, at=at))
        return number

    def _perform(self, number: int, unit: str, complete: Callable[[], list[Record]]) -> None:
        try:
            records = complete()
        except Cancelled:
            self._write(TaskEnded(number, "Cancelled", "The run was stopped."))
            raise
        except Exception as error:
            self._write(TaskEnded(number, "Failed", str(error) if isinstance(error, TokenmillError) else repr(error)))
            raise
        warnings = list(dict.fromkeys(warning for record in records for warning in record.warnings))
        is_cached = all(record.cached for record in records)
        self._write(TaskEnded(number, "Cached" if is_cached else "Completed", None, _summary(records, unit), warnings))

    def _wait_a_moment(self) -> None:
        """Never without a limit. Python acts on Ctrl-C only in this thread, and a signal that arrives just before a
        wait begins, or in another thread, does not end that wait."""
        ended, self._running = wait(self._running, POLL_SECONDS, FIRST_COMPLETED)
        self._check_stop()
        for future in ended:
            future.result()  # raises what the task has failed with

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


def _name(steps: Sequence[Step]) -> str:
    stage, label = steps[0].stage, shorten(_LEADING_FOLDERS.sub(r"\1…/", printable(steps[0].label)), _LONGEST_LABEL)
    others = f" and {counted(len(steps) - 1, 'other')}" if len(steps) > 1 else ""
    return f"{stage} {label.removeprefix(f'{stage} ')}{others}"


def _summary(records: list[Record], unit: str) -> str:
    made = [record.timing for record in records if not record.cached]
    if not made:
        saved = sum(record.timing.wall_seconds for record in records)
        return f"Found in the workspace, which saves {format_seconds(saved)}."
    rows, size = sum(timing.rows for timing in made), sum(timing.bytes for timing in made)
    if unit == "tokens":
        work = f"Learned {counted(size, 'token')} from {counted(rows, 'word')}"
    else:
        amounts = [counted(rows, "row")] * bool(rows) + [format_bytes(size)] * bool(size)
        work = f"Worked through {' and '.join(amounts)}" if amounts else "Finished"
    wall, reading, writing = (
        format_seconds(sum(getattr(timing, f"{kind}_seconds") for timing in made)) for kind in ("wall", "read", "write")
    )
    return f"{work} in {wall}, of which {reading} went to reading and {writing} to writing."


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
