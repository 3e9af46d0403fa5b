"""Shards of documents, which selection makes and the later stages read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokenmill.core.workspace.budget import COMPILED, Pace
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Facts, Record
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import Step, Work
from tokenmill.corpus.formats import schemas
from tokenmill.corpus.selection.drops import KEPT, DropFacts, Drops, RowLog, Stored, among, read_array


@dataclass(frozen=True)
class RowGroups:
    """Row groups of a Parquet file: one that selection wrote, or a source that needed no change."""

    path: Path
    name: str
    row_groups: tuple[int, ...] | None = None  # None: all
    column: str = "text"
    kept: tuple[str | None, ...] = ()  # the file's names for the kept columns; None for one that it lacks
    listed: SourceFile | None = None  # of a source, whose texts are yet unchecked and which must not change
    first_row: int = 0  # of a source: how many rows come before these row groups
    rows: int = 0  # of a source: how many rows they hold


@dataclass(frozen=True)
class Mask:
    """Some of a shard's documents. Those that are dropped or lie in another split are hidden, not copied away."""

    stored: Stored | None  # a byte for each document
    documents: int
    codes: tuple[int, ...] = (KEPT,)  # the bytes of those that belong to it

    def read(self) -> np.ndarray:
        return among(read_array(self.stored, np.uint8, self.documents), self.codes)


@dataclass(frozen=True)
class Shard:
    """Some of the selected documents, in order. Read them with `ShardReader`."""

    key: str  # equal keys mean equal documents and kept columns
    label: str
    source: int
    text_bytes: int  # about
    parts: tuple[RowGroups, ...] = ()
    rows: int = 0  # at most: a source's null and empty texts are found when it is read
    position: int = 0  # in the corpus; the masked shards of the same parts share it
    kept: pa.Schema = pa.schema([])
    mask: Mask | None = None
    under: "Shard | None" = field(default=None, repr=False)  # the shard that the mask lies on
    split: str = "train"  # that its files were given
    inputs: tuple[SourceFile, ...] = ()  # the users' files that reading it opens
    made_by: tuple[str, ...] = ()  # the keys of the steps that made it
    selected: Drops | None = field(default=None, compare=False, repr=False)  # None if it is read in place
    first_document: int = 0  # among those that `selected` kept

    def step(
        self, key: str, work: Work[Facts], verb: str = "", after: tuple[str, ...] = (), pace: Pace | None = COMPILED
    ) -> Step[Facts]:
        """A step that reads this shard."""
        label = f"{verb} {self.label}" if verb else self.label
        return Step(label, key, work, self.text_bytes, after=self.made_by + after, inputs=self.inputs, pace=pace)

    @property
    def whole(self) -> "Shard":
        """Without any mask."""
        return self.under.whole if self.under else self

    def chosen(self) -> np.ndarray | None:
        """For each document of the whole shard, whether it belongs to this one. None if all do."""
        if not self.mask or not self.under:
            return None
        earlier = self.under.chosen()
        return self.mask.read() if earlier is None else earlier & self.mask.read()

    def masked(self, mask: Mask, made_by: str, sizes: np.ndarray | None = None) -> "Shard":
        """`sizes` are the bytes of all documents, if known.

        The key follows from the documents that stay, so whatever was made of the same ones is still cached.
        """
        shard, whole = replace(self, mask=mask, under=self, made_by=(made_by,)), self.whole
        chosen = shard.chosen()
        assert chosen is not None
        rows = int(np.count_nonzero(chosen))
        if rows == len(chosen):
            return replace(self, rows=rows, made_by=(made_by,))
        size = whole.text_bytes * rows // len(chosen) if sizes is None else int(sizes[chosen].sum())
        return replace(shard, key=make_key(whole.key, xxh3_128_hexdigest(chosen.tobytes())), rows=rows, text_bytes=size)

    def without(self, record: Record[DropFacts], sizes: np.ndarray | None = None) -> "Shard":
        """Without the documents that this step dropped."""
        if "drops" not in record.facts:
            return self
        drops = Drops.load(record, record.facts["drops"])
        return self.masked(Mask(drops.verdicts, drops.rows), record.key, sizes)

    def rewritten(self, record: Record[DropFacts], name: str) -> "Shard":
        """The whole shard, as a step has changed it in its file `name`. That has a row for each document."""
        whole = self.whole
        blanks = Drops.load(record, record.facts["blanks"]) if "blanks" in record.facts else None
        selected = whole.selected or whole.in_place(blanks)
        return replace(
            whole,
            key=make_key(record.files[name].hash, schemas.to_json(self.kept)),
            parts=(RowGroups(record.path(name), whole.label, kept=tuple(self.kept.names)),),
            rows=whole.rows if whole.selected else selected.kept,
            kept=self.kept,
            inputs=(),
            made_by=(record.key,),
            selected=selected,
        )

    def keeping(self, kept: pa.Schema) -> "Shard":
        """With these kept columns. One that it lacks is null."""
        parts = []
        for part in self.parts:
            stored = dict(zip(self.kept.names, part.kept, strict=True))
            parts.append(replace(part, kept=tuple(stored.get(name) for name in kept.names)))
        key, under = make_key(self.key, schemas.to_json(kept)), self.under and self.under.keeping(kept)
        return replace(self, parts=tuple(parts), kept=kept, key=key, under=under)

    def in_place(self, blanks: Drops | None = None) -> Drops:
        """The rows of a shard that is a source's own files. Only a step that reads it finds the `blanks`."""
        runs = tuple((position, part.first_row, part.rows) for position, part in enumerate(self.parts))
        log = RowLog(tuple(part.name for part in self.parts), runs)
        return replace(blanks or Drops(self.whole.rows), source=self.source, shard=self.position, log=log)


def drops_of(shards: Sequence[Shard], records: Sequence[Record[DropFacts]]) -> list[Drops]:
    """What one step on each of these shards dropped, and the null and empty texts that it met."""
    found = []
    for shard, record in zip(shards, records, strict=True):
        if "blanks" in record.facts:
            found.append(shard.in_place(Drops.load(record, record.facts["blanks"])))
        if "drops" in record.facts:
            found.append(Drops.load(record, record.facts["drops"], shard.source, shard.position))
    return found


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, list[Shard]]  # each in the order of the sources
    training: list[Shard]  # what the tokenizer learns from: the train split, or a sample of it

    @classmethod
    def of(cls, shards: Iterable[Shard], sample: Iterable[Shard] | None = None) -> "Corpus":
        """A shard of which nothing is left is no part of it."""
        filled = [shard for shard in shards if shard.rows]
        names = sorted(
            {shard.split for shard in filled}, key=lambda name: (name != "train", name != "validation", name)
        )
        splits = {name: [shard for shard in filled if shard.split == name] for name in names}
        return cls(splits, splits.get("train", []) if sample is None else [shard for shard in sample if shard.rows])

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split]
