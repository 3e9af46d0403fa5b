"""From source files to shards of documents."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from os.path import commonprefix
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.places.replacement import Outputs
from tokenmill.core.places.secrets import without_secrets
from tokenmill.core.workspace.budget import COMPILED, PYTHON, Budget, Pace
from tokenmill.core.workspace.cleanup import replace_earlier
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.core.workspace.threads import DaemonPool
from tokenmill.corpus.formats import schemas
from tokenmill.corpus.formats.arrow_strings import text_bytes
from tokenmill.corpus.formats.class_labels import agreed_classes, with_classes
from tokenmill.corpus.formats.encodings import check_encoding
from tokenmill.corpus.formats.file_types import PAGES, TEXTUAL, format_of
from tokenmill.corpus.formats.schemas import spell
from tokenmill.corpus.formats.web_pages import check_extra
from tokenmill.corpus.selection.documents import check_documents
from tokenmill.corpus.selection.drops import DropFacts, Drops
from tokenmill.corpus.selection.file_ranges import FileGroup, file_groups
from tokenmill.corpus.selection.planning import SELECT_VERSION, ShardPlan, plan_group
from tokenmill.corpus.selection.scanning import Scan, look_at, survey_steps
from tokenmill.corpus.selection.shard_building import BuildFacts, Findings, build_shards, logged_rows, report_findings
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shard_writer import ShardWriter
from tokenmill.corpus.selection.shards import Corpus, RowGroups, Shard, drops_of
from tokenmill.corpus.selection.source_schema import SourceColumns, SourceSchema
from tokenmill.corpus.sources.fingerprints import Hasher
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.settings import SelectSettings
from tokenmill.units import TB

_CSV = ("CSV", ("csv", "tsv"))
_READING_SETTINGS = {  # each with the files that it is for
    "encoding": ("text, CSV, JSON and HTML", (*TEXTUAL, "html")),
    "document": ("text", ("text", "binary")),
    "delimiter": _CSV,
    "column_names": _CSV,
}


@dataclass(frozen=True)
class SelectedShards:
    shards: list[Shard]  # in the order of the files
    drops: list[Drops]  # all rows of the files, in their order
    findings: Findings
    schemas: dict[int, SourceSchema]  # by source

    @property
    def text_columns(self) -> list[str]:
        return sorted({spell(path) for schema in self.schemas.values() for path in schema.choice.texts})


@dataclass(frozen=True)
class PlannedSelection:
    """All that is settled before a row is read for good."""

    items: list[Shard | ShardPlan]  # in the order of the files
    schemas: dict[int, SourceSchema]  # by source
    plans: list[ShardPlan]  # the items that need a step
    settings: list[SelectSettings]  # for each of the plans

    @cached_property
    def steps(self) -> list[Step[BuildFacts]]:
        return list(map(_build_step, self.plans, self.settings))

    def carry_out(self, run: Run) -> SelectedShards:
        for plan, step in zip(self.plans, self.steps, strict=True):
            if plan.transform and not plan.transform.is_cached:
                replace_earlier(run.workspace, "select", plan.transform.name, [step])
        return self.result(run, run.execute(self.steps))

    def result(self, run: Run, records: Sequence[Record[BuildFacts]]) -> SelectedShards:
        findings = report_findings(run, self.plans, records)
        logs = logged_rows(self.plans, records)
        shards = _numbered(list(_shards(self.items, zip(records, logs, strict=True))), self.schemas)
        built, in_place = iter(logs), (shard.in_place() for shard in shards if not shard.selected)
        drops = [next(in_place if isinstance(item, Shard) else built) for item in self.items]
        return SelectedShards(shards, drops, findings, self.schemas)


def plan_documents(run: Run, sources: Sequence[Source], files: Sequence[SourceFile]) -> PlannedSelection:
    settings = [source.selection for source in sources]
    planned, settled = plan_selection(run, settings, files)
    _check_reading_settings(settings, settled)
    plans = _with_placements(run.budget, [item for item in planned if isinstance(item, ShardPlan)])
    return PlannedSelection(planned, settled, plans, [settings[plan.ranges[0].file.source] for plan in plans])


def _with_placements(budget: Budget, plans: list[ShardPlan]) -> list[ShardPlan]:
    if not (budget.starts_processes and any(plan.transform for plan in plans)):
        return plans
    from tokenmill.corpus.selection.transforms import Placement

    placements = {plan.transform.key: Placement(budget.workers) for plan in plans if plan.transform}
    return [replace(plan, placement=placements[plan.transform.key]) if plan.transform else plan for plan in plans]


def _build_step(plan: ShardPlan, settings: SelectSettings) -> Step[BuildFacts]:
    files = tuple(part.file for part in plan.ranges)
    work = partial(build_shards, plan, settings)
    return Step(plan.label, plan.key, work, plan.size, inputs=files, pace=_pace_of(plan))


def _pace_of(plan: ShardPlan) -> Pace | None:
    """A step that calls a transform or extracts pages stays here, and hands its batches to processes by itself."""
    if plan.transform or plan.layout.extractor:
        return None
    return PYTHON if plan.choice.examples else COMPILED


def shard_outputs(run: Run, corpus: Corpus) -> tuple[Outputs, list[Drops]]:
    """The files of `tokenmill select`. The order of their names is the order of the documents."""
    shards = [(split, shard) for split, members in corpus.splits.items() for shard in members]
    unwritten = [shard for _, shard in shards if not _is_written(shard)]
    records = run.execute([_copy_step(shard) for shard in unwritten])
    copies = iter(records)
    paths: dict[str, list[Path]] = {split: [] for split in corpus.splits}
    for split, shard in shards:
        copy = None if _is_written(shard) else next(copies)
        paths[split] += (
            [copy.path(name) for name in sorted(copy.files) if name.endswith(".parquet")]
            if copy
            else [shard.parts[0].path]
        )
    return {
        f"{'' if split == 'train' else f'{split}/'}part-{position:0{max(5, len(str(len(files))))}}.parquet": path
        for split, files in paths.items()
        for position, path in enumerate(files)
    }, drops_of(unwritten, records)


def check_selection(job: Source) -> None:
    """Refuse settings that cannot work, before any file is read."""
    name = without_secrets(job.path) if isinstance(job.path, str) and not os.path.isdir(job.path) else ""
    if format_of(name, job.format).kind in PAGES:
        check_extra(name or str(job.name))
    if job.encoding:
        check_encoding(job.encoding)
    check_documents(job)
    if job.min_characters and job.max_characters and job.min_characters > job.max_characters:
        raise TokenmillError(
            f"--min-characters {job.min_characters} is above --max-characters {job.max_characters}. Swap them."
        )


def plan_selection(
    run: Run, settings: list[SelectSettings], files: Sequence[SourceFile]
) -> tuple[list[Shard | ShardPlan], dict[int, SourceSchema]]:
    """Settle each source's schema, and then divide the work."""
    planners = DaemonPool(run.budget.workers, "planner")
    hashers = DaemonPool(run.budget.workers, "hasher")
    try:
        hasher = Hasher(run, hashers)
        groups = [
            FileGroup(group, settings[source], hasher)
            for (source, _), members in groupby(files, lambda file: (file.source, file.split))
            for group in file_groups(list(members), settings[source].shard_size)
        ]
        columns = _scan_columns(run, planners, groups)
        settled = _with_common_kept_types({source: seen.settle() for source, seen in columns.items()})
        tasks = {}
        for source, seen in columns.items():
            for notice in seen.notices(settled[source]):
                run.warn(notice)
            for index, group in enumerate(seen.groups):
                layout, partitions = seen.layout_for(index, settled[source])
                schema = replace(settled[source], layout=layout)
                tasks[group] = planners.submit(plan_group, group, schema, partitions, len(files) == 1)
        planned = [item for group in groups for item in tasks[group].result()]
        return [_within(run.budget, item) if isinstance(item, ShardPlan) else item for item in planned], settled
    finally:
        hashers.shutdown(wait=False, cancel_futures=True)
        planners.shutdown(wait=False, cancel_futures=True)


