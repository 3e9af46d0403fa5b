"""The sample on which the merges across words are learned.

A source's documents are laid end to end and divided into blocks, and a seeded hash of each block's number decides
whether it is taken. So the sample is the same however the documents are divided into shards.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.counting.table import count_writer, read_counts
from tokenmill.kernels.strings import Strings, gather, strings_of_arrow
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Shard
from tokenmill.splitting.documents import for_each_batch
from tokenmill.units import MB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.steps import Step, StepContext

SAMPLE_BYTES = 64 * MB
SAMPLE_NAME = "sample.arrow"
_BLOCK_BYTES = 1 << 14
_VERSION = 1


def sample_steps(shards: Sequence[tuple[Shard, int]], weights: Sequence[float], seed: int) -> list[Step]:
    """`shards` come with their exact bytes of text. `weights` has one for each source, or is empty."""
    weighted = [(shard, size, weights[shard.source] if weights else 1) for shard, size in shards]
    sizes = Counter[int]()
    starts = []
    for shard, size, _ in weighted:
        starts.append(sizes[shard.source])
        sizes[shard.source] += size
    total = sum(size * (weights[source] if weights else 1) for source, size in sizes.items())
    scale = min(SAMPLE_BYTES / total, 1 / max(weight for _, _, weight in weighted))
    steps = []
    for (shard, _, weight), start in zip(weighted, starts, strict=True):
        draw = (start, round(weight * scale, 12), f"{seed} {shard.source}")
        if weight:
            steps.append(
                shard.step(make_key("sample", _VERSION, shard.key, draw), partial(_take, shard, *draw), "sample")
            )
    return steps


def read_sample(paths: Sequence[Path]) -> Iterator[Strings]:
    return (strings_of_arrow(texts) for path in paths for texts, _ in read_counts(path))


def _take(shard: Shard, start: int, rate: float, seed: str, context: StepContext) -> dict[str, Any]:
    with count_writer(context.folder / SAMPLE_NAME) as writer:

        def take(documents: Strings, _: pa.RecordBatch) -> None:
            nonlocal start
            if (chosen := _in_chosen_blocks(documents, start, rate, seed)).size:
                writer.write(chosen.to_arrow(), np.ones(chosen.size, np.int64))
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
