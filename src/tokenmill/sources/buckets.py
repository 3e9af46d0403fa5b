"""Files in S3, GCS, Azure and whatever else fsspec can open."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
from fsspec.utils import glob_translate

from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.sources.layouts import Listing, data_files, is_glob, is_hidden
from tokenmill.sources.remote import HUB_REQUESTS, PLAIN_REQUESTS, RemoteFile, Transient, changed, read_whole, retried
from tokenmill.sources.secrets import scrub, without_secrets
from tokenmill.units import MB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run

_BLOCK_BYTES = 16 * MB
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_VERSION_FIELDS = ("ETag", "etag", "generation", "xet_hash", "LastModified", "last_modified", "mtime")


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


def bucket_files(run: Run, source: Source, url: str, name: str, hub_token: str | None) -> list[tuple[RemoteFile, str]]:
    """An object, the objects under a prefix, or those that match a glob. Each comes with its split."""
    filesystem, path = open_bucket(url, name, hub_token, may_be_public=True)
    root, found = retried(name, partial(_look_up, filesystem, path, url, name))
    if root is None:
        return [(remote_file(filesystem, url, path, name, found[path]), source.split)]
    is_pattern = root.rstrip("/") != path
    shown_root = _literal_folder(name) if is_pattern else name.rstrip("/") + "/"
    inside = {key.removeprefix(root): key for key in sorted(found, key=lambda key: key.split("/"))}
    matches = re.compile(glob_translate(path.removeprefix(root) if is_pattern else "**")).match
    paths = [rest for rest in inside if matches(rest) and not is_hidden(rest)]
    if is_pattern and not paths:
        raise _nothing_at(name)

    def file(rest: str) -> RemoteFile:
        return remote_file(filesystem, url, inside[rest], shown_root + rest, found[inside[rest]])

    listing = Listing(name, shown_root, paths, inside, lambda rest: read_whole(file(rest)), is_pattern)
    return [(file(rest), split) for rest, split in data_files(run, source, listing).items()]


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
    """Each store's client raises its own classes, so those about access are told by their names."""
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
        cause = scrub(str(error).partition("\n")[0] or type(error).__name__, url).rstrip(".")
        about_access = any(word in type(error).__name__ for word in ("Credential", "Auth", "Permission", "Profile"))
        if about_access or isinstance(error, ValueError | TypeError | NotImplementedError):
            raise TokenmillError(
                f"Cannot {action} {name}: {cause}. Check the store's credentials and settings."
            ) from None
        raise Transient(cause) from None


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


def _look_up(filesystem: Any, path: str, url: str, name: str) -> tuple[str | None, dict[str, Any]]:
    """The folder that was listed, or None for a single object, and the objects that were found."""
    root, found = path + "/", {}
    with explained(name, url):
        with suppress(FileNotFoundError):
            if (info := filesystem.info(path))["type"] == "file":
                return None, {path: info}
            found = filesystem.find(path, detail=True)
        if not found and is_glob(path):
            root = _literal_folder(path)
            depth = None if "**" in path else path.count("/") - root.count("/") + 2  # one more, for records
            found = filesystem.find(root, maxdepth=depth, detail=True)
    if not (files := {key: info for key, info in found.items() if info["type"] == "file" and not key.endswith("/")}):
        raise _nothing_at(name)
    return root, files


def _literal_folder(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0] + "/"


def _validator(info: Mapping[str, Any]) -> str | None:
    """Azure quotes an ETag in a file's properties, but not in a listing."""
    return next((str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field)), None)


def _nothing_at(name: str) -> TokenmillError:
    return TokenmillError(f"There is nothing at {name}. Check the bucket and the path.")
