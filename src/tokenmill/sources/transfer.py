"""The steps that bring remote files into the workspace."""

import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.errors import TokenmillError
from tokenmill.formats.columns import needed_columns
from tokenmill.job import Source
from tokenmill.sources import remote_columns
from tokenmill.sources.remote import Changed, RemoteFile, Transient, read_range, retried
from tokenmill.sources.secrets import guard_client_logs
from tokenmill.units import format_bytes
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

_VERSION = 1
_FOOTER_NAME = "footer.parquet"
_LONGEST_NAME_BYTES = 200


def fetch_files(run: Run, wanted: Sequence[tuple[Source, RemoteFile]]) -> list[Record]:
    """One record for each file, which holds its local copy."""
    files = [file for _, file in wanted]
    footers = _footers(run, files)
    steps = [_step(run, job, file, footers.get(position)) for position, (job, file) in enumerate(wanted)]
    records = run.execute(steps)
    return [record if file.version else _by_content(run, record) for file, record in zip(files, records, strict=True)]


def adopt(run: Run, path: Path, content_hash: str, label: str) -> Record:
    """Move a file of the workspace to the place that its content gives it, unless a copy is there already."""
    key = make_key(_VERSION, "content", content_hash, path.name)
    return run.execute([Step(label, key, partial(_move_in, path))])[0]


def _move_in(path: Path, context: StepContext) -> dict[str, Any]:
    shutil.move(path, context.folder / path.name)
    return {}


def _by_content(run: Run, record: Record) -> Record:
    """A file without a version is fetched on every run. Copies of it must not pile up."""
    [(name, file)] = record.files.items()
    kept = adopt(run, record.path(name), file.hash, f"{record.label} (by content)")
    shutil.rmtree(record.folder, ignore_errors=True)
    return kept


def _footers(run: Run, files: list[RemoteFile]) -> dict[int, Path]:
    """Footers come first, so that a wrong column is refused before any data is fetched."""
    steps = {
        position: Step(f"{file.name} (schema)", make_key(_VERSION, file.version), partial(_footer, file))
        for position, file in enumerate(files)
        if file.file_name.lower().endswith((".parquet", ".pq")) and file.has_ranges and file.version and file.size
    }
    records = run.execute(list(steps.values())) if steps else []
    return {
        position: record.path(_FOOTER_NAME) for position, record in zip(steps, records, strict=True) if record.files
    }


def _footer(file: RemoteFile, context: StepContext) -> dict[str, Any]:
    """Leaves no file if there is no footer. Selection then says what the file really is."""

    def last(count: int) -> bytes:
        assert file.size is not None
        return b"".join(context.read(read_range(file, max(file.size - count, 0), file.size, context.advance)))

    guard_client_logs()
    if footer := remote_columns.read_footer(last, file.size or 0):
        file.reader.confirm_version()
        (context.folder / _FOOTER_NAME).write_bytes(footer)
    return {}


def _step(run: Run, job: Source, file: RemoteFile, footer: Path | None) -> Step:
    excerpt = None
    if footer:
        excerpt = remote_columns.plan_excerpt(
            footer, needed_columns(remote_columns.read_schema(footer), job, file.name)
        )
    key = make_key(_VERSION, file.version or uuid.uuid4().hex, file.file_name, excerpt and excerpt.columns)
    size = sum(end - start for start, end in excerpt.spans) if excerpt else file.size or 0
    unfinished = run.workspace.root / "partial" / f"download-{key}.resume"  # outlives a failed or killed run
    return Step(file.name, key, partial(_fetch, file, excerpt, unfinished, size), size)


def _fetch(
    file: RemoteFile, excerpt: remote_columns.Excerpt | None, unfinished: Path, size: int, context: StepContext
) -> dict[str, Any]:
    guard_client_logs()
    target = context.folder / _safe_name(file.file_name)
    if file.version is None:
        unfinished = target
    resumed = unfinished.stat().st_size if unfinished.exists() else 0
    context.advance(size=resumed)
    _check_room(file, context.folder, size - resumed)
    try:
        with open(unfinished, "ab") as output:
            spans = excerpt.spans if excerpt else [(0, file.size)]
            retried(file.name, partial(_append, file, spans, output, context), context.advance)
        file.reader.confirm_version()
    except Changed:
        unfinished.unlink()
        raise
    fetched = unfinished.stat().st_size - resumed
    if excerpt:
        try:
            remote_columns.write_excerpt(excerpt, unfinished, target, file.name, context)
        except TokenmillError:
            unfinished.unlink()
            raise
        unfinished.unlink()
    else:
        unfinished.replace(target)
    return {"remote_bytes": file.size, "fetched_bytes": fetched, "resumed_bytes": resumed}


def _append(file: RemoteFile, spans: Sequence[tuple[int, int | None]], output: BinaryIO, context: StepContext) -> None:
    """`output` holds the spans end to end, so its length says where to go on."""
    done = output.tell()
    try:
        for start, end in spans:
            skipped = done if end is None else min(done, end - start)
            done -= skipped
            for block in context.read(read_range(file, start + skipped, end, context.advance)):
                with context.writing():
                    output.write(block)
                context.advance(size=len(block))
    except Transient:  # a file without a version starts over
        output.seek(0)
        output.truncate()
        raise


def _check_room(file: RemoteFile, folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise TokenmillError(
            f"{file.name} needs {format_bytes(size)}, but the workspace's disk has {format_bytes(free)} free. "
            "Free some space, or choose another --workspace."
        )


def _safe_name(name: str) -> str:
    """The server chose the name. The prefix keeps it apart from the workspace's own record.json."""
    plain = "".join(character if character.isalnum() or character in "._-" else "_" for character in name)
    return "file-" + plain.encode()[-_LONGEST_NAME_BYTES:].decode(errors="ignore")
