"""Data sets on the Hugging Face Hub. `datasets` says which files make a split; we fetch them at one commit."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import httpx2
from fsspec.utils import glob_translate
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.sources.folders import chosen_split, is_hidden, missing_path, readable_names
from tokenmill.sources.http import HttpReader, raise_if_transient
from tokenmill.sources.remote import RemoteFile, Transient, retried
from tokenmill.sources.secrets import scrub
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

T = TypeVar("T")

_LISTING_VERSION = 1
_TIMEOUT_SECONDS = 15
_ID = r"(?P<id>[\w.-]+/[\w.-]+)"
_HF_URL = re.compile(rf"hf://datasets/{_ID}(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?(?:/(?P<path>.*))?")
_WEB_PATH = re.compile(rf"/datasets/{_ID}(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?:/(?P<path>[^?]*))?)?/?(\?.*)?")
# Settings in a data set's card that change what its files mean.
_READING_OPTIONS = {"field": None, "column_names": None, "names": None, "skiprows": None, "sample_by": "line"}


@dataclass(frozen=True)
class HubSource:
    id: str
    revision: str | None = None
    path: str | None = None  # a file, folder or glob in the repository, in place of a config and a split
    may_be_path: bool = False  # `data/corpus` has the form of an id
    token: str | None = field(default=None, repr=False)


def hub_source(url: str) -> HubSource | None:
    """The data set that an hf:// URL or the address of a Hub page names."""
    if url.startswith("hf://"):
        if not (found := _HF_URL.fullmatch(url)):
            raise TokenmillError(f"{scrub(url)} is not a Hub data set. Write hf://datasets/OWNER/NAME.")
        return HubSource(found["id"], unquote(found["revision"] or "") or None, found["path"] or None)
    if url.startswith(constants.ENDPOINT) and (found := _WEB_PATH.fullmatch(url.removeprefix(constants.ENDPOINT))):
        return HubSource(found["id"], unquote(found["revision"] or "") or None, unquote(found["path"] or "") or None)
    return None


def hub_files(run: Run, job: Source, source: HubSource) -> list[RemoteFile]:
    source = replace(source, revision=source.revision or job.hub_revision or "main")
    commit = _commit(source)
    source = replace(source, revision=commit, may_be_path=False)
    key = make_key(_LISTING_VERSION, constants.ENDPOINT, source.id, commit, source.path, job.hub_config)
    step = Step(f"{source.id} (list of files)", key, partial(_list, source, job.hub_config))
    facts = run.execute([step])[0].facts
    if source.path is None:
        paths = facts["splits"][chosen_split(run, job, source.id, list(facts["splits"]))]
    elif source.path in facts["files"]:
        paths = [source.path]
    else:
        paths = readable_names(run, job, f"hf://datasets/{source.id}/{source.path}", list(facts["files"]))
    headers = build_hf_headers(token=source.token, library_name="tokenmill")
    return [_remote_file(source, path, headers, **facts["files"][path]) for path in paths]


def _remote_file(source: HubSource, path: str, headers: dict[str, str], size: int, blob: str) -> RemoteFile:
    """The version is the file's own hash, so that a new commit costs only the files that it changed."""
    name = f"hf://datasets/{source.id}/{path}"
    url = hf_hub_url(source.id, path, repo_type="dataset", revision=source.revision, endpoint=constants.ENDPOINT)
    reader = HttpReader(name, url, headers)
    commit = (source.id, str(source.revision))
    return RemoteFile(name, path.rpartition("/")[2], size, make_key("hub", blob), reader, hub_commit=commit)


def _api(source: HubSource) -> HfApi:
    return HfApi(endpoint=constants.ENDPOINT, token=source.token, library_name="tokenmill")


def _commit(source: HubSource) -> str:
    if re.fullmatch("[0-9a-f]{40}", str(source.revision)):  # so a pinned and cached data set needs no network
        return str(source.revision)
    ask = partial(_api(source).dataset_info, source.id, revision=source.revision, timeout=_TIMEOUT_SECONDS)
    return str(_asked(source, partial(ask, expand=["sha"])).sha)


def _list(source: HubSource, config: str | None, context: StepContext) -> dict[str, Any]:
    tree = partial(_api(source).list_repo_tree, source.id, revision=source.revision, repo_type="dataset")
    with context.reading():
        splits = {} if source.path else _asked(source, lambda: _splits(source, config, context))
        listed = {path for paths in splits.values() for path in paths}
        folder = _common_folder([source.path] if source.path else sorted(listed))
        entries = _asked(source, lambda: list(tree(folder or None, recursive=True)))
    files = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
    wanted = _matching(source.path, list(files)) if source.path else sorted(listed)
    return {
        "splits": splits,
        "files": {path: {"size": files[path].size, "blob": files[path].blob_id} for path in wanted},
    }


