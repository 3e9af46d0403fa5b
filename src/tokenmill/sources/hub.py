"""Data sets on the Hugging Face Hub. `datasets` says which files make a split, and all come from one commit."""

import dataclasses
import json
import os
import re
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fsspec.utils import glob_translate
from huggingface_hub import RepoFile, constants, errors

from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.sources.folders import missing_path
from tokenmill.sources.hub_client import HubSource, asked, commit_of, hub_file, network_cause
from tokenmill.sources.layouts import Listing, data_files, is_glob, is_hidden
from tokenmill.sources.remote import RemoteFile, read_whole
from tokenmill.sources.secrets import scrub
from tokenmill.sources.splits import chosen_splits
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

_LISTING_VERSION = 2
# Settings in a card that leave the rows and their values as they are.
_HARMLESS_OPTIONS = {
    *("name", "version", "data_dir", "data_files", "description", "features", "columns", "usecols", "low_memory"),
    *("batch_size", "block_size", "chunksize", "use_threads", "fragment_scan_options", "engine", "memory_map"),
}
_COMPARISONS = {"==": "=", **{sign: sign for sign in ("=", "!=", "<", "<=", ">", ">=", "in", "not in")}}


@dataclass(frozen=True)
class HubFiles:
    files: list[tuple[RemoteFile, str]]  # each with its split
    commit: str
    source: Source  # with the settings that the data set's card asks for


def hub_files(run: Run, source: Source, repository: HubSource) -> HubFiles:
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
        chosen = chosen_splits(run, source, repository.id, list(facts["splits"]))
        found = [(files[path], split) for theirs, split in chosen.items() for path in facts["splits"][theirs]]
        return HubFiles(found, commit, _with_options(run, source, repository.id, facts["options"]))
    return HubFiles(_by_path(run, source, repository, files), commit, source)


def _by_path(
    run: Run, source: Source, repository: HubSource, files: dict[str, RemoteFile]
) -> list[tuple[RemoteFile, str]]:
    path, top = str(repository.path), f"hf://datasets/{repository.id}/"
    if path in files:
        return [(files[path], source.split)]
    root = path.rstrip("/") + "/"
    if is_pattern := is_glob(path) and not any(name.startswith(root) for name in files):
        root = f"{_common_folder([path])}/".lstrip("/")
    inside = {name.removeprefix(root): file for name, file in files.items() if name.startswith(root)}
    matches = re.compile(glob_translate(path.removeprefix(root) if is_pattern else "**")).match
    paths = sorted((name for name in inside if matches(name) and not is_hidden(name)), key=lambda name: name.split("/"))
    listing = Listing(top + path, top + root, paths, inside, lambda name: read_whole(inside[name]), is_pattern)
    return [(inside[name], split) for name, split in data_files(run, source, listing).items()]


def _list(repository: HubSource, config: str | None, context: StepContext) -> dict[str, Any]:
    tree = partial(repository.api().list_repo_tree, repository.id, revision=repository.revision, repo_type="dataset")
    with context.reading():
        card = {} if repository.path else asked(repository, lambda: _read_card(repository, config, context))
        listed = {path for paths in card.get("splits", {}).values() for path in paths}
        folder = _common_folder([repository.path] if repository.path else sorted(listed))
        entries = asked(repository, lambda: list(tree(folder or None, recursive=True)))
    files = [entry for entry in entries if isinstance(entry, RepoFile) and (repository.path or entry.path in listed)]
    return card | {"files": {file.path: {"size": file.size, "blob": file.blob_id} for file in files}}


def _common_folder(paths: list[str]) -> str:
    """Listing only this folder matters in repositories with thousands of configs."""
    return re.split(r"[*?\[]", os.path.commonprefix(paths))[0].rpartition("/")[0]


def _read_card(repository: HubSource, config: str | None, context: StepContext) -> dict[str, Any]:
    """The files of each split that `load_dataset` would read, in its order, and the options that it would use."""
    import datasets

    try:
        # After a failed request, `datasets` falls back on its cache, which knows no files. An empty one prevents that.
        with tempfile.TemporaryDirectory(dir=context.folder) as empty:
            address = f"hf://datasets/{repository.id}"
            chosen = datasets.load_dataset_builder(
                address, config, revision=repository.revision, token=repository.token, cache_dir=empty
            ).config
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        if network_cause(error):
            raise
        raise TokenmillError(_builder_problem(repository, config, error)) from None
    prefix = f"{address}@{repository.revision}/"
    if not all(url.startswith(prefix) and "::" not in url for urls in chosen.data_files.values() for url in urls):
        raise TokenmillError(
            f"The card of {repository.id} points inside archives or outside its repository. "
            f"Name the files, as in {address}/FOLDER, or pass a loaded Dataset in Python."
        )
    plain = type(chosen)()
    options = {field.name: getattr(chosen, field.name) for field in dataclasses.fields(chosen)}
    options = {name: value for name, value in options.items() if name not in _HARMLESS_OPTIONS}
    options = {name: value for name, value in options.items() if value != getattr(plain, name)}
    return {
        "splits": {str(split): [url.removeprefix(prefix) for url in urls] for split, urls in chosen.data_files.items()},
        "options": json.loads(json.dumps(options, default=str)),
    }


def _with_options(run: Run, source: Source, repository: str, options: dict[str, Any]) -> Source:
    """The card's options become the source's settings, where there is one that means the same."""
    settings: dict[str, Any] = {}
    for option, value in options.items():
        if option == "encoding":
            settings["encoding"] = source.encoding or value
        elif option == "sample_by" and value in ("paragraph", "document"):
            given = "document" in source.model_fields_set
            settings["document"] = source.document if given else {"document": "file"}.get(value, value)
        elif option in ("sep", "delimiter") and value == "\t":
            settings["format"] = "tsv" if source.format == "auto" else source.format
        elif option == "filters" and not source.query and (condition := _condition(value)):
            settings["where"] = [condition, *source.where]
        else:
            run.warn(f"The card of {repository} sets {option}={value!r}, which is not applied. Check the documents.")
    return source.model_copy(update=settings)


def _condition(filters: Any) -> str | None:
    """Parquet filters in SQL. They are tests that must all hold, or lists of such tests of which one must."""

    def literal(value: Any) -> str:
        if isinstance(value, list):
            return f"({', '.join(map(literal, value))})"
        return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else json.dumps(value)

    def test(column: str, sign: str, value: Any) -> str:
        name = '"' + column.replace('"', '""') + '"'
        sql = f"{name} {_COMPARISONS[sign]} {literal(value)}"
        return f"coalesce({sql}, true)" if sign == "not in" else sql  # Arrow keeps a null here, and SQL would not

    try:
        groups = [filters] if isinstance(filters[0][0], str) else filters
        return " OR ".join(" AND ".join(test(*parts) for parts in group) for group in groups)
    except (LookupError, TypeError, AttributeError):
        return None


def _builder_problem(repository: HubSource, config: str | None, error: Exception) -> str:
    message = scrub(str(error))
    if "scripts are no longer supported" in message:
        return (
            f"{repository.id} is built by a script, which `datasets` no longer runs. If the Hub has converted it, "
            f"use hf://datasets/{repository.id}@refs/convert/parquet/CONFIG/train."
        )
    if configs := re.search(r"(?:available configs|Available): \[(.*?)\]", message):
        problem = f'has no config "{config}"' if config else "has several configs"
        return f"{repository.id} {problem}. Choose one with --hub-config: {configs[1].replace(chr(39), '')}."
    return f"Cannot load the Hub data set {repository.id}: {message.splitlines()[0].rstrip('.')}. Check its page."
