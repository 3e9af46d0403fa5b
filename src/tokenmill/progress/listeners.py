"""Listeners that keep a meter for each stage. The displays and Prefect's progress bar are built on them."""

import inspect
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tokenmill.errors import TokenmillWarning
from tokenmill.progress.meters import Meter
from tokenmill.wording import printable
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Listener
from tokenmill.workspace.steps import Step
from tokenmill.workspace.timings import StageLog


class MeteredListener(Listener):
    """Keeps a meter for each stage, and calls `changed` after every event."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.meters: dict[str, Meter] = {}
        self._current = Meter("")
        self._lock = threading.Lock()

    def changed(self, meter: Meter) -> None: ...

    def stage_started(self, name: str) -> None:
        self._current = self.meters.setdefault(name, Meter(name))
        self._current.entered = self.clock()

    def planned(self, steps: Sequence[Step]) -> None:
        with self._lock:
            self._current.unit = steps[0].unit
            self._current.steps += len(steps)
            self._current.total += sum(step.size for step in steps)

    def advanced(self, size: int) -> None:
        with self._lock:
            self._current.advance(size, self.clock())
            self.changed(self._current)

    def step_finished(self, step: Step, record: Record) -> None:
        real_size = 0 if record.cached else record.timing.bytes
        with self._lock:
            meter = self._current
            meter.finished += 1
            meter.cached += record.cached
            meter.total += real_size - step.size
            self.changed(meter)

    def stage_finished(self, stage: StageLog) -> None:
        with self._lock:
            meter = self._current
            meter.entered, meter.earlier_seconds = None, stage.wall_seconds
            self.changed(meter)


class Display(MeteredListener):
    """Shows warnings and waits on stderr, and nothing of the stages. It notes the time that they spend compiling."""

    def __init__(self, python_warnings: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(clock)
        self._python_warnings = python_warnings
        self._in_stage = ExitStack()
        self._compile_seconds: list[float] = []

    def stage_started(self, name: str) -> None:
        super().stage_started(name)
        if numba_events := sys.modules.get("numba.core.event"):  # a stage with kernels has imported it
            self._in_stage.enter_context(numba_events.install_timer("numba:compile", self._compile_seconds.append))

    def stage_finished(self, stage: StageLog) -> None:
        self._in_stage.close()
        if self._compile_seconds:
            stage.facts["compile_seconds"] = round(self._compile_seconds.pop(), 4)
        super().stage_finished(stage)

    def close(self) -> None:
        """A stage that fails never finishes."""
        self._in_stage.close()

    @contextmanager
    def shown(self) -> Iterator[None]:
        yield

    @contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        """Say what the user waits for while the block runs."""
        print(printable(text), file=sys.stderr, flush=True)
        yield

    def warned(self, message: str) -> None:
        message = printable(message.replace("\n", " "))
        if self._python_warnings:
            warnings.warn(message, TokenmillWarning, stacklevel=_depth_of_caller())
        else:
            self.show_warning(message)

    def show_warning(self, message: str) -> None:
        print(f"Warning: {message}", file=sys.stderr, flush=True)


def _depth_of_caller() -> int:
    """The stack level of the user's own call, which is the line that a warning should point at."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tokenmill", "contextlib"):
        frame, depth = frame.f_back, depth + 1
    return depth
