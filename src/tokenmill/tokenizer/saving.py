"""Handing a tokenizer to transformers, under the generic class: a model's own class would rebuild its own pipeline."""

import json
from typing import Any

from tokenmill.tokenizer.base import Base, TokenizerJson
from tokenmill.tokenizer.configuration import USUAL_INPUTS, own_roles

TOKENIZER_NAME = "tokenizer.json"
CONFIG_NAME = "tokenizer_config.json"
NEW_TOKENS_NAME = "new_tokens.json"  # beside an extended tokenizer: the old ids that each new token is made of
ID_MAP_NAME = "id_map.json"  # beside a pruned tokenizer: the new id of each old one
NEW_TOKENS_FORMAT = ID_MAP_FORMAT = 1
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the name that transformers 4 knows too
GENERIC_CLASSES = (GENERIC_CLASS, "TokenizersBackend")
# Beside the config.json of some models, such as Qwen2, AutoTokenizer takes the model's class whatever we name. That
# class would build its own pipeline, and add its own token for each role that is not mentioned. With these settings it
# takes tokenizer.json as it is. Despite its name, the first runs no code: that takes an `auto_map`, which we never
# write, and the caller's own trust_remote_code=True.
AS_WRITTEN = {"trust_remote_code": True} | dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"])


def tokenizer_files(base: Base) -> dict[str, bytes]:
    """The files of a folder that `AutoTokenizer.from_pretrained` opens."""
    config = config_text(AS_WRITTEN | base.config, base.spec["pre_tokenizer"])
    return {TOKENIZER_NAME: base.json.encode(), CONFIG_NAME: config.encode()}


def keep_as_written(tokenizer: Any) -> None:
    """transformers forgets `AS_WRITTEN` when it loads a folder. This makes the object save it again."""
    if type(tokenizer).__name__ in GENERIC_CLASSES:
        tokenizer.init_kwargs = AS_WRITTEN | tokenizer.init_kwargs


def config_text(settings: TokenizerJson, pre_tokenizer: TokenizerJson | None) -> str:
    """A tokenizer_config.json that transformers 4 and 5 read alike."""
    # Unless it is told, 4 adds token_type_ids, and takes the space before a text out of a ByteLevel step.
    config = {"model_input_names": USUAL_INPUTS} | settings | {"tokenizer_class": GENERIC_CLASS}
    if pre_tokenizer and (adds_space := pre_tokenizer.get("add_prefix_space")) is not None:
        config["add_prefix_space"] = adds_space
    # In 4, `extra_special_tokens` are those with a role of the model's own. 5 reads both forms.
    if extra := config.pop("extra_special_tokens", None):
        config["additional_special_tokens"] = extra
    if roles := own_roles(config):
        config["extra_special_tokens"] = roles
    if isinstance(templates := config.get("chat_template"), dict):
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return json.dumps(config, ensure_ascii=False, indent=2, sort_keys=True) + "\n"
