"""Files in S3, GCS, Azure and whatever else fsspec can open."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.sources.folders import is_glob, is_hidden, readable_names
from tokenmill.sources.remote import RemoteFile, Transient, changed, retried
from tokenmill.sources.secrets import scrub, without_secrets
from tokenmill.units import MB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run

_BLOCK_BYTES = 16 * MB
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime")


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

    def _info(self) -> Mapping[str, Any]:
        with _explained(self.name):
            return self.filesystem.info(self.path)


def bucket_files(run: Run, job: Source, url: str, name: str) -> list[RemoteFile]:
    """An object, the objects under a prefix, or those that match a glob."""
    scheme = url.partition("://")[0]
    _check_scheme(scheme, url, name)
    filesystem, path, found = retried(name, lambda: _look_up(url, name))
    if list(found) == [path]:
        paths = {name: path}
    else:
        root = _literal_folder(path) if is_glob(path) else path
        shown_root = _literal_folder(name) if is_glob(path) else name.rstrip("/")
        inside = {key.removeprefix(root).lstrip("/"): key for key in sorted(found, key=lambda key: key.split("/"))}
        visible = {f"{shown_root}/{rest}": key for rest, key in inside.items() if not is_hidden(rest)}
        paths = {shown: visible[shown] for shown in readable_names(run, job, name, list(visible))}
    return [_remote_file(filesystem, scheme, key, shown, found[key]) for shown, key in paths.items()]


def _check_scheme(scheme: str, url: str, name: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"Run: pip install 'tokenmill[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else str(error)
        raise TokenmillError(f"{name} needs a package that is not installed. {remedy}") from None
    except ValueError:
        raise TokenmillError(f"{name} starts with {scheme}://, which is not known. Use https, s3, gs or az.") from None
    if scheme in _EXTRAS and without_secrets(url) != url:
        raise TokenmillError(
            f"{name} cannot take credentials in its URL. Set the store's usual environment variables, "
            "or give a signed https:// URL."
        )
    for client in map(logging.getLogger, ("botocore", "aiobotocore")):  # they log session tokens at level DEBUG
        client.setLevel(client.level or max(logging.INFO, client.getEffectiveLevel()))


def _look_up(url: str, name: str) -> tuple[Any, str, dict[str, Any]]:
    with _explained(name, url):
        try:
            return _listing(url)
        except Exception as error:
            if type(error).__name__ != "NoCredentialsError":
                raise
            return _listing(url, anon=True)  # the bucket may be public


def _listing(url: str, **options: Any) -> tuple[Any, str, dict[str, Any]]:
    filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
    path = path.rstrip("/")
    found: dict[str, Any] = {}
    with suppress(FileNotFoundError):
        info = filesystem.info(path)
        found = {path: info} if info["type"] == "file" else filesystem.find(path, detail=True)
    if not found and is_glob(path):
        found = filesystem.glob(path, detail=True)
    files = {key: info for key, info in found.items() if info["type"] == "file" and not key.endswith("/")}
    if not files:
        raise FileNotFoundError
    return filesystem, path, files


def _literal_folder(pattern: str) -> str:
    parts = pattern.split("/")
    return "/".join(parts[: next((at for at, part in enumerate(parts) if is_glob(part)), len(parts))])


def _remote_file(filesystem: Any, scheme: str, path: str, name: str, info: Mapping[str, Any]) -> RemoteFile:
    validator = _validator(info)
    version = make_key(scheme, path, validator, info["size"]) if validator else None
    reader = BucketReader(name, filesystem, path, validator)
    return RemoteFile(name, path.rpartition("/")[2], info["size"], version, reader)


def _validator(info: Mapping[str, Any]) -> str | None:
    """Azure quotes an ETag in a file's properties, but not in a listing."""
    return next((str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field)), None)


@contextmanager
def _explained(name: str, url: str = "") -> Iterator[None]:
    """Each store's client raises its own classes, so those about access are told by their names."""
    try:
        yield
    except (TokenmillError, Transient):
        raise
    except FileNotFoundError:
        raise TokenmillError(f"There is nothing at {name}. Check the bucket and the path.") from None
    except Exception as error:
        cause = scrub(str(error).partition("\n")[0] or type(error).__name__, url).rstrip(".")
        about_access = any(word in type(error).__name__ for word in ("Credential", "Auth", "Permission", "Profile"))
        if about_access or isinstance(error, ValueError):
            raise TokenmillError(f"Cannot read {name}: {cause}. Check the store's credentials and settings.") from None
        raise Transient(cause) from None
