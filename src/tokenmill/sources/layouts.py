"""What a folder's files mean, wherever it lies: which hold documents, and of which split.

Some folders keep a record of their own: our outputs, `save_to_disk` folders and Delta tables. There the record decides.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

from tokenmill.errors import TokenmillError
from tokenmill.formats.file_types import known_format
from tokenmill.job import Source
from tokenmill.sources.delta_tables import live_files
from tokenmill.sources.splits import asked_split, chosen_splits, files_by_card, files_by_name
from tokenmill.workspace.publish import MANIFEST, is_inside, manifest_files
from tokenmill.workspace.run import Run

Files = dict[str, str | None]  # paths, each with the split that its folder's record gives it

# Where in a folder such records lie, as globs.
RECORDS = (
    MANIFEST,
    "dataset_dict.json",
    "dataset_info.json",
    "state.json",
    "_delta_log/*",
    "metadata/*.metadata.json",
    ".hoodie/hoodie.properties",
)
_RECORD = re.compile(
    rf"(?P<folder>.*/)?(?P<record>{'|'.join(re.escape(name).replace(re.escape('*'), '[^/]*') for name in RECORDS)})"
)
_RECORD_ENDINGS = tuple(name.rpartition("*")[2] for name in RECORDS if not name.endswith("*"))
_NAMES_SHOWN = 3
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX(/|\Z))")
# What lies beside the data in a folder from the Hub or from Spark. Spark and Hadoop write into _temporary first.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.md|\.txt|\.rst)?|dataset_infos?\.json|_success", re.I)
_UNFINISHED = "_temporary/"
_SHARD = re.compile(r"(?:([^/]+)/)?[^/]*\.parquet")


@dataclass(frozen=True)
class Listing:
    """The files of a folder or glob. Paths are relative to `root`, with / between folders on every system."""

    name: str  # of the source, for people
    root: str  # for people too; empty, or ends with a slash
    paths: list[str]  # what the source names, in order, without hidden files
    everything: Collection[str]  # those, and at least the records in the folders that hold them
    read: Callable[[str], bytes]
    is_glob: bool = False


def is_glob(source: str) -> bool:
    return any(character in source for character in "*?[")


def is_hidden(path: str) -> bool:
    return _HIDDEN.search(path) is not None


def data_files(run: Run, source: Source, listing: Listing) -> dict[str, str]:
    """The paths to read, in order, each with its split in the output."""
    records = _records(listing)
    outputs, shards = _own_outputs(listing, records)
    paths = [path for path in listing.paths if path not in outputs or path in shards] if outputs else listing.paths
    files = _by_records(listing, records, paths, outputs)
    readable = _readable(run, source, listing, [path for path in files if not (outputs and path in outputs)], shards)
    files = {path: shards.get(path, split) for path, split in files.items() if path in readable or path in shards}
    if (source.hub_config or asked_split(source)) and "README.md" in listing.everything and not any(files.values()):
        files = files_by_card(run, source, listing.name, listing.read("README.md"), list(files)) or files
    given = list(dict.fromkeys(filter(None, files.values())))
    if not given or (listing.is_glob and len(given) == 1):
        return dict.fromkeys(files_by_name(run, source, listing.name, listing.root, list(files)), source.split)
    chosen = {None: source.split} | chosen_splits(run, source, listing.name, given)
    order = list(dict.fromkeys(chosen.values()))
    kept = [(path, chosen[split]) for path, split in files.items() if split in chosen]
    return dict(sorted(kept, key=lambda file: order.index(file[1])))


def _records(listing: Listing) -> dict[str, set[str]]:
    """The names of the records in each folder that has any."""
    records: dict[str, set[str]] = {}
    for path in listing.everything:
        if (path.endswith(_RECORD_ENDINGS) or "_delta_log/" in path) and (found := _RECORD.fullmatch(path)):
            records.setdefault(found["folder"] or "", set()).add(found["record"])
    return records


def _own_outputs(listing: Listing, records: dict[str, set[str]]) -> tuple[set[str], dict[str, str]]:
    """Our outputs are no source, but for the shards that `select` wrote, if the user has named their very folder."""
    manifests = {
        folder: manifest_files(listing.read(folder + MANIFEST)) for folder in records if MANIFEST in records[folder]
    }
    outputs = {folder + name for folder, files in manifests.items() for name in files}
    named = [_SHARD.fullmatch(name) for name, part in manifests.get("", {}).items() if part == "shards"]
    beside = (path for path in listing.everything if "/" not in path and path not in outputs and not is_hidden(path))
    if not named or any(known_format(path) and not _NOT_DATA.fullmatch(path) for path in beside):
        return outputs, {}  # the shards may lie beside their own source, whose text would count twice
    return outputs, {shard[0]: shard[1] or "train" for shard in named if shard}


def _by_records(listing: Listing, records: dict[str, set[str]], paths: list[str], outputs: set[str]) -> Files:
    """`paths`, in which the files of each folder with a record give way to those that it lists."""
    if not records:
        return dict.fromkeys(paths)

    @cache
    def recorded(folder: str) -> Files | None:
        """What the outermost record says, of those in `folder` and above it."""
        above = recorded(folder[: folder.rfind("/", 0, -1) + 1]) if folder else None
        names = {name for name in records.get(folder, ()) if folder + name not in outputs}
        return _listed_files(listing, folder, names) if above is None and names else above

    files: Files = {}
    named, done = set(paths), set()
    for path in paths:
        if (listed := recorded(path[: path.rfind("/") + 1])) is None:
            files[path] = None
        elif id(listed) not in done:
            done.add(id(listed))
            if not listing.is_glob and (missing := sorted(listed.keys() - named)):
                raise TokenmillError(
                    f"{listing.root}{missing[0]} is missing, though its folder's index lists it. Copy it too."
                )
            files |= {name: split for name, split in listed.items() if name in named}
    return files


def _listed_files(listing: Listing, folder: str, records: set[str]) -> Files | None:
    name = (listing.root + folder).rstrip("/") or "."
    if log := [record.removeprefix("_delta_log/") for record in records if record.startswith("_delta_log/")]:
        live = live_files(name, log, lambda file: listing.read(f"{folder}_delta_log/{file}"))
        return dict.fromkeys(folder + path for path in live)
    for kind, sign in (
        ("an Iceberg", r"metadata/(v\d+|\d+-[-0-9a-f]+)(\.gz)?\.metadata\.json"),
        ("a Hudi", r"\.hoodie/.*"),
    ):
        if any(re.fullmatch(sign, record) for record in records):
            raise TokenmillError(
                f"{name} is {kind} table, which tokenmill cannot read: its files also hold deleted rows. Export it to "
                "plain Parquet files, or read it in Python with its own library and pass the batches as the source."
            )
    if "dataset_dict.json" in records or {"state.json", "dataset_info.json"} <= records:
        try:
            return _saved_dataset(listing, folder, "dataset_dict.json" in records)
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise TokenmillError(f"The index of the data set in {name} is damaged. Save it again.") from None
    return None


def _saved_dataset(listing: Listing, folder: str, has_splits: bool) -> Files:
    """A `save_to_disk` folder. Only the files that it lists count: `map` leaves cache files beside them."""
    files: Files = {}
    for split in json.loads(listing.read(f"{folder}dataset_dict.json"))["splits"] if has_splits else [None]:
        inside = f"{folder}{split}/" if has_splits else folder
        if not is_inside(inside):
            raise ValueError(inside)
        state = json.loads(listing.read(f"{inside}state.json"))
        files |= {inside + file["filename"]: split for file in state["_data_files"]}
    return files


def _readable(run: Run, source: Source, listing: Listing, paths: list[str], shards: dict[str, str]) -> set[str]:
    """The paths that hold documents. The others are named in a warning."""
    has_suffix = listing.is_glob and re.search(r"[*?][^/]*\.\w+$", listing.name)  # *.md says which files are meant
    kept: set[str] = set()
    others: list[str] = []
    unfinished = 0
    for path in paths:
        if _UNFINISHED in path and f"/{_UNFINISHED}" in f"/{path}":
            unfinished += 1
        elif has_suffix or (
            (source.format != "auto" or known_format(path)) and not _NOT_DATA.fullmatch(path.rpartition("/")[2])
        ):
            kept.add(path)
        else:
            others.append(listing.root + path)
    shown = ", ".join(others[:_NAMES_SHOWN]) + (", ..." if len(others) > _NAMES_SHOWN else "")
    if not kept and shards.keys().isdisjoint(listing.paths):
        if others:
            raise TokenmillError(
                f"{listing.name} has no file whose name says a known format, only {shown}. "
                "Say what they are with --format, or choose some with a glob like '**/*.md'."
            )
        raise TokenmillError(
            f"{listing.name} has no files to read. Hidden files, {_UNFINISHED} and tokenmill's outputs do not count."
        )
    if unfinished:
        run.warn(
            f"Passed over {_UNFINISHED} in {listing.name}, where Spark keeps files until they are whole. "
            "Check that the job that wrote this folder has finished."
        )
    if others:
        count = "1 file that is" if len(others) == 1 else f"{len(others):,} files that are"
        run.warn(f"Passed over {count} not data of a known format in {listing.name}: {shown}")
    return kept
