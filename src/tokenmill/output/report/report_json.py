"""report.json: all that a run measured. The terminal, the artifacts and the page are made from it alone."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import count
from typing import Any

from tokenmill.core.places.replacement import Outputs
from tokenmill.core.workspace.timings import RunLog
from tokenmill.corpus.sources.secrets import without_secrets
from tokenmill.job import Job
from tokenmill.output.provenance.privacy import without_paths
from tokenmill.output.report import sections
from tokenmill.output.report.advice import advise
from tokenmill.output.report.html_pages import run_page
from tokenmill.output.report.stage_figures import stage_figures
from tokenmill.output.report.summary import Report
from tokenmill.settings import ClusterSettings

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


# The report that goes into the output, which users pass on. The whole one stays in the workspace.

NOT_SHARED = "(not shared)"

# Numbers and switches are shared. Of the settings that hold text, only these are, so a new one is private by default.
_SHARED_SETTINGS = {
    *("chat", "tools", "prompt", "completion", "chosen", "rejected", "pair", "target", "label", "column", "keep"),
    *("format", "encoding", "delimiter", "document", "on_error", "hub_config", "hub_split", "hub_revision"),
    *("transform", "block_domains", "quality", "language", "decontaminate", "score", "score_label", "mask"),
    *("like", "tokenizer", "special_tokens", "dtype", "loss"),
}
_OF_DROPPED_ROWS = ("file", "row", "value", "duplicate_of")
_QUOTED = "text"  # the key of what a report quotes from a row


def shared(report: Report, has_rows: bool) -> Report:
    """It quotes only rows that the output has. Of a warning it keeps the first line: the others may quote anything."""
    settings = {
        name: value if name in _SHARED_SETTINGS or _is_numeric(value) else NOT_SHARED
        for name, value in report["settings"].items()
    }
    warnings = [message.partition("\n")[0] for message in report["warnings"]]
    copy: Report = _without_paths(report | {"settings": settings, "warnings": warnings})
    provenance = copy.get("provenance", {"sources": [], "clusters": []})
    for reason in (reason for source in provenance["sources"] for reason in source["dropped"]):
        places = ({name: row[name] for name in _OF_DROPPED_ROWS if name in row} for row in reason["examples"])
        reason["examples"] = [place | {_QUOTED: None} for place in places]
    if not has_rows:
        for example in (*provenance["clusters"], *(row for own in provenance["sources"] for row in own["examples"])):
            example[_QUOTED] = None
        for stage in copy["stages"]:
            for tokenizer in stage["facts"].get("quality", {}).get("tokenizers", ()):
                for source in tokenizer["sources"]:
                    source["split"] = []
    return copy | {"is_shared": True}


def _is_numeric(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float | None) for item in values)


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
