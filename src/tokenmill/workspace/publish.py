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
        nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise TokenmillError(f"Cannot write to {out}: {nearest} is a file. Choose another --out.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise TokenmillError(f"Cannot write to {out}: no permission for {nearest}. Choose another --out.")
        ours = published(out)
        for name in names:
            if name not in ours and os.path.lexists(out / name):
                raise TokenmillError(
                    f"{out / name} exists, and tokenmill did not write it. Move it away, or choose another --out."
                )


def published(out: Path) -> dict[str, str]:
    """The files that tokenmill wrote in `out`, each with the part (tokenizer, dataset, ...) that it belongs to."""
    try:
        files = json.loads((out / OWN_FOLDER / "manifest.json").read_bytes())["files"]
    except (FileNotFoundError, ValueError, KeyError):
        return {}
    return {name: part for name, part in files.items() if not name.startswith("/") and ".." not in name.split("/")}


def publish(out: Path, parts: Mapping[str, Outputs]) -> None:
    """Replace each named part of `out`. All is staged first, so a full disk leaves the earlier output whole."""
    owners = {name: part for part, outputs in parts.items() for name in outputs}
    staging = out / OWN_FOLDER / "staging"
    with explain_os_errors(out, "--out"):
        check_out(out, owners)
        staging.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(out / OWN_FOLDER / "lock"):
            earlier = published(out)
            shutil.rmtree(staging, ignore_errors=True)
            try:
                for name, part in owners.items():
                    _stage(parts[part][name], staging / name)
                _write_manifest(out, earlier | owners)
                for name in owners:
                    (out / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging / name).replace(out / name)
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


def _remove(out: Path, name: str) -> None:
    (out / name).unlink(missing_ok=True)
    with suppress(OSError):  # a folder that still holds anything stays
        for folder in PurePosixPath(name).parents[:-1]:
            (out / folder).rmdir()


def _write_manifest(out: Path, files: dict[str, str]) -> None:
    manifest = {"format_version": MANIFEST_FORMAT, "files": files}
    write_atomically(out / OWN_FOLDER / "manifest.json", json.dumps(manifest, indent=1, sort_keys=True).encode())
