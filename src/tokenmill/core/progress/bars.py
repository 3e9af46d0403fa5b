"""The live bars of a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from tokenmill.core.progress.listeners import Display
from tokenmill.wording import printable

_TEXT_COLUMNS = 72  # the stage's name and its figures; the bar gets what is left


class Bars(Display):
    def __init__(self, python_warnings: bool) -> None:
        super().__init__(python_warnings)
        self.console = Console(stderr=True)
        self._spinners: list[Spinner] = []
        self._live = Live(
            console=self.console,
            get_renderable=self._render,
            refresh_per_second=8,
            # A command ends with a table of the same figures; a function leaves its bars as the record.
            transient=not python_warnings,
            redirect_stdout=sys.stdout.isatty(),
        )

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._live:
            yield

    @contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        spinner = Spinner("dots", Text(printable(text)), style="cyan")
        self._spinners.append(spinner)
        self._live.refresh()
        try:
            yield
        finally:
            self._spinners.remove(spinner)

    def show_warning(self, message: str) -> None:
        self.console.print(Text.assemble(("Warning: ", "bold yellow"), message), soft_wrap=True)

    def _render(self) -> Group:
        grid = Table.grid(padding=(0, 1))
        width = max(6, min(30, self.console.width - _TEXT_COLUMNS))
        for meter in list(self.meters.values()):
            if not meter.steps and meter.entered is None:
                continue
            fraction = meter.fraction
            grid.add_row(
                Text(f"{meter.name:<8}", "bold", no_wrap=True),
                ProgressBar(None if fraction is None else 1, fraction or 0, width, complete_style="cyan"),
                Text(meter.describe(self.clock()), no_wrap=True, overflow="ellipsis"),
            )
        return Group(grid, *self._spinners)
