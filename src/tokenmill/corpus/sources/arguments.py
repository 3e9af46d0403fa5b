"""What a user passes as `source`, as a list of sources: names (paths, URLs, Hub ids) and Python objects."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tokenmill.core.places.addresses import is_hub_id
from tokenmill.core.places.secrets import is_url
from tokenmill.corpus.formats.file_types import known_format
from tokenmill.errors import TokenmillError, warn
from tokenmill.job import Source

_ITEMS_JUDGED = 1000
_FEW_ITEMS = 20  # as many names as people type
_LONGEST_NAME = 4096
_LONGEST_FILE_NAME = 255


def listed_sources(source: Any) -> list[str | Source]:
    """Names become strings, and objects become a `Source`."""
    return [item if isinstance(item, str | Source) else Source(item) for item in _listed(source)]


def may_be_hub_data_set(name: str, folder: Path = Path()) -> bool:
    """`data/corpus` is a mistyped path, and goes to no server, if `folder` holds a folder `data`."""
    has_the_form = "/" in name and is_hub_id(name) and not known_format(name)
    return has_the_form and not os.path.isdir(folder / name.partition("/")[0])


def is_local(source: str, folder: Path = Path()) -> bool:
    """Whether `source` is a path or glob. `owner/name` is a Hub id, unless `owner` is a folder or `name` a file's."""
    if is_url(source) or source.startswith("${"):
        return False
    return not may_be_hub_data_set(source, folder)


def _listed(source: Any) -> list[Any]:
    """A list of texts, rows or batches is one source; any other list holds several."""
    if not isinstance(source, list | tuple):
        return [_checked(source)]
    if not source:
        raise TokenmillError("The list of sources is empty. Give a file, a folder, a URL, a data set or some texts.")
    items = source[:_ITEMS_JUDGED]
    if all(item is None or isinstance(item, str) for item in items):
        if None in items or _are_texts([item.strip() for item in items if item and not item.isspace()]):
            return [source]
    elif all(isinstance(item, list | tuple) or type(item) is dict or _is_array(item) for item in items):
        return [source]
    return [_checked(item) for item in source]


def _checked(source: Any) -> Any:
    if isinstance(source, Source):
        _checked(source.path)
        return source
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if callable(source) and not isinstance(source, Iterable):
        raise TokenmillError("The source is a function. Call it, and pass the texts that it returns or yields.")
    if isinstance(source, bytes) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TokenmillError(
            f"A source cannot be of type {type(source).__name__}. "
            "Give a path, a URL, a Hub data set id, a data set or an iterable of texts."
        )
    if isinstance(source, set | frozenset):  # its order changes from run to run
        raise TokenmillError("The source is a set, which has no order. Pass sorted(...) of it.")
    if isinstance(source, Sequence) and all(isinstance(item, os.PathLike) for item in islice(source, 1)) and source:
        raise TokenmillError("A list of paths lies inside the list of sources. Join them into one list.")
    return source


def _is_array(item: Any) -> bool:
    return type(item).__name__ == "ndarray"


def _are_texts(items: list[str]) -> bool:
    """In doubt they are names, since a wrong name is an error, while a wrong text would be trained on."""
    if items and 2 * sum(map(_looks_like_name, items)) >= len(items):
        return False
    if len(items) > _FEW_ITEMS or any("\n" in item or len(item) > _LONGEST_FILE_NAME for item in items):
        return True
    if (items and not any(" " in item for item in items)) or any(map(os.path.lexists, items)):
        return False
    warn(
        "The strings in the list are taken as texts, not as paths. Pass iter(texts) or Path objects to say which.",
        stacklevel=2,
    )
    return True


def _looks_like_name(item: str) -> bool:
    if "\n" in item or len(item) > _LONGEST_NAME:
        return False
    return bool(re.fullmatch(r"\S*(/|\\|\$\{)\S*", item) or known_format(item)) or os.path.lexists(item)
