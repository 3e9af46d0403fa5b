"""From sources to files on a local disk. Clients are imported only when a source needs them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tokenmill.core.collector import no_collections
from tokenmill.core.places.addresses import Address, parse_address
from tokenmill.core.places.remote import RemoteFile
from tokenmill.core.places.secrets import (
    is_url,
    without_secrets,
)
from tokenmill.core.workspace.records import Record, TaskTiming
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile, stamp_of, wait_until_stamps_tell
from tokenmill.corpus.sources.archive_listings import chosen_members, with_members
from tokenmill.corpus.sources.arguments import may_be_hub_data_set
from tokenmill.corpus.sources.folders import local_listing, unreadable
from tokenmill.corpus.sources.footers import plan_excerpts
from tokenmill.corpus.sources.layouts import Contents, chosen_files, contents_of
from tokenmill.corpus.sources.listings import Listing, LocalFile
from tokenmill.corpus.sources.python_objects import has_splits, object_splits, store_object
from tokenmill.corpus.sources.split_names import ALL, asked_split, has_held_out, split_in, usual
from tokenmill.corpus.sources.transfer import fetch_files
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.wording import counted

_LOOKUPS_AT_ONCE = 8
_NAMES_SHOWN = 3
# The reasons for leaving a file out that a user may not expect.
_SURPRISES = {
    "binary": "with no text",
    "program": "of programs, which are not of the data set",
    "not_in_card": "that the card does not list",
    "unfinished": "that Spark or Hadoop has not finished",
    "no_split": "of no split",
}


@dataclass(frozen=True)
class FetchedFiles:
    files: list[SourceFile]  # in the order of the sources, and within one by split
    sources: list[Source]  # as given, but with the settings that a data set's card or a repository asks for
    hub_commits: dict[str, str]  # the commit that was read of each Hub data set
    iterables: dict[str, TaskTiming]  # what reading each Python object cost
    left_out: list[tuple[int, str, str]] = field(default_factory=list)  # of repositories: source, name and reason
    beside: list[tuple[int, str, str]] = field(default_factory=list)  # the same of other sources, where it is no data
    originals: dict[tuple[int, str], RemoteFile] = field(default_factory=dict)  # of downloads, by source and `relative`


@dataclass
class FoundSource:
    """What one source stands for."""

    source: Source
    position: int
    listing: Listing | None = None
    web_address: Address | None = None  # looked up later, with the others
    hub_commit: tuple[str, str] | None = None
    contents: Contents | None = None
    chosen: list[tuple[str, str]] = field(default_factory=list)  # paths of the listing, each with its split
    objects: list[tuple[object, str, str]] = field(default_factory=list)  # each with its split and its name
    copies: dict[str, Record] = field(default_factory=dict)  # of the remote files that have been fetched, by path
    shards_out: str | None = None
    # If only some of the files are read: their paths, each with the local file that is read in its place, if any.
    only: Mapping[str, Path | None] | None = None

    def reading_only(self, paths: Mapping[str, Path | None]) -> "FoundSource":
        """A copy, to be fetched in place of this one."""
        listing = self.listing
        assert listing

        def file(path: str) -> LocalFile | RemoteFile:
            stat = place.stat() if (place := paths.get(path)) else None
            return LocalFile(stat.st_size, stamp_of(stat)) if stat else listing.file(path)

        copy = replace(self, listing=replace(listing, file=file), copies={}, only=paths)
        copy.chosen = copy.narrowed(self.chosen)
        return copy

    def narrowed(self, chosen: list[tuple[str, str]]) -> list[tuple[str, str]]:
        if self.only is None or not self.listing:
            return chosen
        return [(path, split) for path, split in chosen if self.listing.outer(path) in self.only]

    @property
    def label(self) -> str:
        return source_label(self.source, self.position)

    def takes(self, setting: str) -> bool:
        """Whether one of the Hub's settings means anything to this source."""
        if setting == "hub_split":
            splits = ["train", ALL, *(self.contents.splits if self.contents else ())]
            return has_splits(self.source.path) or usual(self.source.hub_split) in map(usual, splits)
        return bool(self.contents and self.contents.has_configs if setting == "hub_config" else self.hub_commit)


