"""How a vocabulary was changed, as `extend` and `prune` record it beside their tokenizer."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokenizer.saving import ID_MAP_FORMAT, ID_MAP_NAME, NEW_TOKENS_FORMAT, NEW_TOKENS_NAME, TOKENIZER_NAME


@dataclass(frozen=True)
class VocabularyChange:
    folder: Path
    old_size: int
    tokens: dict[int, str]  # of the new vocabulary, by id
    added: set[int]  # the ids of its added tokens
    new_ids: dict[int, int]  # by old id, of the tokens that stay
    parts: dict[int, list[int]]  # by the id of a new token, the old ids that it is made of

    @property
    def size(self) -> int:
        return max(self.tokens) + 1

    @property
    def verb(self) -> str:
        return "pruned" if len(self.new_ids) < self.old_size else "extended"


def read_change(out: Any) -> VocabularyChange:
    """`out` is the output folder of `extend` or `prune`, or the tokenizer's folder in it."""
    from tokenmill.publishing.destinations import local_copy

    if not isinstance(out, str | os.PathLike):
        raise TokenmillError(
            f"adapt_model needs the folder that extend or prune wrote, not a {type(out).__name__}: only the folder "
            'records how the ids have changed. Call them with out="out", and pass "out" here.'
        )
    root = local_copy(out, parts=("tokenizer",))
    folders = (root / "tokenizer", root.parent if root.name == TOKENIZER_NAME else root)
    paths = [folder / name for folder in folders for name in (ID_MAP_NAME, NEW_TOKENS_NAME) if (folder / name).exists()]
    if not paths:
        raise TokenmillError(
            f"{root} holds no {ID_MAP_NAME} and no {NEW_TOKENS_NAME}. Name the output folder of `prune` or `extend`. "
            "A tokenizer that was trained anew shares no ids with a model, so no model can be adapted to it."
        )
    path = paths[0]
    base = load_trained(path.with_name(TOKENIZER_NAME))
    tokens = {token_id: token for token, token_id in base.token_ids().items()}
    added = {token["id"] for token in base.spec["added_tokens"]}
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > (ID_MAP_FORMAT if path.name == ID_MAP_NAME else NEW_TOKENS_FORMAT):
            raise TokenmillError(f"{path} was written by a newer tokenmill. Upgrade tokenmill to read it.")
        if path.name == ID_MAP_NAME:
            new_ids, parts = {old: new for old, new in enumerate(record["old_to_new"]) if new is not None}, {}
        else:
            new_ids = {old: old for old in range(record["old_size"])}
            parts = {token["id"]: token["old_ids"] for token in record["tokens"]}
        change = VocabularyChange(path.parent, int(record["old_size"]), tokens, added, new_ids, parts)
    except (ValueError, KeyError, TypeError) as error:
        raise TokenmillError(f"{path} is damaged ({error!r}). Run prune or extend again.") from None
    if {*new_ids.values(), *parts} != set(range(change.size)):
        raise TokenmillError(
            f"{path} describes {len(new_ids) + len(parts):,} tokens, but the tokenizer beside it has {change.size:,}. "
            "Run prune or extend again."
        )
    return change
