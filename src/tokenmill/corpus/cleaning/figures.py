"""What the judged shards add up to: JSON values for the report, and what the user should hear of at once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.core.workspace.run import Run
from tokenmill.corpus.cleaning.bands import bands_for
from tokenmill.corpus.cleaning.benchmarks import Benchmarks
from tokenmill.corpus.cleaning.judging import Rules
from tokenmill.corpus.cleaning.quality.quality_steps import quality_figures
from tokenmill.corpus.cleaning.word_runs import LEAST_WORDS
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

ShardFigures = Sequence[Mapping[str, Any]]  # the facts of `judging.judge_step`
_LISTED = 5


def source_figures(run: Run, source: Source, rules: Rules, shards: ShardFigures) -> dict[str, Any]:
    figures: dict[str, Any] = {}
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


def _language_figures(kept: Sequence[int], shards: ShardFigures) -> dict[str, Any]:
    """The languages that stay, and the documents in each language, the commonest first."""
    from tokenmill.corpus.cleaning.language import language_codes

    totals: Counter[str] = Counter()
    for code, count in zip(language_codes(), np.sum([shard["languages"] for shard in shards], axis=0), strict=False):
        totals[code] += int(count)
    return {"kept": sorted({language_codes()[number] for number in kept}), "found": dict((+totals).most_common())}


def benchmark_figures(
    run: Run, benchmarks: Mapping[int, Benchmarks], shards: Mapping[int, ShardFigures]
) -> dict[str, dict[str, int]]:
    """Both mappings are by source."""
    figures: dict[str, dict[str, int]] = {}
    for source, own in benchmarks.items():
        for number, (name, counts) in enumerate(own.counts.items()):
            hits = sum(sum(shard["hits"][number : number + 1]) for shard in shards[source])
            of = {"items": counts["items"], "short_items": counts["short_items"], "hits": 0}
            figures.setdefault(name, of)["hits"] += hits
    short = [f"{name}: {of['short_items']:,} of {of['items']:,}" for name, of in figures.items() if of["short_items"]]
    if short:
        run.warn(
            f"Benchmark items with no field of {LEAST_WORDS} words are too short to tell from ordinary text, and drop "
            f"nothing ({'; '.join(short[:_LISTED])}{'; the report lists the others' if short[_LISTED:] else ''})."
        )
    return figures
