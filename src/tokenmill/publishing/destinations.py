"""Writing an output to a folder or an address, and reading one back. Clients are imported only for an address."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from tokenmill.errors import TokenmillError
from tokenmill.sources.secrets import expand_references, guard_client_logs, is_url, path_of, unhide, without_secrets
from tokenmill.workspace import publish as folders
from tokenmill.workspace.files import explain_os_errors
from tokenmill.workspace.leases import lease
from tokenmill.workspace.publish import OWN_FOLDER, Outputs
from tokenmill.workspace.store import Workspace

if TYPE_CHECKING:
    from tokenmill.publishing.uploads import Store

Place = str | os.PathLike[str]

_CHAINED = re.compile(r"(\w+::)+\w+://")  # fsspec's simplecache::s3://bucket
_ONE_SLASH = re.compile(r"([a-z][a-z0-9+]+):[/\\](?![/\\])", re.I)  # a drive has one letter


def is_address(place: Place) -> bool:
    text = os.fspath(place)
    if found := _ONE_SLASH.match(text):
        raise TokenmillError(
            f"{without_secrets(found[1] + '://' + text[found.end() :])} was given with one slash after {found[1]}:, "
            "as pathlib.Path writes it. Pass the address as a string, with both slashes."
        )
    return bool(is_url(text) or _CHAINED.match(text)) and not text.lower().startswith("file://")


def located(out: Place, name: str = "") -> Path | str:
    """Where a file of the output is, for people and for what a function returns."""
    if not is_address(out):
        return _folder(out) / name
    return f"{without_secrets(os.fspath(out)).rstrip('/')}/{name}".rstrip("/")


def check_out(out: Place, names: Iterable[str] = (), *, hub_token: str | None = None) -> None:
    """Refuse, before any work, a place that cannot be written or in which one of `names` is someone else's."""
    if not is_address(out):
        return folders.check_out(_folder(out), names)
    from tokenmill.publishing.uploads import check_store

    check_store(_store(out, hub_token), list(names))


def published(out: Place, *, hub_token: str | None = None) -> dict[str, str]:
    """The files that tokenmill wrote there, each with its part."""
    if not is_address(out):
        return folders.published(_folder(out))
    from tokenmill.publishing.uploads import read_claims

    return {name: claim.part for name, claim in read_claims(_store(out, hub_token), folders.MANIFEST).items()}


def read_output(out: Place, name: str, *, hub_token: str | None = None) -> bytes | None:
    """A small file of the output, or None if it is not there."""
    if is_address(out):
        return _store(out, hub_token).read(name)
    path = _folder(out) / name
    return path.read_bytes() if path.is_file() else None


def publish(out: Place, parts: Mapping[str, Outputs], *, hub_token: str | None = None) -> None:
    """Replace each named part of the output."""
    if not is_address(out):
        return folders.publish(_folder(out), parts)
    from tokenmill.publishing.uploads import upload

    upload(_store(out, hub_token), parts)


@contextmanager
def drafts_folder(out: Place) -> Iterator[Path]:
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


def local_copy(place: Place, *, parts: Collection[str] | None = None, hub_token: str | None = None) -> Path:
    """An output, or a folder of one, on this machine. An address is copied into the workspace, once for each version.

    Of a whole output at an address, only the named `parts` are copied.
    """
    if not is_address(place):
        for folder in (_folder(place), *_folder(place).absolute().parents[:2]):
            folders.finish_publishing(folder)
        return _folder(place)
    from tokenmill.publishing.local_copies import copy_to_workspace

    return copy_to_workspace(_store(place, hub_token, to_write=False), parts)


def _folder(place: Place) -> Path:
    return Path(path_of(os.fspath(place))).expanduser()


def _store(place: Place, hub_token: str | None, to_write: bool = True) -> "Store":
    given = unhide(os.fspath(place))
    url, name = (re.sub(r"(?<=[^/:])/+$", "", form) for form in (expand_references(given), without_secrets(given)))
    guard_client_logs()
    if url.lower().startswith(("http://", "https://")):
        raise TokenmillError(
            f"Cannot {'write to' if to_write else 'list the files at'} {name}, which is a web address. "
            "Use a folder, an object store such as s3://BUCKET/PATH, or hf://datasets/OWNER/NAME."
        )
    if url.startswith("hf://") and not url.startswith("hf://buckets/"):
        from tokenmill.publishing.hub_store import HubStore

        return HubStore.at(url, hub_token)
    from tokenmill.publishing.bucket_store import BucketStore

    return BucketStore.at(url, name, hub_token, to_write)
