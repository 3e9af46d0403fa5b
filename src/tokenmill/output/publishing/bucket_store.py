"""A folder in S3, GCS, Azure or any other file system of fsspec, as a place for outputs."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from tokenmill.core.places.manifests import OWN_FOLDER
from tokenmill.core.places.remote import LOOKUP_ATTEMPTS, TRANSFER_ATTEMPTS, RemoteFile, retried
from tokenmill.core.places.replacement import GLOBBED, Outputs
from tokenmill.corpus.sources.buckets import explained, open_bucket, remote_file
from tokenmill.errors import TokenmillError

T = TypeVar("T")

_UPLOADS_AT_ONCE = 4


@dataclass
class BucketStore:
    name: str
    url: str = field(repr=False)
    filesystem: Any = field(repr=False)
    root: str
    action: str  # for messages
    globbed: ClassVar[tuple[str, ...]] = GLOBBED
    atomic_changes = 0

    @classmethod
    def at(cls, url: str, name: str, hub_token: str | None, to_write: bool) -> Self:
        filesystem, root = open_bucket(url, name, hub_token, may_be_public=not to_write)
        if not root and filesystem.async_impl:
            raise TokenmillError(f"{name} names no bucket. Add one, and a path in it.")
        return cls(name, url, filesystem, root, "write to" if to_write else "read")

    def check_writable(self) -> None:
        probe = f"{OWN_FOLDER}/probe-{uuid.uuid4().hex}"
        self._ask(partial(self._put, probe, b"probe"))
        self._ask(partial(self._remove, probe))

    def files(self, folder: str, recursive: bool = False) -> dict[str, RemoteFile]:
        def listing() -> list[dict[str, Any]]:
            path = self._path(folder)
            self.filesystem.invalidate_cache()
            with suppress(FileNotFoundError):
                if recursive:
                    return list(self.filesystem.find(path, detail=True).values())
                return self.filesystem.ls(path, detail=True)
            return []

        found = {info["name"]: info for info in self._ask(listing) if info["type"] == "file"}
        inside = {path.removeprefix(f"{self.root}/"): path for path in found if path.startswith(f"{self.root}/")}
        return {
            name: remote_file(self.filesystem, self.url, path, f"{self.name}/{name}", found[path])
            for name, path in inside.items()
            if name and not name.endswith("/")
        }

    def read(self, name: str) -> bytes | None:
        def content() -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return self.filesystem.cat_file(self._path(name))
            return None

        return self._ask(content)

    def write(self, contents: Outputs, removed: Sequence[str] = ()) -> None:
        self._do_all([partial(self._remove, name) for name in removed])
        self._do_all([partial(self._put, name, content) for name, content in contents.items()])

    def prepare(self, contents: Outputs) -> None: ...

    def protections(self) -> Outputs:
        return {}

    def descriptions(self, names: Iterable[str]) -> Outputs:
        return {}

    def parent(self) -> tuple[Self, str] | None:
        above, _, own_name = self.root.rpartition("/")
        return (replace(self, name=self.name.rpartition("/")[0], root=above), own_name) if above else None

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")

    def _put(self, name: str, content: Path | bytes) -> None:
        path = self._path(name)
        if not self.filesystem.async_impl:  # an object store has no folders, and would create a mistyped bucket
            self.filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(content, bytes):
            self.filesystem.pipe_file(path, content)
        else:
            self.filesystem.put_file(str(content), path)

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.rm_file(self._path(name))

    def _do_all(self, requests: list[Callable[[], None]]) -> None:
        # Clients of other kinds, such as FTP's, hold one connection that threads cannot share.
        pool = ThreadPoolExecutor(_UPLOADS_AT_ONCE if self.filesystem.async_impl else 1, "upload")
        try:
            list(pool.map(partial(self._ask, attempts=TRANSFER_ATTEMPTS), requests))
        finally:
            pool.shutdown(cancel_futures=True)

    def _ask(self, request: Callable[[], T], attempts: int = LOOKUP_ATTEMPTS) -> T:
        def attempt() -> T:
            with explained(self.name, self.url, self.action):
                return request()

        return retried(self.name, attempt, attempts=attempts, action=self.action)
