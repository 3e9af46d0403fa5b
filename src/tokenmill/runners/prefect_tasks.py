"""The Prefect task of each stage. All do the same: wait while a worker completes some steps, and say how that went."""

from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Self, cast

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import TaskRunContext
from prefect.exceptions import Pause
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Completed, Crashed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from tokenmill.runners.executor import MOST_TASKS_AT_ONCE
from tokenmill.runners.transcripts import Ending, TaskBegan, TaskEnded
from tokenmill.wording import format_seconds


class StepBatch:
    """A task's one parameter. It is a plain class, since Prefect walks through and copies any that it knows."""

    def __init__(self, began: TaskBegan) -> None:
        self.name, self.started = began.name, began.at
        self.ended: Future[TaskEnded] = Future()


class PrefectTasks:
    """A flow run's tasks, by the numbers that they have in its transcript."""

    def __init__(self) -> None:
        self._runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(max_workers=MOST_TASKS_AT_ONCE)
        self._tasks: dict[int, PrefectFuture[Any]] = {}
        self._open: dict[int, StepBatch] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def __enter__(self) -> Self:
        self._runner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.end_all("Crashed", None, datetime.now(UTC).timestamp())
        self._runner.__exit__(*error)

    def begin(self, began: TaskBegan) -> None:
        known = (number for number in began.upstream if number in self._tasks and number not in self._open)
        upstream, batch = [self._tasks[number] for number in known], StepBatch(began)
        with suppress(Pause):  # a suspended run takes no more tasks
            task = _task_of(began.stage, began.description)
            self._tasks[began.number] = self._runner.submit(task, {"batch": batch}, wait_for=upstream)
            self._open[began.number] = batch

    def end(self, ended: TaskEnded) -> None:
        if batch := self._open.pop(ended.number, None):
            batch.ended.set_result(ended)
            with suppress(Pause):
                self._tasks[ended.number].wait()

    def end_all(self, state: Ending, message: str | None, at: float) -> None:
        for number in list(self._open):
            self.end(TaskEnded(number, state, message, at=at))


def final_state(name: Ending, message: str | None) -> State:
    kinds = {"Failed": Failed, "Cancelled": Cancelled, "Crashed": Crashed}
    return cast(State, kinds.get(name, Completed)(name=name, message=message))


@cache
def _task_of(stage: str, description: str | None) -> Task[Any, State]:
    return Task(
        complete_steps,
        name=stage,
        description=description,
        task_run_name="{batch.name}",
        cache_policy=NO_CACHE,  # Prefect's cache would not notice an edited source or a deleted result
        persist_result=False,
        retries=0,
    )


def complete_steps(batch: StepBatch) -> State:
    ended, logger = batch.ended.result(), get_run_logger()
    if ended.summary:
        logger.info("%s", ended.summary)
    for warning in ended.warnings:
        logger.warning("%s", warning)
    task_run = cast(TaskRunContext, TaskRunContext.get()).task_run
    seconds, state = max(0, ended.at - batch.started), final_state(ended.state, ended.message)
    if ended.state == "Completed":  # the UI rounds a duration to whole seconds, and most tasks take less than one
        task_run.name += f" · {format_seconds(seconds) if seconds >= 1 else f'{seconds * 1000:.0f} ms'}"
    # The times are those of the work, however late Prefect hears of it. It will add the time spent in this function.
    start: Any = datetime.fromtimestamp(batch.started, UTC)
    task_run.start_time = task_run.expected_start_time = start
    task_run.end_time = start + timedelta(seconds=seconds)
    task_run.total_run_time = timedelta(seconds=seconds) - (state.timestamp - cast(State, task_run.state).timestamp)
    return state
