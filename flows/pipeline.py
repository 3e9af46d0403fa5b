"""The Prefect flows. Each runs the stages of chain.py that it needs."""

from prefect.client.schemas.objects import State

from tokenmill.flows.in_prefect import pipeline_flow, run_in_prefect
from tokenmill.job import Job

__all__ = ["extend", "prune", "run", "select", "tokenize", "train"]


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