def download(run: Run, sources: Sequence[Source], hub_token: str | None = None) -> FetchedFiles:
    """For benchmarks, which are read whole unless they name a split."""
    sources = [each if asked_split(each) else each.model_copy(update={"hub_split": ALL}) for each in sources]
    return fetch(run, look_up(run, sources, hub_token))


def look_up(
    run: Run, sources: Sequence[Source], hub_token: str | None = None, shards_out: str | None = None
) -> list[FoundSource]:
    """Every name is looked up before anything is fetched or iterated, so that a mistake shows at once.

    `shards_out` is where the job writes shards, if it does.
    """
    found = [_find(run, source, position, hub_token) for position, source in enumerate(sources)]
    _probe([(entry, entry.web_address) for entry in found if entry.web_address])
    with explaining_listed(found):
        for entry in found:
            entry.shards_out = shards_out
            _look(entry)
    return found


def fetch(run: Run, found: list[FoundSource], given: Sequence[str | Source] | None = None) -> FetchedFiles:
    """For a corpus, `given` has the sources without the job's settings."""
    with explaining_listed(found):
        for entry in found:
            _look_into_archives(run, entry)
        _check_settings(found, given or [entry.source for entry in found])
        _hold_out_neighbours(run, found if given else [])
        _fetch(run, found)
        files, iterables = [], {}
        for entry in found:
            for value, split, name in entry.objects:
                record, iterables[name] = store_object(run, entry.source, value, name)
                files.append(replace(_stored(record, name, entry.position), split=split))
            with no_collections():
                files += _files(entry, entry.chosen) if entry.listing else ()
    _check_held_out(found if given else [], files)
    wait_until_stamps_tell([file.stamp for file in files if file.stamp])
    commits = dict(entry.hub_commit for entry in found if entry.hub_commit)
    fetched = FetchedFiles(files, [entry.source for entry in found], commits, iterables)
    for entry in found:
        _account(run, entry, fetched)
        fetched.originals.update(_originals(entry))
    return fetched


@contextmanager
def explaining_listed(found: Sequence[FoundSource]) -> Iterator[None]:
    """A listed file may be gone, or closed to us, by the time that it is looked at."""
    try:
        yield
    except OSError as error:
        if any(entry.listing and str(error.filename).startswith(entry.listing.root) for entry in found):
            raise unreadable(error) from None
        raise


def source_label(source: Source, position: int) -> str:
    """The source as the user wrote it, without its secrets."""
    if isinstance(source.path, str):
        return without_secrets(source.path)
    return f"source {position + 1} ({type(source.path).__name__})"


def _find(run: Run, source: Source, position: int, token: str | None) -> FoundSource:
    if not isinstance(given := source.path, str):
        return FoundSource(source, position, objects=object_splits(source, source_label(source, position)))
    address = Address("path", given, given) if os.path.lexists(given) else parse_address(given)
    place = address.url
    if os.path.lexists(place) or not (is_url(place) or may_be_hub_data_set(place)):
        with no_collections():
            return FoundSource(source, position, local_listing(place))
    if address.kind == "bucket":
        from tokenmill.corpus.sources.buckets import bucket_listing

        return FoundSource(source, position, bucket_listing(address, token))
    from tokenmill.core.places.hub_client import HubRepository, hub_repository

    if not (repository := HubRepository(place, may_be_path=True) if address.kind == "path" else hub_repository(place)):
        return FoundSource(source, position, web_address=address)
    from tokenmill.corpus.sources.hub import hub_files

    listed = hub_files(run, source, replace(repository, token=token))
    return FoundSource(listed.source, position, listed.listing, hub_commit=(repository.id, listed.commit))


