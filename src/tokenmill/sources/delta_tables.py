"""The files that make the latest version of a Delta table. Its folder also keeps those of earlier versions."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import TokenmillError

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_ACTIONS = ("add", "remove", "metaData", "protocol", "sidecar")
# With these, the Parquet files are still the table's rows as they are, or the log says for which file they are not.
_HARMLESS_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


def live_files(table: str, log: Iterable[str], read: Callable[[str], bytes]) -> list[str]:
    """Paths inside the table. `log` has the names of the files in its _delta_log, and `read` reads one of them."""
    files: dict[tuple[str, str], Any] = {}  # a commit may add a file with a deletion vector, and remove it without
    latest: dict[str, Any] = {}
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


def _actions(table: str, log: list[str], read: Callable[[str], bytes]) -> Iterator[dict[str, Any]]:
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
