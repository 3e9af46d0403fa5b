"""An output is shared, so nothing in it says where files lie on the machine that wrote it."""

import re

_START = r"(?:file://|[A-Za-z]:(?=\\)|~[\w.-]*|(?:\.\.[/\\])*\.\.)?[/\\]"
_PATH = re.compile(rf"""(?<![^\s"'`(\[=,]){_START}(?:[^\s/\\"'`]*[/\\])*(?=[^\s/\\])""")


def is_machine_path(name: str) -> bool:
    return bool(re.match(_START, name))


def without_paths(text: str) -> str:
    """Each absolute path in the text becomes its last name."""
    return _PATH.sub("", text)
