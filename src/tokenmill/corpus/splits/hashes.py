"""The hashes of whole documents, from which exact copies, the validation split and the sample are decided.

Copies are found by a document's text, and by an example's input and answer. The draws go by its input: that of an
example, and the text as `mask` will leave it. So rows with one input stay on one side.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tokenmill.core.workspace.budget import COMPILED, PYTHON
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.masking import MASKS_VERSION, AddressMasker
from tokenmill.corpus.examples.canonical import example_texts
from tokenmill.corpus.formats.arrow_strings import offsets_of, text_bytes
from tokenmill.corpus.selection.drops import DropFacts
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard

# What the split stage makes of a document, as the byte that it stores for it.

# GONE: an earlier stage dropped it.
GONE, UNSAMPLED, SAMPLED, VALIDATION, DUPLICATE, NEAR_DUPLICATE, HELD_OUT_INPUT = range(7)
COPIES = {"duplicate": DUPLICATE, "held_out_input": HELD_OUT_INPUT, "near_duplicate": NEAR_DUPLICATE}


def stays(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts >= UNSAMPLED) & (verdicts <= VALIDATION)


HASHES_VERSION = 3
BY_TEXT, BY_INPUT, UNUSABLE_NAME = "sorted.npy", "inputs.npy", "unusable.npy"
_SORT_BYTES_PER_DOCUMENT = 128


class Screen(Protocol):
    """Finds the examples of a split that tokenizing will drop."""

    @property
    def key(self) -> str: ...

    def __call__(self, examples: pa.Array, split: str, /) -> np.ndarray: ...


class Hashing(NamedTuple):
    """What the hashes of one source's documents depend on."""

    for_copies: bool
    are_examples: bool = False
    mask: tuple[str, ...] = ()
    screen: Screen | None = None

    @property
    def has_inputs(self) -> bool:
        return self.are_examples or bool(self.mask)


def hash_step(shard: Shard, hashing: Hashing) -> Step[DropFacts]:
    mask = hashing.mask and (MASKS_VERSION, hashing.mask)
    screen = hashing.screen and (hashing.screen.key, shard.split)
    key = make_key("hashes", HASHES_VERSION, shard.key, hashing.for_copies, hashing.are_examples, mask, screen)
    return shard.step(
        key, partial(_hash_documents, shard, hashing), "hash", pace=PYTHON if hashing.are_examples else COMPILED
    )


def _hash_documents(shard: Shard, hashing: Hashing, context: StepContext) -> DropFacts:
    """Store each document's size and the hash of its input; for finding copies also the documents sorted by hash."""
    reader, masker = ShardReader(shard), AddressMasker(hashing.mask)
    by_text, sizes, unusable = np.empty((2, shard.rows), np.uint64), np.empty(shard.rows, np.uint32), []
    by_input, count = np.empty_like(by_text) if hashing.has_inputs else by_text, 0
    for batch in context.read(reader):
        rows, documents = slice(count, count + len(batch)), batch.column(0)
        texts = inputs = documents
        if hashing.are_examples:
            parts = example_texts(documents)
            texts = parts.identity
            inputs = pc.if_else(pc.equal(parts.input, ""), texts, parts.input)  # those without one have none in common
        by_text[:, rows] = _hashes(texts).T
        if hashing.has_inputs:
            by_input[:, rows] = _hashes(masker(inputs)).T
        if hashing.screen:
            unusable.append(count + np.flatnonzero(hashing.screen(documents, shard.split)))
        sizes[rows], count = np.diff(offsets_of(documents)), rows.stop
        context.advance(size=text_bytes(documents))
    arrays: dict[str, np.ndarray] = {"hashes": by_input[0, :count], "sizes": sizes[:count]}
    if hashing.for_copies:
        arrays[BY_TEXT] = _sorted(*by_text[:, :count])
        arrays |= {BY_INPUT: _sorted(*by_input[:, :count])} if hashing.has_inputs else {}
    arrays |= {UNUSABLE_NAME: np.concatenate(unusable)} if unusable else {}
    with context.writing():
        for name, array in arrays.items():
            np.save(context.folder / name, array)
    return reader.save(context)


def _sorted(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    order = np.lexsort((low, high))
    return np.stack((high[order], low[order], order.astype(np.uint64)))


def _hashes(texts: pa.Array) -> np.ndarray:
    """128 bits for each text, in two halves."""
    data = memoryview(texts.buffers()[2] or b"")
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
    """Point each document that still stays, in `firsts`, to the first such document with the same hash.

    Each shard is given as the file of its sorted hashes and the numbers of its documents in the corpus.
    """
    passes = len(verdicts) * _SORT_BYTES_PER_DOCUMENT // memory + 1
    for index in range(passes):
        context.advance()
        lowest, highest = np.uint64(index * 2**64 // passes), np.uint64((index + 1) * 2**64 // passes - 1)
        slices = [
            _linked(_staying_between(file, span.start, verdicts, lowest, highest), firsts) for file, span in shards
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


def _staying_between(file: Path, start: int, verdicts: np.ndarray, lowest: np.uint64, highest: np.uint64) -> np.ndarray:
    """Of a shard's documents, those with a hash in one range: its halves, and their numbers in the corpus."""
    stored = np.load(file, mmap_mode="r")
    part = np.array(stored[:, stored[0].searchsorted(lowest) : stored[0].searchsorted(highest, "right")])
    part[2] += np.uint64(start)
    return part.compress(stays(verdicts[part[2]]), axis=1)
