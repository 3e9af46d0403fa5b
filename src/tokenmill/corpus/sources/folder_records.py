"""Folders that keep a record of which files count: our outputs, `save_to_disk` folders and tables with a log."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.places.manifests import MANIFEST, Manifest, is_inside, read_manifest
from tokenmill.corpus.sources.configs import CARD
from tokenmill.corpus.sources.listings import Listing
from tokenmill.errors import TokenmillError

Files = dict[str, str | None]  # paths, each with the split that its folder's record gives it

_TABLE_FOLDERS = ("_delta_log", "metadata", ".hoodie")
# Where in a folder such records lie, as globs.
RECORDS = (
    MANIFEST,
    CARD,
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
_PARTITION = re.compile(r"[^=]+=.*|data")  # Iceberg keeps its partitions in data/
_SHARD = re.compile(r"(?:([^/]+)/)?[^/]*\.parquet")


def is_record(path: str) -> bool:
    return (path.endswith(_RECORD_ENDINGS) or "_delta_log/" in path) and _RECORD.fullmatch(path) is not None


def is_partition(folder_name: str) -> bool:
    """Whether a folder of this name may be a part of a table that lies above it."""
    return _PARTITION.fullmatch(folder_name) is not None


def records_of(listing: Listing) -> dict[str, set[str]]:
    """The names of the records in each folder that has any."""
    records: dict[str, set[str]] = {}
    for found in filter(None, map(_RECORD.fullmatch, filter(is_record, listing.others))):
        records.setdefault(found["folder"] or "", set()).add(found["record"])
    return records


def manifests_of(listing: Listing, records: dict[str, set[str]]) -> dict[str, Manifest]:
    return {folder: read_manifest(listing.read(folder + MANIFEST)) for folder in records if MANIFEST in records[folder]}


def selected_shards(folder: str, manifest: Manifest) -> Files:
    """What `select` wrote there. Without held-out rows beside them, its shards are of no split in particular."""
    found = [shard for name, part in manifest.files.items() if part == "shards" and (shard := _SHARD.fullmatch(name))]
    has_splits = any(shard[1] for shard in found)
    return {folder + shard[0]: (shard[1] or "train") if has_splits else None for shard in found}


def by_records(listing: Listing, records: dict[str, set[str]], paths: list[str], outputs: Collection[str]) -> Files:
    """`paths`, in which the files of each folder with a record give way to those that it lists."""
    if listing.kind == "file" and listing.paths[0].endswith(".parquet") and not listing.members:
        _check_live(listing)
    table = next(_tables_above(listing), None)
    if not records and table is None:
        return dict.fromkeys(paths)

    @cache
    def recorded(folder: str) -> Files | None:
        """What the outermost record says, of those in `folder` and above it."""
        above = recorded(folder[: folder.rfind("/", 0, -1) + 1]) if folder else table
        names = {name for name in records.get(folder, ()) if folder + name not in outputs}
        if above is None and names:
            return _listed_files(listing, folder, (listing.root + folder).rstrip("/") or ".", names)
        return above

    files: Files = {}
    named, done = set(paths), set()
    for path in paths:
        if (listed := recorded(path[: path.rfind("/") + 1])) is None:
            files[path] = None
        elif id(listed) not in done:
            done.add(id(listed))
            if listing.kind != "glob" and (missing := sorted(listed.keys() - named)):
                raise TokenmillError(
                    f"{listing.root}{missing[0]} is missing, though its folder's index lists it. Copy it too."
                )
            files |= {name: split for name, split in listed.items() if name in named}
    return files


def _check_live(listing: Listing) -> None:
    """A shell makes each file of table/*.parquet a source, also those that hold deleted rows."""
    partitions = takewhile(lambda step: is_partition(step[1].partition("/")[0]), listing.upward())
    for up, down in [("", ""), *partitions]:
        if log := {f"_delta_log/{name}" for name in listing.names_in(f"{up}_delta_log")}:
            if up + down + listing.paths[0] not in (
                _listed_files(listing, up, f"The folder of {listing.name}", log) or ()
            ):
                raise TokenmillError(
                    f"{listing.name} is not in the latest version of its Delta table. Name the table's folder, or put "
                    "a glob in quotes."
                )
            return


def _tables_above(listing: Listing) -> Iterator[Files]:
    """If the root is a partition of a table, the files that the table has in it."""
    for up, down in listing.upward() if listing.kind != "file" else ():
        if not is_partition(down.partition("/")[0]):
            return
        records = {f"{folder}/{name}" for folder in _TABLE_FOLDERS for name in listing.names_in(up + folder)}
        if (files := _listed_files(listing, up, f"The folder above {listing.name}", records)) is not None:
            yield {path.removeprefix(up + down): None for path in files if path.startswith(up + down)}


def _listed_files(listing: Listing, folder: str, name: str, records: set[str]) -> Files | None:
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


# The files that make the latest version of a Delta table. Its folder also keeps those of earlier versions.

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_ACTIONS = ("add", "remove", "metaData", "protocol", "sidecar")
# With these, the Parquet files are still the table's rows as they are, or the log says for which file they are not.
_DeltaJson = dict[str, Any]  # an action in the log of a table
_HARMLESS_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


def live_files(table: str, log: Iterable[str], read: Callable[[str], bytes]) -> list[str]:
    """Paths inside the table. `log` has the names of the files in its _delta_log, and `read` reads one of them."""
    files: dict[tuple[str, str], Any] = {}  # a commit may add a file with a deletion vector, and remove it without
    latest: _DeltaJson = {}
    try:
        for action in _actions(table, sorted(log), read):
            if removed := action.get("remove"):
                files.pop((removed["path"], str(removed.get("deletionVector"))), None)
            if added := action.get("add"):
                files[added["path"], str(added.get("deletionVector"))] = added.get("deletionVector")
            latest |= {kind: action[kind] for kind in ("metaData", "protocol", "sidecar") if action.get(kind)}
        settings = dict(latest.get("metaData", {}).get("configuration") or {})
        features = set(latest.get("protocol", {}).get("readerFeatures") or ()) - _HARMLESS_FEATURES
    except (ValueError, KeyError, TypeError, AttributeError, pa.ArrowException):
        raise _refusal(table, "a damaged log") from None
    paths = sorted(unquote(path) for path, _ in files)
    if any(files.values()):
        raise _refusal(table, "deletion vectors")
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise _refusal(table, "column mapping")
    if features or "sidecar" in latest:
        raise _refusal(table, f"the feature {min(features, default='v2Checkpoint')}")
    if any(":/" in path or path.startswith(("/", "../")) for path in paths):
        raise _refusal(table, "files outside its folder")
    return paths


def _actions(table: str, log: list[str], read: Callable[[str], bytes]) -> Iterator[_DeltaJson]:
    """Those of the latest whole checkpoint, then those of each later commit."""
    commits = {int(found[1]): name for name in log if (found := _COMMIT.fullmatch(name))}
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for found in filter(None, map(_CHECKPOINT.fullmatch, log)):
        checkpoints.setdefault((int(found[1]), int(found[2] or 1)), []).append(found[0])
    start, parts = max((key for key, names in checkpoints.items() if len(names) == key[1]), default=(-1, 0))
    versions = range(start + 1, max(commits, default=max(start, 0)) + 1)
    if any(version not in commits for version in versions):
        raise _refusal(table, "a log that lacks some commits")
    for name in checkpoints.get((start, parts), ()):
        checkpoint = pq.ParquetFile(pa.BufferReader(read(name)))
        for batch in checkpoint.iter_batches(
            columns=[kind for kind in _ACTIONS if kind in checkpoint.schema_arrow.names]
        ):
            yield from ({**action, "remove": None} for action in batch.to_pylist())
    for version in versions:
        yield from map(json.loads, filter(bytes.strip, read(commits[version]).splitlines()))


def _refusal(table: str, what: str) -> TokenmillError:
    return TokenmillError(
        f"{table} is a Delta table with {what}, which tokenmill cannot read. Export it to plain Parquet files, "
        "or read it in Python with a Delta library and pass its batches as the source."
    )