def _within(budget: Budget, plan: ShardPlan) -> ShardPlan:
    return replace(plan, memory=budget.per_worker_at(_pace_of(plan) or COMPILED), workers=budget.workers)


def _scan_columns(run: Run, planners: Executor, groups: Sequence[FileGroup]) -> dict[int, SourceColumns]:
    by_source: dict[int, dict[FileGroup, Scan]] = {}
    for group, look in zip(groups, planners.map(partial(look_at, run.workspace), groups), strict=True):
        by_source.setdefault(group.files[0].source, {})[group] = look
    columns = {
        source: SourceColumns(list(looks), list(looks.values()), _name_of([*looks]))
        for source, looks in by_source.items()
    }
    while needed := [(seen, *pair) for seen in columns.values() for pair in seen.surveys_needed().items()]:
        steps = list(planners.map(lambda need: survey_steps(need[0].groups[need[1]], need[2]), needed))
        records = iter(run.execute([step for own in steps for step in own]))
        for (seen, index, _), own in zip(needed, steps, strict=True):
            seen.add_survey(index, [Scan.from_facts(next(records).facts) for _ in own])
    return columns


def _name_of(groups: Sequence[FileGroup]) -> str:
    """For messages: the only file, or the folder that holds all."""
    first, last = groups[0].files[0].name, groups[-1].files[-1].name
    return first if first == last else commonprefix([first, last]).rpartition("/")[0] or f"{first} and its source"


