"""Files in S3, GCS, Azure and whatever else fsspec can open."""

import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import fsspec

from tokenmill.core.places.remote import (
    HUB_REQUESTS,
    PLAIN_REQUESTS,
    RemoteFile,
    Transient,
    changed,
    read_whole,
    retried,
)
from tokenmill.core.places.secrets import scrub, without_secrets
from tokenmill.core.workspace.keys import make_key
from tokenmill.corpus.sources.configs import CARD
from tokenmill.corpus.sources.listings import Listing, is_glob, literal_folder, remote_listing
from tokenmill.errors import TokenmillError
from tokenmill.units import MB

T = TypeVar("T")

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
        with explained(self.name):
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

    def _info(self) -> Mapping[str, Any]:
        with explained(self.name):
            self.filesystem.invalidate_cache(self.path)
            return self.filesystem.info(self.path)


def bucket_listing(url: str, name: str, hub_token: str | None) -> Listing:
    """An object, the objects under a prefix, or those that match a glob."""
    filesystem, path = open_bucket(url, name, hub_token, may_be_public=True)
    root, found = retried(name, partial(_look_up, filesystem, path, url, name))
    is_file = path in found
    pattern = None if root.rstrip("/") == path else path.removeprefix(root)
    shown_root = name[: name.rfind("/") + 1] if is_file else literal_folder(name) if pattern else name.rstrip("/") + "/"

    def file(rest: str) -> RemoteFile:
        return remote_file(filesystem, url, root + rest, name if is_file else shown_root + rest, found[root + rest])

    def beside(request: Callable[[str], T], rest: str) -> T | None:
        """Outside of what the user named there may be nothing, or no right to look."""

        def attempt() -> T | None:
            with suppress(Denied), explained(name, url), suppress(FileNotFoundError, NotADirectoryError):
                return request(posixpath.normpath(root + rest))
            return None

        return retried(name, attempt)

    def read(rest: str) -> bytes:
        info = found.get(root + rest) or beside(filesystem.info, rest)
        key = posixpath.normpath(root + rest)
        return read_whole(remote_file(filesystem, url, key, shown_root + rest, info)) if info and info["size"] else b""

    def names_in(folder: str) -> list[str]:
        return [key.rpartition("/")[2] for key in beside(partial(filesystem.ls, detail=False), folder) or ()]

    if is_file:
        listing = Listing(name, shown_root, "file", [str(pattern)], file, [CARD])
    else:
        listing = remote_listing(name, shown_root, pattern, {key.removeprefix(root) for key in found}, file)
    if pattern and not listing.paths:
        raise _nothing_at(name)
    above = tuple(
        root.strip("/").split("/")[2 if _scheme(url) == "hf" else 0 :][1:]
    )  # the bucket has no folder above it
    return replace(listing, read=read, names_in=names_in, above=above)


def open_bucket(url: str, name: str, hub_token: str | None, may_be_public: bool) -> tuple[Any, str]:
    """The address's file system, and its path there. Without credentials, a bucket may still be read if public."""
    scheme = _scheme(url)
    _check_scheme(scheme, url, name)
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme == "hf":
        options = {"token": hub_token, "skip_instance_cache": True}

    def opened() -> tuple[Any, str]:
        with explained(name, url):
            filesystem, path = fsspec.url_to_fs(url, **options)
            if may_be_public and _EXTRAS.get(scheme) == "s3" and _lacks_credentials(filesystem, path):
                filesystem, path = fsspec.url_to_fs(url, anon=True, **options)
            return filesystem, path.rstrip("/")

    return retried(name, opened)


def remote_file(filesystem: Any, url: str, path: str, name: str, info: Mapping[str, Any]) -> RemoteFile:
    scheme, validator = _scheme(url), _validator(info)
    version = make_key(scheme, path, validator, info["size"]) if validator else None
    reader = BucketReader(name, filesystem, path, validator)
    cost = HUB_REQUESTS if scheme == "hf" else PLAIN_REQUESTS
    return RemoteFile(name, path.rpartition("/")[2], info["size"], version, reader, cost)


@contextmanager
def explained(name: str, url: str = "", action: str = "read") -> Iterator[None]:
    """A failure that may pass becomes `Transient`, and any other a message."""
    try:
        yield
    except (TokenmillError, Transient):
        raise
    except FileNotFoundError:
        if action == "read":
            raise _nothing_at(name) from None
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
        remedy = f"Run: pip install 'tokenmill[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else str(error)
        raise TokenmillError(f"{name} needs a package that is not installed. {remedy}") from None
    except ValueError:
        raise TokenmillError(f"{name} starts with {scheme}://, which is not known. Use s3, gs, az or hf.") from None
    if scheme in _EXTRAS and without_secrets(url) != url:
        raise TokenmillError(
            f"{name} cannot take credentials in its URL. Set the store's usual environment variables, "
            "or give a signed https:// URL."
        )
    for client in map(logging.getLogger, ("botocore", "aiobotocore")):  # they log session tokens at level DEBUG
        client.setLevel(client.level or max(logging.INFO, client.getEffectiveLevel()))


def _lacks_credentials(filesystem: Any, path: str) -> bool:
    try:
        filesystem.info(path)
    except Exception as error:  # any other comes again, where it is explained
        return type(error).__name__ == "NoCredentialsError"
    return False


def _look_up(filesystem: Any, path: str, url: str, name: str) -> tuple[str, dict[str, Any]]:
    """The folder that was listed, or that of a single object, and the objects that were found."""
    root, found = path + "/", {}
    with explained(name, url):
        with suppress(FileNotFoundError):
            if (info := filesystem.info(path))["type"] == "file":
                return path[: path.rfind("/") + 1], {path: info}
            found = filesystem.find(path, detail=True)
        if not found and is_glob(path):
            root = literal_folder(path)
            depth = None if "**" in path else path.count("/") - root.count("/") + 2  # one more, for records
            found = filesystem.find(root, maxdepth=depth, detail=True)
    if not (files := {key: info for key, info in found.items() if info["type"] == "file" and not key.endswith("/")}):
        raise _nothing_at(name)
    return root, files


def _validator(info: Mapping[str, Any]) -> str | None:
    """Azure quotes an ETag in a file's properties, but not in a listing."""
    return next((str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field)), None)


def _nothing_at(name: str) -> TokenmillError:
    return TokenmillError(f"There is nothing at {name}. Check the bucket and the path.")
