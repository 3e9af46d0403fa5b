"""Listeners that keep a meter for each stage. The displays and Prefect's progress bar are built on them."""

import inspect
import sys
import threading
import time
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Listener
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.timings import StageLog
from tokenmill.errors import TokenmillWarning
from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_rate, format_seconds, printable

# How far each stage is, whatever shows it.

_SAMPLE_SECONDS = 0.5
_LEAST_SECONDS = 2  # before any estimate
_LEAST_SHARE = 0.02
_STEADY = 1.5  # the most by which the recent rate may differ from the whole stage's for an estimate


@dataclass
class Meter:
    """Cached steps leave the total, so that the rate and the time left are those of real work."""

    name: str
    entered: float | None = None  # None while the stage is not running
    earlier_seconds: float = 0
    total: int = 0
    done: int = 0
    steps: int = 0
    finished: int = 0
    cached: int = 0
    unit: str = "bytes"
    samples: list[tuple[float, int]] = field(default_factory=lambda: [(0, 0)])  # of the seconds so far, and `done`

    @property
    def fraction(self) -> float | None:
        """None if nobody can tell. It is 1 only once the stage has ended."""
        if self.entered is None:
            return 1
        return min(self.done / self.total, 0.99) if self.done < self.total else None

    def advance(self, amount: int, now: float) -> None:
        self.done += amount
        if (seconds := self._seconds(now)) - self.samples[-1][0] >= _SAMPLE_SECONDS:
            self.samples.append((seconds, self.done))

    def describe(self, now: float) -> str:
        seconds = self._seconds(now)
        parts = self._outcome(seconds) if self.entered is None else self._state(seconds)
        return ", ".join(parts + ([f"{counted(self.cached, 'step')} from the cache"] if self.cached else []))

    def _seconds(self, now: float) -> float:
        return self.earlier_seconds + (0 if self.entered is None else now - self.entered)

    def _state(self, seconds: float) -> list[str]:
        steps = [f"{self.finished:,} of {self.steps:,} steps"] if self.steps > 1 else []
        so_far = f"{format_seconds(seconds)} so far"
        if not self.done or not seconds:
            return [so_far, *steps]
        if self.fraction is None:
            return [f"{self._amount(self.done)} done, still working", so_far, *steps]
        left = self._seconds_left(seconds)
        timing = so_far if left is None else f"about {format_seconds(left)} left"
        return [f"{self.fraction:.0%} of {self._amount(self.total)}", *self._rate(seconds), timing, *steps]

    def _seconds_left(self, seconds: float) -> float | None:
        """Only while the pace is steady. Training, for one, begins a thousand times slower than it ends."""
        if seconds < _LEAST_SECONDS or self.done < _LEAST_SHARE * self.total:
            return None
        then, done_then = self.samples[bisect_right(self.samples, (seconds * 2 / 3, self.total)) - 1]
        recent, overall = (self.done - done_then) / (seconds - then), self.done / seconds
        return max(1, (self.total - self.done) / overall) if 1 / _STEADY <= recent / overall <= _STEADY else None

    def _outcome(self, seconds: float) -> list[str]:
        if not self.done or not seconds:
            return [f"done in {format_seconds(seconds)}"]
        return [f"{self._amount(self.done)} in {format_seconds(seconds)}", *self._rate(seconds)]

    def _rate(self, seconds: float) -> list[str]:
        return [format_rate(self.done / seconds)] if self.unit == "bytes" else []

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
    """Shows warnings and waits on stderr, and nothing of the stages."""

    def __init__(self, python_warnings: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(clock)
        self._python_warnings = python_warnings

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
