"""Reading a job file. Its relative paths start at its own folder, wherever the job runs."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from tokenmill.corpus.formats.file_types import known_format
from tokenmill.corpus.sources.secrets import is_url, without_secrets
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.job import Job, Source, idle_settings, make_job
from tokenmill.settings import TrainSettings, names_function
from tokenmill.tokenizer.presets import PRESETS

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OF_TRAIN = {"like", "vocab_size"}


class _Repeated(Exception):
    """A key stands twice in one mapping."""


class _Loader(yaml.SafeLoader):
    """Leaves values as text, for the job's fields to convert. YAML itself reads the Hub config `no` as false."""

    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML itself lets the last of two equal keys win."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _Repeated(f"line {key.start_mark.line + 1}, sets {key.value} twice")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_job(path: str | Path) -> dict[str, Any]:
    """The settings that the file gives, checked, with absolute paths."""
    job = make_job(_read_yaml(Path(path)), origin=str(path))
    return _anchored(job, Path(path).absolute().parent).model_dump(mode="json", exclude_unset=True)


def settings_for(flow: str, path: str | Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """One job file serves all commands: each takes its own part. Options win, but conditions add up."""
    in_file = read_job(path)
    settings = in_file | dict(options)
    if "where" in in_file and "where" in options:
        settings["where"] = in_file["where"] + options["where"]
    job = make_job(settings)
    idle = partial(idle_settings, flow, job, job.tokenizer is not None)
    if job.sources:
        settings["sources"] = [
            given if isinstance(source, str) else _without(given, idle(source))
            for given, source in zip(settings["sources"], job.sources, strict=True)
        ]
    # Beside a base or a size, the alphabet's limit is that of `train`, and may not fit the tokenizer to extend.
    for_train = {"limit_alphabet"} if job.new_tokens and flow != "train" and in_file.keys() & _OF_TRAIN else set()
    left_out = (idle(job).keys() | for_train & in_file.keys()) - options.keys()
    if flow == "run" and (training := sorted(left_out & TrainSettings.model_fields.keys())):
        notice = f"{path} names a tokenizer, so `run` trains none. It leaves {', '.join(training)} to `train`."
        warnings.warn(notice, TokenmillWarning, stacklevel=1)
    return _without(settings, left_out)


def _without(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _anchored(job: Job, folder: Path) -> Job:
    changes = _anchored_settings(job, folder)
    changes["sources"] = [_anchored_source(source, folder) for source in job.sources]
    for name in job.model_fields_set & {"out", "workspace", "chat_template"}:
        value = getattr(job, name)
        changes[name] = _absolute(value, folder) if value and not is_url(value) else value
    for name in job.model_fields_set & {"like", "tokenizer"}:
        changes[name] = getattr(job, name) and _base(getattr(job, name), folder)
    return job.model_copy(update=changes)


def _anchored_source(source: str | Source, folder: Path) -> str | Source:
    if isinstance(source, str):
        return _absolute(source, folder) if is_local(source, folder) else source
    if not isinstance(source.path, str):
        raise TokenmillError(f"The path of a source cannot be {source.path!r}. Give one file, folder, glob or URL.")
    return source.model_copy(
        update=_anchored_settings(source, folder) | {"path": _anchored_source(source.path, folder)}
    )


def _anchored_settings(settings: Job | Source, folder: Path) -> dict[str, Any]:
    """The paths among the settings that a job and a source can both have."""
    changes: dict[str, Any] = {}
    if settings.decontaminate:
        changes["decontaminate"] = [_anchored_source(source, folder) for source in settings.decontaminate]
    for name in ("transform", "score"):
        if (file := str(getattr(settings, name)).rpartition(":"))[0].endswith(".py"):
            changes[name] = f"{_absolute(file[0], folder)}:{file[2]}"
    if settings.score and not names_function(settings.score):
        is_file = settings.score.endswith((".bin", ".ftz")) and settings.score.count("/") < 2
        changes["score"] = _absolute(settings.score, folder) if is_file else _base(settings.score, folder)
    if settings.block_domains:
        changes["block_domains"] = _absolute(settings.block_domains, folder)
    return changes


def deployable_job(path: str | Path) -> dict[str, Any]:
    """The settings for runs that start in another folder. With no `out`, the results go beside the file."""
    settings = settings_for("run", path, {})
    if not settings["sources"]:
        raise TokenmillError(f"{path} has no sources. List them under `sources:`.")
    job = make_job(settings)
    benchmarks = [item for source in job.resolved_sources() for item in source.decontaminate]
    for source in [job.out, *job.paths] + [getattr(item, "path", item) for item in benchmarks]:
        if without_secrets(source) != source:
            raise TokenmillError(
                f"{path}: Prefect would store the password or query of {without_secrets(source)}. "
                "Put it in an environment variable, and write ${NAME} in its place in the URL."
            )
    for name in settings.keys() & {"vocab_size", "new_tokens", "shard_size", "max_table_size", "memory"}:
        if value := settings[name]:  # as text, so that Prefect's form takes 16k in its place
            settings[name] = list(map(str, value)) if isinstance(value, list) else str(value)
    return {"out": _absolute("out", Path(path).absolute().parent)} | settings


def job_step(path: str) -> dict[str, Any]:
    """A build step for prefect.yaml, whose output `job` is the flows' parameter."""
    return {"job": deployable_job(path)}


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        settings = yaml.load(content, _Loader)
    except OSError as error:
        raise TokenmillError(f"Cannot read the job file {path}: {error.strerror}. Check the path.") from None
    except _Repeated as error:
        raise TokenmillError(f"{path}, {error}. Keep one, and write several values as [a, b].") from None
    except yaml.MarkedYAMLError as error:
        place = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise TokenmillError(
            f"{place} is not YAML: {error.problem}. Indent with spaces, and put values with * : or # in quotes."
        ) from None
    except yaml.YAMLError:
        raise TokenmillError(f"{path} is not UTF-8 text. Save it as that.") from None
    if not isinstance(settings, dict):
        raise TokenmillError(f"{path} holds no settings. Write one on each line, like `vocab_size: 32k`.")
    if "chat_template_kwargs" in settings:  # no field knows their types, and the text "false" is true
        settings["chat_template_kwargs"] = yaml.safe_load(content)["chat_template_kwargs"]
    return {name: value for name, value in settings.items() if value is not None}


def _absolute(name: str, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(name))


def is_local(source: str, folder: Path = Path()) -> bool:
    """Whether `source` is a path or glob. `owner/name` is a Hub id, unless `owner` is a folder or `name` a file's."""
    if is_url(source) or source.startswith("${"):
        return False
    may_be_id = "/" in source and _HUB_ID.fullmatch(source) and not known_format(source)
    return not may_be_id or os.path.isdir(folder / source.partition("/")[0])


def _base(name: str, folder: Path) -> str:
    is_path = os.path.lexists(folder / name) or not _HUB_ID.fullmatch(name) or name.endswith(".json")
    return _absolute(name, folder) if is_path and name not in PRESETS else name