def _probe(found: list[tuple[FoundSource, Address]]) -> None:
    if not found:
        return
    from tokenmill.corpus.sources.http import http_file

    pool = ThreadPoolExecutor(_LOOKUPS_AT_ONCE)
    try:
        for (entry, _), file in zip(found, pool.map(http_file, [address for _, address in found]), strict=True):
            entry.listing = Listing(file.name, "", "file", [file.file_name], {file.file_name: file}.__getitem__)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _look(entry: FoundSource) -> None:
    """Choose the files. If an archive may hold splits, that has to wait until it is open, and all count as chosen."""
    if entry.listing:
        with no_collections():
            entry.contents = contents = contents_of(entry.source, entry.listing, entry.shards_out)
            inside = [split for path, split in contents.files if path in contents.archives]
            waits = inside and (None in inside or len(contents.splits) < 2)
            entry.chosen = [(path, "") for path, _ in contents.files] if waits else chosen_files(contents)


def _look_into_archives(run: Run, entry: FoundSource) -> None:
    if not (entry.listing and entry.contents):
        return
    if archives := list({path: split for path, split in entry.chosen if path in entry.contents.archives}.items()):
        remote = {path: file for path, _ in archives if isinstance(file := entry.listing.file(path), RemoteFile)}
        entry.copies = dict(zip(remote, fetch_files(run, [(file, None) for file in remote.values()]), strict=True))
        files = dict(zip(dict(archives), _files(entry, archives), strict=True))
        wait_until_stamps_tell([file.stamp for file in files.values() if file.stamp])
        entry.listing = with_members(run, entry.listing, files, entry.source)
        entry.contents = contents_of(entry.source, entry.listing, entry.shards_out)
        entry.chosen = entry.narrowed(chosen_files(entry.contents))
    entry.source = entry.contents.source


def _check_settings(found: list[FoundSource], given: Sequence[str | Source]) -> None:
    """A source's own setting must mean something to it, and a job's to one of its sources."""
    causes = {
        "hub_config": 'has no config "{}", since it has no card that lists any',
        "hub_split": 'has no split "{}", since nothing in it is named so',
        "hub_revision": 'has no revision "{}", since it is no data set on the Hub',
    }
    for setting, cause in causes.items():
        users = [
            entry for entry in found if setting in entry.source.model_fields_set and getattr(entry.source, setting)
        ]
        own = [entry for entry in users if setting in getattr(given[entry.position], "model_fields_set", ())]
        inheriting = [entry for entry in users if not any(entry is other for other in own)]
        for group in filter(None, [*([entry] for entry in own), inheriting]):
            if not any(entry.takes(setting) for entry in group):
                problem = cause.format(getattr(group[0].source, setting))
                raise TokenmillError(f"{group[0].label} {problem}. Remove --{setting.replace('_', '-')}.")


def _hold_out_neighbours(run: Run, found: list[FoundSource]) -> None:
    """A shell turns data/* into data/test.csv and data/train.csv. They are splits, as they are in their folder."""
    neighbours: dict[str, list[tuple[FoundSource, str]]] = {}
    for entry in found:
        source = entry.source
        if entry.listing and source.split == "train" and not asked_split(source) and source.share is None:
            folder, _, name = entry.listing.name.rstrip("/").rpartition("/")
            is_data = not (entry.listing.splits or (entry.contents and entry.contents.is_repositories))
            if is_data and (split := split_in(name)):
                neighbours.setdefault(folder, []).append((entry, split))
    for group in neighbours.values():
        for entry, split in group if has_held_out(split for _, split in group) else ():
            entry.chosen = [(path, split if own == "train" else own) for path, own in entry.chosen]
            if split != "train":
                run.warn(f'{entry.label} goes to the split "{split}". To train on it, pass --hub-split {ALL}.')


def _check_held_out(found: list[FoundSource], files: list[SourceFile]) -> None:
    """Refuse a file whose very rows would be both trained on and held out."""

    def rows_of(file: SourceFile) -> tuple[object, ...]:
        source = found[file.source].source
        place = os.path.realpath(file.path) if file.stamp else file.name
        return place, file.members, source.condition, source.query, id(source.transform), *source.column

    splits = {split for split in {file.split for file in files} if usual(split) in ("validation", "test")}
    held_out = [file for file in files if file.split in splits]
    sizes, rows = {file.size for file in held_out}, {rows_of(file): file.split for file in held_out}
    for file in files if held_out else ():
        is_trained = (
            file.size in sizes and file.size and file.split == "train" and not found[file.source].source.deduplicate
        )
        if is_trained and (split := rows.get(rows_of(file))):
            raise TokenmillError(
                f'{file.name} would be both in "train" and in "{split}". Give each split its own files or `where`, '
                "or hold out a share of the rows with --validation."
            )


