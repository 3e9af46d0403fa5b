"""From source files to shards of documents."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import TokenmillError
from tokenmill.formats import schemas
from tokenmill.formats.conditions import named_columns
from tokenmill.formats.decoding import check_encoding
from tokenmill.formats.inputs import Observer
from tokenmill.formats.strings import text_bytes
from tokenmill.job import SelectSettings, Source
from tokenmill.selection.accounting import RowCount, reading_counts
from tokenmill.selection.file_ranges import READERS, decoded, needs_survey, open_piece
from tokenmill.selection.notices import report_findings
from tokenmill.selection.planning import SELECT_VERSION, ShardPlan, file_groups, plan_group
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shard_building import build_shards, survey
from tokenmill.selection.shards import Corpus, RowGroups, Shard
from tokenmill.selection.writing import ShardWriter
from tokenmill.sources.fingerprints import Hasher
from tokenmill.units import TB
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

Plan = Sequence[Shard | ShardPlan]  # of one file, or of one group of small files


@dataclass(frozen=True)
class SelectedShards:
    shards: list[Shard]  # in the order of the files
    rows: list[RowCount]
    findings: dict[str, Any]  # for the report


def select_documents(run: Run, sources: Sequence[Source], files: Sequence[SourceFile]) -> SelectedShards:
    settings = [source.selection for source in sources]
    planned = [item for plan in _with_types(run, settings, _plans(run, settings, files)) for item in plan]
    units = [item for item in planned if isinstance(item, ShardPlan)]
    records = run.execute([_plan_step(unit, unit.label, unit.key, build_shards, settings) for unit in units])
    findings = report_findings(run, units, records)
    shards = _numbered(list(_shards(planned, iter(records))))
    rows = [RowCount(shard.source, shard.rows) for shard in shards]
    for unit, record in zip(units, records, strict=True):
        dropped = record.facts["dropped"]
        rows.append(RowCount(unit.pieces[0].file.source, sum(dropped.values()), dropped))
    pointed = {part.column for item in planned if isinstance(item, Shard) for part in item.parts}
    findings["columns"] = sorted(pointed.union(*(record.facts["columns"] for record in records)))
    return SelectedShards(shards, rows, findings)


def _plan_step(unit: ShardPlan, label: str, key: str, work: Callable[..., Any], settings: list[SelectSettings]) -> Step:
    files = tuple(piece.file for piece in unit.pieces)
    return Step(label, key, partial(work, unit, settings[files[0].source]), unit.size, inputs=files)


def shard_outputs(run: Run, corpus: Corpus) -> tuple[Outputs, list[RowCount]]:
    """The files of `tokenmill select`. The order of their names is the order of the documents."""
    shards = [(split, shard) for split, members in corpus.splits.items() for shard in members]
    unwritten = [shard for _, shard in shards if not _is_written(shard)]
    records = run.execute([_copy_step(shard) for shard in unwritten])
    copies = iter(records)
    paths: dict[str, list[Any]] = {split: [] for split in corpus.splits}
    for split, shard in shards:
        copy = None if _is_written(shard) else next(copies)
        paths[split] += map(copy.path, sorted(copy.files)) if copy else [shard.parts[0].path]
    return {
        f"{'' if split == 'train' else f'{split}/'}part-{position:0{max(5, len(str(len(files))))}}.parquet": path
        for split, files in paths.items()
        for position, path in enumerate(files)
    }, reading_counts(unwritten, records)


def check_selection(job: SelectSettings) -> None:
    """Refuse settings that cannot work, before any file is read."""
    if job.encoding:
        check_encoding(job.encoding)
    if job.where:
        named_columns(job.where)
    if job.min_length and job.max_length and job.min_length > job.max_length:
        raise TokenmillError(f"--min-length {job.min_length} is above --max-length {job.max_length}. Swap them.")


def _plans(run: Run, settings: list[SelectSettings], files: Sequence[SourceFile]) -> list[Plan]:
    planners = ThreadPoolExecutor(run.budget.workers, thread_name_prefix="planner")
    hashers = ThreadPoolExecutor(run.budget.workers, thread_name_prefix="hasher")
    try:
        hasher = Hasher(run.workspace, hashers)
        groups = [
            group
            for (source, _), members in groupby(files, lambda file: (file.source, file.split))
            for group in file_groups(list(members), settings[source].shard_size)
        ]
        return list(planners.map(lambda g: plan_group(hasher, settings[g[0].source], len(files) == 1, g), groups))
    finally:
        hashers.shutdown(cancel_futures=True)
        planners.shutdown(cancel_futures=True)


def _with_types(run: Run, settings: list[SelectSettings], plans: list[Plan]) -> list[Plan]:
    """Give all ranges of a CSV or JSON file the types that the whole file needs, so that no cut changes a value."""
    surveyed = {}
    for position, plan in enumerate(plans):
        units = [item for item in plan if isinstance(item, ShardPlan)]
        if units and (layout := units[0].pieces[0].layout) and layout.choice.typed:
            input = decoded(open_piece(units[0].pieces[0], settings[units[0].pieces[0].file.source], Observer()))
            if needs_survey(input, layout):
                surveyed[position] = (input, layout, units)
    steps = [
        _plan_step(unit, f"types of {unit.label}", make_key("types", unit.key), survey, settings)
        for _, _, units in surveyed.values()
        for unit in units
    ]
    records = iter(run.execute(steps) if steps else ())
    for position, (input, layout, units) in surveyed.items():
        schema = schemas.widest(schemas.from_json(next(records).facts["schema"]) for _ in units)
        typed = READERS[input.kind].with_types(input, layout, schema)
        plans[position] = [replace(unit, pieces=(replace(unit.pieces[0], layout=typed),)) for unit in units]
    return plans


def _shards(planned: Sequence[Shard | ShardPlan], records: Iterator[Record]) -> Iterator[Shard]:
    for item in planned:
        if isinstance(item, Shard):
            yield item
            continue
        record = next(records)
        files = record.facts["files"]
        for position, file in enumerate(files):
            kept = schemas.from_json(file["kept"])
            part = RowGroups(record.path(file["name"]), item.label, kept=tuple(kept.names))
            label = item.label if len(files) == 1 else f"{item.label} #{position + 1}"
            key = make_key(SELECT_VERSION, record.files[file["name"]].hash)
            first = item.pieces[0].file
            shard = Shard(key, label, first.source, file["bytes"], (part,), file["rows"], kept=kept)
            yield replace(shard, split=first.split, made_by=(record.key,))


def _numbered(shards: list[Shard]) -> list[Shard]:
    """Number the shards, and give all the same types for the kept columns."""
    kept = schemas.widest(shard.kept for shard in shards)
    return [
        replace(shard, position=position)
        if shard.kept == kept
        else replace(shard, position=position, kept=kept, key=make_key(shard.key, schemas.to_json(kept)))
        for position, shard in enumerate(shards)
    ]


def _is_written(shard: Shard) -> bool:
    """Whether one of our files holds exactly this shard."""
    if shard.mask or shard.parts[0].modified_ns is not None:
        return False
    return not shard.kept.names or pq.read_schema(shard.parts[0].path).remove(0) == shard.kept


def _copy_step(shard: Shard) -> Step:
    key = make_key("copy", SELECT_VERSION, shard.key)
    return shard.step(key, partial(_copy, shard), "write")


def _copy(shard: Shard, context: StepContext) -> dict[str, Any]:
    reader = ShardReader(shard, keep=True)
    with closing(ShardWriter(context, TB)) as writer:
        for batch in context.read(reader):
            writer.write(batch.set_column(0, "text", batch.column(0).cast(pa.string())))
            context.advance(size=text_bytes(batch.column(0)))
    return {"tally": reader.tally}
