"""Measuring tokenizers on a sample of each source."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import tokenizers as tokenizers_library

from tokenmill.provenance.privacy import distinct_ends, without_paths
from tokenmill.report.comparison import Quality
from tokenmill.report.sampling import sample_documents, spread_shards
from tokenmill.report.tokenizer_measures import QualityMeter
from tokenmill.selection.shards import Shard
from tokenmill.sources.secrets import without_secrets
from tokenmill.tokenizer.base import Base
from tokenmill.units import KB
from tokenmill.wording import shorten
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

QUALITY_FORMAT = 1
RUN_SAMPLE_BYTES = 250 * KB
_MOST_SOURCES = 8  # more, as from a shell's glob, are measured as one
_ALL = -1


def measure_quality(
    run: Run,
    names: Sequence[str],
    tokenizers: Sequence[Base],
    size: int,
    shards: Sequence[Shard],
    held_out: bool | None,
    after: tuple[str, ...] = (),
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
    inputs = tuple(file for group in chosen.values() for shard in group for file in shard.inputs)
    work = partial(_measure, chosen, tokenizers, size)
    facts = run.execute([Step("tokenizer quality", key, work, after=after, inputs=inputs)])[0].facts
    if not facts["sources"]:
        return None
    return {
        "format_version": QUALITY_FORMAT,
        "held_out": held_out,
        "overall": {name: sum(source[name] for source in facts["sources"]) for name in ("documents", "bytes")},
        "sources": [{"name": _source_name(names, source["position"])} | source for source in facts["sources"]],
        "tokenizers": [
            {"name": name} | measures
            for name, measures in zip(
                distinct_ends([tokenizer.name for tokenizer in tokenizers]), facts["tokenizers"], strict=True
            )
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


def _source_name(names: Sequence[str], position: int) -> str:
    return (
        f"All {len(names):,} sources"
        if position == _ALL
        else shorten(without_paths(without_secrets(names[position])), 100)
    )
