"""One stage's figures. A cached task's timing is that of the run that made it, so it counts for nothing here."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import cast

from tokenmill.core.workspace.records import Record, TaskTiming
from tokenmill.core.workspace.timings import StageLog
from tokenmill.output.report.schema import AnyStageFacts, RunningTasks, StageFigures, TaskFigures
from tokenmill.wording import shorten

MOST_LISTED_TASKS = 200
_MOST_STRAGGLERS = 5
_LONGEST_LABEL = 200
_STRAGGLER_FACTOR = 3
_STRAGGLER_LEAST_SECONDS = 1
_SCRAP_SHARE = 0.1  # of the mean task's bytes
_ACTIVITY_STEPS = 100


def stage_figures(stage: StageLog, run_started: float, run_seconds: float, facts: Mapping[str, object]) -> StageFigures:
    slowest_first = sorted((r for r in stage.records if not r.cached), key=lambda r: -r.timing.wall_seconds)
    timings = [record.timing for record in slowest_first]
    in_bytes = stage.unit == "bytes"
    size = sum(timing.bytes for timing in timings) if in_bytes else 0
    busy = sum(timing.wall_seconds for timing in timings)
    read = sum(timing.read_seconds for timing in timings)
    write = sum(timing.write_seconds for timing in timings)
    # The stage's own meter misses tasks in other processes; the tasks' meters miss thread pools.
    cpu = max(stage.cpu_seconds, sum(timing.cpu_seconds for timing in timings))
    listed = sorted(slowest_first[:MOST_LISTED_TASKS], key=lambda record: record.timing.started)
    stragglers = _stragglers(slowest_first) if in_bytes else []
    compiling = {"compile_seconds": round(stage.compile_seconds, 4)} if stage.compile_seconds else {}
    return {
        "name": stage.name,
        "start_seconds": round(stage.started - run_started, 4),
        "wall_seconds": round(stage.wall_seconds, 4),
        "share": round(ratio(stage.wall_seconds, run_seconds), 4),
        "cpu_seconds": round(cpu, 4),
        "cores_used": round(ratio(cpu, stage.wall_seconds), 2),
        "peak_memory_bytes": stage.peak_memory_bytes,
        "tasks": len(stage.records),
        "cached": len(stage.records) - len(timings),
        "rows": sum(timing.rows for timing in timings),
        "bytes": size,
        "bytes_per_second": round(ratio(size, stage.wall_seconds)),
        "read_seconds": round(read, 4),
        "compute_seconds": round(max(busy - read - write, 0), 4),
        "write_seconds": round(write, 4),
        "queued_seconds": round(sum(timing.queued_seconds for timing in timings), 4),
        "spilled_bytes": sum(timing.spilled_bytes for timing in timings),
        "stragglers": [_task(record, run_started, in_bytes) for record in stragglers],
        "task_list": [_task(record, run_started, in_bytes) for record in listed],
        "activity": _activity(timings, run_started) if len(timings) > len(listed) else None,
        "facts": cast(AnyStageFacts, {**facts, **compiling}),
    }


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0


def task_seconds(stage: StageFigures) -> float:
    """The time of a stage's tasks, added up over the workers."""
    return stage["read_seconds"] + stage["compute_seconds"] + stage["write_seconds"]


def _stragglers(slowest_first: list[Record]) -> list[Record]:
    """Only steps of one kind are compared. A label tells the kind by its verb, as in "hash a.jsonl"."""
    groups = defaultdict(list)
    for record in slowest_first:
        groups[verb[0] if (verb := re.match("[a-z]+ (?=[^(#\\d])", record.label)) else ""].append(record)
    return [record for group in groups.values() for record in _slow_among(group)][:_MOST_STRAGGLERS]


def _slow_among(slowest_first: list[Record]) -> list[Record]:
    """Tasks that took several times as long as the median task. Scraps, like a validation split's, set no standard."""
    scrap = _SCRAP_SHARE * ratio(sum(record.timing.bytes for record in slowest_first), len(slowest_first))
    seconds = [record.timing.wall_seconds for record in slowest_first if record.timing.bytes >= scrap]
    if len(seconds) < 2:
        return []
    median = seconds[len(seconds) // 2]
    least = max(_STRAGGLER_FACTOR * median, median + _STRAGGLER_LEAST_SECONDS)
    return [record for record in slowest_first[:_MOST_STRAGGLERS] if record.timing.wall_seconds >= least]


def _task(record: Record, run_started: float, in_bytes: bool) -> TaskFigures:
    timing = record.timing
    return {
        "label": shorten(record.label, _LONGEST_LABEL),
        "worker": timing.worker,
        "start_seconds": round(timing.started - run_started, 4),
        "wall_seconds": round(timing.wall_seconds, 4),
        "cpu_seconds": round(timing.cpu_seconds, 4),
        "read_seconds": round(timing.read_seconds, 4),
        "write_seconds": round(timing.write_seconds, 4),
        "rows": timing.rows,
        "bytes": timing.bytes if in_bytes else 0,
        "spilled_bytes": timing.spilled_bytes,
    }


def _activity(timings: list[TaskTiming], run_started: float) -> RunningTasks:
    first = min(timing.started for timing in timings)
    step = max(timing.started + timing.wall_seconds - first for timing in timings) / _ACTIVITY_STEPS or 1e-6
    running = [0.0] * (_ACTIVITY_STEPS + 1)
    for timing in timings:
        start = (timing.started - first) / step
        end = start + timing.wall_seconds / step
        head, tail = int(start), int(end)
        for index in range(head, tail):
            running[index] += 1
        running[head] -= start - head
        running[tail] += end - tail
    return {
        "start_seconds": round(first - run_started, 4),
        "step_seconds": step,
        "running": [round(tasks, 2) for tasks in running[:_ACTIVITY_STEPS]],
    }
