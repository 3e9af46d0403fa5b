"""An output is shared, so it holds no private setting, and no path of the machine that wrote it."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.core.places.secrets import without_secrets
from tokenmill.job import Job, Source
from tokenmill.settings import ClusterSettings, SourceDefaults

NOT_SHARED = "(not shared)"

_START = r"(?:file://|[A-Za-z]:(?=\\)|~[\w.-]*|(?:\.\.[/\\])*\.\.)?[/\\]"
_PATH_START = re.compile(rf"""(?<![^\s"'`(\[{{<=,;]){_START}(?=\S)""")
_FOLDER = re.compile(r"[^/\\\n]*[/\\](?=[^\s/\\\"'`])")  # one that a name follows


def is_machine_path(name: str) -> bool:
    return bool(re.match(_START, name))


def without_paths(text: str) -> str:
    """Each absolute path in the text becomes its last name."""
    position = 0
    while start := _PATH_START.search(text, position):
        position, end = start.start(), start.end()
        while folder := _FOLDER.match(text, end):
            # Only the disk can tell a space in a folder's name from the end of the path.
            path = text[position : folder.end()].removeprefix("file://")
            if " " in folder[0] and not os.path.isdir(os.path.expanduser(path)):
                break
            end = folder.end()
        text = text[:position] + text[end:]
    return text


def distinct_ends(names: Sequence[str]) -> list[str]:
    """Each absolute path is cut to as few of its last names as tell it from the others."""
    parts = [re.split(r"[/\\]+", name.rstrip("/\\")) if is_machine_path(name) else [name] for name in names]

    def end(own: list[str]) -> str:
        size = 1
        while size < len(own) - 1 and any(other != own and other[-size:] == own[-size:] for other in parts):
            size += 1
        return "/".join(own[-size:])

    return [end(own) for own in parts]


def shown_settings(settings: Job | Source) -> dict[str, object]:
    """As JSON, for this machine: a job's that differ from the defaults, or all that a source sets for itself."""
    if isinstance(settings, Source):
        names = [name for name in SourceDefaults.model_fields if name in settings.model_fields_set]
    else:
        fields = Job.model_fields.items()
        names = [name for name, field in fields if name != "sources" and getattr(settings, name) != field.default]
    return {name: _shown(getattr(settings, name)) for name in names}


def shared_settings(shown: Mapping[str, object]) -> dict[str, object]:
    """Numbers and switches are shared. A setting that holds text is private unless its field is marked."""

    def shared(value: object) -> object:
        if isinstance(value, list):
            return [*map(shared, value)]
        return without_paths(value) if isinstance(value, str) else value

    marked = Job.marked(lambda marks: marks.is_shared)
    return {
        name: shared(value) if name in marked or _is_numeric(value) else NOT_SHARED for name, value in shown.items()
    }


def _shown(setting: Any) -> Any:
    """Without its secrets. A Python object is shown by its name."""
    if isinstance(setting, str):
        return without_secrets(setting)
    if isinstance(setting, ClusterSettings):
        return setting.model_dump(exclude_unset=True, exclude={"setup"})  # shell lines may hold secrets
    if isinstance(setting, list):
        return [_shown(item) for item in setting]
    numbers = setting.values() if type(setting) is dict else [setting]
    if all(isinstance(number, int | float | None) for number in numbers):
        return setting
    return getattr(setting, "__name__", type(setting).__name__)


def _is_numeric(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float | None) for item in values)
