"""What keeps a folder of an output loading as the tokenizer that was written there, and a dataset with its own."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenmill.core.places.manifests import Claim, content_hash
from tokenmill.core.places.replacement import Update
from tokenmill.core.places.stores import Store
from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.layout import INFO_NAME

_INFO = f"dataset/{INFO_NAME}"
_SHARED, _OWN = "tokenizer/", "dataset/tokenizer/"
_MORE_TEMPLATES = "additional_chat_templates"
# What `from_pretrained` reads beside tokenizer.json, in one version of transformers or another.
_LOADED = re.compile(
    r"(special_tokens_map|added_tokens|config|tekken|vocab|tokenizer.*)\.json|(vocab|merges)\.txt|chat_template\.json"
    r"|.*\.(jinja|model|model\.v\d+|spm|tiktoken)"
)


def refuse_foreign_files(store: Store[Any], names: Iterable[str], ours: Mapping[str, Claim]) -> None:
    """`names` are about to be written."""
    for folder in [posixpath.dirname(name) for name in names if name.endswith("/tokenizer.json")]:
        for name in sorted([*store.names_in(folder), *store.names_in(f"{folder}/{_MORE_TEMPLATES}")]):
            if name not in ours and _LOADED.fullmatch(posixpath.basename(name)):
                raise TokenmillError(
                    f"{store.name}/{name} exists, and tokenmill did not write it. It would be loaded with the new "
                    "tokenizer. Move it away, or choose another --out."
                )


def keeping_dataset_whole(store: Store[Any], update: Update, ours: Mapping[str, Claim]) -> Update:
    """If the update replaces the tokenizer of a dataset that stays, that tokenizer moves into the dataset's folder."""
    out, read = store.name, store.read
    if "tokenizer" not in update.parts or "dataset" in update.parts or _INFO not in ours or not (stored := read(_INFO)):
        return update
    info = json.loads(stored)
    if posixpath.normpath(f"dataset/{info.get('tokenizer_folder') or '../tokenizer'}") + "/" != _SHARED:
        return update
    old = {name: read(name) for name in ours if name.startswith(_SHARED)}
    hashes = {name: ours[name].hash if content is None else content_hash(content) for name, content in old.items()}
    if hashes == {name: content_hash(new) for name, new in update.contents.items() if name.startswith(_SHARED)}:
        return update
    if not old.get(f"{_SHARED}tokenizer.json"):
        raise TokenmillError(
            f"{out}/dataset was made with a tokenizer that is no longer in {out}/tokenizer, and the new one does not "
            "fit it. Remove that dataset, or choose another --out."
        )
    moved = {_OWN + name.removeprefix(_SHARED): content for name, content in old.items() if content is not None}
    moved[_INFO] = json.dumps(info | {"tokenizer_folder": "tokenizer"}, indent=1).encode()
    kept = {name for name, claim in ours.items() if claim.part == "dataset" and name not in (*old, *moved)}
    notice = f"{out}/dataset was made with the earlier tokenizer, which is now in {out}/{_OWN[:-1]}."
    return replace(update, parts={**update.parts, "dataset": moved}, kept=kept, notices=[notice])
