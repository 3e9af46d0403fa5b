"""What transformers knows about a tokenizer beyond its tokenizer.json: roles of tokens, chat template, lengths."""

from collections.abc import Mapping
from typing import Any

TokenizerConfig = dict[str, Any]  # a tokenizer_config.json

USUAL_INPUTS = ["input_ids", "attention_mask"]
# The generic class's own defaults. A setting at its default is left out, so that equal tokenizers have equal keys.
_DEFAULTS: TokenizerConfig = {
    "extra_special_tokens": [],
    "model_max_length": int(1e30),
    "padding_side": "right",
    "truncation_side": "right",
    "model_input_names": USUAL_INPUTS,
    "add_prefix_space": False,
    "clean_up_tokenization_spaces": False,
    "split_special_tokens": False,
    "chat_template": None,
    "response_template": None,
    "chat_control_tokens": None,
    "sanitize_control_tokens": False,
}
_USUAL_SPELLINGS = {
    "bos_token": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]", "<|pad|>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}


def complete_settings(settings: Mapping[str, Any]) -> TokenizerConfig:
    """The settings that hold for any vocabulary, in one form, from those of an object or a tokenizer_config.json."""
    given = {name: _spelling(value) for name, value in settings.items()}
    extra = given.get("extra_special_tokens")
    if isinstance(extra, dict):  # tokens with a role of the model's own, like image_token
        given |= extra
        extra = None
    given["extra_special_tokens"] = [
        _spelling(token) for token in extra or given.get("additional_special_tokens") or []
    ]
    if isinstance(given.get("chat_template"), list):
        given["chat_template"] = {entry["name"]: entry["template"] for entry in given["chat_template"]}
    changed = {name: given[name] for name, default in _DEFAULTS.items() if given.get(name) not in (None, default)}
    return _roles(given) | changed


def settings_of_object(tokenizer: Any) -> TokenizerConfig:
    """Read a transformers tokenizer's attributes, which may have been set since it was loaded."""
    attributes = {name: getattr(tokenizer, name, None) for name in _DEFAULTS}
    return complete_settings(attributes | tokenizer.special_tokens_map)


def settings_of_backend(backend: Any) -> TokenizerConfig:
    """What a bare `tokenizers` tokenizer tells of its settings. It has no roles, so these go by the usual spellings."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    settings: TokenizerConfig = {
        role: next((token for token in spellings if token in special), None)
        for role, spellings in _USUAL_SPELLINGS.items()
    }
    if padding := backend.padding:
        settings["padding_side"] = padding["direction"]
        if padding["pad_token"] in special:
            settings["pad_token"] = padding["pad_token"]
    if truncation := backend.truncation:
        settings |= {"truncation_side": truncation["direction"], "model_max_length": truncation["max_length"]}
    return complete_settings(settings | {"split_special_tokens": backend.encode_special_tokens})


def named_tokens(settings: Mapping[str, Any]) -> list[str]:
    """The tokens that the settings mention. On loading, transformers adds each one that is not an added token."""
    return [*_roles(settings).values(), *settings.get("extra_special_tokens", [])]


def keep_named_tokens(settings: Mapping[str, Any], known: set[str]) -> TokenizerConfig:
    """The settings without any mention of a token that is not `known`."""
    unknown_roles = {role: None for role, token in _roles(settings).items() if token not in known}
    extra = [token for token in settings.get("extra_special_tokens", []) if token in known]
    return complete_settings({**settings, **unknown_roles, "extra_special_tokens": extra})


def own_roles(settings: Mapping[str, Any]) -> dict[str, str]:
    """The tokens with a role that not every tokenizer has, like image_token."""
    return {role: token for role, token in _roles(settings).items() if role not in _USUAL_SPELLINGS}


def _roles(settings: Mapping[str, Any]) -> dict[str, str]:
    roles = {name: value for name, value in settings.items() if name.endswith("_token")}
    return {name: token for name, token in sorted(roles.items()) if isinstance(token, str) and token}


def _spelling(value: Any) -> Any:
    """An added token, as an object or as saved, becomes its text."""
    if isinstance(value, dict) and "content" in value and "lstrip" in value:
        return value["content"]
    return getattr(value, "content", value)
