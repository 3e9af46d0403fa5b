"""The token ids that a model's configurations name, after pruning has renumbered them."""

from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.models.changes import VocabularyChange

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
