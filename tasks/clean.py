"""Measure each shard's documents, and drop poor text, other languages and benchmark items."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenmill.cleaning.bands import bands_for
from tokenmill.cleaning.figures import ShardFigures, benchmark_hits, language_figures, quality_figures
from tokenmill.cleaning.judging import Rules, judge_step
from tokenmill.cleaning.measuring import (
    RUN_WORDS,
    Texts,
    index_step,
    language_step,
    load_kernels,
    overlap_step,
    quality_step,
    signature_step,
)
from tokenmill.cleaning.quality import ENGLISH_STOP_WORDS, RULES
from tokenmill.cleaning.settings import benchmark_sources, rules_of
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.selection.select import select_documents
from tokenmill.selection.shards import Corpus, Shard, drops_of
from tokenmill.sources.download import download, source_label
from tokenmill.tasks import CorpusResult, Plan, Results
from tokenmill.tasks.select import SelectResult
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step

_MOST_SEPARATE_FILES = 200  # a source of benchmarks with more files counts as one benchmark


@dataclass(frozen=True)
class CleanResult(CorpusResult):
    figures: dict[str, Any]
    signatures: dict[int, Record]  # by the shard's position; the split stage finds near copies with them

    def facts(self) -> dict[str, Any]:
        return self.figures


@dataclass(frozen=True)
class _Benchmarks:
    names: list[str]
    index: Record
    sources: list[int]  # that are checked against them


def perform(run: Run, plan: Plan, earlier: Results) -> CleanResult:
    shards, rules = earlier.of(SelectResult).selected.shards, [rules_of(source) for source in plan.sources]
    benchmarks = _all_benchmarks(run, plan)
    measured = _measure(run, plan.sources, shards, {at: group.index for group in benchmarks for at in group.sources})
    read = {position: next(iter(records.values())) for position, records in measured.items()}
    drops = drops_of([shard for shard in shards if shard.position in read], list(read.values()))
    signatures = {at: records.pop("signatures") for at, records in measured.items() if "signatures" in records}
    with_rules = [shard for shard in shards if measured.get(shard.position)]
    judged = run.execute([judge_step(shard, rules[shard.source], measured[shard.position]) for shard in with_rules])
    kept = {
        shard.position: shard.without(record, np.load(read[shard.position].path("sizes.npy")))
        for shard, record in zip(with_rules, judged, strict=True)
    }
    by_source: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for shard, record in zip(with_rules, judged, strict=True):
        by_source[shard.source].append(record.facts)
    figures = {
        "reasons": ["language", *(rule.reason for rule in RULES), "contaminated", "duplicate", "near_duplicate"],
        "sources": [_source_figures(run, source, rules[at], by_source[at]) for at, source in enumerate(plan.sources)],
        "benchmarks": _benchmark_figures(run, benchmarks, by_source),
    }
    corpus = Corpus.of(kept.get(shard.position, shard) for shard in shards)
    return CleanResult(figures, signatures, corpus=corpus, drops=drops + drops_of(with_rules, judged))


def warm_up(sources: Sequence[Source]) -> None:
    compares_words = any(source.near_duplicates or source.decontaminate for source in sources)
    load_kernels(any(source.quality for source in sources), compares_words)


def _measure(
    run: Run, sources: Sequence[Source], shards: list[Shard], indexes: dict[int, Record]
) -> dict[int, dict[str, Record]]:
    """By each shard's position, its facts by their kind."""
    # A source that keeps its own near copies can still hold the original of another's.
    signs = any(source.near_duplicates for source in sources)
    steps: dict[tuple[int, str], Step] = {}
    for shard in shards:
        source = sources[shard.source]
        texts = Texts(shard, bool(source.example_columns))
        if source.language:
            steps[shard.position, "language"] = language_step(texts)
        if source.quality:
            steps[shard.position, "quality"] = quality_step(texts, source.stop_words or ENGLISH_STOP_WORDS)
        if source.decontaminate:
            steps[shard.position, "overlap"] = overlap_step(texts, indexes[shard.source])
        if signs:
            steps[shard.position, "signatures"] = signature_step(texts)
    measured: dict[int, dict[str, Record]] = {}
    for (position, kind), record in zip(steps, run.execute(list(steps.values())), strict=True):
        measured.setdefault(position, {})[kind] = record
    return measured


