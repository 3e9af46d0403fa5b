"""report.json: all that a run measured. The terminal, the artifacts and the page are made from it alone."""

import json
import time
from datetime import UTC, datetime
from typing import Any

from tokenmill.corpus.secrets import hide_secrets
from tokenmill.job import Job
from tokenmill.reports.figures import stage_figures
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.timings import RunLog

REPORT_FORMAT = 1


def build_report(log: RunLog, job: Job) -> dict[str, Any]:
    seconds = max(time.time() - log.started, sum(stage.wall_seconds for stage in log.stages.values()))
    stages = [stage_figures(stage, log.started, seconds) for stage in log.stages.values()]
    return {
        "format_version": REPORT_FORMAT,
        "started": datetime.fromtimestamp(log.started, UTC).isoformat(timespec="seconds"),
        "wall_seconds": round(seconds, 4),
        "slowest_stage": max(stages, key=lambda stage: stage["wall_seconds"])["name"] if stages else None,
        "sources": [hide_secrets(source) for source in job.sources],
        "stages": stages,
        "warnings": log.warnings,
        "advice": [],
    }


def report_outputs(log: RunLog, job: Job) -> Outputs:
    return {"report.json": json.dumps(build_report(log, job)).encode()}
