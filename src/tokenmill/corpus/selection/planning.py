"""Turning groups of files into work: shards that point at Parquet files, or plans for steps that write shards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.formats import parquet, schemas
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES
from tokenmill.corpus.formats.column_choice import ColumnChoice, FileLayout
from tokenmill.corpus.formats.column_names import FILE, own_names, partitions_of
from tokenmill.corpus.formats.inputs import explain_damage
from tokenmill.corpus.formats.schemas import loadable_type, names_in, plain
from tokenmill.corpus.selection.file_ranges import (
    LEAST_SHARD_BYTES,
    FileGroup,
    FileRange,
    balanced,
    numbered_label,
    path_in_source,
    shards_per_file,
)
from tokenmill.corpus.selection.shard_writer import MOST_SHARD_ROWS
from tokenmill.corpus.selection.shards import RowGroups, Shard
from tokenmill.corpus.selection.source_schema import SourceSchema
from tokenmill.corpus.selection.user_functions import UserFunction
from tokenmill.settings import SelectSettings

if TYPE_CHECKING:
    from tokenmill.corpus.selection.transforms import Placement

SELECT_VERSION = 1  # of the shards' keys. Raising it makes every later stage start again.
READ_VERSION = 4  # of the steps that read files and write shards
_BYTES_PER_TEXT = 10  # about, in web pages


@dataclass(frozen=True)
class ShardPlan:
    """The file ranges that one step turns into shards."""

    key: str
    label: str
    ranges: tuple[FileRange, ...]
    size: int  # about what reading gives, in bytes
    shard_size: int
    schema: SourceSchema
    partitions: tuple[str, ...] = ()  # the columns that come from the files' paths
    transform: UserFunction | None = None
    placement: "Placement | None" = None  # of the transform, if it may move to processes
    unsplittable: bool = False
    memory: int = 0  # of one worker; it decides no result, so it is in no key
    workers: int = 1  # of the run, likewise. So many processes extract pages.

    @property
    def layout(self) -> FileLayout:
        return self.schema.layout

    @property
    def choice(self) -> ColumnChoice:
        return self.schema.choice


def plan_group(
    group: FileGroup, schema: SourceSchema, partitions: tuple[str, ...], is_only_file: bool
) -> Sequence[Shard | ShardPlan]:
    """Shards that point at the files, if those need no change; otherwise plans."""
    settings, layout, transform = group.settings, schema.layout, group.settings.transform
    content = group.hash_of(layout.choice.paths)
    key = make_key(SELECT_VERSION, settings.reading_key, group.format_key, content)
    size = group.size
    shards = _pointing_shards(group, layout, key) if group.is_parquet else None
    if shards is not None:
        if not (is_only_file and _is_lopsided(shards)):
            return shards
        size = sum(shard.text_bytes for shard in shards)
    folders = [[partitions_of(file.name).get(name) for file in group.files] for name in partitions]
    # An archive's name is in its members' paths only if it lies in a folder.
    paths = [(path_in_source(file), bool(file.relative)) for file in group.files if FILE in partitions]
    columns = [_layout_key(layout), _choice_key(schema.choice), schema.label_names]
    key = make_key(key, READ_VERSION, columns, partitions, folders, paths)
    whole = tuple(map(FileRange, group.files))
    plan = ShardPlan(key, group.label, whole, size, settings.shard_size, schema, partitions, transform)
    if shards is None and not group.is_large:
        return [replace(plan, key=make_key(key, settings.shard_size))]
    return _cut_plans(plan, group.cut(layout.choice.paths), shards_per_file(settings))


def _choice_key(choice: ColumnChoice) -> list[object]:
    """Whether a text lies in lists is left out: reading does not depend on it, and a new file may change it."""
    return [[names_in(path) for path in choice.texts], choice.kept, choice.tested, choice.examples, choice.guessed]


def _layout_key(layout: FileLayout) -> list[object]:
    reading = [layout.spellings, sorted(layout.row_keys), layout.extractor]
    return [_choice_key(layout.choice), schemas.to_json(layout.schema), *reading]


def _is_lopsided(shards: Sequence[Shard]) -> bool:
    """Whether one row group holds most of the text, so that all workers but one would wait for it."""
    sizes = [shard.text_bytes for shard in shards]
    return max(sizes, default=0) > max(4 * LEAST_SHARD_BYTES, sum(sizes) * 2 // 3)


def _cut_plans(plan: ShardPlan, ranges: list[tuple[FileRange, int]], per_file: int) -> list[ShardPlan]:
    size = sum(size for _, size in ranges) or plan.size
    # For what cannot be cut before it is read. A shard ends before the batch that would overfill it.
    text_size = size // _BYTES_PER_TEXT if plan.layout.extractor else size
    shard_size = min(plan.shard_size, max(LEAST_SHARD_BYTES, text_size // per_file) + BATCH_BYTES // 2)
    if len(ranges) < 2:
        whole = replace(plan, key=make_key(plan.key, shard_size), size=size, shard_size=shard_size)
        return [replace(whole, unsplittable=not plan.layout.extractor)]
    return [
        replace(
            plan,
            key=make_key(plan.key, part.start, part.end, plan.shard_size),
            label=numbered_label(plan.label, position, len(ranges)),
            ranges=(part,),
            size=size,
            shard_size=shard_size if size > 2 * shard_size else plan.shard_size,
        )
        for position, (part, size) in enumerate(ranges)
    ]


def _pointing_shards(group: FileGroup, layout: FileLayout, key: str) -> list[Shard] | None:
    settings, files, choice = group.settings, group.files, layout.choice
    if settings.changed(lambda marks: marks.decides == "drops"):
        return None
    if choice.plain_text is None or choice.examples or any(len(path) > 1 for _, path in choice.kept):
        return None
    found = []
    for file in files:
        if (pointers := _pointers(settings, layout, file)) is None:
            return None
        found += pointers
    if len(files) > 1 and found:
        rows, size = sum(shard.rows for shard in found), sum(shard.text_bytes for shard in found)
        if rows > MOST_SHARD_ROWS or size > 2 * settings.shard_size or any(s.kept != found[0].kept for s in found):
            return None
        parts = tuple(part for shard in found for part in shard.parts)
        found = [Shard("", "", files[0].source, size, parts, rows, kept=found[0].kept)]
    return [
        replace(
            shard,
            key=make_key(key, [part.row_groups for part in shard.parts]),
            label=numbered_label(group.label, position, len(found)),
            split=files[0].split,
            inputs=tuple(files),
        )
        for position, shard in enumerate(found)
    ]


def _pointers(settings: SelectSettings, layout: FileLayout, source: SourceFile) -> list[Shard] | None:
    """Nameless shards of the file's row groups, from its footer alone."""
    choice = layout.choice
    with explain_damage(source.name), parquet.open_parquet(source.path) as file:
        schema = file.schema_arrow
        if not file.metadata.num_rows:
            return []
        own = own_names(schema.names, choice.columns, source.name)
        if len(own) < len(choice.columns):
            return None
        column = own[str(choice.plain_text)]
        if schema.field(column).type not in (pa.string(), pa.large_string()):
            return None
        types = {name: schema.field(own[name]).type for name in layout.schema.names}
        if not all(_needs_only_a_cast(types[field.name], field.type) for field in layout.schema):
            return None
        sizes = parquet.group_sizes(file, parquet.leaf_columns(file, [(column,)]))
        rows = [file.metadata.row_group(index).num_rows for index in range(len(sizes))]
    if max(sizes) > 2 * settings.shard_size or max(rows) > MOST_SHARD_ROWS:
        return None
    stored = tuple(own[str(path[0])] for _, path in choice.kept)
    kept = pa.schema({title: plain(types[str(path[0])]) for title, path in choice.kept})
    least_row_bytes = settings.shard_size // MOST_SHARD_ROWS
    listed = replace(source, path=source.path.absolute())
    shards = []
    for run in balanced([max(s, r * least_row_bytes) for s, r in zip(sizes, rows, strict=True)], settings):
        size, first, count = sum(sizes[run.start : run.stop]), sum(rows[: run.start]), sum(rows[run.start : run.stop])
        part = RowGroups(listed.path, listed.name, tuple(run), column, stored, listed, first, count)
        shards.append(Shard("", "", source.source, size, (part,), count, kept=kept))
    return shards


def _needs_only_a_cast(stored: pa.DataType, wanted: pa.DataType) -> bool:
    if loadable_type(plain(stored)) != plain(stored) or loadable_type(wanted) != wanted:
        return False
    return stored == wanted or not (pa.types.is_nested(stored) or pa.types.is_nested(wanted) or "_view" in str(stored))
