"""Executing a run's steps as Prefect tasks, on threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from queue import SimpleQueue
from typing import Any

from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tokenmill.runners.bundles import bundles
from tokenmill.runners.prefect_tasks import StepBatch, task_of
from tokenmill.workspace.records import Record
from tokenmill.workspace.steps import ProgressCallback, Step
from tokenmill.workspace.store import Workspace

# A compiled loop cannot be interrupted, and Ctrl-C should not have to wait for a long one.
_INTERRUPT_PATIENCE_SECONDS = 2


class ThreadExecutor:
    def __init__(self, on_submit: Callable[[], None] = lambda: None) -> None:
        self.on_submit = on_submit

    def __call__(
        self,
        workspace: Workspace,
        steps: Sequence[Step],
        workers: int,
        watch: ProgressCallback,
        done: Callable[[int, Record], None],
    ) -> None:
        runner: TaskRunner[Any] = ThreadPoolTaskRunner(max_workers=workers).__enter__()
        window = Window(runner, 2 * workers, self.on_submit)  # one waits behind each, so that no thread idles
        patience = None
        try:
            for index, record in window.complete(workspace, steps, bundles(steps, range(len(steps)), workers), watch):
                done(index, record)
        except BaseException as error:
            watch.stop.set()
            patience = None if isinstance(error, Exception) else _INTERRUPT_PATIENCE_SECONDS
            raise
        finally:
            if not wait(window.running, patience).not_done:
                runner.__exit__(None, None, None)


class Window:
    """Keeps at most `width` tasks submitted, so that a failure leaves few to stop."""

    def __init__(self, runner: TaskRunner[Any], width: int, on_submit: Callable[[], None]) -> None:
        self.running: dict[Any, list[int]] = {}  # the runner's own futures, each with the positions of its steps
        self._runner, self._width, self._on_submit = runner, width, on_submit
        self._finished: SimpleQueue[Any] = SimpleQueue()

    def complete(
        self,
        workspace: Workspace,
        steps: Sequence[Step],
        bundled: Iterable[list[int]],
        watch: ProgressCallback | None = None,
    ) -> Iterator[tuple[int, Record]]:
        """A task for each bundle of positions."""
        for bundle in bundled:
            order = StepBatch(workspace, [steps[position] for position in bundle], watch)
            future = self._runner.submit(task_of(order.steps[0].stage), {"order": order}).wrapped_future
            self.running[future] = bundle
            self._on_submit()
            future.add_done_callback(self._finished.put)
            if len(self.running) >= self._width:
                yield from self._next_finished()
        while self.running:
            yield from self._next_finished()

    def _next_finished(self) -> Iterator[tuple[int, Record]]:
        future = self._finished.get()
        return zip(self.running.pop(future), future.result().result(_sync=True).records, strict=True)
