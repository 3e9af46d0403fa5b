"""The files that a local path, folder or glob stands for."""

import difflib
import glob
import json
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.formats.file_types import known_format
from tokenmill.gc_pause import no_collections
from tokenmill.job import Source
from tokenmill.workspace.inputs import Stamp
from tokenmill.workspace.publish import OWN_FOLDER, published
from tokenmill.workspace.run import Run

_NAMES_SHOWN = 3
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX(/|\Z))")
# What lies beside the data in a folder from the Hub or from Spark.
_DESCRIPTIONS = re.compile(r"(readme|licen[cs]e)(\.md|\.txt|\.rst)?|dataset_infos?\.json|_success", re.I)


class LocalFile(NamedTuple):
    path: str
    size: int
    stamp: Stamp


def local_file(path: str) -> LocalFile:
    stat = os.stat(path)
    return LocalFile(path, stat.st_size, Stamp(stat.st_ctime_ns, stat.st_mtime_ns, stat.st_ino))


def is_glob(source: str) -> bool:
    return any(character in source for character in "*?[")


def is_hidden(relative_path: str) -> bool:
    return _HIDDEN.search(relative_path) is not None


def local_files(run: Run, job: Source, source: str) -> list[LocalFile]:
    """A path that exists is taken literally, even if it could be a glob."""
    path = source if os.path.lexists(source) else os.path.expanduser(source)
    try:
        if os.path.isfile(path):
            return [local_file(path)]
        if os.path.isdir(path):
            with no_collections():
                found = list(_walk(run, job, path, set(), ()))
        elif os.path.exists(path):
            raise TokenmillError(f"{source} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            start, matches = _glob(path)
            if not matches:
                raise TokenmillError(missing_path(source))
            found = list(_matched_files(run, job, start, matches))
    except OSError as error:
        raise TokenmillError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its rights."
        ) from None
    readable = set(readable_names(run, job, source, [file.path for file in found]))
    return [file for file in found if file.path in readable]


def readable_names(run: Run, job: Source, source: str, names: list[str]) -> list[str]:
    """Those of the files found in `source` that hold documents. The others are named in a warning."""
    if names and re.search(r"[*?][^/]*\.\w+$", source):  # *.md says which files are meant
        return names
    kept: list[str] = []
    others: list[str] = []
    for name in names:
        is_description = _DESCRIPTIONS.fullmatch(name.rpartition("/")[2])
        (kept if (job.format != "auto" or known_format(name)) and not is_description else others).append(name)
    shown = ", ".join(others[:_NAMES_SHOWN]) + (", ..." if len(others) > _NAMES_SHOWN else "")
    if not kept:
        if not others:
            raise TokenmillError(f"{source} has no files to read. Hidden files and tokenmill's outputs do not count.")
        raise TokenmillError(
            f"{source} has no file whose name says a known format, only {shown}. "
            "Say what they are with --format, or choose some with a glob like '**/*.md'."
        )
    if others:
        count = "1 file that is" if len(others) == 1 else f"{len(others):,} files that are"
        run.warn(f"Passed over {count} not data of a known format in {source}: {shown}")
    return kept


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


def _own_files(folder: str | Path, is_named: bool) -> set[str]:
    """Our outputs in `folder`. Those of `select` are a corpus, if the user named their very folder."""
    files = published(Path(folder))
    wanted = {name for name, part in files.items() if part == "shards" and re.fullmatch(r"[^/]*\.parquet", name)}
    if not is_named or (wanted and _has_other_data(folder, files)):
        wanted = set()
    return {os.path.abspath(Path(folder, name)) for name in files.keys() - wanted}


def _has_other_data(folder: str | Path, ours: Container[str]) -> bool:
    """Then the shards may lie beside their own source, whose text would count twice."""
    others = (name for name in os.listdir(folder) if name not in ours and not is_hidden(name))
    return any(known_format(name) and not _DESCRIPTIONS.fullmatch(name) for name in others)


def _is_workspace(folder: str | Path) -> bool:
    return all(os.path.isdir(os.path.join(folder, name)) for name in ("hashes", "locks", "partial"))


def _walk(run: Run, job: Source, folder: str, own: set[str], ancestors: tuple[str, ...]) -> Iterator[LocalFile]:
    real = os.path.realpath(folder)
    if real in ancestors or _is_workspace(folder):  # links can form a loop
        return
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    if OWN_FOLDER in entries:
        own = own | _own_files(folder, is_named=not ancestors)
    if "dataset_dict.json" in entries or {"state.json", "dataset_info.json"} <= entries.keys():
        if own.isdisjoint(os.path.abspath(entry.path) for entry in entries.values()):
            yield from _saved_dataset(run, job, folder)
        return
    for name, entry in sorted(entries.items()):
        if is_hidden(name) or (own and os.path.abspath(entry.path) in own):
            continue
        if entry.is_dir():
            yield from _walk(run, job, entry.path, own, (*ancestors, real))
        elif entry.is_file() or (entry.is_symlink() and known_format(name)):  # a broken link to data is an error
            yield local_file(entry.path)


def _saved_dataset(run: Run, job: Source, folder: str) -> Iterator[LocalFile]:
    """A `save_to_disk` folder. Only the files that it lists count: `map` leaves cache files beside them."""
    try:
        if (index := Path(folder, "dataset_dict.json")).exists():
            folder = os.path.join(folder, chosen_split(run, job, folder, json.loads(index.read_bytes())["splits"]))
        names = [file["filename"] for file in json.loads(Path(folder, "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f"The index of the data set in {folder} is damaged. Save it again.") from None
    for name in names:
        yield local_file(os.path.join(folder, name))


def chosen_split(run: Run, job: Source, name: str, splits: list[str]) -> str:
    if job.hub_split not in splits:
        raise TokenmillError(
            f'{name} has no split "{job.hub_split}". Its splits: {", ".join(splits)}. Choose one with --hub-split.'
        )
    if len(splits) > 1 and "hub_split" not in job.model_fields_set:
        run.warn(f'Of the splits of {name} ({", ".join(splits)}), only "{job.hub_split}" is read.')
    return job.hub_split


def _glob(pattern: str) -> tuple[Path, list[str]]:
    """The folder that the pattern starts in, and the matches. That folder is literal, so `set[1]/*.txt` works."""
    start = next((folder for folder in Path(pattern).parents if os.path.isdir(folder)), Path())
    if not is_glob(pattern):
        return start, []
    escaped = os.path.join(*map(glob.escape, start.parts), Path(pattern).relative_to(start))
    matches = {match.rstrip(os.sep) for match in glob.glob(escaped, recursive=True)}
    return start, sorted(matches, key=lambda match: match.split(os.sep))


def _matched_files(run: Run, job: Source, start: Path, matches: list[str]) -> Iterator[LocalFile]:
    own = _own_files(start, is_named=True)
    skipped: dict[str, bool] = {}  # by folder
    walked: tuple[str, ...] = ()
    for match in matches:
        if (parent := os.path.dirname(match)) not in skipped:
            between = [folder for folder in Path(match).parents if start in folder.parents]
            skipped[parent] = any(map(_is_workspace, between))
            own.update(*(_own_files(folder, is_named=False) for folder in between))
        if skipped[parent] or match.startswith(walked) or (own and os.path.abspath(match) in own):
            continue
        if os.path.isdir(match):
            walked = (match + os.sep,)  # ** matches a folder, and then its files too
            yield from _walk(run, job, match, own, () if Path(match) == start else ("",))
        else:
            yield local_file(match)