def _all_benchmarks(run: Run, plan: Plan) -> list[_Benchmarks]:
    """Sources that name the same benchmarks share them, so that an iterator is read only once."""
    users: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for position, source in enumerate(plan.sources):
        if source.decontaminate:
            users[tuple(item if isinstance(item, str) else id(item) for item in source.decontaminate)].append(position)
    try:
        return [_benchmarks(run, plan, positions) for positions in users.values()]
    except TokenmillError as error:
        raise TokenmillError(f"--decontaminate: {error}") from None


def _benchmarks(run: Run, plan: Plan, users: list[int]) -> _Benchmarks:
    """Each file is a benchmark with columns of its own, since a folder of them rarely has one schema."""
    given = benchmark_sources(plan.sources[users[0]])
    fetched = download(run, given, plan.hub_token).files
    names: list[str] = []
    sources: list[Source] = []
    files = []
    for position, source in enumerate(given):
        own = [file for file in fetched if file.source == position]
        groups = [[file] for file in own] if len(own) <= _MOST_SEPARATE_FILES and not source.name else [own]
        for group in groups:
            files += [replace(file, source=len(sources)) for file in group]
            name = source.name or (group[0].name if len(group) == 1 else source_label(source, position))
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
            sources.append(source)
    shards = select_documents(run, sources, files).shards
    members = [[shard for shard in shards if shard.source == position] for position in range(len(sources))]
    (index,) = run.execute([index_step(members, run.budget.per_worker)])
    return _Benchmarks(names, index, users)


def _benchmark_figures(run: Run, groups: list[_Benchmarks], by_source: dict[int, Any]) -> dict[str, dict[str, int]]:
    figures: dict[str, dict[str, int]] = {}
    for group in groups:
        hits = benchmark_hits(len(group.names), [shard for source in group.sources for shard in by_source[source]])
        for name, counts, count in zip(group.names, group.index.facts["benchmarks"], hits, strict=True):
            figures.setdefault(name, counts | {"hits": 0})["hits"] += count
            if not counts["items"]:
                run.warn(f"The benchmark {name} has no text, so it dropped nothing. Check the file.")
    short = [f"{name}: {of['short_items']:,} of {of['items']:,}" for name, of in figures.items() if of["short_items"]]
    if short:
        run.warn(
            f"Benchmark items that are shorter than {RUN_WORDS} words cannot be found, so documents that hold them "
            f"stay ({'; '.join(short[:5])}{'; the report lists the others' if len(short) > 5 else ''})."
        )
    return figures


def _source_figures(run: Run, source: Source, rules: Rules, shards: ShardFigures) -> dict[str, Any]:
    figures: dict[str, Any] = {"name": source.name}
    if source.near_duplicates:
        bands = bands_for(source.near_duplicates)
        figures["near_duplicates"] = {"bands": bands.number, "width": bands.width, "threshold": bands.threshold}
    if source.language and shards:
        figures["language"] = language_figures(rules.languages, shards)
    if source.quality and shards:
        quality = quality_figures(rules.thresholds, shards)
        figures["quality"] = quality | {"rules": source.quality}
        if 2 * quality["dropped"] > quality["judged"]:
            worst = max((rule for signal in quality["signals"] for rule in signal["rules"]), key=lambda r: r["failing"])
            run.warn(
                f"The {source.quality} rules drop most of {source.name}: {quality['dropped']:,} of "
                f"{quality['judged']:,} documents, and {worst['failing']:,} fail {worst['threshold']}="
                f"{worst['limit']:g}. The rules are made for English prose. For other text, set --stop-words and "
                "--quality-thresholds."
            )
    return figures
