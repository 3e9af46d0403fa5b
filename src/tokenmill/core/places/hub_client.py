"""Talking to the Hugging Face Hub through its own client: addresses, transfers, and what its errors mean."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from huggingface_hub import HfApi, HfFileSystem, RepoFile, constants, errors, parse_hf_uri
from huggingface_hub.utils import httpx  # the client that it uses: httpx before version 2, and httpx2 since

from tokenmill.core.places.remote import (
    HUB_REQUESTS,
    LOOKUP_ATTEMPTS,
    RangesIgnored,
    RemoteFile,
    Transient,
    raise_if_transient,
    retried,
)
from tokenmill.core.places.secrets import guarded_logs, scrub
from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError
from tokenmill.units import MB

T = TypeVar("T")
Refusal = Callable[[errors.HfHubHTTPError], TokenmillError]

_TIMEOUT_SECONDS = 15
_RANGE_BYTES = 32 * MB  # the client holds a whole range in memory


@dataclass(frozen=True)
class HubRepository:
    id: str
    revision: str | None = None
    path: str | None = None  # a file, folder or glob in the repository, in place of a config and a split
    may_be_path: bool = False  # `data/corpus` has the form of an id
    token: str | None = field(default=None, repr=False)

    def api(self) -> HfApi:
        return HfApi(endpoint=constants.ENDPOINT, token=self.token, library_name="tokenmill")


class SilentBar:
    """What the client takes for a progress bar. It draws nothing."""

    def __init__(self, **settings: Any) -> None:
        self.total, self.n = settings.get("total"), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None: ...

    def update_transfer(self, size: int) -> None:
        """A bar that has this method is the only one that the client makes for a file."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **settings: None


@dataclass(frozen=True, repr=False)
class HubReader:
    source: HubRepository  # at a commit, with the path of one file
    size: int
    endpoint: str

    def download(self, folder: Path, on_bytes: Callable[[int], None]) -> Path:
        class Bar(SilentBar):
            def update(self, size: int) -> None:
                on_bytes(size)

        source = self.source
        with _explained(source):
            path = HfApi(self.endpoint, source.token, "tokenmill").hf_hub_download(
                source.id,
                str(source.path),
                repo_type="dataset",
                revision=source.revision,
                local_dir=folder,
                tqdm_class=Bar,
            )
        return Path(path)

    def read(self, start: int, end: int | None) -> Iterator[bytes]:
        source, end = self.source, self.size if end is None else end
        path = f"datasets/{source.id}@{source.revision}/{source.path}"
        with _explained(source):
            filesystem = _filesystem(self.endpoint, source.token, source.id, source.revision)
            with filesystem.open(path, size=self.size, cache_type="none") as file:
                for position in range(start, end, _RANGE_BYTES):
                    file.seek(position)
                    block = file.read(wanted := min(_RANGE_BYTES, end - position))
                    if len(block) > wanted:
                        raise RangesIgnored(f"{self.endpoint} sends whole files in place of ranges. Run again.")
                    if len(block) < wanted:
                        raise Transient(f"the Hub sent {len(block):,} bytes in place of {wanted:,}")
                    yield block

    def confirm_version(self) -> None:
        """The files of a commit never change."""


def hub_repository(url: str) -> HubRepository | None:
    """The data set that an hf:// URL or the address of a Hub page names."""
    if url.startswith(("hf://", f"{constants.ENDPOINT}/")):
        with suppress(ValueError):
            if (uri := parse_hf_uri(url, constants.ENDPOINT)).type == "dataset":
                path = uri.path_in_repo if url.startswith("hf://") else uri.path_in_repo.replace("%2F", "/")
                slash = "/" if url.endswith("/") else ""  # it says that this is a folder, and so saves a longer listing
                return HubRepository(uri.id, uri.revision, path + slash if path else None)
    if url.startswith("hf://"):
        raise TokenmillError(
            f"{scrub(url)} is not a Hub data set. Write hf://datasets/OWNER/NAME, or hf://buckets/OWNER/NAME."
        )
    return None


def files_in(source: HubRepository, folder: str, recursive: bool) -> list[RepoFile]:
    """Make this request through `asked`."""
    tree = source.api().list_repo_tree(
        source.id, folder.rstrip("/") or None, recursive=recursive, revision=source.revision, repo_type="dataset"
    )
    return [entry for entry in tree if isinstance(entry, RepoFile)]


