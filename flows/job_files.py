"""Reading a job file. Its relative paths start at its own folder, wherever the job runs."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml

from tokenmill.core.places.addresses import is_hub_id
from tokenmill.core.places.secrets import is_url, without_secrets
from tokenmill.corpus.sources.arguments import is_local
from tokenmill.errors import TokenmillError, warn
from tokenmill.job import Job, Source, make_job
from tokenmill.job_kinds import KINDS, idle_settings
from tokenmill.setting_types import Listed, ListedOrOff
from tokenmill.settings import TrainSettings, names_function
from tokenmill.tokenizer.presets import PRESETS

Given = TypeVar("Given", Job, Source)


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
    return from_folder_of(path, _read_yaml(Path(path)), origin=str(path))


def from_folder_of(path: str | Path, settings: Mapping[str, Any], origin: str | None = None) -> dict[str, Any]:
    """The settings, checked, with their relative paths starting at the job file."""
    job = make_job({"sources": [], **settings}, origin)
    return _anchored(job, Path(path).absolute().parent).model_dump(mode="json", exclude_unset=True)


def as_written(path: str | Path) -> dict[str, Any]:
    """Like `read_job`, but its relative paths stay so."""
    return make_job(_read_yaml(Path(path)), origin=str(path)).model_dump(mode="json", exclude_unset=True)


def settings_for(flow: str, path: str | Path, options: Mapping[str, Any], adds_up: bool = True) -> dict[str, Any]:
    """One job file serves all commands: each takes its own part. Options win, but conditions add up."""
    in_file = read_job(path)
    settings = in_file | dict(options)
    added = [name for name in in_file.keys() & options if adds_up and Job.marks(name).adds_up]
    settings |= {name: in_file[name] + options[name] for name in added}
    job = make_job(settings)
    kind = KINDS[flow].for_job(job, job.tokenizer is not None)
    idle = partial(idle_settings, kind, job)
    if job.sources:
        settings["sources"] = [
            given if isinstance(source, str) else _without(given, idle(source))
            for given, source in zip(settings["sources"], job.sources, strict=True)
        ]
    left_out = idle(job).keys() - options.keys()
    if KINDS[flow].adapts and (training := sorted(left_out & TrainSettings.model_fields.keys())):
        notice = f"{path} names a tokenizer, so `run` trains none. It leaves {', '.join(training)} to `train`."
        warn(notice)
    return _without(settings, left_out)


def _without(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _anchored(settings: Given, folder: Path) -> Given:
    changes = {}
    for name in settings.model_fields_set & set(settings.marked(lambda marks: marks.path)):
        value, anchor = getattr(settings, name), partial(_anchored_value, settings.marks(name).path, folder)
        if name == "path" and not isinstance(value, str):
            raise TokenmillError(f"The path of a source cannot be {value!r}. Give one file, folder, glob or URL.")
        changes[name] = list(map(anchor, value)) if isinstance(value, list) else anchor(value)
    return settings.model_copy(update=changes)


def _anchored_value(kind: str | None, folder: Path, value: Any) -> Any:
    if isinstance(value, Source):
        return _anchored(value, folder)
    if not isinstance(value, str) or not value or is_url(value):
        return value
    if kind == "function" or (kind == "scorer" and names_function(value)):
        file, _, function = value.rpartition(":")
        return f"{_absolute(file, folder)}:{function}" if file.endswith(".py") else value
    is_path = is_local(value, folder) if kind == "source" else kind == "file" or _is_model_path(value, folder)
    return _absolute(value, folder) if is_path else value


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
    for name in settings.keys() & Job.marked(lambda marks: marks.has_unit):
        if value := settings[name]:  # as text, so that Prefect's form takes 16k in its place
            settings[name] = list(map(str, value)) if isinstance(value, list) else str(value)
    return {"out": _absolute("out", Path(path).absolute().parent)} | settings


def shown_in_form(path: str | Path) -> dict[str, Any]:
    """The settings for Prefect's form, with the paths as the file writes them."""
    written, settings = as_written(path), deployable_job(path)
    return {
        name: written[name] if Job.marks(name).path else settings[name] for name in settings.keys() & written.keys()
    }


def deployed_job(path: Path, form: Mapping[str, Any], shown: Mapping[str, Any] | None = None) -> Job:
    """The job file as it is now, under what has been typed into Prefect's form.

    A form that has `shown` the file sends all the settings back. Only those that differ from that count.
    """
    form = _as_on_the_command_line(form, shown or {})
    if shown is not None:
        typed, before = make_job(form), make_job(shown)
        names = Job.model_fields if "sources" in form else form  # in a whole job, a field that is absent was cleared
        changed = [name for name in names if getattr(typed, name) != getattr(before, name)]
        form = {name: form.get(name, Job.model_fields[name].default) for name in changed}
    options = {name: value for name, value in from_folder_of(path, form).items() if name in form}
    return make_job({"out": _absolute("out", path.parent)} | settings_for("run", path, options, shown is None))


def _as_on_the_command_line(form: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    """The form has a box for each item of a list, and people type `1k,2k` into one, as the help says.

    An item from the job file stays whole, since a column's name may hold a comma.
    """
    typed = dict(form)
    for name, items in form.items():
        if name not in Job.model_fields or not isinstance(items, list):
            continue
        known, metadata = shown.get(name) or [], Job.model_fields[name].metadata
        is_listed = Listed in metadata or ListedOrOff in metadata
        typed[name] = []
        for item in items:
            if isinstance(item, Mapping):
                same = (source for source in known if isinstance(source, dict) and source["path"] == item.get("path"))
                typed[name].append(_as_on_the_command_line(item, next(same, {})))
            elif is_listed and isinstance(item, str) and item not in known:
                typed[name] += [part.strip() for part in item.split(",")]
            else:
                typed[name].append(item)
    return typed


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


def _is_model_path(name: str, folder: Path) -> bool:
    """Whether a tokenizer's or a scorer's name is a path, and neither a preset nor a Hub id."""
    is_file = name.endswith(".json") or (name.endswith((".bin", ".ftz")) and name.count("/") < 2)
    return name not in PRESETS and (is_file or os.path.lexists(folder / name) or not is_hub_id(name))
