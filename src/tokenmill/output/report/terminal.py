"""The tables that close a command. Text goes in as `Text`, which rich never reads as markup."""

import textwrap
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenmill.output.report.comparison import (
    MEASURE_COLUMNS,
    groups,
    measure_cells,
    provenance,
    short_names,
    verdict,
)
from tokenmill.output.report.facts import Quality
from tokenmill.output.report.schema import Report
from tokenmill.output.report.sections import notes
from tokenmill.output.report.summary import STAGE_COLUMNS, headline, stage_rows, warnings
from tokenmill.wording import printable

_LOG_WIDTH = 120
_MOST_EXAMPLES = 10


def print_report(report: Report, console: Console | None = None) -> None:
    console = console or _stdout()
    rows = stage_rows(report)
    styles = {report["slowest_stage"]: "bold yellow", "other": "dim", "total": "bold"}
    _print_table(console, STAGE_COLUMNS, rows, [styles.get(row[0], "") for row in rows])
    console.print(Text(printable(headline(report)), "bold"), soft_wrap=True)
    for subject, text in notes(report):
        console.print(Text.assemble((f"{subject}: ", "dim"), printable(text)), soft_wrap=True)
    for advice in report["advice"]:
        console.print()
        console.print(Text(f"Advice: {printable(advice['title'])}", "bold yellow"))
        for text in (advice["finding"], advice["remedy"]):
            console.print(Text(_indented(printable(text), console.width)), soft_wrap=True)


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    _print_table(_stdout(), columns, rows)


def _indented(text: str, width: int) -> str:
    """Options and paths stay whole, so that they can be copied."""
    return textwrap.fill(
        text, width, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def print_warnings(report: Report) -> None:
    """For a report read later; a running command shows its warnings as they come."""
    for message in warnings(report):
        _stdout().print(Text.assemble(("\nWarning: ", "bold yellow"), printable(message)), soft_wrap=True)


def print_dropped(report: Report) -> None:
    """An example for each of the largest reasons, where the report has texts."""
    reasons = [reason for source in report.get("provenance", {}).get("sources", ()) for reason in source["dropped"]]
    for reason in sorted(reasons, key=lambda reason: -reason["rows"])[:_MOST_EXAMPLES]:
        if row := next((row for row in reason["examples"] if row["text"]), None):
            place = printable(f"Dropped as {reason['reason']} ({row['file']}, row {row['row']}): ")
            _stdout().print(Text.assemble((place, "dim"), printable(row["text"] or "")), soft_wrap=True)


def print_comparison(quality: Quality, console: Console | None = None) -> None:
    """A column for each tokenizer, so that a narrow terminal holds every measure."""
    console = console or _stdout()
    names = short_names(quality)
    sizes = [f"{tokenizer['vocab_size']:,}" for tokenizer in quality["tokenizers"]]
    for source, extent, group in groups(quality):
        console.print(Text.assemble((printable(source), "bold"), (f"  {extent}", "dim")), soft_wrap=True)
        rows = zip(MEASURE_COLUMNS, *map(measure_cells, group), strict=True)
        _print_table(console, ["", *names], [["Vocabulary", *sizes], *rows])
    console.print(Text(printable(verdict(quality)), "bold"), soft_wrap=True)
    console.print(Text(provenance(quality)), soft_wrap=True)


def _stdout() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def _print_table(
    console: Console, columns: Sequence[str], rows: Sequence[Sequence[str]], styles: Sequence[str] = ()
) -> None:
    """A figure is never cut short: in a narrow terminal the gaps close first, and then the lines wrap."""
    cells = [[Text(printable(cell)) for cell in row] for row in (columns, *rows)]
    width = sum(max(cell.cell_len for cell in column) for column in zip(*cells, strict=True))
    gap = 2 if width + 2 * (len(columns) - 1) <= console.width else 1
    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, gap - 1, 0, 0),
        width=width + gap * (len(columns) - 1),
    )
    for index, header in enumerate(cells[0]):
        table.add_column(header, justify="right" if index else "left", no_wrap=True)
    for index, row in enumerate(cells[1:]):
        table.add_row(*row, style=styles[index] if styles else "")
    console.print()
    console.print(table, crop=False)
    console.print()
