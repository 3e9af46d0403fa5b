"""A folder of this machine as the place of an output. New files are staged beside it, and then renamed."""

import json
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock

from tokenmill.core.places.manifests import (
    MANIFEST,
    OWN_FOLDER,
    SMALL_BYTES,
    Claim,
    Manifest,
    content_hash,
    is_inside,
    read_manifest,
)
from tokenmill.core.places.replacement import BLOCKER, Replacement, Update, plan_replacement
from tokenmill.core.places.stores import Store
from tokenmill.core.workspace.files import explain_os_errors, link_or_copy, write_atomically
from tokenmill.core.workspace.keys import hash_file
from tokenmill.errors import TokenmillError
from tokenmill.units import MB

_JOURNAL = f"{OWN_FOLDER}/publishing.json"  # exists while staged files are moved in, and says how to finish that
_STAGING = f"{OWN_FOLDER}/staging"
_LOCK = f"{OWN_FOLDER}/lock"
# Copying a folder gives its files new times, one soon after the other.
_COPY_PAUSE_SECONDS = 0.25
_COPY_BYTES_PER_SECOND = 10 * MB
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # as Arrow writes it


class _OnDisk(NamedTuple):
    path: Path
    version: str | None  # None if it is small, since it can then be changed within one tick of the clock


