"""Telling repositories of programs, whose files are documents, from data that lies beside a few scripts."""

import re
from collections.abc import Mapping

from tokenmill.corpus.formats.file_roles import Role
from tokenmill.corpus.sources.listings import Listing, common_folder
from tokenmill.corpus.sources.split_names import has_held_out, is_only_split, split_in, splits_by_name
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.units import KB, MB

GIT = ".git"

_PROJECT_FILES = {"pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod", "pom.xml", "CMakeLists.txt"}
_FIXTURES = re.compile(r"(^|/)(tests|__tests__|testdata|test_data|fixtures|node_modules)/")
_FEW_PROGRAMS = 20  # as many as come with a data set
_SETTINGS = (".json", ".yaml", ".yml", ".ini", ".cfg")  # data has such files beside it too
_PROSE = (".md", ".rst")


def holds_repositories(source: Source, listing: Listing, roles: Mapping[str, Role]) -> bool:
    if source.format not in ("auto", "text") or names_columns(source):
        return False
    programs = [path for path, role in roles.items() if role is Role.PROGRAM]
    marks = [path for path in (*listing.hidden, *programs) if path.rpartition("/")[2] in (GIT, *_PROJECT_FILES)]
    if not (programs or marks):
        return False
    outside_tests = [path for path, role in roles.items() if role is not Role.PROGRAM and not is_fixture(path)]
    data = [path for path in outside_tests if roles[path] in (Role.TABLE, Role.DATA)]
    texts = [path for path in outside_tests if roles[path] is Role.TEXT]
    is_small = len(programs) <= _FEW_PROGRAMS and len({mark.rpartition("/")[0] for mark in marks}) < 2
    if is_small and _are_splits(data + texts, roles):
        return False
    if not data or (programs and source.document == "file"):
        return True
    code = [path for path in programs if not path.endswith(_SETTINGS)]
    code += [path for path in texts if marks and path.endswith(_PROSE)]
    if not _outnumbers(code, data, roles, is_marked=bool(marks), is_small=is_small):
        return False
    # Among many programs, a web page or a JSON file is a fair document, however large. A table is not.
    sizes = {
        path: listing.size(path) for path in data if is_small or roles[path] is Role.TABLE or path.endswith(".txt")
    }
    size = sum(sizes.values())
    if size < (16 * KB if is_small else 1 * MB) or size < 4 * sum(map(listing.size, code)):
        return True
    if is_small:
        return False
    raise TokenmillError(
        f"{listing.name} holds programs, but most of its bytes are in data files, such as "
        f"{max(sizes, key=sizes.__getitem__)}. To read their rows, name their folder or a glob. "
        "To read every file as one document, pass --document file."
    )


def _outnumbers(code: list[str], data: list[str], roles: Mapping[str, Role], is_marked: bool, is_small: bool) -> bool:
    """The fewer signs of a project there are, the less data it takes to make a data set."""
    tables = [path for path in data if roles[path] is Role.TABLE]
    if is_marked:
        rows = [path for path in tables if not path.endswith((".csv", ".tsv"))] if is_small else []
        return len(code) >= max(len(tables), 2 * len(rows) + 1)
    is_tree = any("/" in path for path in code)
    return len(code) > len(data) and not (is_small and (tables or not is_tree))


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
    named = splits_by_name(paths, None)
    is_most = 2 * len(named) > len(paths)
    return has_held_out(
        split
        for path, split in named.items()
        if roles[path] is Role.TABLE or is_only_split(path.rpartition("/")[2]) or (is_most and path[-5:] != ".json")
    )
