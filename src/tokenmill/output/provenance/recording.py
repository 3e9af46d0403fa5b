"""Putting together the trace of a run from what its steps stored, and the report's counts and examples."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.formats.schemas import spell
from tokenmill.corpus.selection.drops import EXAMPLES_PER_REASON, DroppedText, Drops, totals_by_source
from tokenmill.corpus.selection.selecting import SelectedShards
from tokenmill.corpus.selection.shard_reader import TextSeeker
from tokenmill.corpus.selection.shards import Corpus, Shard
from tokenmill.corpus.selection.source_schema import SourceSchema
from tokenmill.job import Source
from tokenmill.output.provenance.local import LocalSource, LocalTrace
from tokenmill.output.provenance.lookup import Document, DroppedRow, Lookup
from tokenmill.output.provenance.privacy import is_machine_path, without_paths
from tokenmill.output.provenance.rereading import Rereader
from tokenmill.output.provenance.trace import ShardTrace, SplitPart, Trace
from tokenmill.units import MB

if TYPE_CHECKING:
    from tokenmill.corpus.splits.copies import CopyCluster

_EXCERPT_CHARACTERS = 300
_EXCERPT_BYTES = 8 * _EXCERPT_CHARACTERS
_HUGE_DOCUMENT_BYTES = 4 * MB  # a shard of such documents is not read at all, which could break the memory budget
_MOST_SOURCES = 50


class RowPlace(TypedDict):
    source: str
    file: str
    row: int


class KeptExample(RowPlace):
    text: str | None
    copies: NotRequired[int]  # that were dropped, if it stands for a cluster


class DroppedExample(TypedDict):
    file: str
    row: int
    text: str | None
    detail: NotRequired[str]
    value: NotRequired[float | str]
    duplicate_of: NotRequired[RowPlace]


class DroppedRows(TypedDict):
    reason: str
    rows: int
    limit: str | None
    examples: list[DroppedExample]


class SourceAccount(TypedDict):
    name: str
    kept: dict[str, int]  # by split
    examples: list[KeptExample]
    dropped: list[DroppedRows]


class ProvenanceFacts(TypedDict):
    sources: list[SourceAccount]
    source_count: int
    clusters: list[KeptExample]
    local_key: NotRequired[str]  # of the whole report, in the workspace


class Recorder:
    """`trace` is for the output, and `local` for this machine."""

    def __init__(
        self,
        sources: Sequence[Source],
        files: Sequence[SourceFile],
        selected: SelectedShards,
        corpus: Corpus,
        all_drops: Sequence[Drops],
    ) -> None:
        self._seeker = lru_cache(maxsize=1)(TextSeeker)
        self._final = {shard.position: shard.whole for shard in corpus.shards}
        all_drops = [drops for drops in all_drops if drops.log or drops.counts or drops.limits]
        built = {id(drops): position for position, drops in enumerate(all_drops)}
        in_place = {drops.shard: position for position, drops in enumerate(all_drops) if drops.log}
        shards = {}
        for shard in selected.shards:
            at = built[id(shard.selected)] if shard.selected else in_place[shard.position]
            documents = shard.rows if shard.selected else all_drops[at].kept
            shards[shard.position] = ShardTrace(at, shard.first_document, documents)
        names = _names_within_sources(all_drops)
        shared = [_shared(drops, names[drops.source]) for drops in all_drops]
        self.trace = Trace([without_paths(str(source.name)) for source in sources], shared, shards, {})
        self._lookup = Lookup(self.trace)
        splits = {name: [self._part(shard) for shard in members] for name, members in corpus.splits.items()}
        self.trace = replace(self.trace, splits=splits)
        self._lookup = Lookup(self.trace)
        self.local = _local_trace(sources, files, selected, all_drops, self.trace)

    def facts(self, clusters: Sequence["CopyCluster"]) -> ProvenanceFacts:
        """For the report. `clusters` name documents that have many copies."""
        lookup, texts = self._lookup, Rereader(Lookup(self.trace, self.local))

        def place(document: Document) -> RowPlace:
            source, file, row = lookup.origin_of(document)
            return {"source": source, "file": file, "row": row}

        def kept(document: Document) -> KeptExample:
            is_quoted = lookup.output_row(document)  # tokenizing may have dropped the original of a cluster
            return {**place(document), "text": self._quoted(document) if is_quoted else None}

        def dropped(row: DroppedRow) -> DroppedExample:
            stored = texts.stored(row, _EXCERPT_BYTES) or DroppedText(None)
            text = stored.text and _excerpt(stored.text)
            found = DroppedExample(file=row.origin.file, row=row.origin.row, text=text)
            if stored.detail:
                found["detail"] = stored.detail
            if row.value is not None:
                found["value"] = row.value
            if row.original:
                found["duplicate_of"] = place(row.original)
            return found

        sources: list[SourceAccount] = []
        names = self.trace.sources
        counts = zip(names, lookup.kept_counts(), totals_by_source(self.trace.drops, len(names)), strict=True)
        for position, (name, splits, totals) in enumerate(islice(counts, _MOST_SOURCES)):
            reasons: list[DroppedRows] = [
                {
                    "reason": reason,
                    "rows": rows,
                    "limit": totals.limits.get(reason),
                    "examples": [*map(dropped, islice(lookup.dropped(reason, {position}), EXAMPLES_PER_REASON))],
                }
                for reason, rows in sorted(totals.dropped.items(), key=lambda item: (-item[1], item[0]))
            ]
            examples = [*map(kept, lookup.first_documents(position, EXAMPLES_PER_REASON))]
            sources.append({"name": name, "kept": dict(splits), "examples": examples, "dropped": reasons})
        largest: list[KeptExample] = [
            {**kept(Document(own["shard"], own["document"])), "copies": own["copies"]} for own in clusters
        ]
        return {"sources": sources, "source_count": len(names), "clusters": largest}

    def _part(self, shard: Shard) -> SplitPart:
        part = SplitPart(shard.position, self.trace.shards[shard.position].documents, shard.mask)
        members = self._lookup.members(part)
        return part if members is None else replace(part, rows=len(members))

    def _quoted(self, document: Document) -> str | None:
        """Of the text as the output has it, after all cleaning."""
        shard, row = self._final[document.shard], document.number
        if _is_huge(shard):
            return None
        if not shard.selected:
            row = int(self._lookup.origins(self.trace.shards[document.shard].selected).entries(np.array([row]))[0])
        return _excerpt(self._seeker(shard.parts).text(row, _EXCERPT_BYTES))


def _excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else text[: _EXCERPT_CHARACTERS - 1] + "…"


def _is_huge(shard: Shard) -> bool:
    return shard.text_bytes > shard.rows * _HUGE_DOCUMENT_BYTES


def _names_within_sources(all_drops: Sequence[Drops]) -> dict[int, dict[str, str]]:
    """For each source, its files that were named by where they lie on this machine, as paths from their folder."""
    paths: dict[int, list[str]] = {}
    for drops in all_drops:
        paths.setdefault(drops.source, []).extend(filter(is_machine_path, drops.log.files if drops.log else ()))
    cuts = {source: os.path.commonprefix(own).replace(os.sep, "/").rfind("/") + 1 for source, own in paths.items()}
    return {source: {path: path[cuts[source] :] for path in own} for source, own in paths.items()}


def _shared(drops: Drops, names: Mapping[str, str]) -> Drops:
    log = drops.log and replace(drops.log, files=tuple(names.get(name, name) for name in drops.log.files))
    limits = {reason: without_paths(limit) for reason, limit in drops.limits.items()}
    value_names = {reason: [*map(without_paths, own)] for reason, own in drops.value_names.items()}
    return replace(drops, texts=None, log=log, limits=limits, value_names=value_names)


def _local_trace(
    sources: Sequence[Source],
    files: Sequence[SourceFile],
    selected: SelectedShards,
    all_drops: Sequence[Drops],
    trace: Trace,
) -> LocalTrace:
    thinned = {drops.shard for drops in all_drops if drops.counts and not drops.log}
    with_drops = {shard.selected for position, shard in trace.shards.items() if position in thinned}
    logs = {at: drops.log for at, drops in enumerate(all_drops) if drops.log}
    needed = {
        (all_drops[at].source, name)
        for at, log in logs.items()
        if all_drops[at].counts or at in with_drops
        for name in log.files
    }
    local = [_local_source(source, selected.schemas.get(position)) for position, source in enumerate(sources)]
    for file in files:
        if (file.source, file.name) in needed:
            local[file.source].files[file.name] = replace(file, path=file.path.absolute(), members=None)
    return LocalTrace(
        local,
        {at: log.files for at, log in logs.items()},
        {at: drops.texts for at, drops in enumerate(all_drops) if drops.texts},
        {shard.position: shard.parts for shard in selected.shards if shard.position in thinned and not _is_huge(shard)},
    )


def _local_source(source: Source, schema: SourceSchema | None) -> LocalSource:
    settings = source.selection.changed(lambda marks: marks.decides == "rows")
    if schema and schema.choice.guessed:  # one file alone could lead to another guess
        settings["column"] = [spell(path) for path in schema.choice.texts]
    return LocalSource(settings, has_transform=bool(source.transform))
