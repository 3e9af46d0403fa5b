"""The SVG charts. Their colours work on light and dark alike, since Prefect shows them without our style sheet."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from markupsafe import Markup, escape

from tokenmill.output.report.comparison import groups, short_names
from tokenmill.output.report.facts import Quality
from tokenmill.output.report.schema import Report, RunningTasks, StageFigures, TaskFigures
from tokenmill.units import format_bytes
from tokenmill.wording import format_seconds, printable

BLUE, AMBER, TEAL, VIOLET, RED, GREY = "#4c7fe8", "#e39b1b", "#22a699", "#a06be0", "#e0524d", "#7d8797"
SERIES = (BLUE, AMBER, TEAL, VIOLET, RED, "#6aa832", "#d965ab", "#2fa3d1", "#a8793e")

_WIDTH = 960
_LEFT, _RIGHT = 76, 24
_AXIS_HEIGHT = 26
_ROW_GAP = 10
_LANE_HEIGHT = 13
_LEAST_ROW, _MOST_ROW = 22, 78
_TIME_STEPS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600)
_LABEL_HEIGHT, _CHARACTER_WIDTH = 15, 7.5

Content: TypeAlias = "str | None | Iterable[Content]"


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """An SVG element in which plain strings are text. `class_` stands for `class`, and `font_size` for `font-size`."""
    texts = {key: value if isinstance(value, str) else f"{round(value, 2):g}" for key, value in attributes.items()}
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{_render(text)}"' for key, text in texts.items())
    return Markup(f"<{name}{written}>{_render(content)}</{name}>")


def _render(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(printable(content))
    return "".join(map(_render, content or ()))


def timeline(report: Report, width: int = _WIDTH) -> Markup:
    """A band for each stage, and in it a bar for each task. Tasks that overlap take separate lanes."""
    seconds = max(report["wall_seconds"], 1e-3)
    scale = (width - _LEFT - _RIGHT) / seconds
    rows, top = [], 4.0
    for stage in report["stages"]:
        colour = AMBER if stage["name"] == report["slowest_stage"] else BLUE
        row, height = _stage_row(stage, scale, colour)
        rows.append(tag("g", row, transform=f"translate({_LEFT} {top:g})"))
        top += height + _ROW_GAP
    axis = [
        (
            _rule(_LEFT + tick * scale, 0, _LEFT + tick * scale, top),
            _label(_clock(tick), _LEFT + tick * scale, top + 14),
        )
        for tick in _time_ticks(seconds)
    ]
    return _svg("When each stage and task ran", width, top + _AXIS_HEIGHT, axis, rows)


def _stage_row(stage: StageFigures, scale: float, colour: str) -> tuple[Content, float]:
    tasks = stage["task_list"]
    if activity := stage["activity"]:
        height: float = _MOST_ROW / 2
        marks = [_activity_area(activity, scale, height, colour)]
    else:
        lanes = _lanes(tasks)
        count = max(lanes, default=0) + 1
        height = min(max(count * _LANE_HEIGHT, _LEAST_ROW), _MOST_ROW)
        lane_height = height / count
        marks = [
            _task_bar(task, scale, lane * lane_height, lane_height, RED if task in stage["stragglers"] else colour)
            for task, lane in zip(tasks, lanes, strict=True)
        ]
    band = tag(
        "rect",
        tag("title", f"{stage['name']}: {format_seconds(stage['wall_seconds'])}, {stage['cached']:,} cached"),
        x=stage["start_seconds"] * scale,
        y=-2,
        width=max(stage["wall_seconds"] * scale, 2),
        height=height + 4,
        rx=3,
        fill=colour,
        opacity=0.2,
    )
    return (_label(stage["name"], -12, height / 2 + 4, "end"), band, marks), height


def _lanes(tasks: list[TaskFigures]) -> list[int]:
    free_from: list[float] = []
    lanes = []
    for task in tasks:
        start = task["start_seconds"]
        lane = next((index for index, end in enumerate(free_from) if end <= start + 2e-4), len(free_from))
        free_from[lane : lane + 1] = [start + task["wall_seconds"]]
        lanes.append(lane)
    return lanes


def _task_bar(task: TaskFigures, scale: float, top: float, height: float, colour: str) -> Markup:
    size = f", {format_bytes(task['bytes'])}" if task["bytes"] else ""
    return tag(
        "rect",
        tag("title", f"{task['label']}: {format_seconds(task['wall_seconds'])}{size}"),
        x=task["start_seconds"] * scale,
        y=top + height * 0.07,
        width=max(task["wall_seconds"] * scale - 1, 1),
        height=height * 0.86,
        rx=2,
        fill=colour,
    )


def _activity_area(activity: RunningTasks, scale: float, height: float, colour: str) -> Markup:
    most, step = max(activity["running"]) or 1, activity["step_seconds"] * scale
    outline = "".join(f"V{height * (1 - running / most):.1f}h{step:.3f}" for running in activity["running"])
    path = f"M{activity['start_seconds'] * scale:.1f} {height}{outline}V{height}z"
    return tag("path", tag("title", f"Tasks running at once: up to {most:g}"), d=path, fill=colour)


class Point(NamedTuple):
    name: str
    pipeline: str
    size: int
    value: float


def compression(quality: Quality) -> Markup:
    """Bytes per token against vocabulary size, on a logarithmic axis. It needs two sizes at least."""
    series = [
        [
            Point(name, tokenizer["pipeline"], tokenizer["vocab_size"], measures["bytes_per_token"])
            for name, tokenizer, measures in zip(short_names(quality), quality["tokenizers"], group, strict=True)
        ]
        for _, _, group in groups(quality)
    ]
    height, top, margin = 320, 30, 40
    bottom = height - _AXIS_HEIGHT - 30
    sizes = sorted({point.size for point in series[0]})
    values = [point.value for points in series for point in points]
    step = _round_step(max(max(values) - min(values), 0.2) / 6)
    low, high = math.floor(min(values) / step), math.floor(max(values) / step) + 1
    span = (_WIDTH - _LEFT - _RIGHT - 2 * margin) / math.log(sizes[-1] / sizes[0])
    xs = {size: _LEFT + margin + span * math.log(size / sizes[0]) for size in sizes}

    def y(value: float) -> float:
        return bottom - (value / step - low) / (high - low) * (bottom - top)

    marks: list[Content] = [
        _label("bytes per token", _LEFT, 12, "start"),
        _label("vocabulary size", (_WIDTH + _LEFT) / 2, height - 4),
    ]
    for tick in (index * step for index in range(low, high + 1)):
        marks += [_rule(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick)), _label(f"{tick:g}", _LEFT - 12, y(tick) + 4, "end")]
    labelled = -math.inf
    for size, x in xs.items():
        if x - labelled >= 104:  # room for a label, on a phone too
            marks.append(_label(f"{size:,}", x, bottom + 24))
            labelled = x
    for points, colour in zip(series, SERIES, strict=False):
        marks += _curves(sorted((xs[point.size], y(point.value), point) for point in points), colour)
    if len({point.pipeline for point in series[0]}) > 1:  # sizes alone would not tell whose a point is
        marks += _point_names((y(point.value), xs[point.size], point.name) for point in series[0])
    return _svg("Bytes per token against vocabulary size", _WIDTH, height, marks)


def _point_names(points: Iterable[tuple[float, float, str]]) -> Iterator[Markup]:
    """Each name lies beside its point, or below the names that it would cover."""
    placed: list[tuple[float, float, float]] = []
    for point_y, point_x, name in sorted(points):
        anchor, shift = ("start", 10) if point_x < _WIDTH * 0.65 else ("end", -10)
        width, x, y = len(name) * _CHARACTER_WIDTH, point_x + shift, point_y - 7
        left = x if anchor == "start" else x - width
        y = max([y, *(below + _LABEL_HEIGHT for start, end, below in placed if start < left + width and left < end)])
        placed.append((left, left + width, y))
        yield tag("g", _rule(point_x, point_y, x, y - 4), _label(name, x, y, anchor), class_="point-name")


def _curves(placed: list[tuple[float, float, Point]], colour: str) -> Iterator[Markup]:
    for pipeline in dict.fromkeys(point.pipeline for _, _, point in placed):
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y, point in placed if point.pipeline == pipeline)
        yield tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2)
    for x, y, point in placed:
        yield tag("circle", tag("title", f"{point.name}: {point.value:.2f}"), cx=x, cy=y, r=4.5, fill=colour)


def _svg(description: str, width: int, height: float, *content: Content) -> Markup:
    return tag(
        "svg",
        content,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height:g}",
        width=width,
        height=height,
        role="img",
        aria_label=description,
        font_family="system-ui, sans-serif",
        font_size=13,
    )


def _label(text: str, x: float, y: float, anchor: str = "middle") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill=GREY)


def _rule(x1: float, y1: float, x2: float, y2: float) -> Markup:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=GREY, opacity=0.22)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _time_ticks(seconds: float) -> Iterator[float]:
    least = seconds / 8
    fitting = (step for step in _TIME_STEPS if step >= least)
    step = _round_step(least) if least <= 10 else next(fitting, 3600 * _round_step(least / 3600))
    return (index * step for index in range(int(seconds / step) + 1))


def _clock(seconds: float) -> str:
    unit, name = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / unit:g} {name}" if seconds else "0"
