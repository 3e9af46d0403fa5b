"""report.html: the answer first, then the evidence."""

import re
from collections.abc import Iterator
from typing import Any

from tokenmill.report import charts
from tokenmill.report.markup import Content, Markup, tag
from tokenmill.report.quality_page import quality_sections
from tokenmill.report.stage_figures import ratio, task_seconds
from tokenmill.report.summary import (
    NO_ADVICE,
    STAGE_COLUMNS,
    TASK_PARTS,
    Report,
    delays,
    headline,
    notes,
    stage_facts,
    stage_rows,
)
from tokenmill.report.widgets import chart, definitions, gauge, header, legend, page, row, section, table
from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_count, format_seconds, shorten

_PART_COLOURS = {"Read": charts.TEAL, "Compute": charts.BLUE, "Write": charts.VIOLET}
_OPTION = re.compile(r"(--[a-z-]+(?: \d\w*)?)")
_SHOWN_TASKS = 10
_SHOWN_SOURCES = 3


def run_page(report: Report) -> str:
    started = report["started"].replace("T", " ").replace("+00:00", " UTC")
    quality = stage_facts(report, "train").get("quality")
    return page(
        f"tokenmill run of {started}",
        header(f"run of {started}", headline(report), _sources(report)),
        _tiles(report),
        _advice(report),
        _stages(report),
        _timeline(report),
        quality_sections(quality) if quality else None,
        _details(report),
    )


def _sources(report: Report) -> str:
    shown = ", ".join(shorten(source, 80) for source in report["sources"][:_SHOWN_SOURCES])
    more = report["source_count"] - _SHOWN_SOURCES
    return f"{shown} and {more:,} more" if more > 0 else shown


def _tiles(report: Report) -> Markup:
    tiles = (tag("div", tag("dt", name), tag("dd", value, tag("small", note))) for name, value, note in _totals(report))
    return tag("dl", tiles, class_="tiles")


def _totals(report: Report) -> Iterator[tuple[str, str, str]]:
    budget, seconds = report["budget"], report["wall_seconds"]
    yield "Wall time", format_seconds(seconds), f"{format_seconds(report['cpu_seconds'])} of CPU"
    yield "Cores used", f"{ratio(report['cpu_seconds'], seconds):.1f}", f"with {counted(budget['workers'], 'worker')}"
    yield "Peak memory", format_bytes(report["peak_memory_bytes"]), f"of {format_bytes(budget['memory_bytes'])}"
    if rows := stage_facts(report, "select").get("rows"):
        yield "Documents", format_count(rows["kept"]), f"{format_count(rows['read'] - rows['kept'])} rows dropped"
    if "tokens" in (dataset := stage_facts(report, "tokenize")):
        yield "Tokens", format_count(dataset["tokens"]), f"as {dataset['dtype']}"
    if quality := stage_facts(report, "train").get("quality"):
        last = quality["tokenizers"][-1]
        yield "Bytes per token", f"{last['overall']['bytes_per_token']:.2f}", f"at size {last['vocab_size']:,}"


def _advice(report: Report) -> Iterator[Markup]:
    if not report["advice"]:
        yield tag("section", tag("b", "No advice. "), NO_ADVICE, class_="callout good")
    for advice in report["advice"]:
        pieces = _OPTION.split(advice["remedy"])
        remedy = (tag("code", piece) if index % 2 else piece for index, piece in enumerate(pieces))
        body = tag("p", advice["finding"]), tag("p", tag("b", "To change: "), remedy)
        yield tag("section", tag("h2", advice["title"]), body, class_="callout")
    if report["warnings"]:
        items = tag("ul", (tag("li", message) for message in report["warnings"]))
        yield tag("section", tag("h2", "Warnings"), items, class_="callout")


def _stages(report: Report) -> Markup:
    stages = {stage["name"]: stage for stage in report["stages"]}
    rows = []
    for values in stage_rows(report):
        name = values[0]
        kind = "slowest" if name == report["slowest_stage"] else None if name in stages else name
        rows.append(row(_stage_cells(dict(zip(STAGE_COLUMNS, values, strict=True)), stages.get(name), kind), kind))
    columns = ("Stage", "Time", "Share of the run", "Tasks", "Cached", "MB/s", "Cores")
    return section(
        "Where the time went",
        "Rates and times count this run's work alone: a cached task adds nothing.",
        table((*columns, legend(_PART_COLOURS.items()), "Peak memory"), rows),
        definitions(delays(report)),
    )


def _stage_cells(cells: dict[str, str], stage: dict[str, Any] | None, kind: str | None) -> list[Content]:
    share: Content = cells["Share"]
    split = None
    if stage:
        share = gauge([(stage["share"], charts.AMBER if kind == "slowest" else charts.BLUE)], cells["Share"])
    if stage and (busy := task_seconds(stage)):
        parts = [(stage[part] / busy, colour) for part, colour in zip(TASK_PARTS, _PART_COLOURS.values(), strict=True)]
        label = " / ".join(cells[name].rstrip("%") for name in _PART_COLOURS)
        split = gauge(parts, tag("small", label), ", ".join(f"{name.lower()} {cells[name]}" for name in _PART_COLOURS))
    figures = (cells[column] for column in ("Tasks", "Cached", "MB/s", "Cores"))
    return [cells["Stage"], cells["Time"], share, *figures, split, cells["Memory"]]


def _timeline(report: Report) -> Markup:
    colours = [("Task", charts.BLUE), ("Task of the slowest stage", charts.AMBER)]
    if any(stage["stragglers"] for stage in report["stages"]):
        colours.append(("Straggler", charts.RED))
    return section(
        "Timeline",
        "A pale band is a stage, and a bar is a task: point at one for its name. "
        "Where a band shows through, workers were idle or the stage was planning.",
        chart(charts.timeline(report)),
        legend(colours),
    )


def _details(report: Report) -> Markup:
    settings = [(name, _setting(name, value)) for name, value in report["settings"].items()]
    return section(
        "Details",
        "",
        definitions(note for note in notes(report) if note[0] != "Quality" and note not in delays(report)),
        (_slowest_tasks(stage) for stage in report["stages"] if stage["task_list"]),
        tag("details", tag("summary", "Settings that are not the default"), definitions(settings))
        if settings
        else None,
    )


def _setting(name: str, value: Any) -> str:
    if name in ("memory", "shard_size", "max_table_size"):
        return format_bytes(value)
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _slowest_tasks(stage: dict[str, Any]) -> Markup:
    tasks = sorted(stage["task_list"], key=lambda task: -task["wall_seconds"])[:_SHOWN_TASKS]
    rows = (
        row(
            [
                shorten(task["label"], 60),
                *(format_seconds(task[f"{part}_seconds"]) for part in ("wall", "cpu", "read", "write")),
                f"{task['rows']:,}" if task["rows"] else "",
                format_bytes(task["bytes"]) if task["bytes"] else "",
            ]
        )
        for task in tasks
    )
    ran = stage["tasks"] - stage["cached"]
    extent = counted(ran, "task") if ran == len(tasks) else f"the {len(tasks)} slowest of {ran:,}"
    summary = tag("summary", f"Tasks of {stage['name']} ", tag("span", f"({extent})", class_="muted"))
    return tag("details", summary, table(("Task", "Time", "CPU", "Read", "Write", "Rows", "Size"), rows))
