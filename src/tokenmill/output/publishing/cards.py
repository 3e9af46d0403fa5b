"""The card of a data set on the Hub, which tells `load_dataset` where the splits are."""

import glob
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

import yaml
from huggingface_hub import DatasetCard

from tokenmill.core.places.hub_store import HubStore
from tokenmill.core.places.manifests import MANIFEST
from tokenmill.core.places.replacement import Outputs
from tokenmill.corpus.formats.file_roles import Role, hidden_part, role_of
from tokenmill.corpus.sources.configs import CARD, CardYaml, config_of
from tokenmill.corpus.sources.hub import LoadedConfig, NotLoadable, loaded_config
from tokenmill.corpus.sources.listings import matcher
from tokenmill.errors import TokenmillError

_TAG = "tokenmill"
# The files of a split, for each kind of output that `datasets` can load. The first that an output has is its default.
_KINDS = {
    "tokens": (re.compile(r"dataset/(?P<split>[^/]+)/[^/]+\.arrow"), "*.arrow"),
    "documents": (re.compile(r"(?:(?P<split>[^/]+)/)?part-\d[\d_-]*\.parquet"), "part-*.parquet"),
}
_OUR_PATH = re.compile(r"(.*/)?(dataset/[^/]+/\*\.arrow|part-\*\.parquet)")
_USUAL_NAMES = ("report.json", "tokenizer/tokenizer.json", "dataset/train/00000.arrow", "part-00000.parquet")
_TEXT = """
# {name}

This data set was made with tokenmill. Its `report.json` says from which sources, and with which settings.

```python
dataset = datasets.load_dataset("{id}"{config})
```
"""
_FILES_TEXT = "\n# {name}\n\nThese files were made with tokenmill.\n"


class HubOutput(HubStore):
    """A repository whose card is kept in step with its files."""

    def protections(self) -> Outputs:
        card = self._card()
        return {f"/{CARD}": card.content()} if card.protect(()) else {}

    def descriptions(self, names: Iterable[str]) -> Outputs:
        card, names = self._card(), list(names)
        card.protect(names)
        card.describe(names)
        return {f"/{CARD}": card.content()}

    def _card(self) -> "Card":
        pinned = replace(self._pinned(), path=None)
        top = replace(self, repository=pinned, commit=pinned.revision)

        @cache
        def users_files() -> list[str]:
            names = list(top.files("", recursive=True))
            outputs = [name.removesuffix(MANIFEST) for name in names if name.endswith(f"/{MANIFEST}")]
            ours = top.claims()
            return [name for name in names if name not in ours and not name.startswith(tuple(outputs))]

        return Card(top.read(CARD), pinned.id, self._path(""), users_files, partial(loaded_config, pinned))


