"""What the judged shards add up to, as JSON values for the report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.cleaning.quality import Thresholds, active_rules, histogram_edges

ShardFigures = Sequence[Mapping[str, Any]]  # the facts of `judging.judge_step`


def quality_figures(thresholds: Thresholds, shards: ShardFigures) -> dict[str, Any]:
    """A rule's `failing` counts every document beyond its limit, also one that an earlier rule dropped."""
    signals = [
        {
            "name": meaning,
            "edges": edges.round(6).tolist(),
            "counts": np.sum([shard["histograms"][meaning] for shard in shards], axis=0).tolist(),
            "rules": [
                {
                    "reason": rule.reason,
                    "threshold": rule.threshold,
                    "limit": limit,
                    "is_minimum": rule.is_minimum,
                    "failing": sum(shard["failing"].get(rule.reason, 0) for shard in shards),
                }
                for rule, limit in active_rules(thresholds)
                if rule.meaning == meaning
            ],
        }
        for meaning, edges in histogram_edges(thresholds).items()
    ]
    return {name: sum(shard[name] for shard in shards) for name in ("judged", "dropped")} | {"signals": signals}


def language_figures(kept: Sequence[int], shards: ShardFigures) -> dict[str, Any]:
    """The languages that stay, and the documents in each language, the commonest first."""
    from tokenmill.cleaning.language import language_codes

    totals: Counter[str] = Counter()
    for code, count in zip(language_codes(), np.sum([shard["languages"] for shard in shards], axis=0), strict=False):
        totals[code] += int(count)
    return {"kept": sorted({language_codes()[number] for number in kept}), "found": dict((+totals).most_common())}


def benchmark_hits(benchmarks: int, shards: ShardFigures) -> list[int]:
    return [sum(sum(shard["hits"][number : number + 1]) for shard in shards) for number in range(benchmarks)]