def hub_file(source: HubRepository, path: str, size: int, blob: str) -> RemoteFile:
    """The version is the file's own hash, so that a new commit costs only the files that it changed."""
    reader = HubReader(replace(source, path=path), size, constants.ENDPOINT)
    name, version = f"hf://datasets/{source.id}/{path}", make_key("hub", blob)
    return RemoteFile(name, path.rpartition("/")[2], size, version, reader, HUB_REQUESTS, reader.download, blob)


def commit_of(source: HubRepository) -> str:
    if re.fullmatch("[0-9a-f]{40}", str(source.revision)):  # so a pinned and cached data set needs no network
        return str(source.revision)
    ask = partial(source.api().dataset_info, source.id, revision=source.revision, timeout=_TIMEOUT_SECONDS)
    return str(asked(source, partial(ask, expand=["sha"])).sha)


def asked(
    source: HubRepository,
    question: Callable[[], T],
    *,
    action: str = "download",
    refusal: Refusal | None = None,
    attempts: int = LOOKUP_ATTEMPTS,
) -> T:
    """The Hub's answer, after as many attempts as it takes."""

    def attempt() -> T:
        with _explained(source, refusal):
            return question()

    return retried(source.id, attempt, attempts=attempts, action=action)


@lru_cache(maxsize=8)
def _filesystem(endpoint: str, token: str | None, repository: str, commit: str) -> HfFileSystem:
    """It lists a folder before it reads a file there. One for all threads does that once."""
    return HfFileSystem(endpoint=endpoint, token=token, skip_instance_cache=True)


@contextmanager
def _explained(source: HubRepository, refusal: Refusal | None = None) -> Iterator[None]:
    try:
        with guarded_logs():
            yield
    except (TokenmillError, Transient):
        raise
    except Exception as error:
        cause = network_cause(error)
        if isinstance(cause, errors.HfHubHTTPError):
            raise_if_transient(cause.response)
            raise (refusal or partial(_refusal, source))(cause) from None
        if isinstance(cause, errors.OfflineModeIsEnabled):
            raise _failure(source, "cannot be looked up on the Hub, since HF_HUB_OFFLINE is set.") from None
        if isinstance(cause, httpx.LocalProtocolError):  # its message quotes the header
            raise TokenmillError("The Hub token holds a line break or another stray character. Set it again.") from None
        if isinstance(error, errors.HFValidationError):
            raise _failure(source, "is not a valid id of a Hub data set.") from None
        if cause and source.may_be_path:  # no waiting for what is probably a typing mistake
            raise _failure(source, "cannot be looked up on the Hub, which is out of reach.") from None
        # Xet's client, and the check of a download's size, raise plain errors. Those of our disk have a number.
        if cause or (isinstance(error, RuntimeError | OSError) and not getattr(error, "errno", None)):
            raise Transient(scrub(str(cause or error).partition("\n")[0] or type(error).__name__)) from None
        raise


def network_cause(error: BaseException | None) -> BaseException | None:
    """The failed request behind an error, if there is one. The Hub's libraries wrap it in errors of many kinds."""
    found = None
    while error and not isinstance(found, errors.HfHubHTTPError | errors.OfflineModeIsEnabled | httpx.HTTPError):
        found = error if isinstance(error, httpx.HTTPError | ConnectionError) else found
        error = error.__cause__
    return found


def _refusal(source: HubRepository, error: errors.HfHubHTTPError) -> TokenmillError:
    if isinstance(error, errors.GatedRepoError):
        return _failure(source, "is gated. Accept its terms on its Hub page, and set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return _failure(source, f'has no revision "{source.revision}". Check --hub-revision.')
    if isinstance(error, errors.EntryNotFoundError):
        return _failure(source, f"has nothing at {source.path}. Check the path.")
    if not isinstance(error, errors.RepositoryNotFoundError) and error.response.status_code not in (401, 404):
        return _failure(source, f"cannot be read: the Hub answered {error.response.status_code}. Check your token.")
    return _failure(source, "is not on the Hub, or is private. For a private one, set HF_TOKEN.")


def _failure(source: HubRepository, problem: str) -> TokenmillError:
    return TokenmillError(f"{source.id} {problem}")
