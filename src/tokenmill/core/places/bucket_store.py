"""A folder in S3, GCS, Azure or any other file system of fsspec, to fetch from and to publish to."""

import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import fsspec

from tokenmill.core.places.addresses import Address
from tokenmill.core.places.manifests import OWN_FOLDER
from tokenmill.core.places.remote import (
    HUB_REQUESTS,
    LOOKUP_ATTEMPTS,
    PLAIN_REQUESTS,
    TRANSFER_ATTEMPTS,
    RemoteFile,
    Transient,
    changed,
    retried,
)
from tokenmill.core.places.remote_store import RemoteStore
from tokenmill.core.places.replacement import Outputs
from tokenmill.core.places.secrets import guarded_logs, scrub, without_secrets
from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError
from tokenmill.units import MB
from tokenmill.wording import install_extra

T = TypeVar("T")
Info = Mapping[str, Any]  # what fsspec says of an object

_UPLOADS_AT_ONCE = 4
_BLOCK_BYTES = 16 * MB
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_VERSION_FIELDS = ("ETag", "etag", "generation", "xet_hash", "LastModified", "last_modified", "mtime")
_ABOUT_ACCESS = re.compile("Credential|Auth|Permission|Profile|Forbidden|Refresh")


class Denied(TokenmillError):
    """The store will not let us do this, however often we ask."""


@dataclass(frozen=True, repr=False)
class BucketReader:
    name: str
    filesystem: Any
    path: str
    validator: str | None

    def read(self, start: int, end: int | None) -> Iterator[bytes]:
        with _explained(self.name):
            end = self.filesystem.size(self.path) if end is None else end
            for position in range(start, end, _BLOCK_BYTES):
                wanted = min(_BLOCK_BYTES, end - position)
                block = self.filesystem.cat_file(self.path, start=position, end=position + wanted)
                if len(block) != wanted:
                    self.confirm_version()
                    raise Transient(f"the store sent {len(block):,} bytes in place of {wanted:,}")
                yield block

    def confirm_version(self) -> None:
        if _validator(retried(self.name, self._info)) != self.validator:
            raise changed(self.name)

    def _info(self) -> Info:
        with _explained(self.name):
            self.filesystem.invalidate_cache(self.path)
            return self.filesystem.info(self.path)


@dataclass
class BucketStore(RemoteStore):
    name: str
    url: str = field(repr=False)
    filesystem: Any = field(repr=False)
    root: str
    action: str  # for messages

    @classmethod
    def at(cls, address: Address, hub_token: str | None, to_write: bool = False) -> Self:
        """Without credentials, a bucket may still be read if it is public."""
        url, name, scheme = address.url, address.name, _scheme(address.url)
        _check_scheme(scheme, url, name)
        options = {"token": hub_token, "skip_instance_cache": True} if scheme == "hf" else {"use_listings_cache": False}

        def opened() -> tuple[Any, str]:
            with _explained(name, url):
                filesystem, path = fsspec.url_to_fs(url, **options)
                if not to_write and _EXTRAS.get(scheme) == "s3" and _lacks_credentials(filesystem, path):
                    filesystem, path = fsspec.url_to_fs(url, anon=True, **options)
                return filesystem, path.rstrip("/")

        filesystem, root = retried(name, opened)
        if not root and filesystem.async_impl:
            raise TokenmillError(f"{name} names no bucket. Add one, and a path in it.")
        return cls(name, url, filesystem, root, "write to" if to_write else "read")

    @property
    def is_on_hub(self) -> bool:
        return _scheme(self.url) == "hf"

    def file(self, path: str, name: str, info: Info) -> RemoteFile:
        """The object at `path` of the file system."""
        validator = _validator(info)
        version = make_key(_scheme(self.url), path, validator, info["size"]) if validator else None
        reader = BucketReader(name, self.filesystem, path, validator)
        cost = HUB_REQUESTS if self.is_on_hub else PLAIN_REQUESTS
        return RemoteFile(name, path.rpartition("/")[2], info["size"], version, reader, cost, etag=validator)

    def check_writable(self, names: Collection[str]) -> None:
        probe = f"{OWN_FOLDER}/probe-{uuid.uuid4().hex}"
        self.ask(partial(self._put, probe, b"probe"))
        self.ask(partial(self._remove, probe))

    def files(self, folder: str, recursive: bool = False) -> dict[str, RemoteFile]:
        def listing() -> list[Info]:
            path = self._path(folder)
            self.filesystem.invalidate_cache()
            with suppress(FileNotFoundError):
                if recursive:
                    return list(self.filesystem.find(path, detail=True).values())
                return self.filesystem.ls(path, detail=True)
            return []

        found = {info["name"]: info for info in self.ask(listing) if info["type"] == "file"}
        inside = {path.removeprefix(f"{self.root}/"): path for path in found if path.startswith(f"{self.root}/")}
        return {
            name: self.file(path, f"{self.name}/{name}", found[path])
            for name, path in inside.items()
            if name and not name.endswith("/")
        }

    def read(self, name: str) -> bytes | None:
        def content() -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return self.filesystem.cat_file(self._path(name))
            return None

        return self.ask(content)

    def write(self, contents: Outputs, removed: Sequence[str] = ()) -> None:
        self._do_all([partial(self._remove, name) for name in removed])
        self._do_all([partial(self._put, name, content) for name, content in contents.items()])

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
            list(pool.map(partial(self.ask, attempts=TRANSFER_ATTEMPTS), requests))
        finally:
            pool.shutdown(cancel_futures=True)

    def ask(self, request: Callable[[], T], attempts: int = LOOKUP_ATTEMPTS) -> T:
        def attempt() -> T:
            with _explained(self.name, self.url, self.action):
                return request()

        return retried(self.name, attempt, attempts=attempts, action=self.action)


