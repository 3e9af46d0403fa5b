"""A tokenizer as plain data, which pickles and hashes."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xxhash
from tokenizers import Tokenizer, models

from tokenmill.core.collector import no_collections
from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError

TokenizerJson = dict[str, Any]  # a tokenizer.json or tokenizer_config.json, or a part of one


@dataclass(frozen=True)
class Base:
    name: str  # for messages
    json: str = field(repr=False)  # a tokenizer.json, with padding and truncation cleared
    # What tokenizer_config.json holds: `eos_token` and its like as strings, `padding_side`, `chat_template`, ...
    config: TokenizerJson = field(default_factory=dict, repr=False)
    new_special_tokens: tuple[str, ...] = ()  # added for this job: a model trained with the base has no rows for them
    # The `tokenizers` object that `json` came from, if nobody else has it. Loading it again takes a while.
    loaded: Any = field(default=None, repr=False, compare=False)
    # The normalizer, pre-tokenizer and decoder of the model's tokenizer.json, if AutoTokenizer has replaced them.
    file_steps: TokenizerJson | None = field(default=None, repr=False, compare=False)

    @cached_property
    def spec(self) -> TokenizerJson:
        """The parsed tokenizer.json. Shared, so copy what you change."""
        with no_collections():
            return json.loads(self.json)

    @cached_property
    def key(self) -> str:
        return make_key(xxhash.xxh3_128_hexdigest(self.json.encode()), self.config)

    @property
    def byte_level(self) -> bool:
        """Whether the model sees bytes, each written as one character."""
        steps = components(self.spec["normalizer"]) + components(self.spec["pre_tokenizer"])
        return any(step["type"] == "ByteLevel" for step in steps)

    @property
    def added_tokens(self) -> list[str]:
        """The tokens, special or plain, that are cut out of a text before the model sees it."""
        return [token["content"] for token in self.spec["added_tokens"]]

    @property
    def unknown_token(self) -> str | None:
        model = self.spec["model"]
        if model["type"] != "Unigram":
            return model["unk_token"]
        return None if model["unk_id"] is None else model["vocab"][model["unk_id"]][0]

    def token_ids(self) -> dict[str, int]:
        """The id of every token, the added ones included."""
        vocab = self.spec["model"]["vocab"]
        ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
        return ids | {token["content"]: token["id"] for token in self.spec["added_tokens"]}

    def with_file_steps(self) -> "Base":
        """The tokenizer as its model was trained with it, which is what a new vocabulary has to build on."""
        if not self.file_steps:
            return self
        return Base(self.name, dump_spec(self.spec | self.file_steps), self.config, self.new_special_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Base, (self.name, self.json, self.config, self.new_special_tokens, None, self.file_steps)


def components(step: TokenizerJson | None) -> list[TokenizerJson]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, with sequences flattened."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = next(value for value in step.values() if isinstance(value, list))
    return [leaf for child in children for leaf in components(child)]


def dump_spec(spec: TokenizerJson) -> str:
    """Write a tokenizer.json with the spacing and escapes of `tokenizers`."""
    return json.dumps(spec, ensure_ascii=False, separators=(",", ":"))


# Making a `tokenizers` object from JSON, with Unigram's scores as they are written.
# The parser of `tokenizers` misreads the last bit of long numbers, such as a quarter of T5's scores. Pieces that tie,
# as in a row of dashes, then come in another order. `AutoTokenizer` hands such scores over as floats, and so do we.


def parse_backend(text: str) -> Tokenizer:
    backend = Tokenizer.from_str(text)
    restore_scores(backend, text)
    return backend


def restore_scores(backend: Tokenizer, text: str) -> None:
    """`backend` was parsed from `text`."""
    if isinstance(backend.model, models.Unigram):
        model = json.loads(text)["model"]
        pieces = [(piece, score) for piece, score in model["vocab"]]
        backend.model = models.Unigram(pieces, model.get("unk_id"), model.get("byte_fallback", False))


def encoding_error(error: Exception) -> TokenmillError:
    """What to tell the user when `tokenizers` fails on a text."""
    if "unk" not in str(error).lower():
        return TokenmillError(f"The tokenizer cannot encode this text: {error}.")
    return TokenmillError(
        "The text has a character or word that the tokenizer does not know, and the tokenizer's unknown token is "
        f"missing from its vocabulary ({error}). Train it again with the unknown token among its special tokens, or "
        "with `tokenmill train --like`, which includes it."
    )
