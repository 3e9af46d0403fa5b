"""report.json: all that a run measured. The terminal, the artifacts and the page are made from it alone."""

import json
import time
from datetime import UTC, datetime
from typing import Any

from tokenmill.job import Job
from tokenmill.report.advice import advise
from tokenmill.report.run_page import run_page
from tokenmill.report.stage_figures import stage_figures
from tokenmill.report.summary import Report
from tokenmill.sources.secrets import without_secrets
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.timings import RunLog

REPORT_FORMAT = 1
_MOST_ITEMS = 50


def build_report(log: RunLog, job: Job) -> Report:
    seconds = max(time.time() - log.started, sum(stage.wall_seconds for stage in log.stages.values()))
    stages = [stage_figures(stage, log.started, seconds) for stage in log.stages.values()]
    advice = advise(stages, job, log.budget)
    for stage in stages:
        stage["facts"] = {name: _bounded(fact) for name, fact in stage["facts"].items()}
    sources = source_names(log, job)
    more_warnings = len(log.warnings) - _MOST_ITEMS
    return {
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


def report_outputs(log: RunLog, job: Job) -> Outputs:
    report = build_report(log, job)
    return {"report.json": json.dumps(report).encode(), "report.html": run_page(report).encode()}


def source_names(log: RunLog, job: Job) -> list[str]:
    """The Python functions take their sources beside the job, so only the download stage knows them."""
    download = log.stages.get("download")
    return download.facts.get("sources", job.sources) if download else job.sources


def _settings(job: Job) -> dict[str, Any]:
    """Those that differ from the defaults."""
    settings = job.model_dump(exclude_defaults=True, exclude={"sources"})
    return {name: without_secrets(v) if isinstance(v, str) else _bounded(v) for name, v in settings.items()}


def _bounded(value: Any) -> Any:
    return value[:_MOST_ITEMS] if isinstance(value, list) else value
