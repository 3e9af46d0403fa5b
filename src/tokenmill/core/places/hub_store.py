"""A data set's repository on the Hugging Face Hub, as a place for outputs."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, RepoFile, errors

from tokenmill.core.places.addresses import Address
from tokenmill.core.places.hub_client import (
    HubRepository,
    SilentBar,
    asked,
    commit_of,
    files_in,
    hub_file,
    hub_repository,
)
from tokenmill.core.places.manifests import OWN_FOLDER
from tokenmill.core.places.remote import TRANSFER_ATTEMPTS, RemoteFile
from tokenmill.core.places.remote_store import RemoteStore
from tokenmill.core.places.replacement import GLOBBED, Outputs
from tokenmill.errors import TokenmillError

T = TypeVar("T")

_CHANGES_PER_COMMIT = 100  # the Hub may time out on more


@dataclass
class HubStore(RemoteStore):
    name: str
    repository: HubRepository  # its path is our folder
    commit: str | None = None  # that all reads are of, until the next write
    _sent: dict[str, CommitOperationAdd] = field(default_factory=dict, repr=False)  # ahead of the next commit
    globbed = (*GLOBBED, ".arrow")  # the card names the token shards by a glob
    atomic_changes = _CHANGES_PER_COMMIT - 5  # the report, the card, the manifest and the journal change too

    @classmethod
    def at(cls, address: Address, token: str | None) -> Self:
        repository = hub_repository(address.url)
        assert repository
        return cls(address.url, replace(repository, revision=repository.revision or "main", token=token))

    def check_writable(self, names: Collection[str]) -> None:
        api, repository = self.repository.api(), self.repository
        self._write(partial(api.create_repo, repository.id, repo_type="dataset", private=True, exist_ok=True))
        if repository.revision != "main" and not str(repository.revision).startswith("refs/"):
            branch = str(repository.revision)
            self._write(partial(api.create_branch, repository.id, branch=branch, repo_type="dataset", exist_ok=True))
        # Asking how a file would be uploaded takes the right to write, and changes nothing.
        probe = CommitOperationAdd(self._path(f"{OWN_FOLDER}/probe"), b"")
        self._write(
            partial(api.preupload_lfs_files, repository.id, [probe], repo_type="dataset", revision=repository.revision)
        )

    def exists(self) -> bool:
        api, own = self.repository.api(), self.repository
        return bool(asked(own, partial(api.revision_exists, own.id, str(own.revision), repo_type="dataset")))

    def files(self, folder: str, recursive: bool = False) -> dict[str, RemoteFile]:
        pinned = self._pinned()

        def listing() -> list[RepoFile]:
            with suppress(errors.RemoteEntryNotFoundError):
                return files_in(pinned, self._path(folder), recursive)
            return []

        prefix = f"{self._path('')}/".lstrip("/")
        return {
            entry.path.removeprefix(prefix): hub_file(pinned, entry.path, entry.size, entry.blob_id)
            for entry in asked(pinned, listing)
        }

    def read(self, name: str) -> bytes | None:
        pinned = self._pinned()

        def content() -> bytes | None:
            download = partial(pinned.api().hf_hub_download, pinned.id, repo_type="dataset", tqdm_class=SilentBar)
            with tempfile.TemporaryDirectory() as folder:
                try:
                    return Path(download(self._path(name), revision=pinned.revision, local_dir=folder)).read_bytes()
                except errors.RemoteEntryNotFoundError:
                    return None

        return asked(pinned, content)

    def write(self, contents: Outputs, removed: Sequence[str] = ()) -> None:
        changes = [*((name, None) for name in removed), *contents.items()]
        for start in range(0, len(changes), _CHANGES_PER_COMMIT):
            self._commit(changes[start : start + _CHANGES_PER_COMMIT])

    def prepare(self, contents: Outputs) -> None:
        repository = self.repository
        self._sent = {name: CommitOperationAdd(self._path(name), data) for name, data in contents.items()}
        send = partial(repository.api().preupload_lfs_files, repo_type="dataset", revision=repository.revision)
        self._write(partial(send, repository.id, list(self._sent.values())), attempts=TRANSFER_ATTEMPTS)

    def parent(self) -> tuple[Self, str] | None:
        above, _, own_name = self._path("").rpartition("/")
        if not own_name:
            return None
        return replace(
            self, name=self.name.rpartition("/")[0], repository=replace(self.repository, path=above)
        ), own_name

    def _path(self, name: str) -> str:
        """A name that starts with a slash lies at the top of the repository."""
        return (name if name.startswith("/") else f"{(self.repository.path or '').strip('/')}/{name}").strip("/")

    def _pinned(self) -> HubRepository:
        self.commit = self.commit or commit_of(self.repository)
        return replace(self.repository, revision=self.commit)

    def _commit(self, changes: Sequence[tuple[str, Path | bytes | None]]) -> None:
        """The library sends large files ahead of the commit, and skips those that the Hub has already."""
        repository = self.repository
        additions = [
            self._sent.pop(name) if name in self._sent else CommitOperationAdd(self._path(name), data)
            for name, data in changes
            if data is not None
        ]
        removed = [name for name, data in changes if data is None]
        attempts = 0

        def attempt() -> None:
            nonlocal attempts, removed
            self.commit = None
            if (attempts := attempts + 1) > 1:  # the last one may have arrived, and a file cannot be removed twice
                folders = {name.rpartition("/")[0] for name in removed}
                present = {name for folder in folders for name in self.files(folder)}
                removed, self.commit = [name for name in removed if name in present], None
            operations: list[CommitOperation] = [
                *(CommitOperationDelete(self._path(name), is_folder=False) for name in removed),
                *additions,
            ]
            if operations:
                repository.api().create_commit(
                    repository.id,
                    operations,
                    commit_message="Publish with tokenmill",
                    repo_type="dataset",
                    revision=repository.revision,
                )

        self._write(attempt, attempts=TRANSFER_ATTEMPTS)

    def _write(self, request: Callable[[], T], **patience: int) -> T:
        return asked(self.repository, request, action="write to", refusal=self._refusal, **patience)

    def _refusal(self, error: errors.HfHubHTTPError) -> TokenmillError:
        status = error.response.status_code
        if status in (401, 403, 404):
            remedy = f"Set HF_TOKEN to a token that may write to {self.repository.id}, or run: hf auth login"
        else:
            remedy = "Check the address, and the repository's page."
        reason = f" ({error.server_message.splitlines()[0]})" if error.server_message else ""
        return TokenmillError(f"Cannot write to {self.name}: the Hub answered {status}{reason}. {remedy}")
