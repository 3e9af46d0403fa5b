"""The files that a local path, folder or glob stands for."""

import difflib
import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Literal

from tokenmill.core.places.folder_store import finish_publishing
from tokenmill.core.workspace.source_files import stamp_of
from tokenmill.corpus.formats.file_roles import is_hidden
from tokenmill.corpus.formats.file_types import known_format
from tokenmill.corpus.sources.configs import CARD
from tokenmill.corpus.sources.folder_records import RECORDS
from tokenmill.corpus.sources.listings import Listing, LocalFile, alternatives, is_glob
from tokenmill.errors import TokenmillError

_RECORD_TOPS = {record.partition("/")[0] for record in RECORDS}


def local_listing(place: str) -> Listing:
    """A path that exists is taken literally, even if it could be a glob."""
    path = place if os.path.lexists(place) else os.path.expanduser(place)
    kind: Literal["folder", "glob", "file"]
    try:
        if os.path.isfile(path):
            folder, slash, name = _slashed(path).rpartition("/")
            kind, walk, paths = "file", _Walk(folder + slash), [name]
            walk.records.update(
                [CARD] if os.path.isfile(walk.root + CARD) and os.access(walk.root + CARD, os.R_OK) else []
            )
        elif os.path.isdir(path):
            kind, walk = "folder", _Walk(_slashed(os.path.join(path, "")))
            finish_publishing(Path(walk.root))
            paths = list(walk.files_under("", ()))
        elif os.path.exists(path):
            raise TokenmillError(f"{place} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            root, matches = _glob(path) if is_glob(path) else ("", [])
            if not matches:
                raise TokenmillError(missing_path(place))
            kind, walk = "glob", _Walk(root)
            paths = list(walk.matched_files(matches))
    except OSError as error:
        raise unreadable(error) from None
    root = walk.root
    return Listing(
        _slashed(place),
        root,
        kind,
        paths,
        partial(_local_file, root),
        walk.records,
        walk.hidden,
        read=lambda name: Path(root, name).read_bytes(),
        names_in=lambda folder: glob.glob("*", root_dir=root + folder),
        above=Path(os.path.realpath(root or ".")).parts[1:],
    )


def unreadable(error: OSError) -> TokenmillError:
    return TokenmillError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its rights.")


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


def _local_file(root: str, path: str) -> LocalFile:
    stat = os.stat(root + path)
    return LocalFile(stat.st_size, stamp_of(stat))


def _slashed(path: str) -> str:
    """Windows takes either slash, so all that follows needs to know only one."""
    return path.replace(os.sep, "/")


def _is_workspace(folder: str) -> bool:
    return all(os.path.isdir(os.path.join(folder, name)) for name in ("hashes", "locks", "partial"))


def _glob(pattern: str) -> tuple[str, list[str]]:
    """The folder that the pattern starts in, and the matches in it. It is literal, so `set[1]/*.txt` works."""
    start = next((folder for folder in Path(pattern).parents if os.path.isdir(folder)), Path())
    finish_publishing(start)
    globs = alternatives(str(Path(pattern).relative_to(start)))
    found = (match for each in globs for match in glob.iglob(each, root_dir=start, recursive=True))
    root = _slashed(os.path.join(start, "")) if start.parts else ""
    return root, sorted({_slashed(match).rstrip("/") for match in found}, key=lambda match: match.split("/"))


@dataclass
class _Walk:
    """Gives files relative to `root`, and notes the records and the hidden names on the way."""

    root: str
    records: set[str] = field(default_factory=set)
    hidden: list[str] = field(default_factory=list)

    def files_under(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(self.root + folder)
        if real in ancestors or _is_workspace(real):  # links can form a loop
            return
        with os.scandir(real) as listing:
            entries = {entry.name: entry for entry in listing}
        if not _RECORD_TOPS.isdisjoint(entries):
            self._note_records(folder)
        for name, entry in sorted(entries.items()):
            if is_hidden(name):
                self.hidden.append(folder + name)
            elif entry.is_dir():
                yield from self.files_under(f"{folder}{name}/", (*ancestors, real))
            elif entry.is_file() or (entry.is_symlink() and known_format(name)):  # a broken link to data is an error
                yield folder + name

    def matched_files(self, matches: list[str]) -> Iterator[str]:
        @cache
        def is_open(folder: str) -> bool:
            """Whether `folder` lies in no workspace. Its records, and those above it, are noted on the way."""
            self._note_records(folder)
            above = folder[: folder.rfind("/", 0, -1) + 1]
            return not folder or (is_open(above) and not _is_workspace(self.root + folder))

        walked: tuple[str, ...] = ()
        for match in matches:
            if match.startswith(walked) or not is_open(match[: match.rfind("/") + 1]):
                continue
            if os.path.isdir(self.root + match):
                walked = (match + "/",)  # ** matches a folder, and then its files too
                yield from self.files_under(match + "/", ())
            else:
                yield match

    def _note_records(self, folder: str) -> None:
        for record in RECORDS:
            self.records.update(
                folder + _slashed(name) for name in glob.iglob(record, root_dir=self.root + folder or ".")
            )