def _fetch(run: Run, found: list[FoundSource]) -> None:
    wanted: list[tuple[FoundSource, dict[str, RemoteFile]]] = []
    for entry in found:
        if entry.listing and entry.chosen:
            listing = entry.listing
            if isinstance(listing.file(listing.outer(entry.chosen[0][0])), RemoteFile):
                files = {
                    path: listing.file(path) for path, _ in entry.chosen if listing.outer(path) not in entry.copies
                }
                wanted.append((entry, {path: file for path, file in files.items() if isinstance(file, RemoteFile)}))
    excerpts = plan_excerpts(run, [(entry.source, list(files.values())) for entry, files in wanted if files])
    remote = [(entry, path, file) for entry, files in wanted for path, file in files.items()]
    records = fetch_files(run, [(file, excerpt) for (*_, file), excerpt in zip(remote, excerpts, strict=True)])
    for (entry, path, _), record in zip(remote, records, strict=True):
        entry.copies[path] = record


def _files(entry: FoundSource, chosen: list[tuple[str, str]]) -> Iterator[SourceFile]:
    """An archive comes once for each split that it has members of."""
    listing = entry.listing
    assert listing
    absolute = cache(lambda folder: Path(folder).absolute())  # parsing a whole path costs more than a small file's stat
    held: dict[str, list[str]] = {}
    for path, (archive, _) in listing.members.items():
        held.setdefault(archive, []).append(path[len(archive) + 1 :])
    chosen_inside: dict[tuple[str, str], list[str]] = {}
    for path, split in chosen if held else ():
        chosen_inside.setdefault((archive := listing.outer(path), split), []).append(path[len(archive) + 1 :])
    for path, split in chosen_inside or chosen:
        members = chosen_members(chosen_inside[path, split], held[path], entry.source) if path in held else None
        relative = "" if listing.kind == "file" else path
        if isinstance(file := listing.file(path), LocalFile):
            folder, slash, name = (shown := listing.root + path).rpartition("/")
            place = (entry.only and entry.only[path]) or absolute(folder + slash) / name
            yield SourceFile(place, shown, file.size, entry.position, None, file.stamp, split, relative, members)
        else:
            copy = _stored(entry.copies[path], file.name, entry.position)
            yield replace(copy, split=split, relative=relative, members=members)


def _originals(entry: FoundSource) -> Iterator[tuple[tuple[int, str], RemoteFile]]:
    for path in entry.copies:
        if entry.listing and isinstance(file := entry.listing.file(path), RemoteFile):
            yield (entry.position, "" if entry.listing.kind == "file" else path), file


def _stored(record: Record, name: str, position: int) -> SourceFile:
    [(file_name, file)] = record.files.items()
    return SourceFile(record.path(file_name), name, file.size, position, file.hash)


def _account(run: Run, entry: FoundSource, fetched: FetchedFiles) -> None:
    """Note what was left out of a source. In a repository, each such file would have been a document."""
    if not (contents := entry.contents):
        return
    strays = set(contents.strays) - dict(entry.chosen).keys() if contents.strays else ()
    by_reason: dict[str, list[str]] = {}
    for path, reason in (contents.left_out | dict.fromkeys(sorted(strays), "no_split")).items():
        is_row = contents.is_repositories and reason in ("git", "binary")
        (fetched.left_out if is_row else fetched.beside).append((entry.position, contents.listing.root + path, reason))
        if reason in _SURPRISES and not is_row:
            by_reason.setdefault(reason, []).append(path)
    for reason, paths in by_reason.items():
        shown = ", ".join(paths[:_NAMES_SHOWN]) + (", ..." if len(paths) > _NAMES_SHOWN else "")
        run.warn(f"Left out {counted(len(paths), 'file')} {_SURPRISES[reason]} in {entry.label}: {shown}")
