"""The hashes of whole documents, from which exact copies, the validation split and the sample are decided."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.cleaning.verdicts import stays
from tokenmill.formats.strings import offsets_of, text_bytes
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Shard
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.steps import Step, StepContext

HASHES_VERSION = 2
_SORT_BYTES_PER_DOCUMENT = 128


def hash_step(shard: Shard, for_copies: bool) -> Step:
    key = make_key("hashes", HASHES_VERSION, shard.key, for_copies)
    return shard.step(key, partial(_hash_documents, shard, for_copies), "hash")


def _hash_documents(shard: Shard, for_copies: bool, context: StepContext) -> dict[str, Any]:
    """Store each document's hash and size; for finding copies also the documents sorted by hash."""
    reader = ShardReader(shard)
    high, low, sizes = np.empty(shard.rows, np.uint64), np.empty(shard.rows, np.uint64), np.empty(shard.rows, np.uint32)
    count = 0
    for batch in context.read(reader):
        rows = slice(count, count + len(batch))
        high[rows], low[rows] = _hashes(batch.column(0)).T
        sizes[rows] = np.diff(offsets_of(batch.column(0)))
        count = rows.stop
        context.advance(size=text_bytes(batch.column(0)))
    arrays: dict[str, np.ndarray] = {"hashes": high[:count], "sizes": sizes[:count]}
    if for_copies:
        order = np.lexsort((low[:count], high[:count]))
        arrays["sorted"] = np.stack((high[order], low[order], order.astype(np.uint64)))
    with context.writing():
        for name, array in arrays.items():
            np.save(context.folder / name, array)
    return reader.save(context)


def _hashes(texts: pa.Array) -> np.ndarray:
    """128 bits for each text, in two halves."""
    data = memoryview(texts.buffers()[2])
    digests = [xxhash.xxh3_128_digest(data[start:end]) for start, end in pairwise(offsets_of(texts).tolist())]
    return np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2)


def draw(folder: Path, purpose: str, seed: int) -> np.ndarray:
    """A number in [0, 1) for each document of a hashed shard, by the finalizer of SplitMix64."""
    mixed = np.load(folder / "hashes.npy") ^ np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return ((mixed ^ (mixed >> 31)) >> 11) / 2**53


def link_exact_copies(
    shards: Sequence[tuple[Path, slice]], verdicts: np.ndarray, firsts: np.ndarray, memory: int, context: StepContext
) -> None:
    """Point each document that still stays, in `firsts`, to the first such document with the same text.

    Each shard is given as the folder of its hashes and the numbers of its documents in the corpus.
    """
    passes = len(verdicts) * _SORT_BYTES_PER_DOCUMENT // memory + 1
    for index in range(passes):
        context.advance()
        lowest, highest = np.uint64(index * 2**64 // passes), np.uint64((index + 1) * 2**64 // passes - 1)
        slices = [
            _linked(_staying_between(folder, span.start, verdicts, lowest, highest), firsts) for folder, span in shards
        ]
        distinct = np.concatenate(slices, axis=1)
        del slices
        _linked(distinct[:, np.lexsort(distinct[1::-1])], firsts)
    for _, span in shards:
        firsts[span] = firsts[firsts[span]]


def _linked(documents: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Point each of these sorted documents to the first with its hash, and return those first ones."""
    high, low, numbers = documents
    is_first = np.ones(len(numbers), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    starts, copies = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    firsts[numbers[copies]] = numbers[starts[starts.searchsorted(copies) - 1]]
    return documents[:, starts]


def _staying_between(folder: Path, start: int, verdicts: np.ndarray, lowest: Any, highest: Any) -> np.ndarray:
    """Of a shard's documents, those with a hash in one range: its halves, and their numbers in the corpus."""
    stored = np.load(folder / "sorted.npy", mmap_mode="r")
    part = np.array(stored[:, stored[0].searchsorted(lowest) : stored[0].searchsorted(highest, "right")])
    part[2] += np.uint64(start)
    return part.compress(stays(verdicts[part[2]]), axis=1)
