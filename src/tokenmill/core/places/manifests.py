"""The record, in an output, of which files are ours and what we wrote into them. Folders and stores have the same."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import xxhash

from tokenmill.core.workspace.keys import hash_file
from tokenmill.core.workspace.records import read_record
from tokenmill.core.workspace.store import RECORD_NAME
from tokenmill.units import MB

MANIFEST_FORMAT = 2  # in format 1, only an upload had hashes and versions, under the key "uploads"
OWN_FOLDER = ".tokenmill"
MANIFEST = f"{OWN_FOLDER}/manifest.json"
SMALL_BYTES = 1 * MB  # to read such a file for its hash costs little


@dataclass(frozen=True)
class Claim:
    """One of our files."""

    part: str  # tokenizer, dataset, shards, report and so on
    hash: str | None = None
    version: str | None = None  # the place's own. While it stays the same, the file need not be read to be trusted.


@dataclass(frozen=True)
class Manifest:
    claims: Mapping[str, Claim] = field(default_factory=dict)
    sources: Sequence[str] | None = None  # the `source_mark` of each file that its shards were selected from

    @property
    def files(self) -> dict[str, str]:
        """The part of each file."""
        return {name: claim.part for name, claim in self.claims.items()}

    def stored(self, **more: object) -> bytes:
        contents = {name: [claim.hash, claim.version] for name, claim in self.claims.items()}
        record = {"format_version": MANIFEST_FORMAT, "files": self.files, "contents": contents, "sources": self.sources}
        return json.dumps(record | more, sort_keys=True).encode()


def read_manifest(content: bytes | None) -> Manifest:
    """A missing or damaged manifest claims no file, and none can claim one outside its folder."""
    try:
        record = json.loads(content or b"")
        details = record.get("contents") or record.get("uploads") or {}
        claims = {
            name: Claim(part, *details.get(name, ())) for name, part in record["files"].items() if is_inside(name)
        }
        return Manifest(claims, record.get("sources") and list(map(str, record["sources"])))
    except (ValueError, KeyError, TypeError, AttributeError):
        return Manifest()


def content_hash(content: Path | bytes) -> str:
    """A step's file is not read again: the record beside it has its hash."""
    if isinstance(content, bytes):
        return xxhash.xxh3_128_hexdigest(content)
    stored, stat = content.with_name(RECORD_NAME), content.stat()
    record = read_record(stored.read_bytes()) if stored.is_file() else None
    if (known := record and record.files.get(content.name)) and (known.size, known.mtime_ns) == (
        stat.st_size,
        stat.st_mtime_ns,
    ):
        return known.hash
    return hash_file(content)


def source_mark(path: str) -> str:
    """It lets a file be recognised wherever its folder is moved, without showing its name."""
    return xxhash.xxh3_64_hexdigest(json.dumps(path.rpartition("/")[2]).encode())


def is_inside(name: str) -> bool:
    return not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts  # either slash separates
