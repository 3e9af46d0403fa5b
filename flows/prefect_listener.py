"""A run's line to Prefect while it works. Log lines, warnings and a progress bar go out; a Cancel comes in."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext

from tokenmill.core.progress.listeners import MeteredListener
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Listener
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.timings import StageLog

_UPDATE_SECONDS = 3


class RunCancelled(Exception):
    """Somebody has cancelled the run in Prefect."""


class Listeners(Listener):
    """Passes every event on to several listeners."""

    def __init__(self, *listeners: Listener) -> None:
        self._listeners = listeners

    def stage_started(self, name: str) -> None:
        for listener in self._listeners:
            listener.stage_started(name)

    def planned(self, steps: Sequence[Step]) -> None:
        for listener in self._listeners:
            listener.planned(steps)

    def advanced(self, size: int) -> None:
        for listener in self._listeners:
            listener.advanced(size)

    def step_finished(self, step: Step, record: Record) -> None:
        for listener in self._listeners:
            listener.step_finished(step, record)

    def stage_finished(self, stage: StageLog) -> None:
        for listener in self._listeners:
            listener.stage_finished(stage)

    def warned(self, message: str) -> None:
        for listener in self._listeners:
            listener.warned(message)


class PrefectListener(MeteredListener):
    def __init__(self) -> None:
        super().__init__()
        self.is_cancelled = False
        self.bar: UUID | None = None
        self._logger = get_run_logger()
        self._context = cast(FlowRunContext, FlowRunContext.get())

    def stage_finished(self, stage: StageLog) -> None:
        super().stage_finished(stage)
        self._logger.info("%s: %s", stage.name, self.meters[stage.name].describe(self.clock()))

    def warned(self, message: str) -> None:
        self._logger.warning("%s", message)

    def ask_for_cancel(self) -> None:
        """Prefect acts on Cancel only for the runs that it has started itself, so a run has to ask."""
        with suppress(Exception):  # a server that is busy or gone must not stop the work
            run = self._context.client.read_flow_run(self._context.flow_run.id)  # type: ignore[union-attr]
            self.is_cancelled |= run.state.is_cancelling() or run.state.is_cancelled()  # type: ignore[union-attr]

    def keep_in_touch(self, ended: threading.Event) -> None:
        """The bar shows the current stage. A run that is over within seconds gets none."""
        while not ended.wait(_UPDATE_SECONDS):
            self.ask_for_cancel()
            meter = self._current
            percent, text = 100 * (meter.fraction or 0), f"{meter.name}: {meter.describe(self.clock())}"
            with suppress(Exception):
                if self.bar:
                    update_progress_artifact(self.bar, percent, text)
                else:
                    self.bar = cast(UUID, create_progress_artifact(percent, key="progress", description=text))


@contextmanager
def prefect_listener() -> Iterator[PrefectListener]:
    """It talks to the server on a thread of its own, so that no worker waits for an answer."""
    listener, ended = PrefectListener(), threading.Event()
    thread = threading.Thread(target=copy_context().run, args=(listener.keep_in_touch, ended), daemon=True)
    thread.start()
    try:
        yield listener
    finally:
        ended.set()
    thread.join()
    if listener.bar:
        update_progress_artifact(listener.bar, 100, "Finished")
