"""The flows.

download -> select -> count -> merge -> train -> tokenize -> report
"""

from tokenmill.counting.stage import count_words, merge_counts
from tokenmill.encoding.stage import dataset_outputs, tokenize_corpus
from tokenmill.flows.session import finish, pipeline_flow, started
from tokenmill.job import Job
from tokenmill.report.quality import assess
from tokenmill.selection.select import select_documents, shard_outputs
from tokenmill.selection.shards import Corpus
from tokenmill.sources.download import download
from tokenmill.tokenizer.base import Base
from tokenmill.training.stage import extend_tokenizer, tokenizer_outputs, train_tokenizers
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.run import Run


@pipeline_flow
def run(job: Job) -> None:
    """Train a tokenizer on the sources and tokenize them. A given `tokenizer` is used as it is, or extended."""
    with started("run", job) as (active, plan):
        corpus = _corpus(active, job)
        tokenizers, parts = [plan.tokenizer], {}
        if plan.learns:
            tokenizers, parts["tokenizer"] = _learn(active, job, plan.tokenizer, corpus, bool(job.new_tokens))
            assess(active, job, corpus, tokenizers)
        parts["dataset"] = dataset_outputs(tokenize_corpus(active, job, tokenizers[-1], corpus))
        finish(active, job, parts)


@pipeline_flow
def select(job: Job) -> None:
    """Turn the sources into Parquet shards of documents."""
    with started("select", job) as (active, _):
        finish(active, job, {"shards": shard_outputs(active, _corpus(active, job))})


@pipeline_flow
def train(job: Job) -> None:
    """Train a new tokenizer like the base."""
    _learn_only("train", job)


@pipeline_flow
def extend(job: Job) -> None:
    """Add tokens to a tokenizer, keeping its ids."""
    _learn_only("extend", job)


@pipeline_flow
def tokenize(job: Job) -> None:
    """Tokenize the sources with an existing tokenizer."""
    with started("tokenize", job) as (active, plan):
        dataset = tokenize_corpus(active, job, plan.tokenizer, _corpus(active, job))
        finish(active, job, {"dataset": dataset_outputs(dataset)})


def _learn_only(flow: str, job: Job) -> None:
    with started(flow, job) as (active, plan):
        corpus = _corpus(active, job)
        tokenizers, outputs = _learn(active, job, plan.tokenizer, corpus, extending=flow == "extend")
        assess(active, job, corpus, tokenizers)
        finish(active, job, {"tokenizer": outputs})


def _corpus(active: Run, job: Job) -> Corpus:
    return select_documents(active, job, download(active, job, job.sources))


def _learn(active: Run, job: Job, base: Base, corpus: Corpus, extending: bool) -> tuple[list[Base], Outputs]:
    table = merge_counts(active, job, base, corpus, count_words(active, base, corpus))
    if extending:
        extended, outputs = extend_tokenizer(active, job, base, table)
        return [base, extended], outputs
    trained = train_tokenizers(active, job, base, table)
    return trained, tokenizer_outputs(trained)
