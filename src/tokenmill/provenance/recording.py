"""Putting together the trace of a run from what its steps stored, and the report's counts and examples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.formats.schemas import spell
from tokenmill.job import Source
from tokenmill.provenance.lookup import Document, DroppedRow, Lookup
from tokenmill.provenance.trace import LocalFile, ShardTrace, SourceTrace, SplitPart, Trace
from tokenmill.selection.accounting import RowCount
from tokenmill.selection.drops import EXAMPLES_PER_REASON, DroppedText, Drops, among, pack_texts
from tokenmill.selection.origins import Origins, RowLog
from tokenmill.selection.reading import ShardReader, texts_at
from tokenmill.selection.select import SelectedShards
from tokenmill.selection.shards import Corpus, Shard, Verdicts
from tokenmill.selection.source_schema import SourceSchema
from tokenmill.settings import SelectSettings
from tokenmill.units import MB
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.records import Record

# The masks are made without reading any text. So that a new threshold stays cheap, only this much text is read to
# store what they dropped. `show` reads the rest from the sources.
_MOST_READ_BYTES = 32 * MB
_MOST_STORED_BYTES = 8 * MB
_EXAMPLE_BYTES = 10_000
_HUGE_DOCUMENT_BYTES = 4 * MB  # a shard of such documents is not read at all, which could break the memory budget
_MOST_SOURCES = 50
_EXCERPT_CHARACTERS = 300
# Rereading never runs a user's function, and these others do not change which text a row gives.
_NOT_FOR_REREADING = {"transform", "deduplicate", "validation", "sample", "seed", "shard_size"}


class Recorder:
    def __init__(
        self,
        sources: Sequence[Source],
        files: Sequence[SourceFile],
        selected: SelectedShards,
        corpus: Corpus,
        counts: Sequence[RowCount],
        tokenized: Mapping[str, Sequence[tuple[Shard, Record]]],
    ) -> None:
        """`tokenized` has each split's shards with the records of their tokens, or is empty if the run made none."""
        self._shards = {shard.position: shard for shard in selected.shards}
        verdicts = {found.shard.position: found for found in corpus.verdicts}
        all_logs, traced = _shard_traces(selected.shards, selected.logs, verdicts, counts)
        records = {(split, shard.position): record for split, pairs in tokenized.items() for shard, record in pairs}
        splits = {
            split: [
                _split_part(shard, traced[shard.position], records.get((split, shard.position))) for shard in members
            ]
            for split, members in corpus.splits.items()
        }
        reasons = dict(corpus.verdicts[0].reasons) if corpus.verdicts else {}
        described = [_source_trace(source, selected.schemas.get(position)) for position, source in enumerate(sources)]
        self.trace = Trace(described, all_logs, traced, splits, reasons)
        _note_local_files(self.trace, files)
        self._store_masked_texts()

    def facts(self, clusters: Sequence[Mapping[str, int]], with_texts: bool = True) -> dict[str, Any]:
        """For the report. `clusters` name documents that have many copies."""
        lookup = Lookup(self.trace)

        def excerpt(text: str | None) -> str | None:
            if text is None or not with_texts:
                return None
            return text if len(text) <= _EXCERPT_CHARACTERS else text[: _EXCERPT_CHARACTERS - 1] + "…"

        def dropped(row: DroppedRow) -> dict[str, Any]:
            stored = row.stored or DroppedText(None)
            found = {"file": row.origin.file, "row": row.origin.row, "text": excerpt(stored.text)}
            found |= {"detail": stored.detail} if stored.detail and with_texts else {}
            return found | ({"duplicate_of": lookup.origin_of(row.original)._asdict()} if row.original else {})

        def documents(wanted: Sequence[Document]) -> list[dict[str, Any]]:
            texts: dict[Document, str] = {}
            for shard in {document.shard for document in wanted}:
                numbers = np.unique([document.number for document in wanted if document.shard == shard])
                texts |= {Document(shard, number): text for number, text in self._texts(shard, numbers)[0].items()}
            return [
                lookup.origin_of(document)._asdict() | {"text": excerpt(texts.get(document))} for document in wanted
            ]

        sources = []
        counts = zip(self.trace.sources, lookup.kept_counts(), lookup.dropped_counts(), strict=True)
        for position, (source, kept, lost) in enumerate(islice(counts, _MOST_SOURCES)):
            reasons = [
                {
                    "reason": reason,
                    "rows": rows,
                    "examples": [*map(dropped, islice(lookup.dropped(reason, {position}), EXAMPLES_PER_REASON))],
                }
                for reason, rows in lost.most_common()
            ]
            examples = documents(lookup.first_documents(position, EXAMPLES_PER_REASON))
            sources.append({"name": source.name, "kept": dict(kept), "examples": examples, "dropped": reasons})
        originals = documents([Document(cluster["shard"], cluster["document"]) for cluster in clusters])
        return {
            "sources": sources,
            "source_count": len(self.trace.sources),
            "clusters": [row | {"copies": cluster["copies"]} for row, cluster in zip(originals, clusters, strict=True)],
        }

    def _store_masked_texts(self) -> None:
        """The first texts that the masks dropped, and in any case a few for each source and reason."""
        trace = self.trace
        to_read, to_store = _MOST_READ_BYTES, _MOST_STORED_BYTES
        examples: dict[int, np.ndarray] = {}  # how many each source has, by the mask's byte
        for position, shard in trace.shards.items():
            if not shard.mask:
                continue
            mask = np.fromfile(shard.mask, np.uint8)
            dropped = np.flatnonzero(among(mask, trace.reasons))
            had = examples.setdefault(self._shards[position].source, np.zeros(256, np.int64))
            needed = [np.zeros(0, np.int64)]
            for code in np.unique(mask[dropped]) if self._shards[position].source < _MOST_SOURCES else ():
                needed.append(dropped[mask[dropped] == code][: EXAMPLES_PER_REASON - had[code]])
                had[code] += len(needed[-1])
            texts: dict[int, str] = {}
            room = to_store
            if len(dropped) and to_read > 0 and to_store > 0:
                texts, read = self._texts(position, dropped, to_read, to_store)
                to_read, to_store = to_read - read, to_store - sum(len(text) + 100 for text in texts.values())
            stored = {
                number: DroppedText(text) if len(text.encode()) <= room else DroppedText.example(text)
                for number, text in texts.items()
            }
            lacking = np.setdiff1d(np.concatenate(needed), list(texts))
            stored |= {number: DroppedText.example(text) for number, text in self._texts(position, lacking)[0].items()}
            trace.shards[position] = replace(shard, texts=pack_texts(stored))

    def _texts(
        self, position: int, documents: np.ndarray, most_read: float = np.inf, most_taken: float = np.inf
    ) -> tuple[dict[int, str], int]:
        """The texts of a shard's documents by number, as far as the limits allow, and the bytes that were read.

        A text that is longer than all that may be taken is cut, somewhat after that length.
        """
        shard = self._shards[position]
        if not len(documents) or shard.text_bytes > shard.rows * _HUGE_DOCUMENT_BYTES:
            return {}, 0
        rows = documents if shard.log else Origins(self.trace.logs[self.trace.shards[position].log]).entries(documents)
        texts: list[str] = []
        most_bytes = int(min(most_taken, _MOST_STORED_BYTES)) + _EXAMPLE_BYTES  # a huge text is never copied whole
        read = taken = 0
        for found, size in texts_at(shard, rows):
            for text in found:
                texts.append(str(text.as_buffer()[:most_bytes].to_pybytes(), errors="ignore"))
                if (taken := taken + len(texts[-1]) + 100) >= most_taken:
                    break
            if (read := read + size) >= most_read or taken >= most_taken:
                break
        return dict(zip(documents.tolist(), texts, strict=False)), read


