"""Writing an output to a folder or an address, and reading one back. Clients are imported only for an address."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from tokenmill.core.places.addresses import Location, is_address, parse_address, path_of
from tokenmill.core.places.folder_store import FolderStore, finish_publishing
from tokenmill.core.places.manifests import OWN_FOLDER, source_mark
from tokenmill.core.places.remote_store import RemoteStore
from tokenmill.core.places.replacement import Outputs, Update
from tokenmill.core.places.secrets import (
    without_secrets,
)
from tokenmill.core.places.stores import Store
from tokenmill.core.workspace.files import explain_os_errors
from tokenmill.core.workspace.leases import lease
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.store import Workspace
from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.shard_names import renamed_to_stay
from tokenmill.output.publishing.tokenizer_folders import keeping_dataset_whole, refuse_foreign_files

_MOST_MARKS = 10_000


def located(out: Location, name: str = "") -> Path | str:
    """Where a file of the output is, for people and for what a function returns."""
    if not is_address(out):
        return _folder(out) / name
    return f"{without_secrets(os.fspath(out)).rstrip('/')}/{name}".rstrip("/")


def check_out(
    out: Location, names: Collection[str] = (), *, hub_token: str | None = None, may_write: bool = True
) -> None:
    """Refuse, before any work, a place that cannot be written, or in which writing `names` would lose something.

    Only a write shows whether an address can be written. On the Hub it also creates the repository.
    """
    store = _store(out, hub_token)
    if may_write or not is_address(out):
        store.check_writable(names)
    elif not store.exists():
        return
    refuse_foreign_files(store, names, store.check(names))


def check_inputs(
    out: Location, parts: Collection[str], inputs: Sequence[SourceFile], *, hub_token: str | None = None
) -> None:
    """Refuse to replace parts of the output from which the run itself reads."""
    if is_address(out):
        inside = {file.name: file.name for file in inputs if file.name.startswith(f"{located(out)}/")}
    else:
        # Links are followed only for the files that can be one of ours.
        ours = [_folder(out) / name for name in published(out)]
        inodes = {path.stat().st_ino for path in ours if path.exists()}
        inside = {
            os.path.realpath(file.path): file.name for file in inputs if file.stamp and file.stamp.inode in inodes
        }
    for name, part in published(out, hub_token=hub_token).items() if inside else ():
        place = located(out, name)
        if part in parts and (read := inside.get(place if isinstance(place, str) else os.path.realpath(place))):
            raise TokenmillError(
                f"This run reads {read}, and would replace it in {located(out)}. Choose another --out."
            )


def published(out: Location, *, hub_token: str | None = None) -> dict[str, str]:
    """The files that tokenmill wrote there, each with its part."""
    return {name: claim.part for name, claim in _store(out, hub_token).claims().items()}


def with_lasting_names(
    out: Location, parts: Mapping[str, Outputs], *, hub_token: str | None = None
) -> dict[str, Outputs]:
    """At an address, a shard that is there already keeps its name. In a folder a new name costs only a link."""
    return renamed_to_stay(parts, _store(out, hub_token).claims()) if is_address(out) else dict(parts)


def read_output(out: Location, name: str, *, hub_token: str | None = None) -> bytes | None:
    """A small file of the output, or None if it is not there."""
    return _store(out, hub_token).read(name)


def publish(
    out: Location,
    parts: Mapping[str, Outputs],
    *,
    report: Callable[[], Outputs] | None = None,
    sources: Sequence[SourceFile] = (),
    warn: Callable[[str], None] = lambda message: None,
    hub_token: str | None = None,
) -> None:
    """Replace each named part of the output.

    `report` makes the part of that name once the others have been sent. `sources` are the files behind the shards.
    """
    store = _store(out, hub_token)
    marks = sorted({source_mark(file.name) for file in sources[:_MOST_MARKS]})
    ours = store.claims()
    update = keeping_dataset_whole(store, Update(parts, report, marks), ours)
    refuse_foreign_files(store, update.files, ours)
    for notice in update.notices:
        warn(notice)
    store.publish(update)


@contextmanager
def drafts_folder(out: Location) -> Iterator[Path]:
    """A folder for files until they are published: on the disk of `out`, or in the workspace for an address."""
    if is_address(out):
        root = Workspace.open().root
        with (
            lease(root),
            explain_os_errors(root, "$TOKENMILL_WORKSPACE"),
            tempfile.TemporaryDirectory(prefix="spool-", dir=root / "partial") as folder,
        ):
            yield Path(folder)
        return
    drafts = _folder(out) / OWN_FOLDER / "export"
    with explain_os_errors(_folder(out), "--out"):
        drafts.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(drafts.with_suffix(".lock")):
            shutil.rmtree(drafts, ignore_errors=True)  # left by a killed run
            drafts.mkdir()
            try:
                yield drafts
            finally:
                shutil.rmtree(drafts, ignore_errors=True)


def local_copy(place: Location, *, parts: Collection[str] | None = None, hub_token: str | None = None) -> Path:
    """An output, or a folder of one, on this machine. An address is copied into the workspace, once for each version.

    Of a whole output at an address, only the named `parts` are copied.
    """
    if not is_address(place):
        for folder in (_folder(place), *_folder(place).absolute().parents[:2]):
            finish_publishing(folder)
        return _folder(place)
    from tokenmill.output.publishing.local_copies import copy_to_workspace

    return copy_to_workspace(_remote_store(place, hub_token, to_write=False), parts)


def _folder(place: Location) -> Path:
    return Path(path_of(os.fspath(place))).expanduser()


def _store(out: Location, hub_token: str | None) -> Store[Any]:
    return _remote_store(out, hub_token, to_write=True) if is_address(out) else FolderStore(_folder(out))


def _remote_store(place: Location, hub_token: str | None, to_write: bool) -> RemoteStore:
    address = parse_address(os.fspath(place))
    url, name = (re.sub(r"(?<=[^/:])/+$", "", form) for form in (address.url, address.name))
    address = replace(address, url=url, name=name)
    if address.kind == "web":
        raise TokenmillError(
            f"Cannot {'write to' if to_write else 'list the files at'} {name}, which is a web address. "
            "Use a folder, an object store such as s3://BUCKET/PATH, or hf://datasets/OWNER/NAME."
        )
    if address.kind == "hub":
        from tokenmill.output.publishing.cards import HubOutput

        return HubOutput.at(address, hub_token)
    from tokenmill.core.places.bucket_store import BucketStore

    return BucketStore.at(address, hub_token, to_write)
