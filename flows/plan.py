"""All that is settled, and all that can be refused, before a flow starts. It needs neither Prefect nor a server."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tokenmill.counting.weights import check_weights
from tokenmill.errors import TokenmillError
from tokenmill.flows.job_files import is_local
from tokenmill.job import Job
from tokenmill.sources.folders import local_files
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.loading import load_base, load_trained
from tokenmill.units import MB
from tokenmill.workspace.budget import Budget, plan_budget
from tokenmill.workspace.publish import check_out
from tokenmill.workspace.run import Run
from tokenmill.workspace.store import Workspace

PREFECT_BYTES = 100 * MB  # what importing Prefect and running a flow add to this process

_REPORT = ("report.json", "report.html")
_TOKENIZER = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
_DATASET = ("dataset/dataset_dict.json", "dataset/train/state.json")


@dataclass(frozen=True)
class Plan:
    job: Job
    workspace: Workspace
    budget: Budget
    base: Base | None  # None for `select`
    learns: bool  # whether it trains or extends a tokenizer
    tokenizes: bool

    @property
    def tokenizer(self) -> Base:
        assert self.base, "this flow has no tokenizer"
        return self.base


def make_plan(flow: str, job: Job, server_bytes: int = 0) -> Plan:
    """`server_bytes` is the memory of a server that was started for this run alone."""
    _check_settings(flow, job)
    tokenizes = flow in ("run", "tokenize")
    learns = flow in ("train", "extend") or (flow == "run" and bool(job.new_tokens or not job.tokenizer))
    check_out(Path(job.out), _REPORT + _TOKENIZER * learns + _DATASET * tokenizes)
    budget = plan_budget(None if job.dask else job.memory, job.workers, PREFECT_BYTES + server_bytes)
    workspace = Workspace.open(job.workspace, job.verify)
    for source in job.sources:
        if is_local(source) and "${" not in source and not os.path.exists(source):
            local_files(Run(workspace, budget), job, source)  # refuses all but a glob that finds something
    return Plan(job, workspace, budget, _base(flow, job, learns), learns, tokenizes)


def _check_settings(flow: str, job: Job) -> None:
    if not job.sources:
        raise TokenmillError("There is no source. Give a file, a folder, a glob, a URL or a Hub data set id.")
    if flow == "extend" and not job.new_tokens:
        raise TokenmillError("Say how many tokens to add, like --new-tokens 8000.")
    if not job.tokenizer and (flow in ("extend", "tokenize") or (flow == "run" and job.new_tokens)):
        raise TokenmillError("Say which tokenizer, with --tokenizer: a Hub model id, a folder or a tokenizer.json.")
    check_weights(job.weights, len(job.sources))
    if job.dask and not find_spec("prefect_dask"):
        raise TokenmillError("--dask needs prefect-dask. Install it with `pip install prefect-dask`.")


def _base(flow: str, job: Job, learns: bool) -> Base | None:
    if flow == "select":
        return None
    base = load_base(job.like) if flow == "train" or not job.tokenizer else load_trained(job.tokenizer)
    if not learns:
        return base
    from tokenmill.training.stage import prepare_base

    return prepare_base(base, job)