class FolderStore(Store[_OnDisk]):
    journal = _JOURNAL

    def __init__(self, root: Path) -> None:
        self.root, self.name = root, str(root)

    def read(self, name: str) -> bytes | None:
        path = self.root / name
        return path.read_bytes() if path.is_file() else None

    def names_in(self, folder: str) -> list[str]:
        return [f"{folder}/{path.name}" for path in (self.root / folder).glob("*")]

    def present(self, names: Iterable[str]) -> dict[str, _OnDisk]:
        found = {}
        for name in names:
            if (path := self.root / name).is_dir():
                raise self._foreign(name)
            if os.path.lexists(path):
                is_large = path.is_file() and path.stat().st_size > SMALL_BYTES
                found[name] = _OnDisk(path, _version(path) if is_large else None)
        return found

    def manifest(self) -> Manifest:
        return _with_known_edits(self.root, super().manifest())

    def claims(self) -> dict[str, Claim]:
        finish_publishing(self.root)
        return super().claims()

    def check(self, names: Collection[str]) -> dict[str, Claim]:
        with explain_os_errors(self.root, "--out"):
            return super().check(names)

    def check_writable(self, names: Collection[str]) -> None:
        out = self.root
        for folder in sorted({out, out / OWN_FOLDER, *((out / name).parent for name in names)}):
            nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
            if not nearest.is_dir():
                raise TokenmillError(f"Cannot write to {out}: {nearest} is not a folder. Choose another --out.")
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise TokenmillError(f"Cannot write to {out}: no permission for {nearest}. Choose another --out.")

    def publish(self, update: Update) -> None:
        """All is staged first, so a full disk leaves the earlier output whole."""
        out = self.root
        with explain_os_errors(out, "--out"):
            self.check_writable(())
            (out / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
            with FileLock(out / _LOCK):
                _follow_journal(out)
                earlier = self.manifest()
                try:
                    new = self._stage(update, earlier, {})
                    new = self._stage(update := update.with_report(), earlier, new)
                    old = update.replaced(earlier.claims)
                    unchanged = {name for name in new if not (out / _STAGING / name).exists()}
                    plan = plan_replacement(Manifest(old).files, update.files, unchanged)
                    for name in unchanged.intersection(plan.late):  # an index is taken away while the others change
                        link_or_copy(out / name, out / _STAGING / name)
                    write_atomically(out / _JOURNAL, update.manifest(earlier, new).stored(plan=asdict(plan)))
                    _follow_journal(out)
                finally:
                    _follow_journal(out)  # after Ctrl-C, this finishes the renames or clears what was staged

    def _stage(self, update: Update, earlier: Manifest, done: dict[str, Claim]) -> dict[str, Claim]:
        """Put the files that differ from those in the folder beside their place, and give the claims to all."""
        contents = {name: content for name, content in update.contents.items() if name not in done}
        hashes = {name: content_hash(content) for name, content in contents.items()}
        self.check_writable(contents)
        replaced = [name for name in update.replaced(earlier.claims) if name not in done]
        self.present_and_ours([*contents, *replaced], earlier.claims)
        out, claims, parts = self.root, dict(done), update.files
        for name, content in contents.items():
            path = out / name
            is_equal = name in earlier.claims and earlier.claims[name].hash == hashes[name]
            if not (is_equal and _may_stay(path, content)):
                path = out / _STAGING / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    path.write_bytes(content)
                else:
                    link_or_copy(content, path)
            claims[name] = Claim(parts[name], hashes[name], _version(path))
        return claims

    def _hash(self, file: _OnDisk, claim: Claim) -> str | None:
        return hash_file(file.path) if file.path.is_file() and not _is_cut_shard(file.path, claim) else None

    def _shown(self, name: str) -> str:
        return str(self.root / name)


def _is_cut_shard(path: Path, claim: Claim) -> bool:
    """Nobody edits a shard by cutting it off in the middle. It is damaged, and a rerun mends it."""
    written, size = (claim.version or "").partition("-")[0], path.stat().st_size
    if path.suffix != ".arrow" or not written.isdigit() or size >= int(written):
        return False
    with open(path, "rb") as file:
        file.seek(max(0, size - len(_END_OF_STREAM)))
        return file.read() != _END_OF_STREAM


def _with_known_edits(out: Path, manifest: Manifest) -> Manifest:
    """Format 1 had no hashes. There a file counts as changed if it is newer, and no copying explains that."""
    claims = dict(manifest.claims)
    stats = {name: (out / name).stat() for name in claims if not claims[name].hash and (out / name).is_file()}
    latest = (out / MANIFEST).stat().st_mtime if stats else 0
    for name, stat in sorted(stats.items(), key=lambda item: item[1].st_mtime):
        if stat.st_mtime - latest > _COPY_PAUSE_SECONDS + stat.st_size / _COPY_BYTES_PER_SECOND:
            claims[name] = Claim(claims[name].part, "unknown")
        else:
            latest = max(latest, stat.st_mtime)
    return replace(manifest, claims=claims)


def _version(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size}-{stat.st_mtime_ns}"


def finish_publishing(out: Path) -> None:
    """If a run was killed while it moved its files into `out`, move in the rest."""
    if os.path.exists(out / _JOURNAL):
        with explain_os_errors(out, "--out"), FileLock(out / _LOCK):
            _follow_journal(out)


def _may_stay(path: Path, content: Path | bytes) -> bool:
    """An equal file on the same disk is still replaced, by a link, so that it takes its space once."""
    if isinstance(content, bytes) or not path.is_file():
        return path.is_file()
    return path.stat().st_dev != content.stat().st_dev or path.samefile(content)


def _follow_journal(out: Path) -> None:
    """Do what is left of the journal's plan, if there is one. It can be stopped at any line, and called again."""
    if (out / _JOURNAL).exists():
        journal = (out / _JOURNAL).read_bytes()
        if plan := _read_plan(journal):
            _move_in(out, plan)
            write_atomically(out / MANIFEST, read_manifest(journal).stored())
        (out / _JOURNAL).unlink()
    shutil.rmtree(out / _STAGING, ignore_errors=True)


def _read_plan(journal: bytes) -> Replacement | None:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        lists = json.loads(journal)["plan"]
        if all(is_inside(name) for names in lists.values() for name in names):
            return Replacement(**lists)
    return None


def _move_in(out: Path, plan: Replacement) -> None:
    staged = {name for name in (*plan.early, *plan.late) if (out / _STAGING / name).exists()}
    moved = {*plan.early, *plan.late} - staged
    for folder in {(out / name).parent for name in (*staged, *plan.blockers)}:
        folder.mkdir(parents=True, exist_ok=True)
    for name in filter(staged.__contains__, plan.early):
        (out / _STAGING / name).replace(out / name)
    for name in plan.blockers:
        (out / name).write_bytes(BLOCKER)
    for name in (*plan.withdrawn, *plan.stale):
        if name not in moved and not name.endswith(".arrow"):
            (out / name).unlink(missing_ok=True)
    for name in filter(staged.__contains__, plan.late):
        (out / _STAGING / name).replace(out / name)
    for name in (*plan.blockers, *plan.stale):  # removing token shards is slow, so it waits until the new ones open
        _remove(out, name)


def _remove(out: Path, name: str) -> None:
    (out / name).unlink(missing_ok=True)
    with suppress(OSError):  # a folder that still holds anything stays
        for folder in PurePosixPath(name).parents[:-1]:
            (out / folder).rmdir()
