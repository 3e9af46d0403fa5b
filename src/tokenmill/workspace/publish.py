"""Putting results into the user's folder. A manifest lists the files that are ours; no other is touched."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock

from tokenmill.errors import TokenmillError
from tokenmill.workspace.files import explain_os_errors, write_atomically

MANIFEST_FORMAT = 1
OWN_FOLDER = ".tokenmill"

# Names inside the output folder, in the order in which they appear. A path is hard-linked where possible.
Outputs = Mapping[str, Path | bytes]


def check_out(out: Path, names: Iterable[str] = ()) -> None:
    """Refuse, before any work, a folder that cannot be written or in which one of `names` is someone else's."""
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
        files = json.loads((out / OWN_FOLDER / "manifest.json").read_bytes())["files"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}
    return {name: part for name, part in files.items() if not name.startswith("/") and ".." not in name.split("/")}


def publish(out: Path, parts: Mapping[str, Outputs]) -> None:
    """Replace each named part of `out`. All is staged first, so a full disk leaves the earlier output whole."""
    owners = {name: part for part, outputs in parts.items() for name in outputs}
    staging = out / OWN_FOLDER / "staging"
    with explain_os_errors(out, "--out"):
        check_out(out)
        staging.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(out / OWN_FOLDER / "lock"):
            check_out(out, owners)
            earlier = published(out)
            shutil.rmtree(staging, ignore_errors=True)
            try:
                for name, part in owners.items():
                    _stage(parts[part][name], staging / name)
                _write_manifest(out, earlier | owners)
                _move_in(staging, out, owners)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            stale = {name for name, part in earlier.items() if part in parts and name not in owners}
            for name in stale:
                _remove(out, name)
            _write_manifest(out, {name: part for name, part in (earlier | owners).items() if name not in stale})


def _stage(content: Path | bytes, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        target.write_bytes(content)
        return
    try:
        os.link(content, target)
    except OSError:
        shutil.copyfile(content, target)


def _move_in(staging: Path, out: Path, names: Iterable[str]) -> None:
    """New names go first, so that the few renames that replace something come together. Ctrl-C waits for them."""
    pending = sorted(names, key=lambda name: os.path.lexists(out / name))
    for folder in {(out / name).parent for name in pending}:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        for name in pending:
            (staging / name).replace(out / name)
    except KeyboardInterrupt:
        _move_in(staging, out, [name for name in pending if (staging / name).exists()])
        raise


def _remove(out: Path, name: str) -> None:
    (out / name).unlink(missing_ok=True)
    with suppress(OSError):  # a folder that still holds anything stays
        for folder in PurePosixPath(name).parents[:-1]:
            (out / folder).rmdir()


def _write_manifest(out: Path, files: dict[str, str]) -> None:
    manifest = {"format_version": MANIFEST_FORMAT, "files": files}
    write_atomically(out / OWN_FOLDER / "manifest.json", json.dumps(manifest, indent=1, sort_keys=True).encode())
