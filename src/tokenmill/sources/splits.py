"""Which of a source's own splits a job reads, and what each becomes in the output."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.workspace.run import Run

# The words by which `datasets` tells the split of a file.
_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_WORDS)})(?=[-._ 0-9/])", re.I)
_HUB_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}[^/]*$")  # how `push_to_hub` names its files
_FEW_FILES = 20
_FILES_JUDGED = 2000


def asked_split(source: Source) -> str | None:
    """`hub_split`, if the user has set it."""
    return source.hub_split if "hub_split" in source.model_fields_set else None


def chosen_splits(run: Run, source: Source, name: str, available: Collection[str]) -> dict[str, str]:
    """Those of the `available` splits that are read, each with its name in the output."""
    wanted = asked_split(source)
    if wanted is None and source.split == "train":
        if odd := [split for split in available if not re.fullmatch(r"\w+(\.\w+)*", split)]:
            raise TokenmillError(
                f'{name} has a split "{odd[0]}", but the name of a split takes only letters, digits and _. '
                "Rename it, or choose one split with --hub-split."
            )
        return {split: split for split in sorted(available, key=lambda split: split != "train")}
    if wanted is None:
        alike = (split for split in available if _usual(split) == _usual(source.split))
        wanted = source.split if source.split in available else next(alike, "train")
        if len(available) > 1 and wanted in available and wanted != source.split:
            run.warn(f'Of the splits of {name} ({", ".join(available)}), "{wanted}" is read as "{source.split}".')
    if wanted not in available:
        raise no_split(name, wanted, available)
    return {wanted: source.split}


def no_split(name: str, wanted: str, available: Collection[str]) -> TokenmillError:
    return TokenmillError(
        f'{name} has no split "{wanted}". Its splits: {", ".join(available)}. Choose one with --hub-split.'
    )


def files_by_name(run: Run, source: Source, name: str, root: str, paths: list[str]) -> list[str]:
    """In a plain folder, names such as test.csv count only if `hub_split` asks for them. Otherwise all is read."""
    wanted = asked_split(source)
    judged = {path: _split_in_name(path) for path in paths[:: len(paths) // _FILES_JUDGED + 1]}
    examples = {split: path for path, split in reversed(judged.items()) if split}
    is_most = 2 * sum(map(bool, judged.values())) >= len(judged)
    if not (is_most or (len(examples) > 1 and len(paths) <= _FEW_FILES)):
        if wanted not in (None, "train"):
            run.warn(f'The names of the files in {name} tell no splits, so all are read, not only "{wanted}".')
        return paths
    splits = sorted(examples, key=lambda split: (split != "train", split))
    if wanted is not None:
        split = wanted if wanted in splits else _usual(wanted)
        if kept := [path for path in paths if _split_in_name(path) == split]:
            if unnamed := [path for path in paths if not _split_in_name(path)]:
                run.warn(f'Files of {name} that name no split, such as {unnamed[0]}, are not read with "{wanted}".')
            return kept
        if wanted != "train" or len(splits) > 1:
            raise TokenmillError(
                f'{name} has no files of a split "{wanted}". Its splits: {", ".join(splits)}. '
                "Choose one with --hub-split."
            )
    if len(splits) > 1:
        apart = ", ".join(f"{{path: {root}{_like(examples[split], paths)}, split: {split}}}" for split in splits)
        run.warn(
            f'The files of {name} look like the splits {", ".join(splits)}, but all are read into "{source.split}". '
            f"To read only one, pass --hub-split {splits[0]}. To keep them apart, write in a job file "
            f'sources: [{apart}], or in Python tokenmill.Source(path, split="{splits[-1]}").'
        )
    return paths


def files_by_card(run: Run, source: Source, name: str, card: bytes, paths: list[str]) -> dict[str, str | None] | None:
    """The files of a downloaded data set that its card gives to the config, with their splits, if it says so."""
    from fsspec.utils import glob_translate

    try:
        header = yaml.safe_load(card.decode("utf-8-sig").partition("---")[2].partition("\n---")[0])
        configs = {str(config.get("config_name", "default")): config for config in header["configs"]}
        default = next(
            (key for key, config in configs.items() if config.get("default") or len(configs) == 1), "default"
        )
        if (chosen := source.hub_config or default) not in configs:
            listed = ", ".join(configs)
            run.warn(f'The card of {name} has no config "{chosen}", so all of them are read. Its configs: {listed}.')
            return None
        folder = configs[chosen].get("data_dir", "")
        files: Any = configs[chosen].get("data_files") or "**"
        by_split = isinstance(files, list) and isinstance(files[0], dict)
        globs: dict[str | None, Any] = {entry["split"]: entry["path"] for entry in files} if by_split else {None: files}
        found = {
            path: split
            for split, patterns in globs.items()
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            for path in filter(re.compile(glob_translate(f"{folder}/{pattern}".lstrip("./"))).match, paths)
        }
    except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
        return None  # an ordinary README
    if not found:
        raise TokenmillError(f'{name} has none of the files that its card gives to "{chosen}". Download them first.')
    return found


def _usual(split: str) -> str:
    return _WORDS.get(split.lower(), split)


def _split_in_name(path: str) -> str | None:
    if shard := _HUB_SHARD.search(path):
        return _usual(shard[1])
    words = _WORD.findall(path)
    return _usual(words[-1]) if words else None


def _like(path: str, paths: list[str]) -> str:
    """A glob for the files that share this one's name up to its split."""
    word = _HUB_SHARD.search(path) or list(_WORD.finditer(path))[-1]
    start = path[: word.end(1) + 1]
    return f"{start}*" if sum(other.startswith(start) for other in paths) > 1 else path
