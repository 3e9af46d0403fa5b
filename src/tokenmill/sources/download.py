"""From sources to files on a local disk. Clients are imported only when a source needs them."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tokenmill.formats.file_types import known_format
from tokenmill.job import Source
from tokenmill.memory import no_collections
from tokenmill.sources.folders import LocalFile, local_files
from tokenmill.sources.footers import plan_excerpts
from tokenmill.sources.python_objects import object_splits, store_object
from tokenmill.sources.remote import RemoteFile
from tokenmill.sources.secrets import expand_references, guard_client_logs, is_url, path_of, unhide, without_secrets
from tokenmill.sources.splits import no_split
from tokenmill.sources.transfer import fetch_files
from tokenmill.workspace.inputs import SourceFile, wait_until_stamps_tell
from tokenmill.workspace.records import Record, TaskTiming
from tokenmill.workspace.run import Run

_LOOKUPS_AT_ONCE = 8


@dataclass(frozen=True)
class FetchedFiles:
    files: list[SourceFile]  # in the order of the sources, and within one by split
    sources: list[Source]  # as given, but with the settings that a data set's card asks for
    hub_commits: dict[str, str]  # the commit that was read of each Hub data set
    iterables: dict[str, TaskTiming]  # what reading each Python object cost


@dataclass
class _Found:
    """What one source stands for. Remote files and objects come with their splits."""

    source: Source
    local: list[LocalFile] = field(default_factory=list)
    remote: list[tuple[RemoteFile, str]] = field(default_factory=list)
    objects: list[tuple[object, str, str]] = field(default_factory=list)  # also with their names
    web_address: tuple[str, str] | None = None  # and its name; looked up later, with the others
    hub_commit: tuple[str, str] | None = None

    @property
    def splits(self) -> list[str]:
        splits = [file.split for file in self.local] + [file[1] for file in self.remote or self.objects]
        return list(dict.fromkeys(splits))


def download(
    run: Run, sources: Sequence[Source], hub_token: str | None = None, *, is_corpus: bool = False
) -> FetchedFiles:
    """Every name is looked up before anything is fetched or iterated, so that a mistake shows at once.

    A source of the corpus must have the split that it is meant for. A benchmark may have any.
    """
    found = [_find(run, source, position, hub_token) for position, source in enumerate(sources)]
    _probe([entry for entry in found if entry.web_address])
    for position, entry in enumerate(found):
        if is_corpus and entry.source.split not in entry.splits:
            raise no_split(source_label(entry.source, position), entry.source.split, entry.splits)
    remote = [(entry.source, [file for file, _ in entry.remote]) for entry in found if entry.remote]
    wanted = zip((file for _, files in remote for file in files), plan_excerpts(run, remote), strict=True)
    records = iter(fetch_files(run, list(wanted)))
    files, iterables = [], {}
    for position, entry in enumerate(found):
        for value, split, name in entry.objects:
            record, iterables[name] = store_object(run, entry.source, value, name)
            files.append(_stored(record, name, position, split))
        files += [_stored(next(records), file.name, position, split) for file, split in entry.remote]
        with no_collections():
            files += _listed(entry.local, position)
    wait_until_stamps_tell([file.stamp for entry in found for file in entry.local])
    commits = dict(entry.hub_commit for entry in found if entry.hub_commit)
    return FetchedFiles(files, [entry.source for entry in found], commits, iterables)


def source_label(source: Source, position: int) -> str:
    """The source as the user wrote it, without its secrets."""
    if isinstance(source.path, str):
        return without_secrets(source.path)
    return f"source {position + 1} ({type(source.path).__name__})"


def _listed(files: list[LocalFile], position: int) -> Iterator[SourceFile]:
    absolute = cache(lambda folder: Path(folder).absolute())  # parsing a whole path costs more than a small file's stat
    for path, size, stamp, split in files:
        folder, slash, name = path.rpartition("/")
        yield SourceFile(absolute(folder + slash) / name, path, size, position, stamp=stamp, split=split)


def _stored(record: Record, name: str, position: int, split: str) -> SourceFile:
    [(file_name, file)] = record.files.items()
    return SourceFile(record.path(file_name), name, file.size, position, file.hash, split=split)


def _find(run: Run, source: Source, position: int, token: str | None) -> _Found:
    if not isinstance(given := source.path, str):
        return _Found(source, objects=object_splits(run, source, source_label(source, position)))
    place = given if os.path.lexists(given) else path_of(expand_references(given := unhide(given)))
    if os.path.lexists(place) or not (is_url(place) or _may_be_hub_id(place)):
        return _Found(source, local=local_files(run, source, place))
    guard_client_logs()
    name = without_secrets(given)
    if is_url(place) and not re.match(r"https?://|hf://(?!buckets/)", place, re.I):
        from tokenmill.sources.buckets import bucket_files

        return _Found(source, remote=bucket_files(run, source, place, name, token))
    from tokenmill.sources.hub_client import HubSource, hub_source

    if not (repository := hub_source(place) if is_url(place) else HubSource(place, may_be_path=True)):
        return _Found(source, web_address=(place, name))
    from tokenmill.sources.hub import hub_files

    listed = hub_files(run, source, replace(repository, token=token))
    return _Found(listed.source, remote=listed.files, hub_commit=(repository.id, listed.commit))


def _may_be_hub_id(place: str) -> bool:
    """`data/corpus` is a mistyped path, and goes to no server, if there is a folder `data`."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", place, re.ASCII) and not known_format(place)
    return bool(has_the_form) and not os.path.isdir(place.partition("/")[0])


def _probe(found: list[_Found]) -> None:
    if not found:
        return
    from tokenmill.sources.http import http_file

    pool = ThreadPoolExecutor(_LOOKUPS_AT_ONCE)
    try:
        for entry, file in zip(found, pool.map(lambda entry: http_file(*entry.web_address), found), strict=True):
            entry.remote = [(file, entry.source.split)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
