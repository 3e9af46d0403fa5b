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
    from tokenmill.output.publishing.destinations import local_copy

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


# The token ids that a model's configurations name, after pruning has renumbered them.

_ID_ENDINGS = ("_token_id", "_token_ids", "_token_index", "_token_indices")
_ID_NAMES = {"bos_index", "eos_index", "pad_index", "unk_index", "mask_index", "padding_idx"}
_ID_SETS = {"suppress_tokens", "begin_suppress_tokens", "lang_to_id", "task_to_id"}
_SEQUENCE_LISTS = {"bad_words_ids", "force_words_ids"}


class IdMender:
    def __init__(self, change: VocabularyChange) -> None:
        self._change = change
        self.lost: set[str] = set()  # the settings whose token was pruned

    def mend(self, configs: list[Any]) -> None:
        for config in configs:
            for name, value in list(vars(config).items()):
                if value is not None and (mended := self._setting(name, value)) != value:
                    setattr(config, name, mended)
                    if mended is None:
                        self.lost.add(name)

    def new_id(self, old: Any) -> Any:
        """A number that is no id of the old vocabulary, such as -100, stays."""
        if isinstance(old, int) and old in self._change.parts:
            raise TokenmillError(
                f"The model's configuration names the id {old:,}, which its tokenizer lacks and a new token has taken. "
                "Add the missing token to the tokenizer, and extend that."
            )
        is_id = isinstance(old, int) and 0 <= old < self._change.old_size
        return self._change.new_ids.get(old) if is_id else old

    def _setting(self, name: str, value: Any) -> Any:
        if name.endswith(_ID_ENDINGS) or name in _ID_NAMES or name in _ID_SETS:
            if isinstance(value, dict):
                return {key: new for key, old in value.items() if (new := self.new_id(old)) is not None}
            if isinstance(value, list | tuple):
                return [new for new in map(self.new_id, value) if new is not None] or None if value else value
            return self.new_id(value)
        if name in _SEQUENCE_LISTS:
            return [new for new in map(self._sequence, value) if new] or None
        if name == "forced_decoder_ids":
            return [[place, self.new_id(old)] for place, old in value]
        if name == "sequence_bias":
            pairs = value.items() if isinstance(value, dict) else value
            return [[new, bias] for old, bias in pairs if (new := self._sequence(old))] or None
        return value

    def _sequence(self, ids: Any) -> list[Any] | None:
        """A sequence that holds a pruned token can no longer occur."""
        new = [self._sequence(old) if isinstance(old, list) else self.new_id(old) for old in ids]
        return None if None in new else new


def configs_of(model: Any) -> list[Any]:
    """The parts of a model may share its configuration, or have copies of their own, as T5's encoder has."""
    wholes = (getattr(module, name, None) for module in model.modules() for name in ("config", "generation_config"))
    return with_parts(*wholes)


def with_parts(*configs: Any) -> list[Any]:
    """Each configuration and those inside it, once."""
    wholes = {id(config): config for config in configs if hasattr(config, "to_dict")}
    parts = [getattr(whole, name, None) for whole in wholes.values() for name in getattr(whole, "sub_configs", ())]
    return list((wholes | {id(part): part for part in (with_parts(*parts) if parts else [])}).values())
