"""The Prefect flows. Each runs the stages of chain.py that it needs."""

from tokenmill.flows.session import pipeline_flow, run_in_prefect
from tokenmill.job import Job

__all__ = ["extend", "prune", "run", "select", "tokenize", "train"]


@pipeline_flow
def run(job: Job) -> None:
    """Train a tokenizer on the sources and tokenize them. A given `tokenizer` is used as it is, or extended."""
    run_in_prefect("run", job)


@pipeline_flow
def select(job: Job) -> None:
    """Turn the sources into Parquet shards of documents."""
    run_in_prefect("select", job)


@pipeline_flow
def train(job: Job) -> None:
    """Train a new tokenizer like the base."""
    run_in_prefect("train", job)


@pipeline_flow
def extend(job: Job) -> None:
    """Add tokens to a tokenizer, keeping its ids."""
    run_in_prefect("extend", job)


@pipeline_flow
def prune(job: Job) -> None:
    """Cut a tokenizer down to the tokens that the sources need most."""
    run_in_prefect("prune", job)


@pipeline_flow
def tokenize(job: Job) -> None:
    """Tokenize the sources with an existing tokenizer."""
    run_in_prefect("tokenize", job)
