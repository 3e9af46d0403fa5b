"""report.json: all that a run measured. The terminal, the artifacts and the page are made from it alone."""

import json
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import count
from typing import TYPE_CHECKING, Any, Final, cast

from tokenmill.core.places.replacement import Outputs
from tokenmill.core.places.secrets import without_secrets
from tokenmill.core.workspace.timings import RunLog
from tokenmill.job import Job
from tokenmill.output.provenance.privacy import shared_settings, shown_settings, without_paths
from tokenmill.output.report import cleaning_section
from tokenmill.output.report.advice import advise
from tokenmill.output.report.facts import Quality, RunRows
from tokenmill.output.report.html_pages import run_page
from tokenmill.output.report.schema import REPORT_FORMAT, AnyStageFacts, Report, facts_of
from tokenmill.output.report.stage_figures import stage_figures
from tokenmill.version import VERSION

if TYPE_CHECKING:
    from tokenmill.output.provenance.recording import DroppedExample, ProvenanceFacts

_MOST_ITEMS = 50


def build_report(log: RunLog, job: Job, rows: RunRows | None = None, quality: Quality | None = None) -> Report:
    """The report's format lists the `rows` of the whole run under `select`, and the `quality` under `train`."""
    seconds = max(time.time() - log.started, sum(stage.wall_seconds for stage in log.stages.values()))
    added: dict[str, Mapping[str, object]] = {"select": rows or {}, "train": {"quality": quality} if quality else {}}
    stages = [
        stage_figures(stage, log.started, seconds, {**stage.facts, **added.get(stage.name, {})})
        for stage in log.stages.values()
    ]
    more_warnings = len(log.warnings) - _MOST_ITEMS
    report: Report = {
        "format_version": REPORT_FORMAT,
        "tokenmill_version": VERSION,
        "started": datetime.fromtimestamp(log.started, UTC).isoformat(timespec="seconds"),
        "wall_seconds": round(seconds, 4),
        "cpu_seconds": round(sum(stage["cpu_seconds"] for stage in stages), 4),
        "peak_memory_bytes": max((stage["peak_memory_bytes"] for stage in stages), default=0),
        "slowest_stage": max(stages, key=lambda stage: stage["wall_seconds"])["name"] if stages else None,
        "advice": [],
        "warnings": log.warnings[:_MOST_ITEMS] + ([f"And {more_warnings:,} more."] if more_warnings > 0 else []),
        "sources": [],
        "source_count": 0,
        "settings": {name: _bounded(value) for name, value in shown_settings(job).items()},
        "budget": {"memory_bytes": log.budget.total, "workers": log.budget.workers, "cores": log.budget.cores},
        "stages": stages,
    }
    sources = facts_of(report).get("download", {}).get("sources", job.paths)
    report["sources"], report["source_count"] = [*map(without_secrets, sources[:_MOST_ITEMS])], len(sources)
    report["advice"] += advise(report, job, log.budget)
    for stage in stages:  # after the advice, which must see every file and source
        stage["facts"] = cast(AnyStageFacts, {name: _bounded(fact) for name, fact in stage["facts"].items()})
    report["advice"] += cleaning_section.advice(report)
    return report


def report_outputs(report: Report, has_rows: bool = False) -> Outputs:
    """The files for an output, which may hold the kept rows."""
    report = shared(report, has_rows)
    return {"report.json": json.dumps(report).encode(), "report.html": run_page(report).encode()}


def _bounded(value: Any) -> Any:
    return value[:_MOST_ITEMS] if isinstance(value, list) else value


# The report that goes into the output, which users pass on. The whole one stays in the workspace.

_OF_DROPPED_ROWS = ("file", "row", "value", "duplicate_of")
_QUOTED: Final = "text"  # the key of what a report quotes from a row


def shared(report: Report, has_rows: bool) -> Report:
    """It quotes only rows that the output has. Of a warning it keeps the first line: the others may quote anything."""
    settings = shared_settings(report["settings"])
    warnings = [message.partition("\n")[0] for message in report["warnings"]]
    copy: Report = _without_paths(report | {"settings": settings, "warnings": warnings})
    provenance: ProvenanceFacts = copy.get("provenance") or {"sources": [], "source_count": 0, "clusters": []}
    for reason in (reason for source in provenance["sources"] for reason in source["dropped"]):
        reason["examples"] = [*map(_place_alone, reason["examples"])]
    if not has_rows:
        for example in (*provenance["clusters"], *(row for own in provenance["sources"] for row in own["examples"])):
            example[_QUOTED] = None
        for tokenizer in facts_of(copy).get("train", {}).get("quality", {}).get("tokenizers", ()):
            for source in tokenizer["sources"]:
                source["split"] = []
    return copy | {"is_shared": True}


def _place_alone(row: "DroppedExample") -> "DroppedExample":
    place = {name: value for name, value in row.items() if name in _OF_DROPPED_ROWS}
    return cast("DroppedExample", place | {_QUOTED: None})


def _without_paths(value: Any) -> Any:
    """A copy, in which no string but a row's text has an absolute path."""
    if isinstance(value, str):
        return without_paths(value)
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy: dict[Any, Any] = {}
    for key, item in value.items():
        if (name := _without_paths(key)) in copy:
            name = next(numbered for number in count(2) if (numbered := f"{name} ({number})") not in copy)
        copy[name] = item if key == _QUOTED and isinstance(item, str) else _without_paths(item)
    return copy
