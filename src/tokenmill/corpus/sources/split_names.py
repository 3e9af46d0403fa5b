"""Which files are named as splits, which of a source's splits a job reads, and what each becomes in the output."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from tokenmill.corpus.formats.file_roles import Role, role_of
from tokenmill.corpus.sources.listings import common_folder
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

ALL = "all"  # as `hub_split`, every file

# The words by which `datasets` tells the split of a file or a folder.
_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD = re.compile(rf"(?<![^-._ 0-9])({'|'.join(_WORDS)})(?![^-._ 0-9])", re.I)
_ANY_WORD = re.compile("train|val|dev|test")  # a quick first look
_ONLY_WORD = re.compile(rf"({'|'.join(_WORDS)})([-_ 0-9]|of)*(\..*)?", re.I)
_NO_TOPIC = re.compile(r"(train|test|val|valid|validation)([-_ 0-9]|of)*(\.[^/]*)?(/|\Z)", re.I)
_HUB_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}[^/]*\.[^/]*$")  # how `push_to_hub` names its files
_FEW_FILES = 20


def asked_split(source: Source) -> str | None:
    """`hub_split`, if the user has set it."""
    return source.hub_split if "hub_split" in source.model_fields_set else None


def chosen_splits(source: Source, name: str, available: Collection[str]) -> dict[str, str]:
    """Those of the `available` splits that are read, each with its name in the output."""
    wanted = asked_split(source)
    if wanted == ALL and ALL not in available:
        return dict.fromkeys(available, source.split)
    if wanted is None and source.split == "train":
        if odd := [split for split in available if not re.fullmatch(r"\w+(\.\w+)*", split)]:
            raise TokenmillError(
                f'{name} has a split "{odd[0]}", but the name of a split takes only letters, digits and _. '
                "Rename it, or choose one split with --hub-split."
            )
        if "train" not in available:
            raise no_split(name, "train", available)
        return {split: split for split in sorted(available, key=lambda split: split != "train")}
    wanted = wanted or source.split
    alike = [wanted] if wanted in available else [split for split in available if usual(split) == usual(wanted)]
    if not alike:
        raise no_split(name, wanted, available)
    return {alike[0]: source.split}


def no_split(name: str, wanted: str, available: Collection[str]) -> TokenmillError:
    return TokenmillError(
        f'{name} has no split "{wanted}". Its splits: {", ".join(available)}. '
        f"Choose one with --hub-split, or read them as one with --hub-split {ALL}."
    )


def usual(split: str) -> str:
    """The name that `datasets` gives to dev, eval and the like."""
    return _WORDS.get(split.lower(), split)


def split_in(name: str) -> str | None:
    """The split that the name of a file or a folder says. train_test_split says none."""
    splits = {usual(word) for word in _WORD.findall(name)}
    return splits.pop() if len(splits) == 1 else None


def is_only_split(name: str) -> bool:
    """Whether a name says its split and nothing else, as test-001.csv does, and blood_test.csv does not."""
    return _ONLY_WORD.fullmatch(name) is not None


def has_held_out(splits: Iterable[str | None]) -> bool:
    """Whether train is among them, and another."""
    found = set(splits) - {None}
    return "train" in found and len(found) > 1


def splits_by_name(paths: Sequence[str], wanted: str | None) -> dict[str, str]:
    """The split of each path that names one. The folders that all paths share count only if nothing else does."""
    every = "\n".join(paths).lower()
    if not any(word in every for word in (*_WORDS, "-of-")):
        return {}
    shards = {path: found[1] for path in paths if "-of-" in path and (found := _HUB_SHARD.search(path))}
    if not any(split == wanted or split_in(split) for split in set(shards.values())):
        shards = {}  # such as data/part-00000-of-00002.parquet
    top = common_folder(paths)
    named = _named([path[len(top) :] for path in paths])
    if not (named or shards) and (shared := _folder_split(top)):
        return dict.fromkeys(paths, shared)
    if 2 * len(named) < len(paths):  # some texts are about trains or tests
        is_few = len(paths) <= _FEW_FILES
        named = {
            path: split
            for path, split in named.items()
            if role_of(path) is Role.TABLE or _NO_TOPIC.match(path) or (is_few and " " not in path)
        }
    return {top + path: split for path, split in named.items()} | shards


def _named(paths: list[str]) -> dict[str, str]:
    """A folder's name goes before a file's, unless the files of that folder are splits of each other."""
    by_file: dict[str, str] = {}
    in_folder: dict[str, set[str]] = {}
    by_folder = cache(_folder_split)
    for path in paths:
        folder, _, name = path.rpartition("/")
        if _ANY_WORD.search(name.lower()) and (split := split_in(name)):
            by_file[path] = split
            if is_only_split(name) or role_of(name) is Role.TABLE:
                in_folder.setdefault(folder, set()).add(split)
    divided = {folder for folder, splits in in_folder.items() if has_held_out(splits)}
    named = {}
    for path in paths:
        folder = path.rpartition("/")[0]
        if split := (None if folder in divided else by_folder(folder)) or by_file.get(path):
            named[path] = split
    return named


def _folder_split(folder: str) -> str | None:
    names = [name for name in folder.split("/") if split_in(name)]
    return split_in(([name for name in names if is_only_split(name)] or names)[0]) if names else None
