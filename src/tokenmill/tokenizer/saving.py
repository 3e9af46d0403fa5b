"""Handing a tokenizer to transformers, under the generic class: a model's own class would rebuild its own pipeline."""

import json
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

from tokenmill.tokenizer.backend import restore_scores
from tokenmill.tokenizer.base import Base

TOKENIZER_NAME = "tokenizer.json"
CONFIG_NAME = "tokenizer_config.json"
NEW_TOKENS_NAME = "new_tokens.json"  # beside an extended tokenizer: the old ids that each new token is made of
ID_MAP_NAME = "id_map.json"  # beside a pruned tokenizer: the new id of each old one
NEW_TOKENS_FORMAT = ID_MAP_FORMAT = 1
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the name that transformers 4 knows too
# Beside the config.json of some models, such as Qwen2, AutoTokenizer takes the model's class whatever we name. That
# class would build its own pipeline, and add its own token for each role that is not mentioned. With these settings it
# takes tokenizer.json as it is. Despite its name, the first runs no code: that takes an `auto_map`, which we never
# write, and the caller's own trust_remote_code=True.
_AS_WRITTEN = {"trust_remote_code": True} | dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"])


def tokenizer_files(base: Base) -> dict[str, bytes]:
    """The files of a folder that `AutoTokenizer.from_pretrained` opens."""
    config = _AS_WRITTEN | base.config | {"tokenizer_class": GENERIC_CLASS}
    if extra := config.pop("extra_special_tokens", None):
        config["additional_special_tokens"] = extra  # transformers 4 reads only this name; 5 reads both
    if isinstance(templates := config.get("chat_template"), dict):
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    config_text = json.dumps(config, ensure_ascii=False, indent=2, sort_keys=True) + "\n"
    return {TOKENIZER_NAME: base.json.encode(), CONFIG_NAME: config_text.encode()}


def to_transformers(base: Base) -> Any:
    from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, it does not import PyTorch

    # A file is parsed once; a `tokenizer_object` would be parsed, written and parsed again.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, TOKENIZER_NAME)
        path.write_bytes(base.json.encode())
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path), **(_AS_WRITTEN | deepcopy(base.config)))
    restore_scores(tokenizer.backend_tokenizer, base.json)
    return tokenizer
