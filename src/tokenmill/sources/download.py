"""The download stage: from sources to files on a local disk. Clients are imported only when a source needs them."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tokenmill.errors import TokenmillError
from tokenmill.formats.file_types import known_format
from tokenmill.gc_pause import no_collections
from tokenmill.job import Job
from tokenmill.selection.shards import SourceFile
from tokenmill.sources.folders import LocalFile, local_files
from tokenmill.sources.python_objects import spool
from tokenmill.sources.remote import RemoteFile
from tokenmill.sources.secrets import expand_references, guard_client_logs, is_url, unhide, without_secrets
from tokenmill.sources.transfer import fetch_files
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run

_LOOKUPS_AT_ONCE = 8


def download(run: Run, job: Job, sources: list[Any], hub_token: str | None = None) -> list[SourceFile]:
    """Every name is looked up before anything is fetched or iterated, so that a mistake shows at once."""
    if not sources:
        raise TokenmillError("There is no source. Give a file, a folder, a glob, a URL or a Hub data set id.")
    with run.stage("download") as stage:
        stage.facts["sources"] = names = [_name(source, position) for position, source in enumerate(sources)]
        found = _find(run, job, sources, hub_token)
        remote = [file for files in found.values() for file in files if isinstance(file, RemoteFile)]
        records = iter(fetch_files(run, job, remote) if remote else ())
        result = []
        for position, source in enumerate(sources):
            if position not in found:
                result.append(_stored(spool(run, job, source, names[position]), names[position], position))
            with no_collections():
                result += [_source_file(file, records, position) for file in found.get(position, ())]
        return result


def _source_file(file: LocalFile | RemoteFile, fetched: Iterator[Record], position: int) -> SourceFile:
    if isinstance(file, RemoteFile):
        return _stored(next(fetched), file.name, position)
    return SourceFile(Path(file.path).absolute(), file.path, file.size, position, stamp=file.stamp)


def _name(source: Any, position: int) -> str:
    if isinstance(source, str | os.PathLike):
        return without_secrets(os.fsdecode(source))
    return f"source {position + 1} ({type(source).__name__})"


def _stored(record: Record, name: str, position: int) -> SourceFile:
    [(file_name, file)] = record.files.items()
    return SourceFile(record.path(file_name), name, file.size, position, file.hash)


def _find(run: Run, job: Job, sources: list[Any], token: str | None) -> dict[int, Sequence[LocalFile | RemoteFile]]:
    found: dict[int, Sequence[LocalFile | RemoteFile]] = {}
    web: dict[int, tuple[str, str]] = {}
    for position, source in enumerate(sources):
        if not isinstance(source, str | os.PathLike):
            continue
        given = os.fsdecode(source)
        place = given if os.path.lexists(given) else expand_references(given := unhide(given))
        if os.path.lexists(place) or not (is_url(place) or _may_be_hub_id(place)):
            found[position] = local_files(run, job, place)
        elif place.startswith("file://"):
            found[position] = local_files(run, job, unquote(place.removeprefix("file://")))
        elif (files := _listed_remote(run, job, place, without_secrets(given), token)) is not None:
            found[position] = files
        else:
            web[position] = (place, without_secrets(given))
    found.update((position, [file]) for position, file in zip(web, _probed(list(web.values())), strict=True))
    return dict(sorted(found.items()))


def _may_be_hub_id(source: str) -> bool:
    """`data/corpus` is a mistyped path, and goes to no server, if there is a folder `data`."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) and not known_format(source)
    return bool(has_the_form) and not os.path.isdir(source.partition("/")[0])


def _listed_remote(run: Run, job: Job, place: str, name: str, token: str | None) -> list[RemoteFile] | None:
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
