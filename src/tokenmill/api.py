"""The Python functions. They call the same stages as the flows, on the same workspace, and need no server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenmill.bases.loading import load_base, to_transformers
from tokenmill.corpus.download import download
from tokenmill.corpus.records import Corpus
from tokenmill.corpus.selection import select_documents, shard_outputs
from tokenmill.corpus.sources import listed_sources
from tokenmill.encoding.stage import dataset_outputs, tokenize_corpus
from tokenmill.job import Job, make_job
from tokenmill.reports.progress import function_listener
from tokenmill.reports.report import report_outputs
from tokenmill.training.stage import extend_tokenizer, prepare_base, tokenizer_outputs, train_tokenizers
from tokenmill.words.stage import count_words, merge_counts
from tokenmill.workspace.budget import plan_budget
from tokenmill.workspace.publish import Outputs, check_out, publish
from tokenmill.workspace.run import Run
from tokenmill.workspace.store import Workspace


def select(source: Any, out: str | Path, **options: Any) -> None:
    job = _job(options, out=out)
    with _start(job) as run:
        corpus = _corpus(run, job, source)
        _publish(run, job, {"shards": shard_outputs(run, corpus)})


def train(source: Any, *, like: Any = "gpt2", vocab_size: Any = 32768, **options: Any) -> Any:
    job = _job(options, vocab_size=vocab_size)
    base = prepare_base(load_base(like), job)
    with _start(job) as run:
        corpus = _corpus(run, job, source)
        table = merge_counts(run, job, base, corpus, count_words(run, base, corpus))
        trained = train_tokenizers(run, job, base, table)
        if "out" in options:
            _publish(run, job, {"tokenizer": tokenizer_outputs(trained)})
    return to_transformers(trained[-1])


def extend(source: Any, tokenizer: Any, *, new_tokens: int, **options: Any) -> Any:
    job = _job(options, new_tokens=new_tokens)
    base = prepare_base(load_base(tokenizer), job)
    with _start(job) as run:
        corpus = _corpus(run, job, source)
        table = merge_counts(run, job, base, corpus, count_words(run, base, corpus))
        extended, outputs = extend_tokenizer(run, job, base, table)
        if "out" in options:
            _publish(run, job, {"tokenizer": outputs})
    return to_transformers(extended)


def tokenize(source: Any, tokenizer: Any, out: str | Path, **options: Any) -> None:
    job = _job(options, out=out)
    base = load_base(tokenizer)
    with _start(job) as run:
        corpus = _corpus(run, job, source)
        dataset = tokenize_corpus(run, job, base, corpus)
        _publish(run, job, {"dataset": dataset_outputs(dataset)})


def _job(options: dict[str, Any], **fixed: Any) -> Job:
    settings = {name: value for name, value in (options | fixed).items() if value is not None}
    return make_job({name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in settings.items()})


@contextmanager
def _start(job: Job) -> Iterator[Run]:
    check_out(Path(job.out))
    with function_listener(progress=None) as listener:
        yield Run(Workspace.open(job.workspace, job.verify), plan_budget(job.memory, job.workers), listener=listener)


def _corpus(run: Run, job: Job, source: Any) -> Corpus:
    return select_documents(run, job, download(run, job, listed_sources(source)))


def _publish(run: Run, job: Job, parts: dict[str, Outputs]) -> None:
    publish(Path(job.out), parts | {"report": report_outputs(run.log, job)})