@contextmanager
def _explained(name: str, url: str = "", action: str = "read") -> Iterator[None]:
    """A failure that may pass becomes `Transient`, and any other a message."""
    try:
        with guarded_logs():
            yield
    except (TokenmillError, Transient):
        raise
    except FileNotFoundError:
        if action == "read":
            raise nothing_at(name) from None
        raise TokenmillError(
            f"Cannot {action} {name}: there is no such bucket. Create it, or check its name."
        ) from None
    except Exception as error:
        lines = str(error).splitlines() or [type(error).__name__]
        cause = scrub(lines[0], url).rstrip(".")
        if _is_denial(error):  # gcsfs gives the reason on a second line
            reason = scrub(": ".join(lines[:2]), url).rstrip(".")
            raise Denied(f"Cannot {action} {name}: {reason}. Check the store's credentials and settings.") from None
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            raise TokenmillError(
                f"Cannot {action} {name}: {cause}. Check the store's credentials and settings."
            ) from None
        raise Transient(cause) from None


def _is_denial(error: BaseException | None) -> bool:
    """Each store's client raises its own classes, with the status under its own name. gcsfs raises a plain OSError."""
    while error:
        statuses = [getattr(error, name, None) for name in ("status", "status_code", "code")]
        statuses.append(getattr(getattr(error, "response", None), "status_code", None))
        if 401 in statuses or 403 in statuses or _ABOUT_ACCESS.search(type(error).__name__):
            return True
        if str(error).startswith("Forbidden"):
            return True
        error = error.__cause__
    return False


def _scheme(url: str) -> str:
    return url.partition("://")[0].rpartition("::")[2]


def _check_scheme(scheme: str, url: str, name: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = install_extra(_EXTRAS[scheme]) if scheme in _EXTRAS else str(error)
        raise TokenmillError(f"{name} needs a package that is not installed. {remedy}") from None
    except ValueError:
        raise TokenmillError(f"{name} starts with {scheme}://, which is not known. Use s3, gs, az or hf.") from None
    if scheme in _EXTRAS and without_secrets(url) != url:
        raise TokenmillError(
            f"{name} cannot take credentials in its URL. Set the store's usual environment variables, "
            "or give a signed https:// URL."
        )


def _lacks_credentials(filesystem: Any, path: str) -> bool:
    try:
        filesystem.info(path)
    except Exception as error:  # any other comes again, where it is explained
        return type(error).__name__ == "NoCredentialsError"
    return False


def _validator(info: Info) -> str | None:
    """Azure quotes an ETag in a file's properties, but not in a listing."""
    return next((str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field)), None)


def nothing_at(name: str) -> TokenmillError:
    return TokenmillError(f"There is nothing at {name}. Check the bucket and the path.")
