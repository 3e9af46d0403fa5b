"""The files that a local path, folder or glob stands for."""

import difflib
import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.corpus.formats import known_format
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.workspace.publish import OWN_FOLDER, published
from tokenmill.workspace.run import Run

_NAMES_SHOWN = 3
# What lies beside the data in a folder from the Hub or from Spark.
_DESCRIPTIONS = re.compile(r"(readme|licen[cs]e)(\.md|\.txt|\.rst)?|dataset_infos?\.json|_success", re.I)


class LocalFile(NamedTuple):
    path: str
    size: int


def is_glob(source: str) -> bool:
    return any(character in source for character in "*?[")


def local_files(run: Run, job: Job, source: str) -> list[LocalFile]:
    """A path that exists is taken literally, even if it could be a glob."""
    path = source if os.path.lexists(source) else os.path.expanduser(source)
    try:
        if os.path.isfile(path):
            return [LocalFile(path, os.path.getsize(path))]
        if os.path.isdir(path):
            found = list(_named_folder(run, job, path))
        elif os.path.exists(path):
            raise TokenmillError(f"{source} is a pipe or a device, which cannot be read twice. Save it to a file.")
        elif not (found := list(_matches(run, job, path))) and not _glob(path):
            raise TokenmillError(missing_path(source))
    except OSError as error:
        raise TokenmillError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its rights."
        ) from None
    readable = set(readable_names(run, source, [file.path for file in found]))
    return [file for file in found if file.path in readable]


def readable_names(run: Run, source: str, names: list[str]) -> list[str]:
    """Those of the files found in `source` that hold documents. The others are named in a warning."""
    kept: list[str] = []
    others: list[str] = []
    for name in names:
        is_description = _DESCRIPTIONS.fullmatch(name.rpartition("/")[2])
        (kept if known_format(name) and not is_description else others).append(name)
    shown = ", ".join(others[:_NAMES_SHOWN]) + (", ..." if len(others) > _NAMES_SHOWN else "")
    if not kept:
        held = f"no file whose name says a known format, only {shown}" if others else "no files to read"
        raise TokenmillError(f"{source} has {held}. Give Parquet, Arrow, JSON, CSV, TSV or .txt files.")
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


def _named_folder(run: Run, job: Job, folder: str) -> Iterator[LocalFile]:
    """In the folder that the user named, the output of `select` is the corpus."""
    shards = sorted(name for name, part in published(Path(folder)).items() if part == "shards" and "/" not in name)
    wanted = {name for name in shards if name.endswith(".parquet")}
    return _walk(run, job, folder, _own_files(folder) - {os.path.abspath(Path(folder, name)) for name in wanted}, ())


def _own_files(folder: str) -> set[str]:
    return {os.path.abspath(Path(folder, name)) for name in published(Path(folder))}


def _walk(run: Run, job: Job, folder: str, own: set[str], ancestors: tuple[str, ...]) -> Iterator[LocalFile]:
    real = os.path.realpath(folder)
    if real in ancestors or real == os.path.realpath(run.workspace.root):  # links can form a loop
        return
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    if own and os.path.abspath(Path(folder, "dataset_dict.json")) in own:
        return
    if "dataset_dict.json" in entries or {"state.json", "dataset_info.json"} <= entries.keys():
        yield from _saved_dataset(run, job, folder)
        return
    if ancestors and OWN_FOLDER in entries:
        own = own | _own_files(folder)
    for name, entry in sorted(entries.items()):
        if name.startswith(".") or name == "__MACOSX" or (own and os.path.abspath(entry.path) in own):
            continue
        if entry.is_dir():
            yield from _walk(run, job, entry.path, own, (*ancestors, real))
        elif entry.is_file() or (entry.is_symlink() and known_format(name)):  # a broken link to data is an error
            yield LocalFile(entry.path, entry.stat().st_size)


def _saved_dataset(run: Run, job: Job, folder: str) -> Iterator[LocalFile]:
    """A `save_to_disk` folder. Only the files that it lists count: `map` leaves cache files beside them."""
    try:
        if (index := Path(folder, "dataset_dict.json")).exists():
            folder = os.path.join(folder, chosen_split(run, job, folder, json.loads(index.read_bytes())["splits"]))
        names = [file["filename"] for file in json.loads(Path(folder, "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f"The index of the data set in {folder} is damaged. Save it again.") from None
    for name in names:
        yield LocalFile(path := os.path.join(folder, name), os.path.getsize(path))


def chosen_split(run: Run, job: Job, name: str, splits: list[str]) -> str:
    if job.hub_split not in splits:
        raise TokenmillError(
            f'{name} has no split "{job.hub_split}". Its splits: {", ".join(splits)}. Choose one with --hub-split.'
        )
    if len(splits) > 1 and "hub_split" not in job.model_fields_set:
        run.warn(f'Of the splits of {name} ({", ".join(splits)}), only "{job.hub_split}" is read.')
    return job.hub_split


def _glob(pattern: str) -> list[str]:
    """The part of the pattern that exists is literal, so that `set[1]/*.txt` works."""
    parts = Path(pattern).parts
    literal = next(end for end in range(len(parts), -1, -1) if end == 0 or os.path.isdir(Path(*parts[:end])))
    if not is_glob(pattern) or literal == len(parts):
        return []
    escaped = [glob.escape(part) for part in parts[:literal]]
    return sorted(glob.glob(os.path.join(*escaped, *parts[literal:]), recursive=True), key=lambda p: p.split(os.sep))


def _matches(run: Run, job: Job, pattern: str) -> Iterator[LocalFile]:
    """Our own outputs count only if the pattern spells out their folder, as `out/*.parquet` does."""
    workspace = os.path.join(run.workspace.root, "")
    own: set[str] = set()
    visited: set[str] = set()
    seen: set[str] = set()
    for match in _glob(pattern):
        if (parent := os.path.dirname(match)) not in visited:
            visited.add(parent)
            for folder in Path(match).parents:
                spelled = Path(pattern).is_relative_to(folder)
                own |= {name for name in _own_files(str(folder)) if not (spelled and name.endswith(".parquet"))}
        if os.path.abspath(match) in own or os.path.abspath(match).startswith(workspace):
            continue
        if os.path.isdir(match):
            files = list(_walk(run, job, match, own, ("",)))
        else:
            files = [LocalFile(match, os.path.getsize(match))]
        yield from (file for file in files if file.path not in seen)  # ** matches a folder and also its files
        seen.update(file.path for file in files)
