"""The README's chart: the time of each tool, for training and for tokenizing, on each corpus."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Row, least_seconds, median
from tokenmill.units import format_bytes

_TITLES = {
    "train": "Train, GPT-2 pattern",
    "tokenize": "Tokenize to disk, GPT-2",
    "tokenize .jsonl.zst": "The same, from .jsonl.zst",
}
_OURS, _PEER, _INK, _FAINT = "#1f6feb", "#aab2bd", "#1f2328", "#59636e"
_STYLE = {"svg.hashsalt": "tokenmill", "font.size": 9, "text.color": _INK}
_ROOM_FOR_LABELS = 1.8


def draw_chart(measured: dict[str, Any], target: Path) -> None:
    rows = [row for row in measured["rows"] if row["suite"] == "whole"]
    sizes = {row["corpus"]: row["text_bytes"] for row in rows if row["text_bytes"]}
    if not sizes:
        return
    corpora = sorted(sizes, key=sizes.__getitem__, reverse=True)
    by_task = {task: [row for row in rows if row["task"] == task and row["corpus"] in sizes] for task in _TITLES}
    tools = {task: _by_speed(found, corpora[0]) for task, found in by_task.items() if found}
    with matplotlib.rc_context(_STYLE):
        figure = Figure((10, 1.5 + 0.27 * sum(map(len, tools.values()))), layout="constrained", facecolor="white")
        heights = [len(names) for names in tools.values()]
        grid = figure.subplots(len(tools), len(corpora), squeeze=False, height_ratios=heights, sharey="row")
        for panels, (task, names) in zip(grid, tools.items(), strict=True):
            for panel, corpus in zip(panels, corpora, strict=True):
                _draw_panel(panel, names, {row["tool"]: row for row in by_task[task] if row["corpus"] == corpus})
                panel.set_title(f"{corpus}, {format_bytes(sizes[corpus])}", loc="left", size=9, color=_FAINT, pad=8)
            panels[0].annotate(
                _TITLES[task], (0, 1), (-6, 8), "axes fraction", "offset points", ha="right", weight="bold"
            )
        machine = rows[0]["machine"]
        figure.supxlabel(
            f"Seconds on {machine['cores']} cores ({machine['processor']}), from Python's start to a saved result, "
            "and as a multiple of tokenmill's time. Shorter is better.\n"
            "* The result differs from tokenmill's.",
            size=8,
            color=_FAINT,
        )
        target.parent.mkdir(exist_ok=True)
        figure.savefig(target, metadata={"Date": None})


def _by_speed(rows: list[Row], largest_corpus: str) -> list[str]:
    seconds = {row["tool"]: least_seconds(row) for row in rows if row["corpus"] == largest_corpus}
    names = dict.fromkeys(row["tool"] for row in rows)
    return sorted(names, key=lambda name: seconds.get(name) or float("inf"))


def _draw_panel(panel: Axes, names: list[str], rows: dict[str, Row]) -> None:
    times = [least_seconds(rows.get(name)) or 0 for name in names]
    colours = [_OURS if name.startswith("tokenmill") else _PEER for name in names]
    bars = panel.barh(range(len(names)), times, 0.68, color=colours)
    labels = panel.bar_label(bars, [_label(rows.get(name), rows.get("tokenmill")) for name in names], padding=4)
    for name, label in zip(names, labels, strict=True):
        label.set_weight("bold" if name == "tokenmill" else "normal")
    panel.set(xlim=(0, (max(times) or 1) * _ROOM_FOR_LABELS), ylim=(len(names) - 0.3, -0.5), xticks=[])
    panel.set_yticks(range(len(names)), names, color=_INK)
    panel.tick_params(length=0, pad=6)
    panel.spines[:].set_visible(False)


def _label(row: Row | None, ours: Row | None) -> str:
    if row is None or (seconds := least_seconds(row)) is None:
        return row["failure"] if row else "not measured"
    text = f"{seconds:.0f} s" if seconds >= 100 else f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
    text = text if median(row) else f"over {text}"
    if row["tool"].startswith("tokenmill") or not (our_seconds := median(ours)):
        return text
    ratio = seconds / our_seconds
    text += f" ({ratio:.0f}x)" if ratio >= 10 else f" ({ratio:.1f}x)" if ratio >= 1 else f" ({ratio:.2f}x, ahead)"
    return text + " *" * ("differs" in (row["verdict"] or ""))
