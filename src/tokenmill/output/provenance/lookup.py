"""Answering from a trace: where a kept row came from, and which rows were dropped."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.corpus.selection.drops import KEPT, Drops
from tokenmill.corpus.selection.origins import Origins, Subset
from tokenmill.errors import TokenmillError
from tokenmill.output.provenance.local import LocalTrace, read_local_trace
from tokenmill.output.provenance.trace import FOLDER, SplitPart, Trace, parse_trace, read_index
from tokenmill.wording import counted

_ROWS_AT_ONCE = 4096
_OPEN_SHARDS = 1024  # each takes two bits or so for a row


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
    drops: int  # the place in the trace of the verdicts that dropped it
    position: int  # among the rows that those judged
    selected: int  # the place in the trace of the step that read it
    entry: int  # among the rows that this step read
    value: float | str | None = None  # that the reason measured
    original: Document | None = None  # of a copy


class Lookup:
    def __init__(self, trace: Trace, local: LocalTrace | None = None) -> None:
        """With `local`, files have the names that they were given."""
        self.trace, self.local = trace, local
        self.origins = lru_cache(_OPEN_SHARDS)(self._read_origins)
        self.members = lru_cache(_OPEN_SHARDS)(self._read_members)
        self._firsts = {split: np.cumsum([0, *(part.rows for part in parts)]) for split, parts in trace.splits.items()}
        self._later: dict[int, list[int]] = {shard: [] for shard in trace.shards}
        for position, drops in enumerate(trace.drops):
            if drops.counts and not drops.log and drops.shard is not None:
                self._later[drops.shard].append(position)

    def rows_in(self, split: str) -> int:
        return int(self._firsts[split][-1]) if split in self._firsts else 0

    def ranges(self, split: str, sources: Collection[int]) -> list[range]:
        """The rows of a split that these sources gave."""
        firsts = self._firsts[split].tolist()
        parts = enumerate(self.trace.splits[split])
        return [range(firsts[index], firsts[index + 1]) for index, part in parts if self._source(part.shard) in sources]

    def origins_of_rows(self, split: str, rows: np.ndarray) -> list[Origin]:
        """`rows` are rows of the output, in any order."""
        firsts, order = self._firsts[split], np.argsort(rows)
        rising = np.asarray(rows, np.int64)[order]
        bounds = rising.searchsorted(firsts)
        found = []
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            part, numbers = self.trace.splits[split][index], rising[bounds[index] : bounds[index + 1]] - firsts[index]
            found += self._origins(*self._entries(part.shard, self._documents(part, numbers)))
        return [found[position] for position in np.argsort(order).tolist()]

    def origin_of(self, document: Document) -> Origin:
        return self._origins(*self._entries(document.shard, np.array([document.number])))[0]

    def output_row(self, document: Document) -> tuple[str, int] | None:
        """The split and the row that a document became."""
        for split, parts in self.trace.splits.items():
            for index, part in enumerate(parts):
                if part.shard == document.shard:
                    members = self.members(part)
                    row = document.number if members is None else members.number_of(document.number)
                    if row is not None:
                        return split, int(self._firsts[split][index]) + row
        return None

    def first_documents(self, source: int, most: int) -> list[Document]:
        """Some of the first that a source gave to the output."""
        for parts in self.trace.splits.values():
            for part in parts:
                if self._source(part.shard) == source and part.rows:
                    numbers = self._documents(part, np.arange(min(most, part.rows)))
                    return [Document(part.shard, number) for number in numbers.tolist()]
        return []

    def kept_counts(self) -> list[Counter[str]]:
        """For each source, its rows in each split."""
        counts: list[Counter[str]] = [Counter() for _ in self.trace.sources]
        for split, parts in self.trace.splits.items():
            for part in parts:
                counts[self._source(part.shard)][split] += part.rows
        return counts

    def dropped(self, reason: str | None, sources: Collection[int], skip: int = 0) -> Iterator[DroppedRow]:
        """The rows of `sources` that were dropped for `reason`, or for any, after the first `skip` of them.

        They come in the order of the files and their rows.
        """
        all_drops = self.trace.drops
        judges = {at: [at] for at, drops in enumerate(all_drops) if drops.log and drops.source in sources}
        for position, shard in self.trace.shards.items():
            judges.get(shard.selected, []).extend(self._later[position])
        for selected, positions in judges.items():
            counts = {at: all_drops[at].counts for at in positions}
            sizes = {at: own.get(reason, 0) if reason else sum(own.values()) for at, own in counts.items()}
            if skip < sum(sizes.values()):
                yield from self._dropped(selected, [at for at, size in sizes.items() if size], reason, skip)
            skip = max(0, skip - sum(sizes.values()))

    def _dropped(self, selected: int, judges: list[int], reason: str | None, skip: int) -> Iterator[DroppedRow]:
        """Of the rows that one step of selection read."""
        found = [self._dropped_by(at, reason) for at in judges]
        columns = [np.concatenate(column) for column in zip(*found, strict=True)]
        order = self.origins(selected).order(columns[0])
        for start in range(skip, len(order), _ROWS_AT_ONCE):
            some = [column[order[start : start + _ROWS_AT_ONCE]] for column in columns]
            rows = zip(self._origins(selected, some[0]), *(column.tolist() for column in some), strict=True)
            for origin, entry, at, position, verdict, value, original in rows:
                drops = self.trace.drops[at]
                why = list(drops.counts)[verdict - 1]
                copied = Document(*original) if original[0] >= 0 else None
                yield DroppedRow(origin, why, at, position, selected, entry, _value(drops, why, value), copied)

    def _dropped_by(self, at: int, reason: str | None) -> tuple[np.ndarray, ...]:
        """The columns of `_dropped`."""
        drops = self.trace.drops[at]
        verdicts = drops.read_verdicts()
        positions = np.flatnonzero(verdicts != KEPT)
        wanted = verdicts[positions] == list(drops.counts).index(reason) + 1 if reason else slice(None)
        positions = positions[wanted]
        entries = positions if drops.log or drops.shard is None else self._entries(drops.shard, positions)[1]
        measured = drops.read_values()[wanted], drops.read_originals()[wanted]
        return entries, np.full(len(entries), at, np.int32), positions, verdicts[positions], *measured

    def _source(self, shard: int) -> int:
        return self.trace.drops[self.trace.shards[shard].selected].source

    def _documents(self, part: SplitPart, numbers: np.ndarray) -> np.ndarray:
        members = self.members(part)
        return numbers if members is None else members[numbers]

    def _entries(self, position: int, documents: np.ndarray) -> tuple[int, np.ndarray]:
        shard = self.trace.shards[position]
        return shard.selected, self.origins(shard.selected).entries(shard.first_document + documents)

    def _origins(self, selected: int, entries: np.ndarray) -> list[Origin]:
        source = self.trace.sources[self.trace.drops[selected].source]
        return [Origin(source, *place) for place in self.origins(selected).places(entries)]

    def _read_origins(self, selected: int) -> Origins:
        drops = self.trace.drops[selected]
        if drops.log and self.local and selected in self.local.names:
            drops = replace(drops, log=replace(drops.log, files=self.local.names[selected]))
        return Origins(drops)

    def _read_members(self, part: SplitPart) -> Subset | None:
        """The documents that the part gives. None if those are all of its shard's."""
        flags = part.mask.read() if part.mask else None
        for position in self._later[part.shard]:
            is_kept = self.trace.drops[position].read_verdicts() == KEPT
            flags = is_kept if flags is None else flags & is_kept
        return None if flags is None else Subset(flags)


