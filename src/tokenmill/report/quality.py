"""Judging tokenizers on a sample of each source. The result is cached in the workspace, like any step's."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import tokenizers as tokenizers_library

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.report.comparison import Quality
from tokenmill.report.report import source_names
from tokenmill.report.sampling import sample_documents, spread_shards
from tokenmill.report.tokenizer_measures import QualityMeter
from tokenmill.selection.shards import Corpus, Shard
from tokenmill.sources.secrets import without_secrets
from tokenmill.tokenizer.base import Base
from tokenmill.units import KB
from tokenmill.wording import shorten
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

QUALITY_FORMAT = 1
RUN_SAMPLE_BYTES = 250 * KB
_MOST_SOURCES = 8  # more, as from a shell's glob, are judged as one
_ALL = -1


def assess(run: Run, job: Job, corpus: Corpus, tokenizers: list[Base]) -> None:
    """Add the quality of newly trained tokenizers to the report. A run that trained none is left as it is."""
    if "train" not in run.log.stages:
        return
    with run.stage("train") as stage:
        started = time.perf_counter()
        held_out = corpus.splits.get("validation", [])
        try:
            quality = judge(run, job, held_out, tokenizers, RUN_SAMPLE_BYTES, held_out=True) or judge(
                run, job, corpus.training, tokenizers, RUN_SAMPLE_BYTES, held_out=False
            )
        except TokenmillError as error:  # the tokenizers are trained, and worth having
            run.warn(f"The report has no tokenizer quality. {error}")
        else:
            stage.facts |= {"quality": quality, "quality_seconds": round(time.perf_counter() - started, 4)}


def judge(
    run: Run, job: Job, shards: Sequence[Shard], tokenizers: Sequence[Base], size: int, held_out: bool | None
) -> Quality | None:
    """Measure on about `size` bytes, shared evenly by the sources. None if the shards hold no document.

    `held_out` says whether the tokenizers were kept from this text, or is None if that is not known.
    """
    by_source = _by_source(shards)
    if not by_source:
        return None
    size //= len(by_source)
    chosen = {source: spread_shards(group, size) for source, group in by_source.items()}
    key = make_key(
        ("quality", QUALITY_FORMAT, tokenizers_library.__version__, size),
        [tokenizer.key for tokenizer in tokenizers],
        [(source, [shard.key for shard in group]) for source, group in chosen.items()],
    )
    # Not a task of the run: after a function call that judged nothing, a flow still shows every task as cached.
    facts = run.workspace.complete(Step("train", "quality", key, partial(_measure, chosen, tokenizers, size))).facts
    if not facts["sources"]:
        return None
    names = source_names(run.log, job)
    return {
        "format_version": QUALITY_FORMAT,
        "held_out": held_out,
        "overall": {name: sum(source[name] for source in facts["sources"]) for name in ("documents", "bytes")},
        "sources": [{"name": _source_name(names, source["position"])} | source for source in facts["sources"]],
        "tokenizers": [
            {"name": tokenizer.name} | measures
            for tokenizer, measures in zip(tokenizers, facts["tokenizers"], strict=True)
        ],
    }


def _by_source(shards: Sequence[Shard]) -> dict[int, list[Shard]]:
    groups = defaultdict(list)
    for shard in shards:
        groups[shard.source].append(shard)
    return groups if len(groups) <= _MOST_SOURCES else {_ALL: list(shards)}


def _measure(
    shards: dict[int, list[Shard]], tokenizers: Sequence[Base], size: int, context: StepContext
) -> dict[str, Any]:
    samples = {source: sample for source, group in shards.items() if (sample := sample_documents(group, size))}
    return {
        "sources": [
            {"position": source, "documents": len(sample), "bytes": sum(excerpt.size for excerpt in sample)}
            for source, sample in samples.items()
        ],
        "tokenizers": [QualityMeter(tokenizer).judge(list(samples.values())) for tokenizer in tokenizers if samples],
    }


def _source_name(names: list[str], position: int) -> str:
    return f"All {len(names):,} sources" if position == _ALL else shorten(without_secrets(names[position]), 100)
