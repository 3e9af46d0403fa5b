"""Applying the rules for single documents to a shard's stored measurements, which reads no text, and summing up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.benchmarks import Benchmarks, ItemCounts
from tokenmill.corpus.cleaning.matching import LEAST_WORDS, RUN_WORDS, bands_for
from tokenmill.corpus.cleaning.measuring import DOMAINS_NAME, HITS_NAME, LANGUAGES_NAME, MeasuredFacts
from tokenmill.corpus.cleaning.quality.quality_steps import (
    QualityCounts,
    QualityFigures,
    judge_quality,
    quality_figures,
)
from tokenmill.corpus.cleaning.quality.rules import RULES, Thresholds, active_rules
from tokenmill.corpus.cleaning.scores import ScoreFigures
from tokenmill.corpus.selection.drops import DropFacts, DropLog
from tokenmill.corpus.selection.shards import Shard
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

RULES_VERSION = 4
_LISTED = 5

Measurement = Literal["domains", "language", "quality", "overlap"]


class JudgedFacts(DropFacts, total=False):
    """Each figure is of the documents that come as far as its rule."""

    hosts: dict[str, int]  # how many `rows` there are, and in how many a host is `named`
    languages: list[int]  # the documents, by the model's number of their language
    quality: QualityCounts
    hits: list[int]  # the documents, by the number of the benchmark


@dataclass(frozen=True)
class Rules:
    """What one source asks of each document."""

    thresholds: Thresholds
    languages: list[int]  # the model's numbers for those that stay
    limits: dict[str, str]  # the settings behind the reasons blocked_domain and language, for people


def judge_step(shard: Shard, rules: Rules, measured: Mapping[Measurement, Record[MeasuredFacts]]) -> Step[JudgedFacts]:
    keys = {kind: record.key for kind, record in measured.items()}
    folders = {kind: record.folder for kind, record in measured.items()}
    work = partial(_judge, next(iter(measured.values())).facts["documents"], rules, folders)
    key = make_key("judge", RULES_VERSION, keys, rules.thresholds, rules.languages, rules.limits)
    return Step(f"judge {shard.label}", key, work, after=tuple(keys.values()))


def _judge(documents: int, rules: Rules, folders: Mapping[Measurement, Path], context: StepContext) -> JudgedFacts:
    is_open, measured = np.ones(documents, bool), np.full(documents, np.nan)
    dropped: dict[str, np.ndarray] = {}
    facts: JudgedFacts = {}

    def drop(reason: str, goes: np.ndarray, values: np.ndarray | None = None) -> None:
        places = dropped[reason] = np.flatnonzero(is_open & goes)
        is_open[places], measured[places] = False, np.nan if values is None else values[places]

    if "domains" in folders:
        is_blocked, has_host = np.fromfile(folders["domains"] / DOMAINS_NAME, bool).reshape(-1, 2).T
        facts["hosts"] = {"rows": documents, "named": int(np.count_nonzero(has_host))}
        drop("blocked_domain", is_blocked)
    if "language" in folders:
        languages = np.fromfile(folders["language"] / LANGUAGES_NAME, np.uint8)
        facts["languages"] = np.bincount(languages[is_open], minlength=256).tolist()
        drop("language", ~np.isin(languages, rules.languages), languages)
    if "quality" in folders:
        broken, values, facts["quality"] = judge_quality(
            folders["quality"], documents, rules.thresholds, is_open, context
        )
        for place in np.unique(broken[broken >= 0]):
            drop(RULES[place].reason, broken == place, values)
    if "overlap" in folders:
        hits = np.fromfile(folders["overlap"] / HITS_NAME, np.int64).reshape(-1, 2)
        facts["hits"] = np.bincount(hits[is_open[hits[:, 0]], 1]).tolist()
        first = np.full(documents, np.inf)
        np.minimum.at(first, *hits.T)
        drop("contaminated", first < np.inf, first)
    limits = {rule.reason: f"{rule.threshold}={limit:g}" for rule, limit in active_rules(rules.thresholds)}
    limits["contaminated"] = f"{RUN_WORDS} words in a row, or a whole field of {LEAST_WORDS}"
    log = DropLog({reason: limit for reason, limit in (limits | rules.limits).items() if reason in dropped})
    log.add(documents, dropped, dict.fromkeys(dropped, measured))
    return {**facts, **log.save(context)}


# What the judged shards add up to: figures for the report, and what the user should hear of at once.


class BandFigures(TypedDict):
    bands: int
    width: int
    threshold: float


class LanguageFigures(TypedDict):
    kept: list[str]
    found: dict[str, int]  # the documents in each language, the commonest first


class SourceFigures(TypedDict):
    name: str
    near_duplicates: NotRequired[BandFigures]
    without_host: NotRequired[int]
    language: NotRequired[LanguageFigures]
    quality: NotRequired[QualityFigures]
    score: NotRequired[ScoreFigures]


class BenchmarkFigures(ItemCounts):
    hits: int


def source_figures(run: Run, source: Source, rules: Rules, shards: Sequence[JudgedFacts]) -> SourceFigures:
    figures: SourceFigures = {"name": str(source.name)}
    if source.near_duplicates:
        bands = bands_for(source.near_duplicates)
        figures["near_duplicates"] = {"bands": bands.number, "width": bands.width, "threshold": bands.threshold}
    if source.block_domains:
        rows, with_host = (sum(shard["hosts"][name] for shard in shards) for name in ("rows", "named"))
        figures["without_host"] = rows - with_host
        if rows and not with_host:
            raise TokenmillError(
                f"No url in {source.name} names a host, so --block-domains could drop nothing. Check the column, or "
                "give this source block_domains: none."
            )
    if source.language and shards:
        figures["language"] = _language_figures(rules.languages, shards)
    if source.quality and shards:
        counts = [shard["quality"] for shard in shards]
        quality = figures["quality"] = quality_figures(source.quality, rules.thresholds, counts)
        if 2 * quality["dropped"] > quality["judged"]:
            worst = max((rule for signal in quality["signals"] for rule in signal["rules"]), key=lambda r: r["failing"])
            run.warn(
                f"The {source.quality} rules drop most of {source.name}: {quality['dropped']:,} of "
                f"{quality['judged']:,} documents, and {worst['failing']:,} fail {worst['threshold']}="
                f"{worst['limit']:g}. The rules are made for English prose. For other text, set --stop-words and "
                "--quality-thresholds."
            )
    return figures


def _language_figures(kept: Sequence[int], shards: Sequence[JudgedFacts]) -> LanguageFigures:
    from tokenmill.corpus.cleaning.language import language_codes

    totals: Counter[str] = Counter()
    for code, count in zip(language_codes(), np.sum([shard["languages"] for shard in shards], axis=0), strict=False):
        totals[code] += int(count)
    return {"kept": sorted({language_codes()[number] for number in kept}), "found": dict((+totals).most_common())}


def benchmark_figures(
    run: Run, benchmarks: Mapping[int, Benchmarks], shards: Mapping[int, Sequence[JudgedFacts]]
) -> dict[str, BenchmarkFigures]:
    """Both mappings are by source."""
    figures: dict[str, BenchmarkFigures] = {}
    for source, own in benchmarks.items():
        for number, (name, counts) in enumerate(own.counts.items()):
            hits = sum(sum(shard["hits"][number : number + 1]) for shard in shards[source])
            figures.setdefault(name, {**counts, "hits": 0})["hits"] += hits
    short = [f"{name}: {of['short_items']:,} of {of['items']:,}" for name, of in figures.items() if of["short_items"]]
    if short:
        run.warn(
            f"Benchmark items with no field of {LEAST_WORDS} words are too short to tell from ordinary text, and drop "
            f"nothing ({'; '.join(short[:_LISTED])}{'; the report lists the others' if short[_LISTED:] else ''})."
        )
    return figures
