"""The Python functions. They call the same stages as the flows, on the same workspace, and need no server.

Each takes any setting of a job as a keyword (see `tokenmill.job.Job`), such as `column`, `workspace`, `workers` and
`memory`. Two more are not settings: `progress` shows or hides the progress bars, and `hub_token` opens a private data
set. A user's mistake raises `TokenmillError`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.counting.stage import count_words, merge_counts
from tokenmill.counting.weights import check_weights
from tokenmill.encoding.stage import dataset_outputs, tokenize_corpus
from tokenmill.errors import TokenmillError
from tokenmill.job import Job, make_job
from tokenmill.progress.displays import function_listener
from tokenmill.report.quality import assess
from tokenmill.report.report import report_outputs
from tokenmill.selection.select import select_documents, shard_outputs
from tokenmill.selection.shards import Corpus
from tokenmill.sources.arguments import listed_sources
from tokenmill.sources.download import download
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.loading import load_base, load_trained, to_transformers
from tokenmill.training.stage import extend_tokenizer, prepare_base, tokenizer_outputs, train_tokenizers
from tokenmill.workspace.budget import plan_budget
from tokenmill.workspace.publish import Outputs, check_out, publish
from tokenmill.workspace.run import Run
from tokenmill.workspace.store import Workspace


def run(source: Any, out: str | Path = "out", *, like: Any = "gpt2", tokenizer: Any = None, **options: Any) -> Any:
    """Train a tokenizer on the source, tokenize the source with it, and write both to `out`. Returns the tokenizer.

    A given `tokenizer` is used as it is, or extended if `new_tokens` is given too.

        tokenizer = tokenmill.run("corpus/", "out", like="llama3", vocab_size=65536)
    """
    call = _Call.of(source, options, out=out)
    if call.job.new_tokens and tokenizer is None:
        raise TokenmillError("new_tokens extends a tokenizer. Say which, with tokenizer=.")
    base = load_base(like) if tokenizer is None else load_trained(tokenizer)
    learns = tokenizer is None or bool(call.job.new_tokens)
    base = prepare_base(base, call.job) if learns else base
    with call.started() as (active, corpus):
        tokenizers, parts = [base], {}
        if learns:
            tokenizers, parts["tokenizer"] = _learn(active, call.job, base, corpus)
            assess(active, call.job, corpus, tokenizers)
        parts["dataset"] = dataset_outputs(tokenize_corpus(active, call.job, tokenizers[-1], corpus))
        call.publish(active, parts)
    return to_transformers(tokenizers[-1])


def select(source: Any, out: str | Path, *, column: str | list[str] | None = None, **options: Any) -> None:
    """Write the source's documents to `out/*.parquet`, in the column `text`. Name order is document order.

    tokenmill.select("reviews.csv", "shards", column="body", deduplicate=True)
    """
    call = _Call.of(source, options, out=out, column=column)
    with call.started() as (active, corpus):
        call.publish(active, {"shards": shard_outputs(active, corpus)})


def train(source: Any, *, like: Any = "gpt2", vocab_size: Any = 32768, **options: Any) -> Any:
    """Train a tokenizer like the base, and return it as a transformers tokenizer. With `out`, save it there too.

    Of several sizes, the largest is returned, and all are saved.

        tokenizer = tokenmill.train("corpus/*.parquet", like=old_tokenizer, vocab_size=52000)
    """
    call = _Call.of(source, options, vocab_size=vocab_size)
    if call.job.new_tokens:
        raise TokenmillError("train makes a new vocabulary. To add new_tokens to one, call tokenmill.extend.")
    return _learn_only(call, load_base(like))


def extend(source: Any, tokenizer: Any, *, new_tokens: int, **options: Any) -> Any:
    """Continue the merges of a BPE tokenizer on the source. Old ids never change. With `out`, save it there too.

    tokenizer = tokenmill.extend("punjabi/", "gpt2", new_tokens=8000, out="out")
    """
    call = _Call.of(source, options, new_tokens=new_tokens)
    if not call.job.new_tokens:
        raise TokenmillError("Say how many tokens to add, like new_tokens=8000.")
    return _learn_only(call, load_trained(tokenizer))


def tokenize(source: Any, tokenizer: Any, out: str | Path, **options: Any) -> None:
    """Write `out/dataset`, in which each row's `input_ids` equal `tokenizer(text)["input_ids"]`.

    tokenmill.tokenize("corpus/", tokenizer, "out")
    """
    call = _Call.of(source, options, out=out)
    base = load_trained(tokenizer)
    with call.started() as (active, corpus):
        call.publish(active, {"dataset": dataset_outputs(tokenize_corpus(active, call.job, base, corpus))})


@dataclass(frozen=True)
class _Call:
    job: Job
    sources: list[Any]
    saves: bool
    progress: bool | None
    hub_token: str | None

    @classmethod
    def of(cls, source: Any, options: dict[str, Any], **named: Any) -> "_Call":
        given = {name: value for name, value in (options | named).items() if value is not None}
        progress, hub_token = given.pop("progress", None), given.pop("hub_token", None)
        job = make_job({name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in given.items()})
        if job.dask:
            raise TokenmillError("The functions run on this machine. For Dask, use a command with --dask.")
        return cls(job, listed_sources(source), "out" in given, progress, hub_token)

    @contextmanager
    def started(self) -> Iterator[tuple[Run, Corpus]]:
        job = self.job
        check_weights(job.weights, len(self.sources))
        if self.saves:
            check_out(Path(job.out))
        workspace, budget = Workspace.open(job.workspace, job.verify), plan_budget(job.memory, job.workers)
        with function_listener(self.progress) as listener, Run(workspace, budget, listener=listener) as active:
            yield active, select_documents(active, job, download(active, job, self.sources, self.hub_token))

    def publish(self, active: Run, parts: dict[str, Outputs]) -> None:
        publish(Path(self.job.out), parts | {"report": report_outputs(active.log, self.job)})


def _learn_only(call: _Call, base: Base) -> Any:
    base = prepare_base(base, call.job)
    with call.started() as (active, corpus):
        tokenizers, outputs = _learn(active, call.job, base, corpus)
        if call.saves:
            assess(active, call.job, corpus, tokenizers)
            call.publish(active, {"tokenizer": outputs})
    return to_transformers(tokenizers[-1])


def _learn(active: Run, job: Job, base: Base, corpus: Corpus) -> tuple[list[Base], Outputs]:
    table = merge_counts(active, job, base, corpus, count_words(active, base, corpus))
    if job.new_tokens:
        extended, outputs = extend_tokenizer(active, job, base, table)
        return [base, extended], outputs
    trained = train_tokenizers(active, job, base, table)
    return trained, tokenizer_outputs(trained)
