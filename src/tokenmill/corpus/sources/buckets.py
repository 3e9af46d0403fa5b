"""The listing of a source in S3, GCS, Azure and whatever else fsspec can open."""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tokenmill.core.places.addresses import Address
from tokenmill.core.places.bucket_store import BucketStore, Denied, Info, nothing_at
from tokenmill.core.places.remote import (
    RemoteFile,
    read_whole,
)
from tokenmill.corpus.sources.configs import CARD
from tokenmill.corpus.sources.listings import Listing, is_glob, literal_folder, remote_listing

T = TypeVar("T")


def bucket_listing(address: Address, hub_token: str | None) -> Listing:
    """An object, the objects under a prefix, or those that match a glob."""
    store = BucketStore.at(address, hub_token)
    name, path, filesystem = store.name, store.root, store.filesystem
    root, found = store.ask(partial(_look_up, store))
    is_file = path in found
    pattern = None if root.rstrip("/") == path else path.removeprefix(root)
    shown_root = name[: name.rfind("/") + 1] if is_file else literal_folder(name) if pattern else name.rstrip("/") + "/"

    def file(rest: str) -> RemoteFile:
        return store.file(root + rest, name if is_file else shown_root + rest, found[root + rest])

    def beside(request: Callable[[str], T], rest: str) -> T | None:
        """Outside of what the user named there may be nothing, or no right to look."""

        def attempt() -> T | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return request(posixpath.normpath(root + rest))
            return None

        with suppress(Denied):
            return store.ask(attempt)
        return None

    def read(rest: str) -> bytes:
        info = found.get(root + rest) or beside(filesystem.info, rest)
        key = posixpath.normpath(root + rest)
        return read_whole(store.file(key, shown_root + rest, info)) if info and info["size"] else b""

    def names_in(folder: str) -> list[str]:
        return [key.rpartition("/")[2] for key in beside(partial(filesystem.ls, detail=False), folder) or ()]

    if is_file:
        listing = Listing(name, shown_root, "file", [str(pattern)], file, [CARD])
    else:
        listing = remote_listing(name, shown_root, pattern, {key.removeprefix(root) for key in found}, file)
    if pattern and not listing.paths:
        raise nothing_at(name)
    above = tuple(root.strip("/").split("/")[3 if store.is_on_hub else 1 :])  # the bucket has no folder above it
    return replace(listing, read=read, names_in=names_in, above=above)


def _look_up(store: BucketStore) -> tuple[str, dict[str, Info]]:
    """The folder that was listed, or that of a single object, and the objects that were found."""
    filesystem, path = store.filesystem, store.root
    root, found = path + "/", {}
    with suppress(FileNotFoundError):
        if (info := filesystem.info(path))["type"] == "file":
            return path[: path.rfind("/") + 1], {path: info}
        found = filesystem.find(path, detail=True)
    if not found and is_glob(path):
        root = literal_folder(path)
        depth = None if "**" in path else path.count("/") - root.count("/") + 2  # one more, for records
        found = filesystem.find(root, maxdepth=depth, detail=True)
    if not (files := {key: info for key, info in found.items() if info["type"] == "file" and not key.endswith("/")}):
        raise nothing_at(store.name)
    return root, files
