"""What a source's files mean, wherever they lie: which hold documents, and of which split.

A folder's own record decides first, then a data set's card, and then the names of the files.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from tokenmill.core.places.manifests import Manifest, source_mark
from tokenmill.corpus.formats.file_roles import Role, is_archive, role_of
from tokenmill.corpus.formats.file_types import format_of
from tokenmill.corpus.sources.configs import CARD, CardYaml, Config, no_config, read_configs, with_options
from tokenmill.corpus.sources.folder_records import Files, by_records, manifests_of, records_of, selected_shards
from tokenmill.corpus.sources.listings import Listing, alternatives, common_folder
from tokenmill.corpus.sources.repositories import (
    GIT,
    holds_repositories,
    is_fixture,
    names_columns,
    splits_of_repositories,
)
from tokenmill.corpus.sources.split_names import (
    ALL,
    asked_split,
    chosen_splits,
    has_held_out,
    is_only_split,
    split_in,
    splits_by_name,
    usual,
)
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

_UNFINISHED = "_temporary/"  # Spark and Hadoop write there first
_SPELLS_SUFFIX = re.compile(r"[*?][^/]*\.\w+$")
_CARD_LEVELS = 3  # above the root, as in set/data/en/train/


@dataclass
class Contents:
    """A source as it describes itself, before a split is chosen."""

    source: Source  # with the settings that its card or its kind asks for
    listing: Listing
    files: list[tuple[str, str | None]] = field(default_factory=list)  # in order, each with its split if it has one
    left_out: dict[str, str] = field(default_factory=dict)  # paths, each with the reason
    archives: set[str] = field(default_factory=set)
    is_repositories: bool = False
    has_configs: bool = False
    insists: bool = False  # on its split even if it has only one
    strays: list[str] = field(default_factory=list)  # files that name no split, beside some that name train and others

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(split for _, split in self.files if split))


def contents_of(source: Source, listing: Listing, shards_out: str | None) -> Contents:
    """`shards_out` is where this job writes shards, if it does."""
    contents = Contents(source, listing)
    contents.left_out = {path: "git" if path.rpartition("/")[2] == GIT else "hidden" for path in listing.hidden}
    if listing.splits is not None:
        _follow_hub(contents, listing.splits)
        return contents
    records = records_of(listing)
    paths, shards, outputs = _without_outputs(contents, manifests_of(listing, records), shards_out)
    roles = {path: role_of(path) for path in paths}
    contents.archives = {path for path, role in roles.items() if role is Role.TABLE and is_archive(path)}
    cards = dict(_cards_above(listing)) | _cards(listing, records, {"", common_folder(paths)})
    if not cards and (listing.kind != "file" or listing.members) and holds_repositories(source, listing, roles):
        _take_whole_files(contents, roles)
        return contents
    files = _readable(contents, by_records(listing, records, paths, outputs) | shards, roles)
    _follow_cards(contents, files, cards or _cards(listing, records, set(records)))
    if contents.has_configs or names_columns(source) or _names_train(contents, roles):
        _leave_out_programs(contents, roles)
    _follow_names(contents, roles)
    return contents


def chosen_files(contents: Contents) -> list[tuple[str, str]]:
    """The paths to read, in order, each with its split in the output."""
    source, listing, splits, wanted = contents.source, contents.listing, contents.splits, asked_split(contents.source)
    if not contents.files:
        raise _nothing_to_read(contents)
    if not splits or (len(splits) == 1 and not contents.insists) or (wanted == ALL and ALL not in splits):
        return [(path, source.split) for path in dict(contents.files)]
    if contents.strays and wanted is None and source.split == "train":
        raise TokenmillError(
            f"{listing.name} has the splits {', '.join(splits)}, but {listing.root}{contents.strays[0]} is named as "
            "none of them. Put its split into its name, or leave it out with a glob like '{train,test}*'. "
            f"To read all the files as one split, pass --hub-split {ALL}."
        )
    chosen = chosen_splits(source, listing.name, splits)
    order = list(chosen)
    kept = [(path, split) for path, split in contents.files if split in chosen]
    return [(path, chosen[split]) for path, split in sorted(kept, key=lambda file: order.index(file[1]))]


def _follow_hub(contents: Contents, splits: Mapping[str, list[str]]) -> None:
    """`datasets` has chosen the files, but it does not look for splits inside an archive."""
    listing = contents.listing
    contents.archives = set(filter(is_archive, listing.paths))
    inside: dict[str, list[str]] = {}
    roles = {path: role_of(path) if path in listing.members else Role.TABLE for path in listing.paths}
    for path in _readable(contents, by_records(listing, records_of(listing), listing.paths, ()), roles):
        inside.setdefault(listing.outer(path), []).append(path)
    contents.files = [(path, split) for split in splits for outer in splits[split] for path in inside.get(outer, ())]
    contents.has_configs = contents.insists = True
    if listing.members and list(splits) == ["train"]:
        contents.files = [(path, None) for path, _ in contents.files]
        _follow_names(contents, roles)
        contents.files = contents.files if contents.splits else [(path, "train") for path, _ in contents.files]


def _without_outputs(
    contents: Contents, manifests: Mapping[str, Manifest], shards_out: str | None
) -> tuple[list[str], Files, set[str]]:
    """The paths that may be read, the shards among them, and all of our outputs, which are no source but for those.

    Shards never count together with the files that they were selected from.
    """
    listing = contents.listing
    outputs = {folder + name for folder, manifest in manifests.items() for name in manifest.files}
    if not outputs:
        return listing.paths, {}, outputs
    named = set(listing.paths)
    shards: Files = {}
    others = [
        path for path in listing.paths if path not in outputs and role_of(path) not in (Role.PAPERWORK, Role.MEDIA)
    ]
    for folder, manifest in manifests.items():
        own = {path: split for path, split in selected_shards(folder, manifest).items() if path in named}
        is_out = shards_out and os.path.realpath(listing.root + folder) == os.path.realpath(shards_out)
        if not own or (is_out and others):
            continue
        marks = set(manifest.sources or ())
        raw = {path for path in others if source_mark(listing.outer(path)) in marks}
        if folder and others and (raw or not manifest.sources):
            contents.left_out |= dict.fromkeys(own, "selected")
            continue
        if not folder and (stray := next((path for path in others if path not in raw), None)):
            raise TokenmillError(
                f"{listing.name} holds the rows that select wrote, and also {listing.root}{stray}. "
                f"Name the files that you mean, as in '{listing.root}**/part-*.parquet'."
            )
        shards |= own
        outputs |= raw
    return [path for path in listing.paths if path not in outputs or path in shards], shards, outputs


def _take_whole_files(contents: Contents, roles: Mapping[str, Role]) -> None:
    source = contents.source
    contents.source = source.model_copy(update={"format": "text", "document": source.document or "file"})
    contents.is_repositories = True
    packed = [path for path, role in roles.items() if role is Role.TABLE and _is_packed(path)]
    contents.left_out |= dict.fromkeys(packed, "binary")
    paths = [path for path in roles if path not in contents.left_out]
    top = common_folder(paths)
    about_all = {path for path in paths if roles[path] is Role.PAPERWORK and "/" not in path[len(top) :]}
    splits = splits_of_repositories([path for path in paths if path not in about_all])
    contents.left_out |= dict.fromkeys(sorted(about_all), "paperwork") if splits else {}
    contents.files = [(path, splits.get(path)) for path in paths if path not in contents.left_out]


def _is_packed(path: str) -> bool:
    format = format_of(path, "text")
    return format.kind != "text" or format.compression is not None


def _readable(contents: Contents, files: Files, roles: Mapping[str, Role]) -> Files:
    """Without those that hold no data. A file that the user has named, or whose suffix, is always read."""
    listing = contents.listing
    is_spelled = listing.kind == "glob" and all(map(_SPELLS_SUFFIX.search, alternatives(listing.name)))
    for path in files:
        if _UNFINISHED in path and f"/{_UNFINISHED}" in f"/{path}":
            contents.left_out[path] = "unfinished"
        elif (is_spelled or listing.kind == "file") and path not in listing.members:
            continue
        elif (role := roles[path]) in (Role.PAPERWORK, Role.MEDIA):
            contents.left_out[path] = "paperwork" if role is Role.PAPERWORK else "binary"
        elif role is Role.LEFTOVER:
            raise TokenmillError(
                f"{listing.root}{path} is named like a backup or an unfinished file. Remove it or rename it, "
                "or name the files that you mean with a glob like '**/*.jsonl'."
            )
    return {path: split for path, split in files.items() if path not in contents.left_out}


def _cards(listing: Listing, records: Mapping[str, set[str]], folders: set[str]) -> dict[str, list[Config]]:
    """The configs of those of the folders that have some."""
    carded = [folder for folder in sorted(folders) if CARD in records.get(folder, ())]
    cards = {folder: read_configs(listing.read(folder + CARD), listing.root + folder + CARD) for folder in carded}
    return {folder: configs for folder, configs in cards.items() if configs}


def _cards_above(listing: Listing) -> Iterator[tuple[str, list[Config]]]:
    """The nearest card above the root that lists some of the files."""
    for up, down in islice(listing.upward(), _CARD_LEVELS):
        with suppress(OSError):
            configs = read_configs(listing.read(up + CARD), listing.root + up + CARD)
            tests = [matches for config in configs for matches in config.splits.values()]
            if any(matches(down + listing.outer(path)) for matches in tests for path in listing.paths):
                yield up, configs
                return


def _follow_cards(contents: Contents, files: Files, cards: Mapping[str, list[Config]]) -> None:
    listing, rest = contents.listing, dict(files)
    options: list[CardYaml] = []
    for folder in sorted(cards, reverse=True):  # the nearest card decides
        down = dict(listing.upward()).get(folder)
        start = "" if down else folder
        # The card calls a file by its path from the card, and knows only the outside of an archive beside it.
        inside = {path: path if folder.startswith(listing.outer(path) + "/") else listing.outer(path) for path in rest}
        inside = {path: (down or "") + name[len(start) :] for path, name in inside.items() if path.startswith(start)}
        is_part = bool(down) or (listing.kind != "folder" and not folder)  # then the user has chosen the files
        for config, listed in _listed_by(contents, cards[folder], inside, listing.root + folder, is_part):
            contents.files += [(path, split or rest[path]) for path, split in listed if path in rest]
            options.append(config.options)
            contents.has_configs = True
            contents.insists |= not is_part and None not in config.splits
            rest = {path: rest[path] for path in rest.keys() - dict(listed).keys()}
        if not is_part or contents.source.hub_config:
            tests = [matches for config in cards[folder] for matches in config.splits.values()]
            for path in filter(rest.__contains__, inside):
                is_listed = any(matches(inside[path]) for matches in tests)
                contents.left_out[path] = "other_config" if is_listed else "not_in_card"
                del rest[path]
    contents.files += rest.items()
    if options:
        position = {path: number for number, path in enumerate(files)}
        contents.files.sort(key=lambda file: position[file[0]])
        if any(other != options[0] for other in options):
            raise TokenmillError(
                f"The files of {listing.name} are to be read in different ways. Make each config a source."
            )
        contents.source = with_options(contents.source, listing.name, options[0])


def _listed_by(
    contents: Contents, configs: list[Config], names: Mapping[str, str], folder: str, is_part: bool
) -> Iterator[tuple[Config, list[tuple[str, str | None]]]]:
    """The configs that are read, each with its files and their splits."""
    wanted, name = contents.source.hub_config, contents.listing.name if is_part else folder.rstrip("/") or "."
    chosen = [config for config in configs if (config.name == wanted if wanted else is_part or config.is_default)]
    if not chosen:
        raise no_config(name, wanted, [config.name for config in configs])
    for config in chosen:
        listed = [(path, split) for split, matches in config.splits.items() for path in names if matches(names[path])]
        if listed:
            yield config, listed
        elif wanted or not is_part:
            raise TokenmillError(f'{name} has none of the files that its card gives to "{config.name}". Download them.')


def _names_train(contents: Contents, roles: Mapping[str, Role]) -> bool:
    """Whether the files are a data set's, with a split for training."""
    if Role.PROGRAM not in roles.values():
        return False
    named = splits_by_name([path for path, _ in contents.files if roles[path] is not Role.PROGRAM], None)
    return "train" in (*contents.splits, *named.values())


