"""The names that a source stands for, in the same form for a disk, a store, the Hub and an archive."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Literal, NamedTuple

from tokenmill.core.places.remote import RemoteFile, read_whole
from tokenmill.core.workspace.source_files import Stamp
from tokenmill.corpus.formats.file_roles import hidden_part
from tokenmill.errors import TokenmillError

_BRACES = re.compile(r"(?<!\$)\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]|\{[^{}]*(,|\{)")
_MOST_ALTERNATIVES = 10_000


class LocalFile(NamedTuple):
    size: int
    stamp: Stamp


def _missing(path: str) -> bytes:
    raise FileNotFoundError(path)


@dataclass(frozen=True)
class Listing:
    """The files of a folder or glob, or one file. Paths are relative to `root`, with / between folders everywhere."""

    name: str  # of the source, for people
    root: str  # for people too; empty, or ends with a slash
    kind: Literal["folder", "glob", "file"]
    paths: list[str]  # what the source names, in order, without hidden files
    file: Callable[[str], LocalFile | RemoteFile]
    others: Collection[str] = ()  # at least the records in the folders that hold those
    hidden: Collection[str] = ()  # a hidden folder stands for all that it holds
    # A record may also lie above the root. These two take paths that start with ../ as well.
    read: Callable[[str], bytes] = _missing
    names_in: Callable[[str], Iterable[str]] = lambda folder: ()
    above: tuple[str, ...] = ()  # the names of the root and the folders above it, the root last
    splits: Mapping[str, list[str]] | None = None  # if `datasets` has settled them
    # The files inside archives, once those have been opened: the archive of each, and its size.
    members: Mapping[str, tuple[str, int]] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        """Whether the source is a folder or an archive, and not some files that the user has picked."""
        return self.kind == "folder" or (self.kind == "file" and bool(self.members))

    def size(self, path: str) -> int:
        return self.members[path][1] if path in self.members else self.file(path).size or 0

    def outer(self, path: str) -> str:
        """The file itself, or the archive in which it lies."""
        return self.members[path][0] if path in self.members else path

    def upward(self) -> Iterator[tuple[str, str]]:
        """Each folder above the root, like ../../, with the way back down from it, like lang=en/year=2020/."""
        for level in range(1, len(self.above) + 1):
            yield "../" * level, "/".join(self.above[-level:]) + "/"


def remote_listing(
    name: str, root: str, pattern: str | None, names: Collection[str], file: Callable[[str], RemoteFile]
) -> Listing:
    """Of the `names` under `root`, those that match the pattern, if there is one."""

    def read(path: str) -> bytes:
        return read_whole(file(path)) if path in names else _missing(path)

    named = sorted(filter(matcher([pattern]), names) if pattern else names, key=lambda path: path.split("/"))
    parts = {path: hidden_part(path) for path in named}
    paths, hidden = [path for path in named if not parts[path]], sorted(set(filter(None, parts.values())))
    return Listing(name, root, "glob" if pattern else "folder", paths, file, names, hidden, read)


def is_glob(source: str) -> bool:
    return _WILDCARD.search(source) is not None


def literal_folder(pattern: str) -> str:
    """The folder in which a glob starts: empty, or with a slash at its end."""
    start = _WILDCARD.split(pattern)[0]
    return start[: start.rfind("/") + 1]


def common_folder(paths: Collection[str]) -> str:
    start = commonprefix(list(paths))
    return start[: start.rfind("/") + 1]


def alternatives(pattern: str) -> list[str]:
    """`*.{py,h}` gives `*.py` and `*.h`."""
    waiting, done = [pattern], []
    while waiting:
        if not (found := _BRACES.search(text := waiting.pop())):
            done.append(text)
            continue
        waiting += [text[: found.start()] + choice + text[found.end() :] for choice in reversed(found[1].split(","))]
        if len(waiting) + len(done) > _MOST_ALTERNATIVES:
            raise TokenmillError(f"The braces of {pattern} give over {_MOST_ALTERNATIVES:,} patterns. Use * for some.")
    return list(dict.fromkeys(done))


def matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    from fsspec.utils import glob_translate

    globs = [glob for pattern in patterns for glob in alternatives(pattern)]
    # As on a disk, ** beside other characters is *.
    globs = [re.sub(r"(?<=[^/])\*{2,}|\*{2,}(?=[^/])", "*", glob) for glob in globs]
    return re.compile("|".join(map(glob_translate, globs))).match
