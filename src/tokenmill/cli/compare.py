"""Set tokenizers side by side on a sample of each source, in the terminal and as one page."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.cli.job_options import add_job_options, given_settings
from tokenmill.errors import TokenmillError
from tokenmill.job import Job, make_job
from tokenmill.units import KB, parse_bytes

if TYPE_CHECKING:
    from tokenmill.tokenizer.base import Base

_LEAST_SAMPLE_BYTES = 10 * KB
_SAMPLE_COPIES = 8  # the memory that a sample takes, in multiples of its size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} SOURCE... --tokenizer A --tokenizer B [options]"
    add = parser.add_argument
    add(
        "--tokenizer",
        dest="tokenizers",
        action="append",
        default=[],
        metavar="BASE",
        help="A Hub model id, a folder or a tokenizer.json. Repeat it for each. A run's --out means all its sizes.",
    )
    add("--sample-size", default="2MB", metavar="SIZE", help="The text to measure on, in all. Default: 2MB.")
    add("--config", metavar="JOB.yaml", help="A job file, for its sources and its validation split. Options win.")
    add("--no-open", action="store_true", help="Do not open the page in a browser.")
    add_job_options(parser, "compare")


def main(arguments: argparse.Namespace) -> None:
    job, size = _job(arguments), _sample_size(arguments.sample_size)
    if not arguments.tokenizers:
        raise TokenmillError("Name the tokenizers to compare, like --tokenizer out/tokenizer --tokenizer gpt2.")

    from tokenmill.cli.deadline import deadline_after_interrupt
    from tokenmill.core.progress.displays import terminal_listener
    from tokenmill.core.workspace.run import Run
    from tokenmill.flows.chain import run_chain
    from tokenmill.flows.plan import make_plan
    from tokenmill.output.publishing.destinations import check_out, located, publish
    from tokenmill.output.report.browser import show_page
    from tokenmill.output.report.evaluation import measure_quality
    from tokenmill.output.report.html_pages import comparison_page
    from tokenmill.output.report.terminal import print_comparison
    from tokenmill.tasks.download import DownloadResult

    out = os.path.expanduser(job.out)
    check_out(out, ("compare.json", "compare.html"))
    plan = make_plan("compare", job, 0, saves=False)
    if size * _SAMPLE_COPIES > plan.budget.working:
        raise TokenmillError(f"A sample of {arguments.sample_size} does not fit in memory. Lower --sample-size.")
    with (
        deadline_after_interrupt(),
        terminal_listener() as listener,
        Run(plan.workspace, plan.budget, listener=listener) as run,
    ):
        with listener.waiting("Loading the tokenizers"):
            tokenizers = [base for name in arguments.tokenizers for base in _load(name)]
        results = run_chain(run, plan)
        split = "validation" if job.validation or "validation" in results.corpus.splits else "train"
        with run.stage("evaluate"):
            names, shards = results.of(DownloadResult).labels, results.corpus.splits.get(split, [])
            quality = measure_quality(run, names, tokenizers, size, shards, held_out=None)
    if not quality:
        remedy = "Raise --validation, or leave it out." if job.validation else "Check the sources and --column."
        raise TokenmillError(f"There is no document to compare the tokenizers on. {remedy}")
    quality["split"] = split if split == "validation" else None
    outputs = {"compare.json": json.dumps(quality).encode(), "compare.html": comparison_page(quality).encode()}
    publish(out, {"comparison": outputs})
    print_comparison(quality)
    show_page(located(out, "compare.html"), in_browser=not arguments.no_open)


def _job(arguments: argparse.Namespace) -> Job:
    settings = given_settings(arguments, "compare")
    if not settings.get("sources"):
        raise TokenmillError("There is no text to compare on. Give a file, a folder, a glob, a URL or a Hub data set.")
    return make_job(settings)


def _sample_size(text: str) -> int:
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise TokenmillError(f"--sample-size: {error}") from None
    if size < _LEAST_SAMPLE_BYTES:
        raise TokenmillError(f"A sample of {text} is too small to measure on. Use --sample-size 10kB or more.")
    return size


def _load(name: str) -> list["Base"]:
    """The --out folder of a run with several sizes stands for each of them."""
    from tokenmill.output.publishing.destinations import published
    from tokenmill.tokenizer.loading import load_trained

    out = Path(name).expanduser()
    found = (re.fullmatch(r"tokenizer-(\d+)/tokenizer\.json", file) for file in published(out))
    sizes = sorted(int(match[1]) for match in found if match)
    return [load_trained(out / f"tokenizer-{size}") for size in sizes] or [load_trained(name)]