def _value(drops: Drops, reason: str, value: float) -> float | str | None:
    if not math.isfinite(value):
        return None
    if reason in drops.value_names:
        return drops.value_names[reason][int(value)]
    return int(value) if value.is_integer() else float(f"{value:.6g}")


def open_trace(out: Path, part: str) -> Lookup | None:
    """None if `out` has no trace, as when an earlier version of tokenmill wrote it."""
    with reading_trace(out, part):
        if (index := read_index(out / FOLDER / part)) is None:
            return None
        if index["format_version"] == 1:
            from tokenmill.output.provenance.first_format import converted

            return Lookup(*converted(index))
        trace = parse_trace(index)
        return Lookup(trace, read_local_trace(trace.local_key))


@contextmanager
def reading_trace(out: Path, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, EOFError, pa.ArrowException):
        raise TokenmillError(
            f"{out / FOLDER / part} is incomplete or damaged. Run the job again to write it: finished work is cached."
        ) from None


def check_size(lookup: Lookup, out: Path, split: str, rows: int) -> None:
    if lookup.rows_in(split) != rows:
        raise TokenmillError(
            f'The split "{split}" of {out} has {counted(rows, "row")}, but its run wrote '
            f"{lookup.rows_in(split):,}, so their origins are unknown. Run the job again to restore it."
        )


class SplitOrigins:
    """Where the rows of one split of OUT/dataset came from. `rows` is how many it has."""

    def __init__(self, dataset_dir: Path, split: str, rows: int) -> None:
        folder = dataset_dir.resolve()
        self._out, self._split = folder.parent, split
        # A dataset that was moved on its own may lie beside another run's trace.
        lookup = open_trace(self._out, "dataset") if folder.name == "dataset" else None
        if not lookup:
            raise TokenmillError(
                f"There is no {FOLDER} folder beside {dataset_dir}, so the origins of its rows are unknown. "
                "Keep the whole --out folder together, or run the job again."
            )
        check_size(lookup, self._out, split, rows)
        self._lookup = lookup

    def of(self, rows: np.ndarray) -> list[Origin]:
        with reading_trace(self._out, "dataset"):
            return self._lookup.origins_of_rows(self._split, rows)