def _common_folder(paths: list[str]) -> str:
    """Listing only this folder matters in repositories with thousands of configs."""
    return re.split(r"[*?\[]", os.path.commonprefix(paths))[0].rpartition("/")[0]


def _matching(pattern: str, paths: list[str]) -> list[str]:
    if pattern in paths:
        return [pattern]
    folder, glob = pattern.rstrip("/") + "/", re.compile(glob_translate(pattern))
    found = [path for path in paths if (path.startswith(folder) or glob.match(path)) and not is_hidden(path)]
    return sorted(found, key=lambda path: path.split("/"))


def _splits(source: HubSource, config: str | None, context: StepContext) -> dict[str, list[str]]:
    """The files that `load_dataset` would read, in its order."""
    import datasets

    try:
        chosen = datasets.load_dataset_builder(
            f"hf://datasets/{source.id}", config, revision=source.revision, token=source.token
        ).config
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise TokenmillError(_builder_problem(source, config, error)) from None
    for option, default in _READING_OPTIONS.items():
        if (value := getattr(chosen, option, default)) != default:
            context.warn(f"The card of {source.id} sets {option}={value!r}, which is not applied. Check the documents.")
    prefix = f"hf://datasets/{source.id}@{source.revision}/"
    if not all(url.startswith(prefix) and "::" not in url for urls in chosen.data_files.values() for url in urls):
        raise TokenmillError(
            f"The card of {source.id} points inside archives or outside its repository. "
            f"Name the files, as in hf://datasets/{source.id}/FOLDER, or pass a loaded Dataset in Python."
        )
    return {str(split): [url.removeprefix(prefix) for url in urls] for split, urls in chosen.data_files.items()}


def _builder_problem(source: HubSource, config: str | None, error: Exception) -> str:
    message = scrub(str(error))
    if "scripts are no longer supported" in message:
        return (
            f"{source.id} is built by a script, which `datasets` no longer runs. If the Hub has converted it, "
            f"use hf://datasets/{source.id}@refs/convert/parquet/CONFIG/train."
        )
    if configs := re.search(r"(?:available configs|Available): \[(.*?)\]", message):
        problem = f'has no config "{config}"' if config else "has several configs"
        return f"{source.id} {problem}. Choose one with --hub-config: {configs[1].replace(chr(39), '')}."
    return f"Cannot load the Hub data set {source.id}: {message.splitlines()[0].rstrip('.')}. Check its page."


def _asked(source: HubSource, question: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return question()
        except errors.HfHubHTTPError as error:
            raise_if_transient(error.response)
            raise _refusal(source, error) from None
        except errors.HFValidationError:
            raise _failure(source, "is not a valid id of a Hub data set.") from None
        except httpx2.LocalProtocolError:  # its message quotes the header
            raise TokenmillError("The Hub token holds a line break or another stray character. Set it again.") from None
        except errors.OfflineModeIsEnabled:
            raise _failure(source, "cannot be looked up on the Hub, since HF_HUB_OFFLINE is set.") from None
        except (httpx2.HTTPError, ConnectionError) as error:
            if source.may_be_path:  # no waiting for what is probably a typing mistake
                raise _failure(source, "cannot be looked up on the Hub, which is out of reach.") from None
            raise Transient(scrub(str(error) or type(error).__name__)) from None

    try:
        return retried(source.id, attempt)
    except TokenmillError as error:
        if not source.may_be_path or isinstance(error.__context__, errors.RevisionNotFoundError):
            raise
        raise TokenmillError(f"{missing_path(source.id)} As a Hub data set: {error}") from None


def _refusal(source: HubSource, error: errors.HfHubHTTPError) -> TokenmillError:
    if isinstance(error, errors.GatedRepoError):
        return _failure(source, "is gated. Accept its terms on its Hub page, and set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return _failure(source, f'has no revision "{source.revision}". Check --hub-revision.')
    if isinstance(error, errors.EntryNotFoundError):
        return _failure(source, f"has nothing at {source.path}. Check the path.")
    return _failure(source, "is not on the Hub, or is private. For a private one, set HF_TOKEN.")


def _failure(source: HubSource, problem: str) -> TokenmillError:
    return TokenmillError(f"{source.id} {problem}")
