"""report.json: all that a run measured. The terminal, the artifacts and the page are made from it alone."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from tokenmill.job import Job
from tokenmill.report import sections
from tokenmill.report.advice import advise
from tokenmill.report.pages import run_page
from tokenmill.report.sharing import shared
from tokenmill.report.stage_figures import stage_figures
from tokenmill.report.summary import Report
from tokenmill.settings import ClusterSettings
from tokenmill.sources.secrets import without_secrets
from tokenmill.workspace.replacement import Outputs
from tokenmill.workspace.timings import RunLog

REPORT_FORMAT = 1
_MOST_ITEMS = 50


def build_report(log: RunLog, job: Job, totals: Mapping[str, dict[str, Any]] | None = None) -> Report:
    """`totals` are figures of the whole run, by the stage among whose facts the report's format lists them."""
    seconds = max(time.time() - log.started, sum(stage.wall_seconds for stage in log.stages.values()))
    stages = [stage_figures(stage, log.started, seconds) for stage in log.stages.values()]
    advice = advise(stages, job, log.budget)
    for stage in stages:
        facts = stage["facts"] | (totals or {}).get(stage["name"], {})
        stage["facts"] = {name: _bounded(fact) for name, fact in facts.items()}
    sources = _source_names(log, job)
    more_warnings = len(log.warnings) - _MOST_ITEMS
    report: Report = {
        "format_version": REPORT_FORMAT,
        "started": datetime.fromtimestamp(log.started, UTC).isoformat(timespec="seconds"),
        "wall_seconds": round(seconds, 4),
        "cpu_seconds": round(sum(stage["cpu_seconds"] for stage in stages), 4),
        "peak_memory_bytes": max((stage["peak_memory_bytes"] for stage in stages), default=0),
        "slowest_stage": max(stages, key=lambda stage: stage["wall_seconds"])["name"] if stages else None,
        "advice": advice,
        "warnings": log.warnings[:_MOST_ITEMS] + ([f"And {more_warnings:,} more."] if more_warnings > 0 else []),
        "sources": [without_secrets(source) for source in sources[:_MOST_ITEMS]],
        "source_count": len(sources),
        "settings": _settings(job),
        "budget": {"memory_bytes": log.budget.total, "workers": log.budget.workers, "cores": log.budget.cores},
        "stages": stages,
    }
    advisers = (section.advice for section in sections.modules().values() if hasattr(section, "advice"))
    advice += [asdict(found) for adviser in advisers for found in adviser(report)]
    return report


def report_outputs(report: Report, has_rows: bool = False) -> Outputs:
    """The files for an output, which may hold the kept rows."""
    report = shared(report, has_rows)
    return {"report.json": json.dumps(report).encode(), "report.html": run_page(report).encode()}


def _source_names(log: RunLog, job: Job) -> list[str]:
    download = log.stages.get("download")
    return download.facts.get("sources", job.paths) if download else job.paths


def _settings(job: Job) -> dict[str, Any]:
    """Those that differ from the defaults."""
    defaults = {name: field.default for name, field in Job.model_fields.items() if name != "sources"}
    return {name: _shown(value) for name, default in defaults.items() if (value := getattr(job, name)) != default}


def _shown(setting: Any) -> Any:
    """A setting as JSON, without its secrets. A Python object is shown by its name."""
    if isinstance(setting, str):
        return without_secrets(setting)
    if isinstance(setting, ClusterSettings):
        return setting.model_dump(exclude_unset=True, exclude={"setup"})  # shell lines may hold secrets
    if isinstance(setting, list):
        return [_shown(item) for item in _bounded(setting)]
    numbers = setting.values() if type(setting) is dict else [setting]
    if all(isinstance(number, int | float | None) for number in numbers):
        return setting
    return getattr(setting, "__name__", type(setting).__name__)


def _bounded(value: Any) -> Any:
    return value[:_MOST_ITEMS] if isinstance(value, list) else value
