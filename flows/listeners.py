"""Showing a run in Prefect as it goes: a log line for each stage, the warnings, and a progress bar."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from tokenmill.progress.meters import MeteredListener
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Listener
from tokenmill.workspace.steps import Step
from tokenmill.workspace.timings import StageLog

_UPDATE_SECONDS = 3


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
        self._logger = get_run_logger()

    def stage_finished(self, stage: StageLog) -> None:
        super().stage_finished(stage)
        self._logger.info("%s: %s", stage.name, self.meters[stage.name].describe(self.clock()))

    def warned(self, message: str) -> None:
        self._logger.warning("%s", message)

    def keep_showing(self, bar: UUID, ended: threading.Event) -> None:
        while not ended.wait(_UPDATE_SECONDS):
            meter = self._current
            with suppress(Exception):  # a server that is busy or gone must not stop the work
                update_progress_artifact(
                    bar, 100 * (meter.fraction or 0), f"{meter.name}: {meter.describe(self.clock())}"
                )


@contextmanager
def prefect_listener() -> Iterator[Listener]:
    """The bar shows the current stage. It has a thread of its own, so that no worker waits for the server."""
    listener, ended = PrefectListener(), threading.Event()
    bar = cast(UUID, create_progress_artifact(0, key="progress", description="Starting"))
    updater = threading.Thread(target=copy_context().run, args=(listener.keep_showing, bar, ended), daemon=True)
    updater.start()
    try:
        yield listener
    finally:
        ended.set()
    updater.join()
    update_progress_artifact(bar, 100, "Finished")
