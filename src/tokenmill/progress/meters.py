"""How far each stage is, whatever shows it."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_seconds
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Listener
from tokenmill.workspace.steps import Step
from tokenmill.workspace.timings import StageLog


@dataclass
class Meter:
    """Cached steps leave the total, so that the rate and the time left are those of real work."""

    name: str
    entered: float | None = None  # None while the stage is not running
    earlier_seconds: float = 0
    total: int = 0
    advanced: int = 0
    finished_size: int = 0
    tasks: int = 0
    finished: int = 0
    cached: int = 0
    unit: str = "bytes"

    @property
    def done(self) -> int:
        # Tasks in other processes are heard of only when they finish.
        return max(self.advanced, self.finished_size)

    @property
    def fraction(self) -> float | None:
        if self.entered is None:
            return 1
        return min(self.done / self.total, 1) if self.total else None

    def describe(self, now: float) -> str:
        seconds = self.earlier_seconds + (0 if self.entered is None else now - self.entered)
        parts = self._outcome(seconds) if self.entered is None else self._state(seconds)
        return ", ".join(parts + ([f"{self.cached:,} cached"] if self.cached else []))

    def _state(self, seconds: float) -> list[str]:
        tasks = [f"{self.finished:,} of {counted(self.tasks, 'task')}"] if self.tasks else []
        if not self.done or not seconds:
            return [f"{format_seconds(seconds)} so far", *tasks]
        rate = self.done / seconds
        if self.done >= self.total:
            return [self._amount(self.done), f"{self._amount(rate)}/s", *tasks]
        left = format_seconds((self.total - self.done) / rate)
        return [
            f"{self.done / self.total:.0%} of {self._amount(self.total)}",
            f"{self._amount(rate)}/s",
            f"{left} left",
            *tasks,
        ]

    def _outcome(self, seconds: float) -> list[str]:
        if not self.done or not seconds:
            return [f"done in {format_seconds(seconds)}"]
        return [f"{self._amount(self.done)} in {format_seconds(seconds)}", f"{self._amount(self.done / seconds)}/s"]

    def _amount(self, size: float) -> str:
        return counted(round(size), "token") if self.unit == "tokens" else format_bytes(size)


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
            self._current.tasks += len(steps)
            self._current.total += sum(step.size for step in steps)

    def advanced(self, size: int) -> None:
        with self._lock:
            self._current.advanced += size
            self.changed(self._current)

    def step_finished(self, step: Step, record: Record) -> None:
        real_size = 0 if record.cached else record.timing.bytes
        with self._lock:
            meter = self._current
            meter.finished += 1
            meter.cached += record.cached
            meter.finished_size += real_size
            meter.total += real_size - step.size
            self.changed(meter)

    def stage_finished(self, stage: StageLog) -> None:
        with self._lock:
            meter = self._current
            meter.entered, meter.earlier_seconds = None, stage.wall_seconds
            self.changed(meter)
