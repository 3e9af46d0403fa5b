"""Measuring tokenizers on a sample of each source."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TypedDict

import numpy as np
import pyarrow as pa
import tokenizers as tokenizers_library

from tokenmill.core.buffers import offsets_of
from tokenmill.core.places.secrets import without_secrets
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.output.provenance.privacy import distinct_ends, without_paths
from tokenmill.output.report.facts import Quality, SampleExtent, TokenizerMeasures
from tokenmill.output.report.tokenizer_measures import Excerpt, TokenizerMeter, cut_at_space
from tokenmill.tokenizer.base import Base
from tokenmill.units import KB
from tokenmill.version import VERSION
from tokenmill.wording import shorten

QUALITY_FORMAT = 1
RUN_SAMPLE_BYTES = 250 * KB
_MOST_SOURCES = 8  # more, as from a shell's glob, are measured as one
_ALL = -1


class _Measured(TypedDict):
    sources: list[SampleExtent]
    tokenizers: list[TokenizerMeasures]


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
        "tokenmill_version": VERSION,
        "held_out": held_out,
        "overall": {
            "documents": sum(source["documents"] for source in facts["sources"]),
            "bytes": sum(source["bytes"] for source in facts["sources"]),
        },
        "sources": [{"name": _source_name(names, source["position"]), **source} for source in facts["sources"]],
        "tokenizers": [
            {"name": name, **measures}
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


def _measure(shards: dict[int, list[Shard]], tokenizers: Sequence[Base], size: int, context: StepContext) -> _Measured:
    samples = {source: sample for source, group in shards.items() if (sample := sample_documents(group, size))}
    return {
        "sources": [
            {"position": source, "documents": len(sample), "bytes": sum(excerpt.size for excerpt in sample)}
            for source, sample in samples.items()
        ],
        "tokenizers": [TokenizerMeter(tokenizer).judge(list(samples.values())) for tokenizer in tokenizers if samples],
    }


def _source_name(names: Sequence[str], position: int) -> str:
    return (
        f"All {len(names):,} sources"
        if position == _ALL
        else shorten(without_paths(without_secrets(names[position])), 100)
    )


# A bounded, repeatable sample of some shards' documents, found without reading much more than it holds.

_BYTES_PER_SHARD = 64_000  # a larger sample comes from more shards
_LEAST_SHARDS, _MOST_SHARDS = 4, 64
_LEAST_DOCUMENTS = 100
_LEAST_EXCERPT_BYTES = 1000
_REACH = 32  # bytes read for each byte taken
_SPARSE_REACH = 2  # where a shard has only some of its rows, far more are read to find them


def spread_shards(shards: Sequence[Shard], size: int) -> list[Shard]:
    """Evenly spaced shards that hold a sample of `size` bytes."""
    mean = max(sum(shard.text_bytes for shard in shards) / len(shards), 1)
    wanted = min(max(math.ceil(size / min(mean, _BYTES_PER_SHARD)), _LEAST_SHARDS), _MOST_SHARDS)
    return [shards[index] for index in _spread(len(shards), wanted)]


def sample_documents(shards: Sequence[Shard], size: int) -> list[Excerpt]:
    """About `size` bytes. Long documents are cut, so that a few of them cannot fill the sample."""
    longest = max(size // _LEAST_DOCUMENTS, _LEAST_EXCERPT_BYTES)
    total = sum(max(shard.text_bytes, 1) for shard in shards)
    return [
        excerpt for shard in shards for excerpt in _from_shard(shard, size * max(shard.text_bytes, 1) / total, longest)
    ]


def _from_shard(shard: Shard, quota: float, longest: int) -> Iterator[Excerpt]:
    reach = max(min(shard.text_bytes, quota * (_SPARSE_REACH if shard.mask else _REACH)), 1)
    seen = taken = 0
    with closing(_texts(shard)) as batches:
        for texts in batches:
            sizes = np.diff(offsets_of(texts))
            seen += int(sizes.sum())
            due = quota * min(seen / reach, 1) - taken
            for index in _spread(len(texts), math.ceil(due / np.minimum(sizes, longest).mean())):
                excerpt = _excerpt(texts[index], longest)
                yield excerpt
                taken += excerpt.size
                if taken >= quota:
                    return
            if seen >= 2 * reach:
                return


def _texts(shard: Shard) -> Generator[pa.Array, None, None]:
    yield from (batch.column("text") for batch in ShardReader(shard))


def _excerpt(document: pa.Scalar, longest: int) -> Excerpt:
    raw = document.as_buffer()
    text = raw[:longest].to_pybytes().decode(errors="ignore")  # only the cut can break a character
    if raw.size > longest:
        text = cut_at_space(text, len(text) - 1)
    return Excerpt(text, len(text.encode()), raw.size)


def _spread(length: int, wanted: int) -> list[int]:
    number = min(wanted, length)
    return [(2 * index + 1) * length // (2 * number) for index in range(number)]
