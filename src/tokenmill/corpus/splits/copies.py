"""The one step that sees the whole corpus: it decides which copies go, and writes the role of each document.

Documents are numbered through all shards, and only those that no other rule has dropped take part. So a document is
never lost as the copy of one that is gone, or of an example that tokenizing will drop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.cleaning.matching import Bands
from tokenmill.corpus.selection.drops import DropLog, SavedDrops, compressed
from tokenmill.corpus.selection.shards import Shard
from tokenmill.corpus.splits.hashes import (
    BY_INPUT,
    BY_TEXT,
    COPIES,
    DUPLICATE,
    GONE,
    HELD_OUT_INPUT,
    NEAR_DUPLICATE,
    SAMPLED,
    UNSAMPLED,
    UNUSABLE_NAME,
    VALIDATION,
    draw,
    link_exact_copies,
    stays,
)

if TYPE_CHECKING:
    from tokenmill.corpus.splits.near_copies import Signatures

VIEWS = {"train": (UNSAMPLED, SAMPLED), "validation": (VALIDATION,), "sample": (SAMPLED,)}
_BYTES_PER_DOCUMENT = 13
_LARGEST_CLUSTERS = 10


class Choices(NamedTuple):
    """What the settings of its source ask of a shard."""

    deduplicate: bool
    validation: float
    sample: float
    seed: int
    bands: Bands | None = None  # of its near copies
    held_out: bool = False  # its files were given as another split than train


@dataclass(frozen=True)
class ExaminedShard:
    """The folders of the steps that have looked at a shard."""

    shard: Shard  # without what earlier stages dropped
    choices: Choices
    are_examples: bool
    sizes: Path
    hashes: Path | None
    signatures: Path | None


class CopyCluster(TypedDict):
    """The document that stayed, and how many copies of it went."""

    shard: int
    document: int
    copies: int


class RoleFacts(TypedDict):
    clusters: list[CopyCluster]  # the largest
    copies: list[SavedDrops]  # of each shard


def compares_texts(choices: Sequence[Choices]) -> bool:
    """Whether exact copies must be found: to drop them all, or to keep those of held-out documents out of train."""
    return _may_leak(choices) or any(choice.deduplicate for choice in choices)


def _may_leak(choices: Sequence[Choices]) -> bool:
    """One draw puts all the rows with one input on one side. Given splits, or several draws, do not."""
    draws = {(choice.validation, choice.seed) if choice.validation else None for choice in choices}
    cares = any(choice.validation or choice.deduplicate or choice.bands for choice in choices)
    return len(draws) > 1 or (cares and any(choice.held_out for choice in choices))


def assign_roles(shards: Sequence[ExaminedShard], memory: int, context: StepContext) -> RoleFacts:
    corpus = _Corpus(shards, memory, context)
    choices = [shard.choices for shard in shards]
    if compares_texts(choices):
        corpus.drop_exact_copies()
    if _may_leak(choices):
        corpus.drop_held_out_inputs()
    for bands in sorted({choice.bands for choice in choices if choice.bands}):  # the strictest first
        corpus.drop_near_copies(bands)
    return {"clusters": corpus.largest_clusters(), "copies": [corpus.write(index) for index in range(len(shards))]}


class _Corpus:
    def __init__(self, shards: Sequence[ExaminedShard], memory: int, context: StepContext) -> None:
        self._shards, self._context = shards, context
        self._starts = np.cumsum([0, *(len(np.load(shard.sizes / "sizes.npy", mmap_mode="r")) for shard in shards)])
        self._spans = [slice(*bounds) for bounds in pairwise(self._starts.tolist())]
        self._positions = np.array([examined.shard.position for examined in shards])
        self._size = int(self._starts[-1])  # as the number of a document, it stands for none
        self._in_memory, self._spare_memory = self._size * _BYTES_PER_DOCUMENT < memory // 2, memory // 2
        self._verdicts = self._array(np.uint8)
        number = np.int32 if self._size < 2**31 else np.int64
        self._firsts, self._keepers, self._originals = (self._array(number) for _ in range(3))
        for shard, span in zip(shards, self._spans, strict=True):
            self._verdicts[span] = _first_verdicts(shard, span.stop - span.start)
            self._verdicts[span][_unusable(shard)] = GONE
        # The split that each shard's held-out documents lie in, as a number.
        names = [shard.shard.split if shard.choices.held_out else "validation" for shard in shards]
        self._held_out_in = np.unique(names, return_inverse=True)[1]

    def _array(self, dtype: Any) -> np.ndarray:
        """A value for each document. If memory is short, it lies in a file, which is gone when the array is."""
        if self._in_memory:
            return np.empty(self._size, dtype)
        with TemporaryFile(dir=self._context.folder) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=self._size))

    def drop_exact_copies(self) -> None:
        self._link([shard.hashes / BY_TEXT for shard in self._shards if shard.hashes])
        self._drop_copies([shard.choices.deduplicate for shard in self._shards], DUPLICATE)

    def drop_held_out_inputs(self) -> None:
        files = [shard.hashes / BY_INPUT for shard in self._shards if shard.hashes]
        if any(map(Path.exists, files)):  # the input of a plain document is its text
            self._link([file if file.exists() else file.with_name(BY_TEXT) for file in files])
            self._drop_copies([False] * len(self._shards), HELD_OUT_INPUT)

    def drop_near_copies(self, bands: Bands) -> None:
        from tokenmill.corpus.splits.near_copies import link_near_copies

        link_near_copies(self._signatures, bands, self._verdicts, self._unlinked(), self._spare_memory, self._context)
        self._drop_copies([shard.choices.bands == bands for shard in self._shards], NEAR_DUPLICATE)

    @cached_property
    def _signatures(self) -> "Signatures":
        from tokenmill.corpus.splits.near_copies import Signatures

        pairs = zip(self._shards, self._spans, strict=True)
        signed = [(shard.signatures, span) for shard, span in pairs if shard.signatures]
        return Signatures(signed, 2 if self._shards[0].are_examples else 1)

    def _link(self, files: Sequence[Path]) -> None:
        hashed = list(zip(files, self._spans, strict=True))
        link_exact_copies(hashed, self._verdicts, self._unlinked(), self._spare_memory, self._context)

    def _unlinked(self) -> np.ndarray:
        for span in self._spans:
            self._firsts[span] = np.arange(span.start, span.stop)
        return self._firsts

    def _drop_copies(self, asks: Sequence[bool], reason: int) -> None:
        """A cluster keeps its first document, or the first that was given as held out.

        The others go if their source asks for that. They also go if a held-out one of another split is left in the
        cluster, unless they were given as held out themselves and their source drops no copies at all.
        """
        self._keepers.fill(self._size)
        self._keep_held_out([shard.choices.held_out for shard in self._shards])
        for span, does_ask in zip(self._spans, asks, strict=True):
            if does_ask:
                firsts = self._firsts[span]
                keepers = np.where(self._keepers[firsts] < self._size, self._keepers[firsts], firsts)
                is_other = keepers != np.arange(span.start, span.stop)
                self._drop(span, stays(self._verdicts[span]) & is_other, reason, keepers)
        if all(asks):
            return
        self._keep_held_out([bool(shard.choices.validation) for shard in self._shards])
        for shard, span, split in zip(self._shards, self._spans, self._held_out_in, strict=True):
            if not shard.choices.held_out or shard.choices.deduplicate or shard.choices.bands:
                keepers, verdicts = self._keepers[self._firsts[span]], self._verdicts[span]
                goes = stays(verdicts) & (keepers < self._size)
                goes[goes] = (verdicts[goes] != VALIDATION) | (
                    self._held_out_in[self._shard_of(keepers[goes])] != split
                )
                self._drop(span, goes, reason, keepers)

    def _keep_held_out(self, chosen: Sequence[bool]) -> None:
        """Note for each cluster that has none yet its first held-out document in the chosen shards."""
        for span, is_chosen in zip(self._spans, chosen, strict=True):
            if is_chosen:
                documents = span.start + np.flatnonzero(self._verdicts[span] == VALIDATION)
                documents = documents[self._keepers[self._firsts[documents]] == self._size]
                np.minimum.at(self._keepers, self._firsts[documents], documents.astype(self._keepers.dtype))

    def _drop(self, span: slice, goes: np.ndarray, reason: int, originals: np.ndarray) -> None:
        self._verdicts[span][goes], self._originals[span][goes] = reason, originals[goes]

    def _copies(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """A shard's dropped copies, and their originals. An original that went later hands on to its own."""
        copies = np.flatnonzero(self._verdicts[span] >= DUPLICATE)
        originals = self._originals[span][copies]
        while (is_gone := ~stays(self._verdicts[originals])).any():
            originals[is_gone] = self._originals[originals[is_gone]]
        return copies, originals

    def _places(self, documents: np.ndarray) -> np.ndarray:
        """Two rows: the position of each document's shard, and its number in that."""
        shards = self._shard_of(documents)
        return np.stack((self._positions[shards], documents - self._starts[shards]))

    def _shard_of(self, documents: np.ndarray) -> np.ndarray:
        return np.asarray(self._starts.searchsorted(documents, "right") - 1)

    def write(self, index: int) -> SavedDrops:
        """A shard's roles and its dropped copies, named by its position."""
        span, examined = self._spans[index], self._shards[index]
        verdicts, name, bands = self._verdicts[span].copy(), str(examined.shard.position), examined.choices.bands
        if len(unusable := _unusable(examined)):  # they go on to tokenizing, which says what is wrong with them
            verdicts[unusable] = _first_verdicts(examined, len(verdicts))[unusable]
        if roles := compressed(verdicts.tobytes()):
            (self._context.folder / f"{name}.roles").write_bytes(roles)
        copies, originals = self._copies(span)
        values = {}
        if (is_near := verdicts[copies] == NEAR_DUPLICATE).any():
            values["near_duplicate"] = similarities = np.zeros(len(verdicts))
            similarities[copies[is_near]] = self._signatures.similarities(
                span.start + copies[is_near], originals[is_near]
            )
        log = DropLog({"near_duplicate": f"near_duplicates={bands.threshold:.2g}"} if bands else {})
        log.add(len(verdicts), {reason: verdicts == code for reason, code in COPIES.items()}, values)
        return log.save_as(self._context, name, self._places(originals).T)

    def largest_clusters(self) -> list[CopyCluster]:
        """The documents that stand for the most dropped copies."""
        counts = self._keepers
        counts.fill(0)
        for span in self._spans:
            np.add.at(counts, self._copies(span)[1], counts.dtype.type(1))
        largest = np.empty(0, np.int64)
        for span in self._spans:
            largest = np.concatenate((largest, span.start + np.flatnonzero(counts[span])))
            largest = largest[np.argsort(-counts[largest], kind="stable")[:_LARGEST_CLUSTERS]]
        places = zip(*self._places(largest).tolist(), counts[largest].tolist(), strict=True)
        return [{"shard": shard, "document": document, "copies": copies} for shard, document, copies in places]


def _unusable(shard: ExaminedShard) -> np.ndarray:
    file = shard.hashes and shard.hashes / UNUSABLE_NAME
    return np.load(file) if file and file.exists() else np.empty(0, np.int64)


def _first_verdicts(shard: ExaminedShard, documents: int) -> np.ndarray:
    """Those that follow from one shard alone."""
    choices = shard.choices
    verdicts = np.full(documents, VALIDATION if choices.held_out else SAMPLED, np.uint8)
    if shard.hashes and choices.sample < 1:
        verdicts[draw(shard.hashes, "sample", choices.seed) >= choices.sample] = UNSAMPLED
    if shard.hashes and choices.validation:
        verdicts[draw(shard.hashes, "validation", choices.seed) < choices.validation] = VALIDATION
    if (chosen := shard.shard.chosen()) is not None:
        verdicts[~chosen] = GONE
    return verdicts
