"""The commands that run a flow: run, select, train, extend, prune and tokenize."""

import argparse
import os
from pathlib import Path

from tokenmill.cli.job_options import add_job_options, given_settings
from tokenmill.errors import TokenmillError, held_warnings
from tokenmill.job import Job, make_job

_DEMO = {"vocab_size": 8192, "validation": 0.05}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command = parser.get_default("command")
    parser.usage = f"{parser.prog} {'[SOURCE...]' if command == 'run' else 'SOURCE...'} [options]"
    parser.add_argument(
        "--config", metavar="JOB.yaml", help="A job file with any of these settings. Options win; conditions add up."
    )
    parser.add_argument(
        "--no-prefect", action="store_true", help="Tell no Prefect server of the run, and keep it out of the history."
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="Check the job, and estimate its time and size. Write no output."
    )
    parser.add_argument("--json", action="store_true", help="Print the dry run's estimate as JSON.")
    add_job_options(parser, command)


@held_warnings()
def main(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    if arguments.dry_run:
        from tokenmill.cli.dry_run import dry_run

        return dry_run(arguments.command, job, arguments.json)
    if arguments.json:
        raise TokenmillError("--json is for --dry-run. A run writes its figures to report.json in --out.")
    from tokenmill.cli.running import run_flow

    run_flow(arguments.command, job, with_prefect=not arguments.no_prefect)


def job_of(arguments: argparse.Namespace) -> Job:
    from tokenmill.core.places.secrets import hide_secrets

    settings = given_settings(arguments, arguments.command)
    if arguments.command == "run" and not arguments.config and "sources" not in settings:
        demo = {name: value for name, value in _DEMO.items() if name != "vocab_size" or "tokenizer" not in settings}
        settings = demo | {"sources": [str(_sample())]} | settings
    [first, *others] = arguments.sources or [""]
    if first.endswith((".yaml", ".yml")) and os.path.isfile(first) and not others and "format" not in settings:
        raise TokenmillError(f"{first} looks like a job file. Give it with --config, or add --format text to read it.")
    job = make_job(settings)
    if (out := hide_secrets(os.path.expanduser(job.out))) != job.out:  # a shell leaves the ~ in --out=~/results
        job = job.model_copy(update={"out": out})
    hidden = [hide_secrets(source) if isinstance(source, str) else source for source in job.decontaminate]
    job = job.model_copy(update={"decontaminate": hidden}) if hidden else job
    return job.with_paths([hide_secrets(path) for path in job.paths])


def _sample() -> Path:
    """Inside the package when it is installed, and beside src/ in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "data" / "sample.jsonl"
    return installed if installed.exists() else package.parents[1] / "data" / "sample.jsonl"
