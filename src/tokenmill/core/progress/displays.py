"""Showing a run as it goes: bars in a terminal or a notebook, and occasional lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenmill.core.progress.listeners import Display, Meter
from tokenmill.core.workspace.run import Listener

_LINE_SECONDS = 10
_REDRAW_SECONDS = 0.25
_BAR_WIDTH = 20


class Lines(Display):
    """For a log file: a line when a stage ends, and one now and then while it runs."""

    def __init__(self, python_warnings: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(python_warnings, clock)
        self._last_line = clock()

    def stage_started(self, name: str) -> None:
        super().stage_started(name)
        self._last_line = self.clock()

    def changed(self, meter: Meter) -> None:
        now = self.clock()
        if meter.steps and (meter.entered is None or now - self._last_line >= _LINE_SECONDS):
            self._last_line = now
            print(f"{meter.name}: {meter.describe(now)}", file=sys.stderr, flush=True)


class NotebookBars(Display):
    """A notebook cannot move the cursor, but it does redraw a line after a carriage return."""

    _last_drawn = 0.0
    _width = 0

    def changed(self, meter: Meter) -> None:
        now, ended = self.clock(), meter.entered is None
        if not meter.steps or (not ended and now - self._last_drawn < _REDRAW_SECONDS):
            return
        bar = "█" * round((meter.fraction or 0) * _BAR_WIDTH)
        line = f"{meter.name:<9}{bar:░<{_BAR_WIDTH}} {meter.describe(now)}"
        print(f"\r{line:<{self._width}}", end="\n" if ended else "", file=sys.stderr, flush=True)
        self._last_drawn, self._width = now, 0 if ended else len(line)


@contextmanager
def terminal_listener() -> Iterator[Display]:
    """For the commands. The bars go when the block ends: print the closing table after it."""
    display = _display(python_warnings=False)
    with display.shown():
        yield display


@contextmanager
def function_listener(progress: bool | None) -> Iterator[Listener]:
    """For the Python functions. By default they show progress only where somebody is watching."""
    if progress is None:
        progress = _in_terminal() or _in_notebook()
    display = _display(python_warnings=True) if progress else Display(python_warnings=True)
    with display.shown():
        yield display


def _display(python_warnings: bool) -> Display:
    if _in_notebook():
        return NotebookBars(python_warnings)
    if _in_terminal():
        from tokenmill.core.progress.bars import Bars

        bars = Bars(python_warnings)
        if bars.console.is_interactive:
            return bars
    return Lines(python_warnings)


def _in_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")
