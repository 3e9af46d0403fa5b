"""Telling repositories of programs, whose files are documents, from data that lies beside a few scripts."""

import re
from collections.abc import Mapping

from tokenmill.errors import TokenmillError
from tokenmill.formats.file_roles import Role
from tokenmill.job import Source
from tokenmill.sources.listings import Listing, common_folder
from tokenmill.sources.splits import has_held_out, is_only_split, split_in, splits_by_name
from tokenmill.units import MB

GIT = ".git"

_PROJECT_FILES = {"pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod", "pom.xml", "CMakeLists.txt"}
_FIXTURES = re.compile(r"(^|/)(tests|__tests__|testdata|test_data|fixtures|node_modules)/")
_FEW_PROGRAMS = 20  # as many as come with a data set
_MUCH_DATA_BYTES = 1 * MB


def holds_repositories(source: Source, listing: Listing, roles: Mapping[str, Role]) -> bool:
    if source.format not in ("auto", "text") or names_columns(source):
        return False
    programs = [path for path, role in roles.items() if role is Role.PROGRAM]
    marks = [path for path in (*listing.hidden, *programs) if path.rpartition("/")[2] in (GIT, *_PROJECT_FILES)]
    if not (programs or marks):
        return False
    data = [path for path, role in roles.items() if role in (Role.TABLE, Role.DATA) and not is_fixture(path)]
    tables = [path for path in data if roles[path] is Role.TABLE]
    is_small = len(programs) <= _FEW_PROGRAMS and len({mark.rpartition("/")[0] for mark in marks}) < 2
    if is_small and _are_splits([*data, *(path for path, role in roles.items() if role is Role.TEXT)], roles):
        return False
    if not data or (programs and source.document == "file"):
        return True
    if len(programs) < (max(len(tables), 1) if marks else len(data) + 1):
        return False
    if not marks and is_small and (tables or all(path.endswith(".txt") for path in data)):
        return False
    # A web page or a JSON file is a fair document, however large. A table is not.
    sizes = {
        path: listing.size(path) for path in data if roles[path] is Role.TABLE or is_small or path.endswith(".txt")
    }
    if (size := sum(sizes.values())) < _MUCH_DATA_BYTES or size < 4 * sum(map(listing.size, programs)):
        return True
    if is_small:
        return False
    raise TokenmillError(
        f"{listing.name} holds programs, but most of its bytes are in data files, such as "
        f"{max(sizes, key=sizes.__getitem__)}. To read their rows, name their folder or a glob. "
        "To read every file as one document, pass --document file."
    )


def is_fixture(path: str) -> bool:
    return _FIXTURES.search(path) is not None


def names_columns(source: Source) -> bool:
    """Whether the settings ask for rows of a table, which a program does not have."""
    return bool(source.example_columns or set(source.column) - {"text"})


def splits_of_repositories(paths: list[str]) -> dict[str, str]:
    """A repository has a test/ or a train.py of its own. Splits are only folders that divide all the files."""
    top = len(common_folder(paths))
    folders = {path: path[top : path.find("/", top) + 1] for path in paths}
    splits = {folder: split_in(folder[:-1]) for folder in set(folders.values())}
    if not (all(splits.values()) and has_held_out(splits.values())):
        return {}
    return {path: str(splits[folder]) for path, folder in folders.items()}


def _are_splits(paths: list[str], roles: Mapping[str, Role]) -> bool:
    """Whether files such as train.csv and test.csv are among them. train_config.json does not make a data set."""
    named = splits_by_name([path for path in paths if not is_fixture(path)], None)
    is_most = 2 * len(named) > len(paths)
    return has_held_out(
        split
        for path, split in named.items()
        if roles[path] is Role.TABLE or is_only_split(path.rpartition("/")[2]) or (is_most and path[-5:] != ".json")
    )
