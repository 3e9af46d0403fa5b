"""Dividing the files into units of work. Boundaries follow from the files and the shard size alone."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import pyarrow as pa
import xxhash

from tokenmill.formats import parquet
from tokenmill.formats.archives import zip_members
from tokenmill.formats.columns import choose_typed
from tokenmill.formats.file_types import format_of
from tokenmill.formats.inputs import Input, Observer, explain_damage
from tokenmill.formats.schemas import plain
from tokenmill.formats.small_files import SMALL_FILE_BYTES
from tokenmill.formats.strings import BATCH_BYTES
from tokenmill.job import SelectSettings
from tokenmill.selection.file_ranges import READERS, FileRange, decoded, open_piece
from tokenmill.selection.shards import RowGroups, Shard
from tokenmill.selection.writing import MOST_SHARD_ROWS
from tokenmill.sources.fingerprints import Hasher
from tokenmill.units import KB, MB
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.keys import make_key

SELECT_VERSION = 1
_LEAST_SHARD_BYTES = 8 * MB
_SHARDS_PER_FILE = 8
_FEW_FILES = 32  # the first files of a source, which have shards of their own however small they are
_FILE_COST_BYTES = 16 * KB  # opening a file takes as long as reading this much
_COMPRESSION_RATIO = 4
# The settings that decide which documents a piece gives.
_DECIDING = {"column", "keep", "where", "format", "encoding", "document", "min_length", "max_length", "on_error"}


@dataclass(frozen=True)
class ShardPlan:
    """The pieces that one task turns into shards."""

    key: str
    label: str
    pieces: tuple[FileRange, ...]
    size: int  # about what reading gives, in bytes
    shard_size: int
    unsplittable: bool = False


def file_groups(files: Sequence[SourceFile], shard_size: int) -> Iterator[list[SourceFile]]:
    """Large files alone, small ones together. A hash of the name ends a group, so a new file changes only its own."""
    for _, members in groupby(files, lambda file: file.source):
        source = list(members)
        yield from ([file] for file in source[:_FEW_FILES])
        group: list[SourceFile] = []
        filled = 0
        for file in source[_FEW_FILES:]:
            cost = file.size + _FILE_COST_BYTES
            is_large = file.size > shard_size // 32
            if group and (is_large or filled + cost > shard_size):
                yield group
                group, filled = [], 0
            group.append(file)
            filled += cost
            if is_large or _draw(file.name) < 4 * cost / shard_size:
                yield group
                group, filled = [], 0
        if group:
            yield group


def plan_group(
    hasher: Hasher, settings: SelectSettings, is_only_file: bool, files: list[SourceFile]
) -> Sequence[Shard | ShardPlan]:
    """Shards that point at the files, if those need no change; otherwise units."""
    formats = [format_of(file.path.name, settings.format) for file in files]
    key = make_key(
        SELECT_VERSION,
        settings.model_dump(include=_DECIDING),
        [(format.kind, format.compression) for format in formats],
        _content_hash(hasher, settings, files),
    )
    label = files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1:,} more"
    is_parquet = all(format.kind == "parquet" and not format.compression for format in formats)
    if is_parquet and (shards := _pointing_shards(settings, files, key, label)) is not None:
        if not (is_only_file and _is_lopsided(shards)):
            return shards
        return _file_units(settings, files[0], key, sum(shard.text_bytes for shard in shards))
    size = sum(
        file.size * (_COMPRESSION_RATIO if format.compression else 1)
        for file, format in zip(files, formats, strict=True)
    )
    if len(files) > 1 or size < 2 * _target(size, settings.shard_size) and size <= settings.shard_size:
        pieces = tuple(map(FileRange, files))
        return [ShardPlan(make_key(key, settings.shard_size), label, pieces, size, settings.shard_size)]
    return _file_units(settings, files[0], key, size)


def _draw(name: str) -> float:
    """A number in [0, 1) from the file's name and its folder's, so that it does not matter where a corpus lies."""
    return xxhash.xxh3_64_intdigest(os.fsencode("/".join(name.split("/")[-2:]))) / 2**64


def _content_hash(hasher: Hasher, settings: SelectSettings, files: list[SourceFile]) -> str:
    file = files[0]
    if len(files) > 1 or file.hash or file.size < SMALL_FILE_BYTES:
        return hasher.small_files(files)
    spans = [(0, file.size)]
    input = open_piece(FileRange(file), settings, Observer())
    if input.kind == "parquet" and input.path:
        with explain_damage(file.name), parquet.open_parquet(file.path) as opened:
            choice = choose_typed(opened.schema_arrow, settings, file.name)
            spans = parquet.stored_spans(opened, parquet.leaf_columns(opened, choice.paths), file.size)
    return hasher.large_file(file, spans)


def _is_lopsided(shards: Sequence[Shard]) -> bool:
    """Whether one row group holds most of the text, so that all workers but one would wait for it."""
    sizes = [shard.text_bytes for shard in shards]
    return max(sizes, default=0) > max(4 * _LEAST_SHARD_BYTES, sum(sizes) * 2 // 3)


def _target(size: int, shard_size: int) -> int:
    """The size of equal shards for a file with so much text."""
    count = max(1, min(_SHARDS_PER_FILE, size // _LEAST_SHARD_BYTES), -(-size // shard_size))
    if count > _SHARDS_PER_FILE:
        count += -count % 4  # so that the last round leaves no worker idle on 2 or 4 cores
    return max(1, -(-size // count))


def _balanced(sizes: Sequence[int], shard_size: int) -> list[range]:
    """Runs of neighbours, each of about the target size. An item goes where its middle lies."""
    target = _target(sum(sizes), shard_size)
    starts: list[int] = []
    filled, slot, passed = 0, -1, 0
    for position, size in enumerate(sizes):
        middle = (passed + size // 2) // target
        if not starts or (size and (middle != slot or filled + size > shard_size * 5 // 4)):
            starts.append(position)
            filled, slot = 0, middle
        filled += size
        passed += size
    return [range(start, end) for start, end in pairwise([*starts, len(sizes)])]


def _numbered(name: str, position: int, count: int) -> str:
    return name if count == 1 else f"{name} ({position + 1}/{count})"


def _pointing_shards(settings: SelectSettings, files: list[SourceFile], key: str, label: str) -> list[Shard] | None:
    if settings.where or settings.min_length or settings.max_length or settings.on_error == "skip":
        return None
    found = []
    for file in files:
        if (pointers := _pointers(settings, file)) is None:
            return None
        found += pointers
    if len(files) > 1 and found:
        rows, size = sum(shard.rows for shard in found), sum(shard.text_bytes for shard in found)
        if rows > MOST_SHARD_ROWS or size > 2 * settings.shard_size or any(s.kept != found[0].kept for s in found):
            return None
        parts = tuple(part for shard in found for part in shard.parts)
        found = [Shard("", "", files[0].source, size, parts, rows, kept=found[0].kept)]
    return [
        Shard(
            make_key(key, [part.row_groups for part in shard.parts]),
            _numbered(label, position, len(found)),
            shard.source,
            shard.text_bytes,
            shard.parts,
            shard.rows,
            kept=shard.kept,
            split=files[0].split,
            inputs=tuple(files),
        )
        for position, shard in enumerate(found)
    ]


def _pointers(settings: SelectSettings, source: SourceFile) -> list[Shard] | None:
    """Nameless shards of the file's row groups, from its footer alone."""
    open_piece(FileRange(source), settings, Observer())
    with explain_damage(source.name), parquet.open_parquet(source.path) as file:
        schema = file.schema_arrow
        if not file.metadata.num_rows:
            return []
        choice = choose_typed(schema, settings, source.name)
        column = choice.plain_text
        if column is None or schema.field(column).type not in (pa.string(), pa.large_string()):
            return None
        if any(len(path) > 1 for _, path in choice.kept):
            return None
        sizes = parquet.group_sizes(file, parquet.leaf_columns(file, choice.texts))
        rows = [file.metadata.row_group(index).num_rows for index in range(len(sizes))]
        modified = source.path.stat().st_mtime_ns
    if max(sizes) > 2 * settings.shard_size or max(rows) > MOST_SHARD_ROWS:
        return None
    stored = tuple(str(path[0]) for _, path in choice.kept)
    kept = pa.schema({name: plain(schema.field(path[0]).type) for name, path in choice.kept})
    least_row_bytes = settings.shard_size // MOST_SHARD_ROWS
    shards = []
    for run in _balanced([max(s, r * least_row_bytes) for s, r in zip(sizes, rows, strict=True)], settings.shard_size):
        part = RowGroups(source.path.absolute(), source.name, tuple(run), column, stored, modified)
        size, count = sum(sizes[index] for index in run), sum(rows[index] for index in run)
        shards.append(Shard("", "", source.source, size, (part,), count, kept=kept))
    return shards


