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

HASHES_VERSION = 1
_SORT_BYTES_PER_DOCUMENT = 128


def hash_step(shard: Shard, for_copies: bool) -> Step:
    key = make_key("hashes", HASHES_VERSION, shard.key, for_copies)
    return shard.step(key, partial(_hash_documents, shard, for_copies), "hash")


def _hash_documents(shard: Shard, for_copies: bool, context: StepContext) -> dict[str, Any]:
    """Store each document's hash and size; for finding copies also the first of each hash, sorted by hash."""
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
        order, is_first = _sorted_groups(high[:count], low[:count])
        firsts = order[is_first]
        arrays["firsts"] = np.stack((high[firsts], low[firsts], firsts.astype(np.uint64)))
    with context.writing():
        for name, array in arrays.items():
            np.save(context.folder / name, array)
    return reader.save(context)


def _hashes(texts: pa.Array) -> np.ndarray:
    """128 bits for each text, in two halves."""
    data = memoryview(texts.buffers()[2])
    digests = [xxhash.xxh3_128_digest(data[start:end]) for start, end in pairwise(offsets_of(texts).tolist())]
    return np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2)


def _sorted_groups(high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts the hashes, and in that order, whether each is the first of its kind."""
    order = np.lexsort((low, high))
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    return order, is_first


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
        slices = [_staying_between(folder, span.start, verdicts, lowest, highest) for folder, span in shards]
        high, low, documents = np.concatenate(slices, axis=1)
        del slices
        order, is_first = _sorted_groups(high, low)
        starts, copies = np.flatnonzero(is_first), np.flatnonzero(~is_first)
        firsts[documents[order[copies]]] = documents[order[starts[starts.searchsorted(copies) - 1]]]
    for folder, span in shards:
        high, _, rows = np.load(folder / "firsts.npy", mmap_mode="r")
        is_copy = np.ones(span.stop - span.start, bool)
        is_copy[rows] = False
        hashes = np.load(folder / "hashes.npy", mmap_mode="r")[is_copy]
        firsts[span][is_copy] = firsts[span][rows[high.searchsorted(hashes)]]


def _staying_between(folder: Path, start: int, verdicts: np.ndarray, lowest: Any, highest: Any) -> np.ndarray:
    """Of a shard's distinct hashes, those in one range: their halves, and their documents."""
    distinct = np.load(folder / "firsts.npy", mmap_mode="r")
    part = np.array(distinct[:, distinct[0].searchsorted(lowest) : distinct[0].searchsorted(highest, "right")])
    part[2] += np.uint64(start)
    return part.compress(stays(verdicts[part[2]]), axis=1)
