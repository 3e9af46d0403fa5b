"""A job's settings as command-line options, derived from its fields."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tokenmill.job import Job, RunSettings, SelectSettings, Settings, SourceSettings, TokenizeSettings, TrainSettings
from tokenmill.units import format_bytes

_GROUPS: dict[str, type[Settings]] = {
    "sources": SourceSettings,
    "selecting documents": SelectSettings,
    "training": TrainSettings,
    "tokenizing": TokenizeSettings,
    "running": RunSettings,
}
_TRAINING, _TOKENIZING = set(TrainSettings.model_fields), set(TokenizeSettings.model_fields)
_UNUSED = {
    "run": set(),
    "select": _TRAINING | _TOKENIZING | {"sample"},
    "train": _TOKENIZING | {"new_tokens"},
    "extend": (_TOKENIZING - {"tokenizer"}) | {"like", "vocab_size", "limit_alphabet"},
    "tokenize": _TRAINING | {"sample"},
}
_REPEATED = ("column", "special_tokens")  # their values may hold commas
_METAVARS = {
    "BASE": ("like", "tokenizer"),
    "DIR": ("out", "workspace"),
    "SIZE": ("memory", "shard_size", "max_table_size"),
    "SHARE": ("validation", "sample"),
    "NAME": ("encoding", "column", "hub_config", "hub_split", "hub_revision"),
    "NAMES": ("keep",),
    "SQL": ("where",),
    "TOKEN": ("special_tokens",),
    "W,W": ("weights",),
    "ADDRESS": ("dask",),
}


def add_job_options(parser: argparse.ArgumentParser, command: str) -> None:
    for title, settings in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, field in settings.model_fields.items():
            if name == "sources":
                group.add_argument("sources", nargs="*", metavar="SOURCE", help=field.description)
            elif name not in _UNUSED[command]:
                group.add_argument(f"--{name.replace('_', '-')}", **_option(name, field))


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Only what the user typed, so that a default never overrides a job file."""
    return {name: v for name, v in vars(arguments).items() if name in Job.model_fields and v not in (None, [])}


def used_settings(settings: dict[str, Any], command: str) -> dict[str, Any]:
    """One job file serves all commands: each takes its own part."""
    return {name: value for name, value in settings.items() if name not in _UNUSED[command]}


def _option(name: str, field: FieldInfo) -> dict[str, Any]:
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text + " Default: on." * field.default}
    if name in _REPEATED:
        text += " Repeat it for several."
    elif field.default and "Default:" not in text:
        text += f" Default: {_shown(name, field.default)}."
    option = {"help": text, "action": "append" if name in _REPEATED else "store"}
    if get_origin(field.annotation) is Literal:
        return option | {"choices": get_args(field.annotation)}
    return option | {"metavar": next((word for word, names in _METAVARS.items() if name in names), "N")}


def _shown(name: str, default: Any) -> str:
    if name in _METAVARS["SIZE"]:
        return format_bytes(default).replace(".0 ", "")
    return ",".join(map(str, default)) if isinstance(default, list) else str(default)
