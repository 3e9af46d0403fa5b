"""An output is shared, so nothing in it says where files lie on the machine that wrote it."""

import os
import re
from collections.abc import Sequence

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