class Card:
    """A repository's card, as an output in `folder` changes it. The user's text, licence and data sets stay."""

    def __init__(
        self,
        content: bytes | None,
        repository: str,
        folder: str,
        users_files: Callable[[], list[str]],
        load: Callable[[str | None], LoadedConfig],
    ) -> None:
        self._repository, self._folder, self._users_files, self._load = repository, folder, users_files, load
        self._is_new = content is None
        try:
            self._card = DatasetCard("---\ntags: []\n---\n" if content is None else content.decode())
        except (ValueError, yaml.YAMLError):
            raise TokenmillError(f"The {CARD} of {repository} has a header that is not valid YAML. Mend it.") from None
        listed = self._card.data.get("configs") or []
        self._configs: list[CardYaml] = [config for config in listed if isinstance(config, dict)]

    def protect(self, names: Sequence[str]) -> bool:
        """Spell out the files of each config that would take in the output's too. Says whether there was one."""
        paths = [posixpath.join(self._folder, name) for name in (*names, *_USUAL_NAMES)]
        exposed = [
            config
            for config in self._configs
            if not _is_ours(config) and any(any(map(test, paths)) for test in config_of(config).splits.values())
        ]
        if not self._configs and any(
            not hidden_part(p) and role_of(p) is not Role.PAPERWORK for p in self._users_files()
        ):
            exposed = [{}]  # without configs, `datasets` goes by the names of all the files
        for config in exposed:
            try:
                loaded = self._load(config.get("config_name"))
            except NotLoadable:
                continue
            files = [{"split": split, "path": self._globs(own, paths)} for split, own in loaded.splits.items()]
            self._configs += [] if config else [config]
            config.pop("data_dir", None)
            config |= {"config_name": loaded.name, "data_files": [split for split in files if split["path"]]}
        return any(exposed)

    def describe(self, names: Sequence[str]) -> None:
        """Give the output its configs, and keep the default that there is."""
        own_names = {_config_name(self._folder, kind, is_first) for kind in _KINDS for is_first in (True, False)}
        taken = [config for config in self._configs if config.get("config_name", "default") in own_names]
        others, own = [config for config in self._configs if config not in taken], _configs(self._folder, names)
        default = next(
            (config for config in self._configs if config_of(config, len(self._configs) == 1).is_default), None
        )
        if not all(map(_is_ours, taken)) or (own and not self._folder and default and not _is_ours(default)):
            raise TokenmillError(
                f"{self._repository} holds a data set that tokenmill did not write. "
                f"Choose another repository, or a folder in this one, such as hf://datasets/{self._repository}/tokens."
            )
        if others and not _is_ours(
            first := self._configs[0]
        ):  # `datasets` reads every config in the format of the first
            tests = config_of(first).splits.values()
            suffixes = {
                posixpath.splitext(path)[1] for path in self._users_files() if any(test(path) for test in tests)
            }
            own = [
                config
                for config in own
                if posixpath.splitext(config["data_files"][0]["path"])[1] in suffixes or not suffixes
            ]
        at = self._configs.index(taken[0]) if taken else len(others)
        self._configs = [*others[:at], *own, *others[at:]]
        name = "default" if own and not self._folder else default and default.get("config_name", "default")
        for config in self._configs if len(self._configs) > 1 else ():
            config.pop("default", None)
            config |= {"default": True} if config.get("config_name") == name != "default" else {}
        if self._is_new and not others:
            title, named = (
                self._repository.partition("/")[2],
                f', "{own[0]["config_name"]}"' if own and self._folder else "",
            )
            self._card.text = (_TEXT if own else _FILES_TEXT).format(name=title, id=self._repository, config=named)
        self._card.data["tags"] = list(dict.fromkeys([*(self._card.data.get("tags") or ()), _TAG]))

    def content(self) -> bytes:
        self._card.data["configs"] = self._configs or None
        return str(self._card).encode()

    def _globs(self, files: list[str], coming: list[str]) -> list[str]:
        """Patterns that give just those of the files that are the user's, in their order."""
        existing = self._users_files()
        globs: list[str] = []
        users = set(existing)
        for (_, suffix), group in groupby(filter(users.__contains__, files), _folder_and_suffix):
            alike = list(group)
            start = posixpath.commonprefix(alike).rstrip("0123456789")
            pattern = f"{glob.escape(start)}*{glob.escape(suffix)}"
            is_exact = len(alike) > 1 and sorted(filter(matcher([pattern]), {*existing, *coming})) == alike
            globs += [pattern] if is_exact else map(glob.escape, alike)
        return globs


def _folder_and_suffix(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1]


def _is_ours(config: CardYaml) -> bool:
    files = config.get("data_files")
    paths = [file.get("path") if isinstance(file, dict) else None for file in files] if isinstance(files, list) else []
    return bool(paths) and all(_OUR_PATH.fullmatch(str(path)) for path in paths)


def _configs(folder: str, names: Sequence[str]) -> list[CardYaml]:
    configs: list[CardYaml] = []
    for kind, (pattern, shards) in _KINDS.items():
        paths = {
            found["split"] or "train": "/".join(filter(None, [folder, name.rpartition("/")[0], shards]))
            for name in names
            if (found := pattern.fullmatch(name))
        }
        if paths:
            splits = sorted(paths, key=lambda split: (split != "train", split))
            files = [{"split": split, "path": paths[split]} for split in splits]
            configs.append({"config_name": _config_name(folder, kind, not configs), "data_files": files})
    return configs


def _config_name(folder: str, kind: str, is_first: bool) -> str:
    base = re.sub(r"[^\w.-]", "-", folder)
    return (base or "default") if is_first else f"{base}-{kind}".lstrip("-")
