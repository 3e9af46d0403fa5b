"""The card of a data set on the Hub, which tells `load_dataset` where the splits are."""

import re
from collections.abc import Iterable
from typing import Any

import yaml
from huggingface_hub import DatasetCard

from tokenmill.errors import TokenmillError

CARD = "README.md"
_TAG = "tokenmill"
# The files of a split, for each kind of output that `datasets` can load. The first that an output has is its default.
_KINDS = {
    "tokens": (re.compile(r"dataset/(?P<split>[^/]+)/[^/]+\.arrow"), "*.arrow"),
    "documents": (re.compile(r"(?:(?P<split>[^/]+)/)?part-\d+\.parquet"), "part-*.parquet"),
}
_OUR_PATH = re.compile(r"(.*/)?(dataset/[^/]+/\*\.arrow|part-\*\.parquet)")
_TEXT = """
# {name}

This data set was made with tokenmill. Its `report.json` says from which sources, and with which settings.

```python
dataset = datasets.load_dataset("{id}"{config})
```
"""


def updated_card(card: bytes | None, repository: str, folder: str, names: Iterable[str]) -> bytes:
    """The card with configs for the output in `folder`. The user's text, licence and other configs stay."""
    configs = _configs(folder, list(names))
    own_name = configs[0]["config_name"] if configs else None
    text = _TEXT.format(name=repository.partition("/")[2], id=repository, config=f', "{own_name}"' * bool(folder))
    if not configs:
        text = f"\n# {repository.partition('/')[2]}\n\nThese files were made with tokenmill.\n"
    try:
        parsed = DatasetCard(f"---\ntags: []\n---\n{text}" if card is None else card.decode())
    except (ValueError, yaml.YAMLError):
        raise TokenmillError(f"The {CARD} of {repository} has a header that is not valid YAML. Mend it.") from None
    own_names = {_config_name(folder, kind, is_first) for kind in _KINDS for is_first in (True, False)}
    earlier, tags = parsed.data.get("configs") or [], parsed.data.get("tags") or []
    taken = [config for config in earlier if config.get("config_name", "default") in own_names]
    if not all(map(_is_ours, taken)):
        raise TokenmillError(
            f"The card of {repository} describes data that tokenmill did not write. "
            f"Choose another repository, or a folder in this one, such as hf://datasets/{repository}/tokens."
        )
    parsed.data["configs"] = [config for config in earlier if config not in taken] + configs or None
    parsed.data["tags"] = list(dict.fromkeys([*tags, _TAG]))
    return str(parsed).encode()


def _is_ours(config: dict[str, Any]) -> bool:
    files = config.get("data_files")
    paths = [file.get("path") if isinstance(file, dict) else None for file in files] if isinstance(files, list) else []
    return bool(paths) and all(_OUR_PATH.fullmatch(str(path)) for path in paths)


def _configs(folder: str, names: list[str]) -> list[dict[str, Any]]:
    configs: list[dict[str, Any]] = []
    for kind, (pattern, glob) in _KINDS.items():
        paths = {
            found["split"] or "train": "/".join(filter(None, [folder, name.rpartition("/")[0], glob]))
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
