"""The sample on which the merges across words are learned.

A source's documents are laid end to end and divided into blocks, and a seeded hash of each block's number decides
whether it is taken. So the sample is the same however the documents are divided into shards.

Each source gets room in the sample by its weight. One that is too small to fill its room is taken whole and counts
several times, and the others share what it leaves.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.core.kernels.strings import Strings, gather
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.learning.counting.table import count_writer, read_counts
from tokenmill.tokenizer.words.text_batches import for_each_batch
from tokenmill.units import MB

SAMPLE_BYTES = 64 * MB
SAMPLE_NAME = "sample.arrow"
_BLOCK_BYTES = 1 << 14
_VERSION = 1


class SamplePart(NamedTuple):
    path: Path
    weight: float  # how often its text counts; the least is 1


def take_sample(
    run: Run, shards: Sequence[tuple[Shard, int]], weights: Sequence[float], seed: int
) -> tuple[list[SamplePart], tuple[str, ...]]:
    """The parts and the keys of their steps. `shards` come with their exact bytes of text. `weights` has one for each
    source, or is empty."""
    weight_of = {shard.source: weights[shard.source] if weights else 1 for shard, _ in shards}
    shards = [(shard, size) for shard, size in shards if weight_of[shard.source]]
    sizes = Counter[int]()
    starts = []
    for shard, size in shards:
        starts.append(sizes[shard.source])
        sizes[shard.source] += size
    scale = _scale(sizes, weight_of)
    steps = []
    for (shard, _), start in zip(shards, starts, strict=True):
        draw = (start, round(min(1, weight_of[shard.source] * scale), 12), f"{seed} {shard.source}")
        steps.append(shard.step(make_key("sample", _VERSION, shard.key, draw), partial(_take, shard, *draw), "sample"))
    records = run.execute(steps)
    parts = [
        SamplePart(record.path(SAMPLE_NAME), round(max(1, weight_of[shard.source] * scale), 6))
        for (shard, _), record in zip(shards, records, strict=True)
    ]
    return parts, tuple(record.key for record in records)


def read_sample(path: Path) -> Iterator[Strings]:
    return (texts for texts, _ in read_counts(path))


def _scale(sizes: Mapping[int, int], weights: Mapping[int, float]) -> float:
    """Times a source's weight, it is the share of that source that is taken, or above 1 how often it counts."""
    room, left = SAMPLE_BYTES, sorted((source for source in sizes if sizes[source]), key=weights.__getitem__)
    while True:
        scale = room / sum(sizes[source] * weights[source] for source in left)
        if len(left) == 1 or scale * weights[left[-1]] <= 1:
            return min(scale, 1 / weights[left[-1]])
        room -= sizes[left.pop()]


class _SampleFacts(TypedDict):
    sample_bytes: int


def _take(shard: Shard, start: int, rate: float, seed: str, context: StepContext) -> _SampleFacts:
    with count_writer(context.folder / SAMPLE_NAME) as writer:

        def take(documents: Strings, _: pa.RecordBatch) -> None:
            nonlocal start
            if (chosen := _in_chosen_blocks(documents, start, rate, seed)).size:
                writer.write(chosen, np.ones(chosen.size, np.int64))
            start += len(documents.data)

        for_each_batch(ShardReader(shard), context, take)
    return {"sample_bytes": writer.word_bytes}


def _in_chosen_blocks(documents: Strings, start: int, rate: float, seed: str) -> Strings:
    """`start` is the first document's place in its source. A block's edge cuts a document, unless all are taken."""
    if rate >= 1:
        return documents
    size = len(documents.data)
    blocks = range(start // _BLOCK_BYTES, (start + size) // _BLOCK_BYTES + 1)
    chosen = np.array([xxhash.xxh3_64_intdigest(f"{seed} {block}".encode()) < rate * 2**64 for block in blocks])
    cuts = np.union1d(documents.offsets, np.arange(-start % _BLOCK_BYTES, size, _BLOCK_BYTES))
    taken = np.flatnonzero(chosen[(start + cuts[:-1]) // _BLOCK_BYTES - blocks.start])
    return gather(documents.data, cuts[taken], cuts[taken + 1])