def _file_units(settings: SelectSettings, file: SourceFile, key: str, size: int) -> list[ShardPlan]:
    input = decoded(open_piece(FileRange(file), settings, Observer()))
    ranges = _ranges(input, file) if input.path else []
    size = sum(size for _, size in ranges) or size
    # For what cannot be cut before it is read. A shard ends before the batch that would overfill it.
    shard_size = min(settings.shard_size, max(_LEAST_SHARD_BYTES, size // _SHARDS_PER_FILE) + BATCH_BYTES // 2)
    if len(ranges) < 2:
        return [
            ShardPlan(make_key(key, shard_size), file.name, (FileRange(file),), size, shard_size, unsplittable=True)
        ]
    return [
        ShardPlan(
            make_key(key, piece.start, piece.end, settings.shard_size),
            _numbered(file.name, position, len(ranges)),
            (piece,),
            size,
            shard_size if size > 2 * shard_size else settings.shard_size,
        )
        for position, (piece, size) in enumerate(ranges)
    ]


def _ranges(input: Input, file: SourceFile) -> list[tuple[FileRange, int]]:
    """The pieces into which the file can be cut, with their sizes."""
    shard_size = input.settings.shard_size
    layout = READERS[input.kind].layout_of(input) if input.kind in READERS else None
    if input.kind == "zip":
        sizes = [member.file_size + _FILE_COST_BYTES for member in zip_members(input)]
    elif layout and input.kind == "parquet":
        with explain_damage(file.name), parquet.open_parquet(file.path) as opened:
            sizes = parquet.group_sizes(opened, parquet.leaf_columns(opened, layout.choice.paths))
    elif layout and input.kind != "arrow":
        cuts = [0]
        target = _target(file.size, shard_size)
        for offset in range(target, file.size, target):
            if offset > cuts[-1]:
                cut = READERS[input.kind].next_row(input, layout, cuts[-1], offset)
                if cut is None or cut >= file.size:
                    break
                cuts.append(cut)
        return [(FileRange(file, start, end, layout), end - start) for start, end in pairwise([*cuts, file.size])]
    else:
        return []
    runs = _balanced(sizes, shard_size)
    return [(FileRange(file, run.start, run.stop, layout), sum(sizes[run.start : run.stop])) for run in runs]
