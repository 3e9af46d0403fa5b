"""The steps that bring remote files into the workspace."""

import queue
import shutil
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypedDict

from tokenmill.core.places.remote import (
    TRANSFER_ATTEMPTS,
    Changed,
    RemoteFile,
    Transient,
    Unsteady,
    read_range,
    retried,
)
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Cancelled, Step, StepContext
from tokenmill.corpus.sources.remote_columns import ColumnRanges, write_excerpt
from tokenmill.errors import TokenmillError
from tokenmill.units import format_bytes

TRANSFER_VERSION = 1
_LONGEST_NAME_BYTES = 200
_POLL_SECONDS = 0.05


class TransferFacts(TypedDict, total=False):
    """Empty if the step left no file."""

    remote_bytes: int | None
    fetched_bytes: int
    resumed_bytes: int


def fetch_files(run: Run, wanted: Sequence[tuple[RemoteFile, ColumnRanges | None]]) -> list[Record]:
    """One record for each file, which holds its local copy: of the excerpt, or else of all of it."""
    records: list[Record] = [*run.execute([fetch_step(run, file, excerpt) for file, excerpt in wanted])]
    if unsteady := [position for position, record in enumerate(records) if not record.files]:
        from tokenmill.corpus.sources.http import without_version

        for position in unsteady:
            shutil.rmtree(records[position].folder, ignore_errors=True)
        again = fetch_files(run, [(without_version(wanted[position][0]), None) for position in unsteady])
        for position, record in zip(unsteady, again, strict=True):
            records[position] = record
    return [
        record if file.version else _by_content(run, record) for (file, _), record in zip(wanted, records, strict=True)
    ]


def fetch_step(run: Run, file: RemoteFile, excerpt: ColumnRanges | None) -> Step[TransferFacts]:
    key = make_key(TRANSFER_VERSION, file.version or uuid.uuid4().hex, file.file_name, excerpt and excerpt.columns)
    if file.download and not excerpt:
        return Step(file.name, key, partial(_download, file), file.size or 0)
    # It outlives a failed or killed run. The bytes in it mean nothing without their spans.
    unfinished = run.workspace.root / "partial" / f"download-{make_key(key, excerpt.spans) if excerpt else key}.resume"
    size = excerpt.size if excerpt else file.size or 0
    return Step(file.name, key, partial(_fetch, file, excerpt, unfinished, size), size)


def adopt(run: Run, path: Path, content_hash: str, label: str) -> Record:
    """Move a file of the workspace to the place that its content gives it, unless a copy is there already."""
    key = make_key(TRANSFER_VERSION, "content", content_hash, path.name)
    return run.execute([Step(label, key, partial(_move_in, path))])[0]


def _move_in(path: Path, context: StepContext) -> dict[str, object]:
    shutil.move(path, context.folder / path.name)
    return {}


def _by_content(run: Run, record: Record) -> Record:
    """A file without a version is fetched on every run. Copies of it must not pile up."""
    [(name, file)] = record.files.items()
    kept = adopt(run, record.path(name), file.hash, f"{record.label} (by content)")
    shutil.rmtree(record.folder, ignore_errors=True)
    return kept


def _download(file: RemoteFile, context: StepContext) -> TransferFacts:
    """The store's own client does the work. It cannot be interrupted, so it gets a thread that can be left behind."""
    _check_room(file, context.folder, file.size or 0)
    scratch, arrived = context.folder / "scratch", queue.SimpleQueue[int]()
    result: Future[Path] = Future()

    def on_bytes(size: int) -> None:
        if result.cancelled():
            raise Cancelled
        arrived.put(size)

    def work() -> None:
        assert file.download
        try:
            attempt = partial(file.download, scratch, on_bytes)
            result.set_result(retried(file.name, attempt, partial(on_bytes, 0), attempts=TRANSFER_ATTEMPTS))
        except BaseException as error:
            with suppress(InvalidStateError):  # cancelled, so nobody waits for it
                result.set_exception(error)
        finally:
            arrived.put(0)

    threading.Thread(target=work, name="download", daemon=True).start()
    try:
        with context.reading():
            while not (result.done() and arrived.empty()):
                try:
                    context.advance(size=arrived.get(timeout=_POLL_SECONDS))
                except queue.Empty:
                    context.advance()
    finally:
        result.cancel()
    if (size := result.result().stat().st_size) != file.size:
        raise TokenmillError(f"{file.name} arrived with {size:,} bytes in place of {file.size:,}. Run again.")
    result.result().replace(context.folder / safe_name(file.file_name))
    shutil.rmtree(scratch)
    return {"remote_bytes": size, "fetched_bytes": context.timing.bytes, "resumed_bytes": 0}


def _fetch(
    file: RemoteFile, excerpt: ColumnRanges | None, unfinished: Path, size: int, context: StepContext
) -> TransferFacts:
    """Leaves no file if the server's versions turn out to be unsteady."""
    target = context.folder / safe_name(file.file_name)
    if file.version is None:
        unfinished = target
    resumed = unfinished.stat().st_size if unfinished.exists() else 0
    context.advance(size=resumed)
    _check_room(file, context.folder, size - resumed)
    try:
        with open(unfinished, "ab") as output:
            spans = excerpt.spans if excerpt else [(0, file.size if file.version else None)]
            retried(file.name, partial(_append, file, spans, output, context), context.advance)
        file.reader.confirm_version()
    except Changed as change:
        unfinished.unlink()
        if isinstance(change, Unsteady):
            return {}
        raise
    fetched = unfinished.stat().st_size - resumed
    if excerpt:
        try:
            write_excerpt(excerpt, unfinished, target, file.name, context)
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


def safe_name(name: str) -> str:
    """The server chose the name. The prefix keeps it apart from the workspace's own record.json."""
    plain = "".join(character if character.isalnum() or character in "._-" else "_" for character in name)
    return "file-" + plain.encode()[-_LONGEST_NAME_BYTES:].decode(errors="ignore")
