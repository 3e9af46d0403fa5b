"""A bounded, repeatable sample of some shards' documents, found without reading much more than it holds."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from tokenmill.buffers import offsets_of
from tokenmill.report.tokenizer_measures import Excerpt, cut_at_space
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Shard

_BYTES_PER_SHARD = 64_000  # a larger sample comes from more shards
_LEAST_SHARDS, _MOST_SHARDS = 4, 64
_LEAST_DOCUMENTS = 100
_LEAST_EXCERPT_BYTES = 1000
_REACH = 32  # bytes read for each byte taken
_MASKED_REACH = 2  # a masked shard's documents are few among those that are read to find them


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
    reach = max(min(shard.text_bytes, quota * (_MASKED_REACH if shard.mask else _REACH)), 1)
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