def _shards(planned: Sequence[Shard | ShardPlan], built: Iterator[tuple[Record[BuildFacts], Drops]]) -> Iterator[Shard]:
    for item in planned:
        if isinstance(item, Shard):
            yield item
            continue
        record, log = next(built)
        first_document = 0
        files = record.facts["files"]
        for position, file in enumerate(files):
            kept = schemas.from_json(file["kept"])
            part = RowGroups(record.path(file["name"]), item.label, kept=tuple(kept.names))
            label = item.label if len(files) == 1 else f"{item.label} #{position + 1}"
            key = make_key(SELECT_VERSION, record.files[file["name"]].hash)
            first = item.ranges[0].file
            shard = Shard(key, label, first.source, file["bytes"], (part,), file["rows"], kept=kept)
            yield replace(shard, split=first.split, made_by=(record.key,), selected=log, first_document=first_document)
            first_document += shard.rows


def _numbered(shards: list[Shard], settled: dict[int, SourceSchema]) -> list[Shard]:
    """Number the shards, and give all the same types and class names for the kept columns."""
    kept = schemas.widest(shard.kept for shard in shards)
    numbers = [field.name for field in kept if field.type == pa.int64()]
    kept = with_classes(kept, {name: classes for name in numbers if (classes := _common_classes(settled, name))})
    return [
        replace(shard if shard.kept == kept and not kept.metadata else shard.keeping(kept), position=position)
        for position, shard in enumerate(shards)
    ]


def _is_written(shard: Shard) -> bool:
    """Whether one of our files holds exactly this shard."""
    if shard.mask or shard.parts[0].listed:
        return False
    return bool(pq.read_schema(shard.parts[0].path).remove(0).equals(shard.kept, bool(shard.kept.metadata)))


def _copy_step(shard: Shard) -> Step[DropFacts]:
    key = make_key("copy", SELECT_VERSION, shard.key)
    return shard.step(key, partial(_copy, shard), "write")


def _copy(shard: Shard, context: StepContext) -> DropFacts:
    reader = ShardReader(shard, keep=True)
    with closing(ShardWriter(context, TB)) as writer:
        for batch in context.read(reader):
            documents = batch.set_column(0, "text", batch.column(0).cast(pa.string()))
            writer.write(documents.replace_schema_metadata(shard.kept.metadata))
            context.advance(size=text_bytes(batch.column(0)))
    return reader.save(context)


# What the sources of a job must agree on.


def _check_reading_settings(settings: Sequence[SelectSettings], settled: dict[int, SourceSchema]) -> None:
    """Refuse a setting that is for no file. Sources with the same value, perhaps the job's, count as one."""
    for name, (files, affected) in _READING_SETTINGS.items():
        values = {source: getattr(settings[source], name) for source in settled}
        for value in filter(None, values.values()):
            kinds = {kind for source in settled if values[source] == value for kind in settled[source].kinds}
            if kinds and kinds.isdisjoint((*affected, "")):
                raise TokenmillError(
                    f"--{name.replace('_', '-')} has no effect: it is for {files} files, and these are "
                    f"{' and '.join(sorted(kinds))} files. Leave it out, or say what they are with --format."
                )


def _with_common_kept_types(settled: dict[int, SourceSchema]) -> dict[int, SourceSchema]:
    """The dataset has one type for a kept column. If that is text, a source reads 3.10 as text, not as 3.1."""
    free = {
        source: {title for title, path in schema.choice.kept if path == (title,) and title not in schema.choice.tested}
        for source, schema in settled.items()
        if schema.choice is schema.layout.choice
    }
    common = schemas.widest(settled[source].layout.schema for source in free)
    result = dict(settled)
    for source, names in free.items():
        layout = settled[source].layout
        as_text = {name for name in names if common.field(name).type == pa.string()}
        fields = [field.with_type(pa.string()) if field.name in as_text else field for field in layout.schema]
        result[source] = replace(settled[source], layout=replace(layout, schema=pa.schema(fields)))
    return result


def _common_classes(settled: dict[int, SourceSchema], column: str) -> tuple[str, ...]:
    """The names of a kept ClassLabel. There are none if some source keeps plain numbers under its name."""
    keeping = {source: schema for source, schema in settled.items() if column in dict(schema.choice.kept)}
    found = {dict(schema.class_names).get(column, ()): f"source {source + 1}" for source, schema in keeping.items()}
    return () if () in found else agreed_classes(found, column)
