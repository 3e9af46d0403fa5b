"""Loading a base from a preset, a Hub id, a folder, a tokenizer.json or an object."""

import json
import os
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenmill.core.places.addresses import is_hub_id
from tokenmill.errors import TokenmillError, warn
from tokenmill.tokenizer.auto import describe_pretrained, steps_lost_by_object, unpadded_json
from tokenmill.tokenizer.base import Base, TokenizerJson, restore_scores
from tokenmill.tokenizer.configuration import (
    complete_settings,
    keep_named_tokens,
    settings_of_backend,
    settings_of_object,
)
from tokenmill.tokenizer.presets import PRESETS, load_preset
from tokenmill.tokenizer.saving import AS_WRITTEN, CONFIG_NAME, GENERIC_CLASSES, TOKENIZER_NAME, tokenizer_files

__all__ = ["load_base", "load_trained", "to_transformers", "tokenizer_files"]

_CHOICES = "a Hub model id, a tokenizer's folder or a tokenizer.json"
# With one of these, transformers may load something other than the folder's tokenizer.json says.
_OVERRIDING_FILES = ("config.json", "special_tokens_map.json", "added_tokens.json", "additional_chat_templates")
_OVERRIDING_SETTINGS = ("added_tokens_decoder", "auto_map", "fast_tokenizer_files", "post_processor")
# Without their files, the classes for T5, mBART, Splinter and others make up one such token beside the special ones.
_MADE_UP_TOKENS = {"▁", ".", "<eos>", "[START_REF]"}


def load_base(like: Any) -> Base:
    """A tokenizer to train like. A preset's name wins over a folder of that name."""
    if isinstance(like, str) and like in PRESETS:
        return load_preset(like)
    return _load(like, f"a preset ({', '.join(PRESETS)}), {_CHOICES}").with_file_steps()


def load_trained(like: Any) -> Base:
    """A tokenizer that has a vocabulary. Presets have none, so "gpt2" means the Hub's model here."""
    if isinstance(like, str) and like in PRESETS and not os.path.exists(like):
        if like != "gpt2":
            raise TokenmillError(
                f'"{like}" is a preset: it has settings, but no vocabulary. Train one first, with '
                f"`tokenmill train --like {like}`, or name {_CHOICES}."
            )
        like = "openai-community/gpt2"
    base = _load(like, _CHOICES)
    if not _has_vocabulary(base):
        raise TokenmillError(
            f"{base.name} has no vocabulary. If it is a model that was saved without its tokenizer files, name the "
            "model that it was made from. Otherwise train a tokenizer first, with `tokenmill train`."
        )
    if base.file_steps and isinstance(like, str | os.PathLike):
        warn(
            f"AutoTokenizer splits text for {base.name} differently than its {TOKENIZER_NAME} says. Extending and "
            f"pruning follow the file. Everything else follows AutoTokenizer, unless you pass the path of the "
            f"{TOKENIZER_NAME} itself.",
            stacklevel=2,
        )
    return base


def to_transformers(base: Base) -> Any:
    from tokenmill.tokenizer.portable import PortableTokenizerFast

    # A file is parsed once; a `tokenizer_object` would be parsed, written and parsed again.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, TOKENIZER_NAME)
        path.write_bytes(base.json.encode())
        tokenizer = PortableTokenizerFast(tokenizer_file=str(path), **(AS_WRITTEN | deepcopy(base.config)))
    restore_scores(tokenizer.backend_tokenizer, base.json)
    return tokenizer


def _has_vocabulary(base: Base) -> bool:
    learned = base.token_ids().keys() - {*base.added_tokens, base.unknown_token}
    return len(learned) > 1 or bool(learned - _MADE_UP_TOKENS)


def _load(like: Any, choices: str) -> Base:
    if isinstance(like, Base):
        return like
    if not isinstance(like, str | os.PathLike):
        return _from_object(like, choices)
    name = os.fspath(like)
    path = os.path.expanduser(name)
    if os.path.isdir(path) and name:
        return _from_folder(Path(path), choices)
    if os.path.exists(path):
        return _from_file(Path(path))
    if isinstance(like, str) and is_hub_id(name) and not name.endswith(".json"):
        return _from_pretrained(name, choices)
    raise TokenmillError(f'There is no tokenizer at "{name}". Name {choices}.')