def _leave_out_programs(contents: Contents, roles: Mapping[str, Role]) -> None:
    """They come with a data set, and are not of it."""
    data = [(path, split) for path, split in contents.files if roles[path] is not Role.PROGRAM]
    if data and any(roles[path] is not Role.TEXT or split_in(path.rpartition("/")[2]) for path, _ in data):
        contents.left_out |= {path: "program" for path, _ in contents.files if roles[path] is Role.PROGRAM}
        contents.files = data


def _follow_names(contents: Contents, roles: Mapping[str, Role]) -> None:
    """Give a split to each file that has none yet. Beside held-out files, those that name none are train."""
    source, listing, recorded = contents.source, contents.listing, contents.splits
    paths = [path for path, split in contents.files if not split]
    data = [path for path in paths if roles[path] is not Role.PROGRAM]
    if 2 * len(data) <= len(paths):  # mostly programs, whose tests have files of their own
        data = [path for path in data if roles[path] is Role.TABLE and not is_fixture(path)]
    # Spark's folders split=train and split=test are splits, unless the user's SQL reads them as a column.
    is_column = re.search(r"\bsplit\b", f"{source.condition} {source.query}", re.I)
    spelled = {path if is_column else path.replace("split=", "split-"): path for path in data}
    named = {spelled[path]: split for path, split in splits_by_name(list(spelled), asked_split(source)).items()}
    splits = set(named.values())
    if recorded:
        contents.insists |= listing.is_whole
    elif len(splits) == 1 and listing.is_whole and split_in(listing.name.rstrip("/").rpartition("/")[2]) not in splits:
        # A folder with nothing but test.csv is no training set. One with blood_test.csv may be.
        contents.insists |= "train" in splits or all(any(map(is_only_split, path.split("/"))) for path in named)
    if splits or recorded:
        has_train = has_held_out(split_in(split) or usual(split) for split in splits)
        contents.strays = [path for path in paths if path not in named] if has_train else []
        default = None if has_train else "train"
        contents.files = [(path, split or named.get(path, default)) for path, split in contents.files]


def _nothing_to_read(contents: Contents) -> TokenmillError:
    listing = contents.listing
    if shown := [listing.root + path for path in contents.left_out if path not in listing.hidden][:3]:
        return TokenmillError(
            f"{listing.name} has no file that holds data, only such as {', '.join(shown)}. "
            "To read one of them, name it, or spell its suffix in a glob like '**/*.md'."
        )
    return TokenmillError(f"{listing.name} has no files to read. Hidden files and tokenmill's outputs do not count.")
