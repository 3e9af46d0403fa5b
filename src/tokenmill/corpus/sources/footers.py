"""Deciding from their footers which remote Parquet files are fetched whole, and which only in some columns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.places.remote import RangesIgnored, RemoteFile, Unsteady, read_range
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.formats.columns import needed_columns
from tokenmill.corpus.sources.remote_columns import ColumnRanges, plan_excerpt, read_footer
from tokenmill.corpus.sources.transfer import TRANSFER_VERSION, fetch_step
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

_FOOTER_NAME = "footer.parquet"
_PARTITION = re.compile(r"([^/=]+)=[^/]*(?=/)")  # a folder like lang=en stands for a column


def plan_excerpts(run: Run, sources: Sequence[tuple[Source, list[RemoteFile]]]) -> list[ColumnRanges | None]:
    """For each file its excerpt, or None for all of it. A wrong column is refused here, before any data is fetched."""
    footers = _footers(run, [file for _, files in sources for file in _first_asked(files)])
    plans: list[ColumnRanges | None] = []
    for source, files in sources:
        parquet, first = list(filter(_has_footer, files)), _first_asked(files)
        columns = _likely_columns(source, first, footers) if len(first) < len(parquet) else None
        if columns is None or _is_worth_ranges(first[0], columns, footers):
            footers |= _footers(run, [file for file in parquet if file.version not in footers and file is not first[0]])
            columns = (_columns if len(parquet) == len(files) else _likely_columns)(source, parquet, footers)
        plans += [_excerpt(run, file, columns, footers.get(file.version)) if columns else None for file in files]
    return plans


def _has_footer(file: RemoteFile) -> bool:
    return bool(file.file_name.lower().endswith((".parquet", ".pq")) and file.ranges and file.version and file.size)


def _first_asked(files: list[RemoteFile]) -> list[RemoteFile]:
    """The Hub counts requests, so there the largest file says whether the footers of the others are worth theirs."""
    files = [file for file in files if _has_footer(file)]
    return [max(files, key=lambda file: file.size or 0)] if files and files[0].download else files


def _footers(run: Run, files: list[RemoteFile]) -> dict[str | None, Path]:
    """By the files' versions."""
    unique = {file.version: file for file in files}
    steps = [
        Step(f"{file.name} (schema)", make_key(TRANSFER_VERSION, version), partial(_fetch_footer, file))
        for version, file in unique.items()
    ]
    records = zip(unique, run.execute(steps), strict=True)
    return {version: record.path(_FOOTER_NAME) for version, record in records if record.files}


def _fetch_footer(file: RemoteFile, context: StepContext) -> dict[str, object]:
    """Leaves no file if there is no footer to be had. Selection then says what the file really is."""

    def last(count: int) -> bytes:
        assert file.size is not None
        return b"".join(context.read(read_range(file, max(file.size - count, 0), file.size, context.advance)))

    with suppress(Unsteady, RangesIgnored):
        if footer := read_footer(last, file.size or 0):
            file.reader.confirm_version()
            (context.folder / _FOOTER_NAME).write_bytes(footer)
    return {}


def _columns(source: Source, files: list[RemoteFile], footers: dict[str | None, Path]) -> list[str] | None:
    """The columns that the source needs, of all that its files have. None if the footers cannot tell."""
    if not files or any(file.version not in footers for file in files):
        return None
    schemas = [pq.read_schema(footers[file.version]) for file in files]
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:  # the first type of each column then stands for the others
        schema = pa.schema({field.name: field for each in reversed(schemas) for field in each}.values())
    name = files[0].name if len(files) == 1 else str(source.name)
    try:
        return needed_columns(schema, source, name)
    except TokenmillError:
        partitions = {unquote(key) for file in files for key in _PARTITION.findall(file.name)} - set(schema.names)
        if not partitions:
            raise
        return needed_columns(pa.schema([*schema, *((key, pa.null()) for key in sorted(partitions))]), source, name)


def _likely_columns(source: Source, files: list[RemoteFile], footers: dict[str | None, Path]) -> list[str] | None:
    """The same, from some of the source's files. The others may have a column that these lack, or change a guess."""
    with suppress(TokenmillError):
        columns = _columns(source, files, footers)
        if columns and (source.column or source.query or source.example_columns or "text" in columns):
            return columns
    return None


def _is_worth_ranges(file: RemoteFile, columns: list[str], footers: dict[str | None, Path]) -> bool:
    assert file.size and file.ranges
    return plan_excerpt(footers[file.version], columns, file.size, file.ranges) is not None


def _excerpt(run: Run, file: RemoteFile, columns: list[str], footer: Path | None) -> ColumnRanges | None:
    """A copy that the workspace has already is cheapest of all."""
    if not _has_footer(file):
        return None
    names = pq.read_schema(footer).names if footer else columns
    folded = {name.strip().casefold() for name in columns}  # as selection finds "Text" in one file for "text"
    stored = ColumnRanges(
        footer or Path(), [name for name in dict.fromkeys(names) if name.strip().casefold() in folded], []
    )
    for candidate in (stored, None):
        if run.has(fetch_step(run, file, candidate)):
            return candidate
    if not (footer and file.size and file.ranges):
        return None
    return plan_excerpt(footer, stored.columns, file.size, file.ranges)
