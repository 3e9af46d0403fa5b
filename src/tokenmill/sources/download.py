"""From sources to files on a local disk. Clients are imported only when a source needs them."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from tokenmill.formats.file_types import known_format
from tokenmill.gc_pause import no_collections
from tokenmill.job import Source
from tokenmill.sources.folders import LocalFile, local_files
from tokenmill.sources.python_objects import spool
from tokenmill.sources.remote import RemoteFile
from tokenmill.sources.secrets import expand_references, guard_client_logs, is_url, unhide, without_secrets
from tokenmill.sources.transfer import fetch_files
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.records import Record, TaskTiming
from tokenmill.workspace.run import Run

_LOOKUPS_AT_ONCE = 8


@dataclass(frozen=True)
class FetchedFiles:
    files: list[SourceFile]  # in the order of the sources
    hub_commits: dict[str, str]  # the commit that was read of each Hub data set
    iterables: dict[str, TaskTiming]  # what reading each Python object cost


def download(run: Run, sources: Sequence[Source], hub_token: str | None = None) -> FetchedFiles:
    """Every name is looked up before anything is fetched or iterated, so that a mistake shows at once."""
    found = _find(run, sources, hub_token)
    remote = [(sources[at], file) for at, files in found.items() for file in files if isinstance(file, RemoteFile)]
    records = iter(fetch_files(run, remote) if remote else ())
    files, iterables = [], {}
    for position, source in enumerate(sources):
        if position not in found:
            name = source_label(source, position)
            record, iterables[name] = spool(run, source, source.path, name)
            files.append(_stored(record, name, position, source.split))
        with no_collections():
            files += [_source_file(file, records, position, source.split) for file in found.get(position, ())]
    return FetchedFiles(files, dict(file.hub_commit for _, file in remote if file.hub_commit), iterables)


def source_label(source: Source, position: int) -> str:
    """The source as the user wrote it, without its secrets."""
    if isinstance(source.path, str):
        return without_secrets(source.path)
    return f"source {position + 1} ({type(source.path).__name__})"


def _source_file(file: LocalFile | RemoteFile, fetched: Iterator[Record], position: int, split: str) -> SourceFile:
    if isinstance(file, RemoteFile):
        return _stored(next(fetched), file.name, position, split)
    return SourceFile(Path(file.path).absolute(), file.path, file.size, position, stamp=file.stamp, split=split)


def _stored(record: Record, name: str, position: int, split: str) -> SourceFile:
    [(file_name, file)] = record.files.items()
    return SourceFile(record.path(file_name), name, file.size, position, file.hash, split=split)


def _find(run: Run, sources: Sequence[Source], token: str | None) -> dict[int, Sequence[LocalFile | RemoteFile]]:
    found: dict[int, Sequence[LocalFile | RemoteFile]] = {}
    web: dict[int, tuple[str, str]] = {}
    for position, source in enumerate(sources):
        if not isinstance(given := source.path, str):
            continue
        place = given if os.path.lexists(given) else expand_references(given := unhide(given))
        if os.path.lexists(place) or not (is_url(place) or _may_be_hub_id(place)):
            found[position] = local_files(run, source, place)
        elif place.startswith("file://"):
            found[position] = local_files(run, source, unquote(place.removeprefix("file://")))
        elif (files := _listed_remote(run, source, place, without_secrets(given), token)) is not None:
            found[position] = files
        else:
            web[position] = (place, without_secrets(given))
    found.update((position, [file]) for position, file in zip(web, _probed(list(web.values())), strict=True))
    return dict(sorted(found.items()))


def _may_be_hub_id(source: str) -> bool:
    """`data/corpus` is a mistyped path, and goes to no server, if there is a folder `data`."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) and not known_format(source)
    return bool(has_the_form) and not os.path.isdir(source.partition("/")[0])


def _listed_remote(run: Run, job: Source, place: str, name: str, token: str | None) -> list[RemoteFile] | None:
    """None for a plain web address."""
    guard_client_logs()
    if is_url(place) and not place.lower().startswith(("http://", "https://", "hf://")):
        from tokenmill.sources.buckets import bucket_files

        return bucket_files(run, job, place, name)
    from tokenmill.sources.hub import HubSource, hub_files, hub_source

    source = hub_source(place) if is_url(place) else HubSource(place, may_be_path=True)
    return hub_files(run, job, replace(source, token=token)) if source else None


def _probed(addresses: list[tuple[str, str]]) -> list[RemoteFile]:
    if not addresses:
        return []
    from tokenmill.sources.http import http_file

    pool = ThreadPoolExecutor(_LOOKUPS_AT_ONCE)
    try:
        return list(pool.map(lambda address: http_file(*address), addresses))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
