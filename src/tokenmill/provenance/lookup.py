"""Answering from a trace: where a kept row came from, and which rows were dropped."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokenmill.provenance.trace import SplitPart, Trace
from tokenmill.selection.drops import BLANK_REASONS, KEPT, DroppedText, Stored, among, unpack_texts
from tokenmill.selection.origins import Origins

_ROWS_AT_ONCE = 4096


class Origin(NamedTuple):
    source: str
    file: str
    row: int


class Document(NamedTuple):
    shard: int
    number: int


@dataclass(frozen=True)
class DroppedRow:
    origin: Origin
    reason: str
    stored: DroppedText | None  # None if the trace does not hold the text
    log: int
    entry: int
    original: Document | None = None  # of a copy


class _Group(NamedTuple):
    """The rows that one sieve dropped from one log or shard."""

    log: int
    positions: np.ndarray  # as that sieve counts them
    entries: np.ndarray
    verdicts: np.ndarray
    reasons: dict[int, str]
    texts: Stored | None
    originals: np.ndarray | None = None


class Lookup:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        # Rows are mostly asked for in order, so a few logs in memory are enough for a corpus of any size.
        self.origins = lru_cache(maxsize=8)(lambda log: Origins(trace.logs[log]))
        self._members = lru_cache(maxsize=8)(self._read_members)
        self._firsts = {
            split: np.cumsum([0, *(part.drops.kept for part in parts)]) for split, parts in trace.splits.items()
        }
        self._parts: dict[int, list[tuple[str, int]]] = {shard: [] for shard in trace.shards}
        for split, parts in trace.splits.items():
            for position, part in enumerate(parts):
                self._parts[part.shard].append((split, position))

    def rows_in(self, split: str) -> int:
        return int(self._firsts[split][-1]) if split in self._firsts else 0

    def ranges(self, split: str, sources: Collection[int]) -> list[range]:
        """The rows of a split that these sources gave."""
        firsts = self._firsts[split].tolist()
        parts = enumerate(self.trace.splits[split])
        return [range(firsts[index], firsts[index + 1]) for index, part in parts if self._source(part.shard) in sources]

    def origins_of_rows(self, split: str, rows: np.ndarray) -> list[Origin]:
        """`rows` are rows of the output, in rising order."""
        firsts = self._firsts[split]
        parts = firsts.searchsorted(rows, "right") - 1
        found = []
        for index in np.unique(parts).tolist():
            documents = self._members(split, index)[rows[parts == index] - firsts[index]]
            found += self._origins(*self._entries(self.trace.splits[split][index].shard, documents))
        return found

    def origin_of(self, document: Document) -> Origin:
        return self._origins(*self._entries(document.shard, np.array([document.number])))[0]

    def output_row(self, document: Document) -> tuple[str, int] | None:
        """The split and the row that a document became."""
        for split, index in self._parts[document.shard]:
            members = self._members(split, index)
            row = int(members.searchsorted(document.number))
            if row < len(members) and members[row] == document.number:
                return split, int(self._firsts[split][index]) + row
        return None

    def first_documents(self, source: int, most: int) -> list[Document]:
        """Some of the first that a source gave to the output."""
        for split, parts in self.trace.splits.items():
            for index, part in enumerate(parts):
                if self._source(part.shard) == source and part.drops.kept:
                    return [Document(part.shard, number) for number in self._members(split, index)[:most].tolist()]
        return []

    def kept_counts(self) -> list[Counter[str]]:
        """For each source, its rows in each split."""
        counts: list[Counter[str]] = [Counter() for _ in self.trace.sources]
        for split, parts in self.trace.splits.items():
            for part in parts:
                counts[self._source(part.shard)][split] += part.drops.kept
        return counts

    def dropped_counts(self) -> list[Counter[str]]:
        """For each source, its dropped rows by reason."""
        counts: list[Counter[str]] = [Counter() for _ in self.trace.sources]
        for log in self.trace.logs:
            counts[log.source].update(log.drops.counts)
        for position, shard in self.trace.shards.items():
            own = counts[self._source(position)]
            if shard.mask:
                found = np.bincount(np.fromfile(shard.mask, np.uint8), minlength=256)
                own.update({reason: int(found[code]) for code, reason in self.trace.reasons.items() if found[code]})
            for split, index in self._parts[position]:
                own.update(self.trace.splits[split][index].drops.counts)
        return counts

    def dropped(self, reason: str | None, sources: Collection[int], skip: int = 0) -> Iterator[DroppedRow]:
        """The rows of `sources` that were dropped for `reason`, or for any, after the first `skip` of them."""
        for group in self._groups(reason, sources):
            texts = unpack_texts(group.texts) if skip < len(group.positions) else {}
            for start in range(skip, len(group.positions), _ROWS_AT_ONCE):
                some = slice(start, start + _ROWS_AT_ONCE)
                origins = self._origins(group.log, group.entries[some])
                numbers = (column[some].tolist() for column in (group.positions, group.entries, group.verdicts))
                for origin, position, entry, verdict in zip(origins, *numbers, strict=True):
                    why = group.reasons[verdict]
                    blank = DroppedText("" if why == "empty" else None) if why in BLANK_REASONS else None
                    original = _original(group.originals, position)
                    yield DroppedRow(origin, why, texts.get(position, blank), group.log, entry, original)
            skip = max(0, skip - len(group.positions))

    def _groups(self, reason: str | None, sources: Collection[int]) -> Iterator[_Group]:
        def codes(reasons: dict[int, str]) -> list[int]:
            return [code for code, name in reasons.items() if reason in (None, name)]

        shards_of: dict[int, list[int]] = {}
        for position, shard in self.trace.shards.items():
            shards_of.setdefault(shard.log, []).append(position)
        for index, log in enumerate(self.trace.logs):
            if log.source not in sources:
                continue
            if wanted := codes(log.drops.reasons):
                entries, verdicts = _matching(self.origins(index).verdicts, wanted)
                yield _Group(index, entries, entries, verdicts, log.drops.reasons, log.drops.texts)
            for position in shards_of.get(index, ()):
                shard = self.trace.shards[position]
                if shard.mask and (wanted := codes(self.trace.reasons)):
                    documents, verdicts = _matching(np.fromfile(shard.mask, np.uint8), wanted)
                    if len(documents):
                        entries = self._entries(position, documents)[1]
                        originals = np.load(shard.originals) if shard.originals else None
                        yield _Group(index, documents, entries, verdicts, self.trace.reasons, shard.texts, originals)
                for part in (self.trace.splits[split][number] for split, number in self._parts[position]):
                    if wanted := codes(part.drops.reasons):
                        numbers, verdicts = _matching(part.drops.read_verdicts(), wanted)
                        entries = self._entries(position, self._offered(part)[numbers])[1]
                        yield _Group(index, numbers, entries, verdicts, part.drops.reasons, part.drops.texts)

    def _source(self, shard: int) -> int:
        return self.trace.logs[self.trace.shards[shard].log].source

    def _entries(self, position: int, documents: np.ndarray) -> tuple[int, np.ndarray]:
        shard = self.trace.shards[position]
        return shard.log, self.origins(shard.log).entries(shard.first_document + documents)

    def _origins(self, log: int, entries: np.ndarray) -> list[Origin]:
        source = self.trace.sources[self.trace.logs[log].source].name
        return [Origin(source, *place) for place in self.origins(log).places(entries)]

    def _offered(self, part: SplitPart) -> np.ndarray:
        """The shard's documents that belong to the part's split."""
        shard = self.trace.shards[part.shard]
        if part.roles is None or shard.mask is None:
            return np.arange(shard.documents)
        return _matching(np.fromfile(shard.mask, np.uint8), list(part.roles))[0]

    def _read_members(self, split: str, index: int) -> np.ndarray:
        part = self.trace.splits[split][index]
        offered = self._offered(part)
        return offered[part.drops.read_verdicts() == KEPT] if part.drops.counts else offered


def _matching(verdicts: np.ndarray, codes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    positions = np.flatnonzero(among(verdicts, codes))
    return positions, verdicts[positions]


def _original(originals: np.ndarray | None, document: int) -> Document | None:
    if originals is None:
        return None
    index = bisect_left(originals[:, 0], document)
    is_copy = index < len(originals) and originals[index, 0] == document
    return Document(*originals[index, 1:].tolist()) if is_copy else None
