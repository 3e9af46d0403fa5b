"""The Prefect flows. Each runs the stages of chain.py that it needs."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from prefect.client.schemas.objects import State
from pydantic import ConfigDict

from tokenmill.core.places.secrets import expand_references, is_url
from tokenmill.errors import TokenmillError, held_warnings
from tokenmill.flows.in_prefect import FormFlow, pipeline_flow, run_in_prefect
from tokenmill.flows.job_files import deployed_job
from tokenmill.job import Job, without_defaults

__all__ = ["extend", "prune", "run", "run_file", "select", "tokenize", "train"]


@pipeline_flow
def run(job: Job) -> State | None:
    """Train a tokenizer on the sources and tokenize them. A given `tokenizer` is used as it is, or extended."""
    return run_in_prefect("run", job)


@pipeline_flow
def select(job: Job) -> State | None:
    """Turn the sources into Parquet shards of documents."""
    return run_in_prefect("select", job)


@pipeline_flow
def train(job: Job) -> State | None:
    """Train a new tokenizer like the base."""
    return run_in_prefect("train", job)


@pipeline_flow
def extend(job: Job) -> State | None:
    """Add tokens to a tokenizer, keeping its ids."""
    return run_in_prefect("extend", job)


@pipeline_flow
def prune(job: Job) -> State | None:
    """Cut a tokenizer down to the tokens that the sources need most."""
    return run_in_prefect("prune", job)


@pipeline_flow
def tokenize(job: Job) -> State | None:
    """Tokenize the sources with an existing tokenizer."""
    return run_in_prefect("tokenize", job)


def _only_what_is_typed(schema: dict[str, Any]) -> None:
    cast(Callable[[dict[str, Any]], None], Job.model_config["json_schema_extra"])(schema)
    without_defaults(schema)
    del schema["properties"]["cluster"]  # the form would send this section's defaults, and that asks for Slurm


class Options(Job):
    """Settings that win over the job file's, as options do on the command line."""

    model_config = ConfigDict(json_schema_extra=_only_what_is_typed)


@partial(pipeline_flow, kind=FormFlow)
def run_file(path: str, options: Options | None = None) -> State | None:
    """Run the job in a job file, as that is when the run starts.

    Args:
        path: The job file, on the worker's machine. ${NAME} stands for a variable of the worker's environment.
        options: Settings that win over the file's. Relative paths start at the file.
    """
    with held_warnings():
        job = deployed_job(Path(expand_references(path)).expanduser().absolute(), cast(dict[str, Any], options or {}))
        _refuse_scratch_folder(job.out)
        return run_in_prefect("run", job)


def _refuse_scratch_folder(out: str) -> None:
    """A process worker fetches the code into a temporary folder, and deletes that after the run."""
    temporary = Path(tempfile.gettempdir()).resolve()
    scratch = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if folder.parent == temporary), None)
    if scratch and scratch.name.endswith("prefect") and not is_url(out) and Path(out).resolve().is_relative_to(scratch):
        raise TokenmillError(f"The worker will delete {out} after the run. Give `out` an absolute path or an address.")
