"""The select stage: from source files to shards of documents."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.cleaning.masks import apply_masks
from tokenmill.errors import TokenmillError
from tokenmill.formats import schemas
from tokenmill.formats.conditions import named_columns
from tokenmill.formats.decoding import check_encoding
from tokenmill.formats.inputs import Observer
from tokenmill.formats.strings import text_bytes
from tokenmill.job import SelectSettings
from tokenmill.selection.accounting import open_account, settle_rows
from tokenmill.selection.file_ranges import READERS, decoded, needs_survey, open_piece
from tokenmill.selection.notices import report_findings
from tokenmill.selection.planning import SELECT_VERSION, ShardPlan, file_groups, plan_group
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shard_building import build_shards, survey
from tokenmill.selection.shards import Corpus, RowGroups, Shard, SourceFile
from tokenmill.selection.writing import ShardWriter
from tokenmill.sources.fingerprints import Hasher
from tokenmill.units import TB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

Plan = Sequence[Shard | ShardPlan]  # of one file, or of one group of small files


def select_documents(run: Run, job: SelectSettings, files: Sequence[SourceFile]) -> Corpus:
    settings = _checked(job)
    with run.stage("select") as stage:
        stage.facts["files"] = files[0].name if len(files) == 1 else f"{len(files):,} files"
        planned = [item for plan in _with_types(run, settings, _plans(run, settings, files)) for item in plan]
        units = [item for item in planned if isinstance(item, ShardPlan)]
        records = run.execute(
            [Step("select", u.label, u.key, partial(build_shards, u, settings), u.size) for u in units]
        )
        report_findings(run, units, records)
        shards = _numbered(list(_shards(planned, iter(records))))
        dropped = sum((Counter(record.facts["dropped"]) for record in records), Counter())
        open_account(run, sum(shard.rows for shard in shards), dropped)
        pointed = {part.column for item in planned if isinstance(item, Shard) for part in item.parts}
        stage.facts["columns"] = sorted(pointed.union(*(record.facts["columns"] for record in records)))
        return apply_masks(run, settings, shards)


def shard_outputs(run: Run, corpus: Corpus) -> Outputs:
    """The files of `tokenmill select`. The order of their names is the order of the documents."""
    shards = [(split, shard) for split, members in corpus.splits.items() for shard in members]
    unwritten = [shard for _, shard in shards if not _is_written(shard)]
    records = []
    if unwritten:
        with run.stage("select"):
            records = run.execute([_copy_step(shard) for shard in unwritten])
            settle_rows(run, unwritten, [record.facts["tally"] for record in records])
    copies = iter(records)
    paths: dict[str, list[Any]] = {split: [] for split in corpus.splits}
    for split, shard in shards:
        copy = None if _is_written(shard) else next(copies)
        paths[split] += map(copy.path, sorted(copy.files)) if copy else [shard.parts[0].path]
    return {
        f"{'' if split == 'train' else f'{split}/'}part-{position:0{max(5, len(str(len(files))))}}.parquet": path
        for split, files in paths.items()
        for position, path in enumerate(files)
    }


def _checked(job: SelectSettings) -> SelectSettings:
    """The job's settings for selection alone, as they travel to the tasks."""
    if job.encoding:
        check_encoding(job.encoding)
    if job.where:
        named_columns(job.where)
    if job.min_length and job.max_length and job.min_length > job.max_length:
        raise TokenmillError(f"--min-length {job.min_length} is above --max-length {job.max_length}. Swap them.")
    return SelectSettings(**job.model_dump(include=set(SelectSettings.model_fields)))


def _plans(run: Run, settings: SelectSettings, files: Sequence[SourceFile]) -> list[Plan]:
    planners = ThreadPoolExecutor(run.budget.workers, thread_name_prefix="planner")
    hashers = ThreadPoolExecutor(run.budget.workers, thread_name_prefix="hasher")
    try:
        plan = partial(plan_group, Hasher(run.workspace, hashers), settings, len(files) == 1)
        return list(planners.map(plan, file_groups(files, settings.shard_size)))
    finally:
        hashers.shutdown(cancel_futures=True)
        planners.shutdown(cancel_futures=True)


def _with_types(run: Run, settings: SelectSettings, plans: list[Plan]) -> list[Plan]:
    """Give all ranges of a CSV or JSON file the types that the whole file needs, so that no cut changes a value."""
    surveyed = {}
    for position, plan in enumerate(plans):
        units = [item for item in plan if isinstance(item, ShardPlan)]
        if units and (layout := units[0].pieces[0].layout) and layout.choice.typed:
            input = decoded(open_piece(units[0].pieces[0], settings, Observer()))
            if needs_survey(input, layout):
                surveyed[position] = (input, layout, units)
    steps = [
        Step(
            "select", f"types of {unit.label}", make_key("types", unit.key), partial(survey, unit, settings), unit.size
        )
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
            yield Shard(key, label, item.pieces[0].file.source, file["bytes"], (part,), file["rows"], kept=kept)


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
    return Step("select", f"write {shard.label}", key, partial(_copy, shard), shard.text_bytes)


def _copy(shard: Shard, context: StepContext) -> dict[str, Any]:
    reader = ShardReader(shard, keep=True)
    with closing(ShardWriter(context, TB)) as writer:
        for batch in context.read(reader):
            writer.write(batch.set_column(0, "text", batch.column(0).cast(pa.string())))
            context.advance(size=text_bytes(batch.column(0)))
    return {"tally": reader.tally}
