"""Data sets on the Hugging Face Hub. `datasets` says which files make a split, and all come from one commit."""

import os
import posixpath
import re
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import NamedTuple, TypedDict

from huggingface_hub import constants, errors
from packaging.version import Version

from tokenmill.core.places.hub_client import HubRepository, asked, commit_of, files_in, hub_file, network_cause
from tokenmill.core.places.remote import RemoteFile, read_whole
from tokenmill.core.places.secrets import scrub
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.sources.configs import CARD, CardYaml, changed_options, no_config, with_options
from tokenmill.corpus.sources.folder_records import is_partition
from tokenmill.corpus.sources.folders import missing_path
from tokenmill.corpus.sources.listings import Listing, common_folder, is_glob, literal_folder, remote_listing
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

_LISTING_VERSION = 3


class LoadedConfig(NamedTuple):
    """What `load_dataset` would read."""

    name: str
    splits: dict[str, list[str]]  # the files of each, in its order
    options: CardYaml


class _Blob(TypedDict):
    size: int
    blob: str


class _ListFacts(TypedDict, total=False):
    """`files`, with either the card (if the address has a path) or the fields of a `LoadedConfig`."""

    files: dict[str, _Blob]
    card: str
    name: str
    splits: dict[str, list[str]]
    options: CardYaml


class NotLoadable(TokenmillError):
    """The Hub has answered, and `load_dataset` can make nothing of the repository."""


@dataclass(frozen=True)
class HubFiles:
    listing: Listing
    commit: str
    source: Source  # with the settings that the data set's card asks for


def hub_files(run: Run, source: Source, repository: HubRepository) -> HubFiles:
    if repository.revision and source.hub_revision not in (None, repository.revision):
        raise TokenmillError(
            f'The address of {repository.id} names the revision "{repository.revision}", and hub_revision names '
            f'"{source.hub_revision}". Remove one of them.'
        )
    repository = replace(repository, revision=repository.revision or source.hub_revision or "main")
    try:
        commit = commit_of(repository)
    except TokenmillError as error:
        if not repository.may_be_path or isinstance(error.__context__, errors.RevisionNotFoundError):
            raise
        raise TokenmillError(f"{missing_path(repository.id)} As a Hub data set: {error}") from None
    repository = replace(repository, revision=commit, may_be_path=False)
    key = make_key(_LISTING_VERSION, constants.ENDPOINT, repository.id, commit, repository.path, source.hub_config)
    step = Step(f"{repository.id} (list of files)", key, partial(_list, repository, source.hub_config))
    facts = run.execute([step])[0].facts
    files = {path: hub_file(repository, path, **details) for path, details in facts["files"].items()}
    if repository.path is None:
        listing = Listing(repository.id, "", "folder", list(files), files.__getitem__, splits=facts["splits"])
        return HubFiles(listing, commit, with_options(source, repository.id, facts["options"]))
    return HubFiles(_by_path(repository, files, facts["card"].encode()), commit, source)


def _by_path(repository: HubRepository, files: dict[str, RemoteFile], card: bytes) -> Listing:
    path, top = str(repository.path), f"hf://datasets/{repository.id}/"
    root, pattern = path.rstrip("/") + "/", None
    if path in files or (is_glob(path) and not any(name.startswith(root) for name in files)):
        root = common_folder([path]) if path in files else literal_folder(path)
        pattern = path.removeprefix(root)

    def file(rest: str) -> RemoteFile:
        return files[root + rest]

    def read(rest: str) -> bytes:
        name = posixpath.normpath(root + rest)
        return card if name == CARD else read_whole(files[name]) if name in files else b""

    def names_in(folder: str) -> list[str]:
        inside = posixpath.normpath(root + folder) + "/"
        return [name.removeprefix(inside) for name in files if name.startswith(inside)]

    if path in files:
        listing = Listing(top + path, top + root, "file", [str(pattern)], file, [CARD])
    else:
        names = {name.removeprefix(root) for name in files if name.startswith(root)}
        listing = remote_listing(top + path, top + root, pattern, names, file)
    return replace(listing, read=read, names_in=names_in, above=tuple(root.split("/")[:-1]))


def _list(repository: HubRepository, config: str | None, context: StepContext) -> _ListFacts:
    """Only the folder that is needed is listed, which matters in repositories with thousands of configs."""

    def details(folder: str, recursive: bool) -> dict[str, _Blob]:
        entries = asked(repository, partial(files_in, repository, folder, recursive))
        return {file.path: {"size": file.size, "blob": file.blob_id} for file in entries}

    with context.reading():
        if repository.path:
            parts = literal_folder(repository.path).split("/")[:-1]
            folder = "/".join(reversed(list(dropwhile(is_partition, reversed(parts)))))  # a table's log lies above
            files = details(folder, True)
            card = (details("", False) if folder else files).get(CARD)
            text = read_whole(hub_file(repository, CARD, **card)).decode(errors="replace") if card else ""
            return {"files": files, "card": text}
        name, splits, options = loaded_config(repository, config)
        listed = {path for paths in splits.values() for path in paths}
        files = {path: file for path, file in details(common_folder(listed), True).items() if path in listed}
    return {"name": name, "splits": splits, "options": options, "files": files}


def loaded_config(repository: HubRepository, config: str | None) -> LoadedConfig:
    return asked(repository, partial(_ask_datasets, repository, config))


def _ask_datasets(repository: HubRepository, config: str | None) -> LoadedConfig:
    import datasets

    address = f"hf://datasets/{repository.id}"
    # Given an id, `datasets` reads a folder of that name if there is one. Only later versions know the address.
    name = address if os.path.exists(repository.id) else repository.id
    if name == address and Version(datasets.__version__) < Version("4.8.5"):
        raise TokenmillError(
            f"datasets {datasets.__version__} would read the folder {repository.id} in place of {address}. "
            "Run from another folder, or upgrade datasets to 4.8.5."
        )
    try:
        # After a failed request, `datasets` falls back on its cache, which knows no files. An empty one prevents that.
        with tempfile.TemporaryDirectory() as empty:
            chosen = datasets.load_dataset_builder(
                name, config, revision=repository.revision, token=repository.token, cache_dir=empty
            ).config
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        if network_cause(error):
            raise
        raise _builder_problem(repository, config, error) from None
    prefix = f"{address}@{repository.revision}/"
    if not all(url.startswith(prefix) and "::" not in url for urls in chosen.data_files.values() for url in urls):
        raise TokenmillError(
            f"The card of {repository.id} points inside archives or outside its repository. "
            f"Name the files, as in {address}/FOLDER, or pass a loaded Dataset in Python."
        )
    splits = {str(split): [url.removeprefix(prefix) for url in urls] for split, urls in chosen.data_files.items()}
    return LoadedConfig(chosen.name, splits, changed_options(chosen))


def _builder_problem(repository: HubRepository, config: str | None, error: Exception) -> TokenmillError:
    message = scrub(str(error))
    if "scripts are no longer supported" in message:
        return NotLoadable(
            f"{repository.id} is built by a script, which `datasets` no longer runs. If the Hub has converted it, "
            f"use hf://datasets/{repository.id}@refs/convert/parquet/CONFIG/train."
        )
    if configs := re.search(r"(?:available configs|Available): \[(.*?)\]", message):
        return no_config(repository.id, config, [configs[1].replace("'", "")])
    cause = message.splitlines()[0].rstrip(".")
    return NotLoadable(f"Cannot load the Hub data set {repository.id}: {cause}. Check its page.")
