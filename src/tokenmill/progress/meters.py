"""How far each stage is, whatever shows it."""

from bisect import bisect_right
from dataclasses import dataclass, field

from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_rate, format_seconds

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
