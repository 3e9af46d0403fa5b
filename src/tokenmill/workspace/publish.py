"""Putting results into the user's folder. A manifest lists the files that are ours; no other is touched."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath, PureWindowsPath

from filelock import FileLock

from tokenmill.errors import TokenmillError
from tokenmill.workspace.files import explain_os_errors, link_or_copy, write_atomically
from tokenmill.workspace.replacement import BLOCKER, Replacement, plan_replacement

MANIFEST_FORMAT = 1
OWN_FOLDER = ".tokenmill"
MANIFEST = f"{OWN_FOLDER}/manifest.json"
_JOURNAL = f"{OWN_FOLDER}/publishing.json"  # exists while staged files are moved in, and says how to finish that
_STAGING = f"{OWN_FOLDER}/staging"
_LOCK = f"{OWN_FOLDER}/lock"

# Names inside the output folder, in the order in which they appear. A path is hard-linked where possible.
Outputs = Mapping[str, Path | bytes]


def check_out(out: Path, names: Iterable[str] = ()) -> None:
    """Refuse, before any work, a folder that cannot be written or in which one of `names` is someone else's."""
    finish_publishing(out)
    _check(out, names)


def _check(out: Path, names: Iterable[str]) -> None:
    with explain_os_errors(out, "--out"):
        targets = {name: out / name for name in names}
        for folder in sorted({out, out / OWN_FOLDER, *(path.parent for path in targets.values())}):
            _check_writable(out, folder)
        ours = published(out)
        for name, path in targets.items():
            if os.path.lexists(path) and (name not in ours or path.is_dir()):
                raise TokenmillError(
                    f"{out / name} exists, and tokenmill did not write it. Move it away, or choose another --out."
                )


def _check_writable(out: Path, folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise TokenmillError(f"Cannot write to {out}: {nearest} is not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise TokenmillError(f"Cannot write to {out}: no permission for {nearest}. Choose another --out.")


def published(out: Path) -> dict[str, str]:
    """The files that tokenmill wrote in `out`, each with the part (tokenizer, dataset, ...) that it belongs to."""
    try:
        return manifest_files((out / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}


def manifest_files(manifest: bytes) -> dict[str, str]:
    """A damaged manifest claims no file, and none can claim one outside its folder."""
    try:
        return {name: part for name, part in json.loads(manifest)["files"].items() if is_inside(name)}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def publish(out: Path, parts: Mapping[str, Outputs]) -> None:
    """Replace each named part of `out`. All is staged first, so a full disk leaves the earlier output whole."""
    contents = {name: content for outputs in parts.values() for name, content in outputs.items()}
    new = {name: part for part, outputs in parts.items() for name in outputs}
    with explain_os_errors(out, "--out"):
        _check(out, ())
        (out / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        with FileLock(out / _LOCK):
            _follow_journal(out)
            _check(out, new)
            earlier = published(out)
            old = {name: part for name, part in earlier.items() if part in parts}
            plan = plan_replacement(old, new, {name for name in new if _holds(out / name, contents[name])})
            files = {name: part for name, part in earlier.items() if name not in old} | new
            journal = {"format_version": MANIFEST_FORMAT, "files": files, "plan": asdict(plan)}
            try:
                for name in (*plan.early, *plan.late):
                    _stage(contents[name], out / _STAGING / name)
                write_atomically(out / _JOURNAL, json.dumps(journal).encode())
                _follow_journal(out)
            finally:
                _follow_journal(out)  # after Ctrl-C, this finishes the renames or clears what was staged


def finish_publishing(out: Path) -> None:
    """If a run was killed while it moved its files into `out`, move in the rest."""
    if os.path.exists(out / _JOURNAL):
        with explain_os_errors(out, "--out"), FileLock(out / _LOCK):
            _follow_journal(out)


def is_inside(name: str) -> bool:
    return not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts  # either slash separates


def _holds(path: Path, content: Path | bytes) -> bool:
    if not path.is_file():
        return False
    if isinstance(content, bytes):
        return path.stat().st_size == len(content) and path.read_bytes() == content
    # An equal file on the same disk is still replaced, by a link, so that it takes its space once.
    is_copy = path.stat().st_dev != content.stat().st_dev
    return filecmp.cmp(path, content, shallow=False) if is_copy else path.samefile(content)


def _stage(content: Path | bytes, target: Path) -> None:
    if isinstance(content, bytes):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    else:
        link_or_copy(content, target)


def _follow_journal(out: Path) -> None:
    """Do what is left of the journal's plan, if there is one. It can be stopped at any line, and called again."""
    if (out / _JOURNAL).exists():
        journal = (out / _JOURNAL).read_bytes()
        if plan := _read_plan(journal):
            _move_in(out, plan)
            _write_manifest(out, manifest_files(journal))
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


def _write_manifest(out: Path, files: dict[str, str]) -> None:
    manifest = {"format_version": MANIFEST_FORMAT, "files": files}
    write_atomically(out / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True).encode())
