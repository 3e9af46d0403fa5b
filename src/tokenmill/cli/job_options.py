"""A job's settings as command-line options, derived from its fields."""

import argparse
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tokenmill.job import Job, SourceSettings
from tokenmill.job_kinds import KINDS
from tokenmill.settings import (
    MISLEADING_NAMES,
    CleanSettings,
    ExampleSettings,
    RunSettings,
    SelectSettings,
    Settings,
    TokenizeSettings,
    TrainSettings,
)
from tokenmill.units import format_bytes

GROUPS: dict[str, type[Settings]] = {
    "sources": SourceSettings,
    "selecting documents": SelectSettings,
    "cleaning": CleanSettings,
    "examples for fine-tuning": ExampleSettings,
    "training": TrainSettings,
    "tokenizing": TokenizeSettings,
    "running": RunSettings,
}


def add_job_options(parser: argparse.ArgumentParser, command: str) -> None:
    for title, settings in GROUPS.items():
        group = parser.add_argument_group(title)
        for name, field in own_fields(settings).items():
            if name == "sources":
                group.add_argument("sources", nargs="*", metavar="SOURCE", help=field.description)
            elif name != "cluster" and KINDS[command].uses(Job.marks(name)):  # `cluster` is a section of a job file
                group.add_argument(f"--{name.replace('_', '-')}", **_option(name, field))
    for name, remedy in MISLEADING_NAMES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=partial(_refuse, remedy), help=argparse.SUPPRESS)


def _refuse(remedy: str, value: str) -> None:
    raise argparse.ArgumentTypeError(f"there is no such option. {remedy}")


def own_fields(settings: type[Settings]) -> dict[str, FieldInfo]:
    """Without those that it inherits from another group."""
    others = {name for base in settings.__bases__ if base in GROUPS.values() for name in base.model_fields}  # type: ignore[attr-defined]
    return {name: field for name, field in settings.model_fields.items() if name not in others}


def given_settings(arguments: argparse.Namespace, flow: str) -> dict[str, Any]:
    """What the user typed, over the flow's part of their job file. A default never overrides that file."""
    typed = {name: v for name, v in vars(arguments).items() if name in Job.model_fields and v not in (None, [])}
    if not arguments.config:
        return typed
    from tokenmill.flows.job_files import settings_for

    return settings_for(flow, arguments.config, typed)


def _option(name: str, field: FieldInfo) -> dict[str, Any]:
    text, marks = (field.description or "").replace("%", "%%"), Job.marks(name)
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction, "help": text + " Default: on." * bool(field.default)}
    if field.annotation == bool | float:
        return {"nargs": "?", "const": True, "metavar": marks.word, "help": text}
    if marks.repeats:
        text += " Repeat it for several."
    elif field.default and "Default:" not in text:
        text += f" Default: {shown_default(name, field.default)}."
    option = {"help": text, "action": "append" if marks.repeats else "store"}
    for kind in (field.annotation, *(get_args(field.annotation) if field.default is None else ())):
        if get_origin(kind) is Literal:
            return option | {"choices": get_args(kind)}
    return option | {"metavar": marks.word}


def shown_default(name: str, default: Any) -> str:
    if name in Job.model_fields and Job.marks(name).word == "SIZE":
        return format_bytes(default).replace(".0 ", "")
    return ",".join(map(str, default)) if isinstance(default, list) else str(default)
