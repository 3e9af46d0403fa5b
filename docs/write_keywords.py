"""Writes tokenmill/keywords.py from the settings' fields, so that an editor completes the functions' keywords."""

import inspect
import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tokenmill import api
from tokenmill.job import Job
from tokenmill.job_kinds import KINDS
from tokenmill.settings import SourceDefaults

MODULE = Path(api.__file__).with_name("keywords.py")
_START = '''"""The keywords of the Python functions. `make reference` writes this file from settings.py."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Folder = str | PathLike[str]
Names = str | Sequence[str]
'''
_PATH_TYPES = {
    "file": "Folder",
    "source": "Any",
    "function": "str | Callable[[str], str | None]",
    "scorer": "Folder | Callable[[list[str]], Sequence[float]]",
}
_NO_SETTINGS = {"progress": "bool", "hub_token": "str"}
_OF_TRAIN_NEW_FROM_ITERATOR = {"new_special_tokens": "Sequence[Any]", "length": "int"}


def keywords() -> str:
    of_source = _types(SourceDefaults.model_fields)
    for_all = [name for name in Job.marked(lambda marks: not marks.only) if name not in {*of_source, "sources", "out"}]
    common = _types(name for name in for_all if not Job.marks(name).is_for_cluster) | _NO_SETTINGS
    classes = [_class("Source", "TypedDict", of_source), _class("Common", "SourceOptions", common)]
    for name, kind in KINDS.items():
        if function := getattr(api, name, None):
            named = {*of_source, *for_all, *inspect.signature(function).parameters, "sources"}
            own = _types(setting for setting in Job.marked(kind.uses) if setting not in named)
            own |= _OF_TRAIN_NEW_FROM_ITERATOR if kind.uses(Job.marks("special_tokens")) else {}
            classes.append(_class(name.title(), "CommonOptions", own))
    return "\n\n".join([_START, *classes])


def _class(name: str, base: str, types: dict[str, str]) -> str:
    lines = [f"    {keyword}: {written}\n" for keyword, written in types.items()] or ["    pass\n"]
    return f"class {name}Options({base}, total=False):\n{''.join(lines)}"


def _types(names: Any) -> dict[str, str]:
    found = {}
    for name in names:
        marks = Job.marks(name)
        found[name] = _PATH_TYPES.get(marks.path) or _written(Job.model_fields[name].annotation, marks.has_unit)
    return found


def _written(annotation: Any, has_unit: bool) -> str:
    origin, parts = get_origin(annotation), [part for part in get_args(annotation) if part is not NoneType]
    if origin is Annotated:
        return _written(parts[0], has_unit)
    if origin is Literal:
        return f"Literal[{', '.join(map(json.dumps, parts))}]"
    if origin in (Union, UnionType):
        return " | ".join(_written(part, has_unit) for part in parts)
    if origin is dict:
        return "Mapping[str, Any]"
    if origin is list:
        item = _written(parts[0], has_unit)
        return f"{item} | Sequence[{item}]" if has_unit else "Sequence[float]" if item == "float" else "Names"
    return annotation.__name__ + " | str" * has_unit


if __name__ == "__main__":
    MODULE.write_text(keywords(), "utf-8")