def _from_object(tokenizer: Any, choices: str) -> Base:
    name = getattr(tokenizer, "name_or_path", None) or "the tokenizer"
    # The classes in `tokenizers.implementations` wrap theirs as `_tokenizer`.
    backend = getattr(tokenizer, "backend_tokenizer", None) or getattr(tokenizer, "_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise TokenmillError(
            f"A {type(tokenizer).__name__} is not a tokenizer built on the tokenizers library. Pass one, or {choices}."
        )
    try:
        text = unpadded_json(backend)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise TokenmillError(f"Cannot save {name}: {error}. Build it from the stock components alone.") from None
    if not hasattr(tokenizer, "special_tokens_map"):
        return Base(str(name), text, settings_of_backend(backend))
    return Base(str(name), text, settings_of_object(tokenizer), file_steps=steps_lost_by_object(tokenizer))


def _from_file(path: Path) -> Base:
    """The pipeline is the file's own. Roles and the chat template come from beside it, where they add no token."""
    backend = _read_backend(path)
    saved = _read_config(path.parent) if path.name == TOKENIZER_NAME else {}
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    settings = settings_of_backend(backend) | keep_named_tokens(complete_settings(saved), added)
    backend.no_padding()
    backend.no_truncation()
    return Base(str(path), backend.to_str(), settings, loaded=backend)


def _from_folder(folder: Path, choices: str) -> Base:
    has_tokenizer = any((folder / name).exists() for name in (TOKENIZER_NAME, CONFIG_NAME, "config.json"))
    if not has_tokenizer and (folder / "tokenizer").is_dir():
        return _from_folder(folder / "tokenizer", choices)
    if not has_tokenizer and (model := next(folder.glob("*.model"), None)):
        raise TokenmillError(
            f"{folder} holds the SentencePiece model {model.name}, but no {CONFIG_NAME} or config.json that says "
            "which markers and special tokens go with it. Copy one there from the model that it belongs to."
        )
    if not has_tokenizer:
        raise TokenmillError(f"{folder} holds no {TOKENIZER_NAME} and no {CONFIG_NAME}. Name {choices}.")
    if not (folder / CONFIG_NAME).exists() and not (folder / "config.json").exists():
        return _from_file(folder / TOKENIZER_NAME)
    return _from_generic_folder(folder) or _from_pretrained(str(folder), choices)


def _from_generic_folder(folder: Path) -> Base | None:
    """Load without transformers, if that would take the tokenizer.json as it is: as it does with our own output."""
    saved = _read_config(folder)
    if (
        saved.get("tokenizer_class") not in GENERIC_CLASSES
        or not (folder / TOKENIZER_NAME).exists()
        or any((folder / name).exists() for name in _OVERRIDING_FILES)
        or any(name in saved for name in _OVERRIDING_SETTINGS)
    ):
        return None
    backend = _read_backend(folder / TOKENIZER_NAME)
    settings = complete_settings(saved)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    if backend.padding or backend.truncation or keep_named_tokens(settings, added) != settings:
        return None
    return Base(str(folder), backend.to_str(), settings, loaded=backend)


def _from_pretrained(name: str, choices: str) -> Base:
    loaded = describe_pretrained(name)
    if "error" in loaded:
        advice = "" if os.path.isdir(name) else " A private or gated model needs `hf auth login` first."
        raise TokenmillError(
            f'Cannot load the tokenizer "{name}": {loaded["error"].rstrip(".")}. Name {choices}.{advice}'
        )
    return Base(name, loaded["json"], loaded["settings"], file_steps=loaded["file_steps"])


def _read_backend(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except BaseException as error:
        # A Rust panic, as on a merge of a token that the vocabulary lacks, arrives as a bare BaseException.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise TokenmillError(
            f"Cannot read {path} as a {TOKENIZER_NAME}: {error}. Name a whole {TOKENIZER_NAME}, or the model's folder."
        ) from None


def _read_config(folder: Path) -> TokenizerJson:
    path, template = folder / CONFIG_NAME, folder / "chat_template.jinja"
    try:
        config = dict(json.loads(path.read_bytes())) if path.exists() else {}
        return config | ({"chat_template": template.read_text("utf-8")} if template.exists() else {})
    except (OSError, ValueError, TypeError) as error:
        raise TokenmillError(f"Cannot read the settings in {path}: {error}. Mend the file, or remove it.") from None