def _shard_traces(
    shards: Sequence[Shard], logs: Sequence[RowLog], verdicts: Mapping[int, Verdicts], counts: Sequence[RowCount]
) -> tuple[list[RowLog], dict[int, ShardTrace]]:
    """Selection's logs, with one more for each shard that is read in place."""
    blanks = {count.shard: count.blanks for count in counts if count.blanks}
    with_blanks = {count.shard for count in counts if any(count.dropped.values())}
    own = {
        shard.position: shard.log or shard.row_log(blanks.get(shard.position) or _blanks(shard, with_blanks))
        for shard in shards
    }
    all_logs = sorted({id(log): log for log in (*logs, *own.values())}.values(), key=lambda log: log.source)
    positions = {id(log): position for position, log in enumerate(all_logs)}
    traces = {}
    for shard in shards:
        log, found = own[shard.position], verdicts.get(shard.position)
        trace = ShardTrace(positions[id(log)], shard.first_document, shard.rows if shard.log else log.drops.kept)
        traces[shard.position] = replace(trace, mask=found.mask, originals=found.originals) if found else trace
    return all_logs, traces


def _blanks(shard: Shard, with_blanks: set[int | None]) -> Drops:
    """A step that an earlier version cached has counted the null and empty texts, but not noted where they are."""
    if shard.position not in with_blanks:
        return Drops(shard.rows)
    reader = ShardReader(shard)
    for _ in reader:
        pass
    return reader.blanks.finish()


def _split_part(shard: Shard, trace: ShardTrace, record: Record | None) -> SplitPart:
    roles = shard.mask.roles if shard.mask else None
    if record and "drops" in record.facts:
        return SplitPart(shard.position, roles, Drops.load(record.folder, record.facts["drops"]))
    return SplitPart(shard.position, roles, Drops(shard.rows if roles else trace.documents))


def _source_trace(source: Source, schema: SourceSchema | None) -> SourceTrace:
    fields = {name: field for name, field in SelectSettings.model_fields.items() if name not in _NOT_FOR_REREADING}
    settings = {name: value for name, field in fields.items() if (value := getattr(source, name)) != field.default}
    if schema and schema.choice.guessed:  # one file alone could lead to another guess
        settings["column"] = [spell(path) for path in schema.choice.texts]
    return SourceTrace(str(source.name), settings, has_transform=bool(source.transform))


def _note_local_files(trace: Trace, files: Sequence[SourceFile]) -> None:
    """Where the files lie that have dropped texts which the trace may not hold."""
    logs = {position for position, log in enumerate(trace.logs) if log.drops.lacks_texts}
    logs |= {shard.log for shard in trace.shards.values() if shard.mask}
    parts = (part for parts in trace.splits.values() for part in parts)
    logs |= {trace.shards[part.shard].log for part in parts if part.drops.lacks_texts}
    needed = {(trace.logs[position].source, name) for position in logs for name in trace.logs[position].files}
    for file in files if needed else ():
        if (file.source, file.name) in needed:
            modified = file.stamp.modified_ns if file.stamp else None
            trace.sources[file.source].files[file.name] = LocalFile(str(file.path.absolute()), file.size, modified)
