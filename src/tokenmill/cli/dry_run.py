"""`--dry-run`: check a job, and print what is cached and what the rest will cost."""

import json
import time
from dataclasses import asdict

from tokenmill.cli.running import configure_libraries
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_count, format_seconds, format_share, printable


def dry_run(command: str, job: Job, as_json: bool) -> None:
    configure_libraries()
    from tokenmill.flows.estimates import estimate_job
    from tokenmill.flows.plan import make_plan

    plan = make_plan(command, job, 0, is_trial=True)
    estimate = estimate_job(plan, time.process_time())
    if as_json:
        print(json.dumps(asdict(estimate)))
    else:
        from tokenmill.output.report.terminal import print_table

        rows = [
            [
                own.name,
                own.status,
                f"{own.cached_steps:,}",
                format_seconds(own.seconds),
                format_bytes(own.workspace_bytes),
            ]
            for own in estimate.stages
        ]
        print_table(("Stage", "Status", "Cached steps", "Time", "Workspace"), rows)
        tokens = "" if estimate.tokens is None else f" with {format_count(estimate.tokens)} tokens"
        print(
            f"\nAbout {format_seconds(estimate.seconds)} on {counted(plan.budget.workers, 'worker')}, for an output of "
            f"{format_bytes(estimate.output_bytes)}{tokens}. The workspace would grow by "
            f"{format_bytes(estimate.workspace_bytes)}.\nThis is from {format_share(estimate.sampled_share)} of "
            f"{counted(estimate.files, 'file')} ({format_bytes(estimate.input_bytes)}). No output was written."
        )
        for note in estimate.notes:
            print("Note:", *map(printable, note.split("\n")))
    if estimate.refusal:
        raise TokenmillError(estimate.refusal)
