"""The files that a local path, folder or glob stands for."""

import difflib
import glob
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.formats.file_types import known_format
from tokenmill.job import Source
from tokenmill.memory import no_collections
from tokenmill.sources.layouts import RECORDS, Listing, data_files, is_glob, is_hidden
from tokenmill.workspace.inputs import Stamp, stamp_of
from tokenmill.workspace.publish import OWN_FOLDER, finish_publishing
from tokenmill.workspace.run import Run

_RECORD_TOPS = {record.partition("/")[0] for record in RECORDS}


class LocalFile(NamedTuple):
    path: str  # with / between folders, on every system
    size: int
    stamp: Stamp
    split: str


def local_files(run: Run, source: Source, place: str) -> list[LocalFile]:
    """A path that exists is taken literally, even if it could be a glob."""
    path = place if os.path.lexists(place) else os.path.expanduser(place)
    try:
        if os.path.isfile(path):
            return [local_file(_slashed(path), source.split)]
        with no_collections():
            listing = _listing(place, path)
            return [local_file(listing.root + name, split) for name, split in data_files(run, source, listing).items()]
    except OSError as error:
        raise TokenmillError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its rights."
        ) from None


def missing_path(source: str) -> str:
    if not source.strip():
        return "The source is an empty string. Give a file, a folder, a URL or a Hub data set id."
    if "\n" in source or len(source) > 255:
        return f"There is no file or folder {source[:60]!r}... If that is a text, pass iter([text])."
    if is_glob(source):
        return f"No file matches {source}. Check the pattern; ** goes through subfolders."
    if os.path.islink(source):
        return f"{source} is a link to {os.readlink(source)}, which does not exist. Mend the link."
    path = Path(os.path.expanduser(source))
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    nearest = difflib.get_close_matches(path.name, siblings[:10_000], n=1, cutoff=0.75)
    remedy = f"Did you mean {path.with_name(nearest[0])}?" if nearest else "Check the path."
    return f"There is no file or folder {source}. {remedy}"


def local_file(path: str, split: str = "train") -> LocalFile:
    stat = os.stat(path)
    return LocalFile(path, stat.st_size, stamp_of(stat), split)


def _slashed(path: str) -> str:
    """Windows takes either slash, so all that follows needs to know only one."""
    return path.replace(os.sep, "/")


def _listing(place: str, path: str) -> Listing:
    records: set[str] = set()
    if is_folder := os.path.isdir(path):
        root = _slashed(os.path.join(path, ""))
        finish_publishing(Path(root))
        paths = list(_walk(root, "", records, ()))
    elif os.path.exists(path):
        raise TokenmillError(f"{place} is a pipe or a device, which cannot be read twice. Save it to a file.")
    else:
        root, matches = _glob(path) if is_glob(path) else ("", [])
        if not matches:
            raise TokenmillError(missing_path(place))
        paths = list(_matched_files(root, matches, records))
        if any(record.startswith(OWN_FOLDER) for record in records):
            records.update(_slashed(name) for name in os.listdir(root or "."))  # for what lies beside our shards
    everything = [*paths, *records]
    return Listing(_slashed(place), root, paths, everything, lambda name: Path(root, name).read_bytes(), not is_folder)


def _is_workspace(folder: str) -> bool:
    return all(os.path.isdir(os.path.join(folder, name)) for name in ("hashes", "locks", "partial"))


def _records_in(root: str, folder: str) -> Iterator[str]:
    for record in RECORDS:
        for name in glob.iglob(record, root_dir=root + folder or "."):
            yield folder + _slashed(name)


def _walk(root: str, folder: str, records: set[str], ancestors: tuple[str, ...]) -> Iterator[str]:
    """The files under `root + folder`, relative to `root`. The records on the way are added to `records`."""
    real = os.path.realpath(root + folder)
    if real in ancestors or _is_workspace(real):  # links can form a loop
        return
    with os.scandir(real) as listing:
        entries = {entry.name: entry for entry in listing}
    if not _RECORD_TOPS.isdisjoint(entries):
        records.update(_records_in(root, folder))
    for name, entry in sorted(entries.items()):
        if is_hidden(name):
            continue
        if entry.is_dir():
            yield from _walk(root, f"{folder}{name}/", records, (*ancestors, real))
        elif entry.is_file() or (entry.is_symlink() and known_format(name)):  # a broken link to data is an error
            yield folder + name


def _glob(pattern: str) -> tuple[str, list[str]]:
    """The folder that the pattern starts in, and the matches in it. It is literal, so `set[1]/*.txt` works."""
    start = next((folder for folder in Path(pattern).parents if os.path.isdir(folder)), Path())
    finish_publishing(start)
    found = glob.glob(str(Path(pattern).relative_to(start)), root_dir=start, recursive=True)
    root = _slashed(os.path.join(start, "")) if start.parts else ""
    return root, sorted({_slashed(match).rstrip("/") for match in found}, key=lambda match: match.split("/"))


def _matched_files(root: str, matches: list[str], records: set[str]) -> Iterator[str]:
    @cache
    def is_open(folder: str) -> bool:
        """Whether `folder` lies in no workspace. Its records, and those above it, are noted on the way."""
        records.update(_records_in(root, folder))
        return not folder or (is_open(folder[: folder.rfind("/", 0, -1) + 1]) and not _is_workspace(root + folder))

    walked: tuple[str, ...] = ()
    for match in matches:
        if match.startswith(walked) or not is_open(match[: match.rfind("/") + 1]):
            continue
        if os.path.isdir(root + match):
            walked = (match + "/",)  # ** matches a folder, and then its files too
            yield from _walk(root, match + "/", records, ())
        else:
            yield match
