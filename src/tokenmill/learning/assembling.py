"""Putting a new model into the base's pipeline."""

from collections.abc import Iterable, Mapping
from copy import deepcopy

from tokenmill.tokenizer.base import Base, TokenizerJson, components, dump_spec


def number_tokens(tokens: Iterable[str]) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(tokens)}


def assemble(base: Base, model: TokenizerJson) -> str:
    """The base's tokenizer.json with `model`. Added tokens that its vocabulary lacks get the ids after it."""
    vocabulary = model["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else number_tokens(piece for piece, _ in vocabulary)
    outside = [token for token in base.added_tokens if token not in ids]
    ids = ids | {token: len(vocabulary) + number for number, token in enumerate(outside)}
    added = [token | {"id": ids[token["content"]]} for token in base.spec["added_tokens"]]
    post_processor = _renumbered(base.spec["post_processor"], ids)
    return dump_spec(base.spec | {"added_tokens": added, "post_processor": post_processor, "model": model})


def _renumbered(post_processor: TokenizerJson | None, ids: Mapping[str, int]) -> TokenizerJson | None:
    post_processor = deepcopy(post_processor)
    for step in components(post_processor):
        for role in step.keys() & {"cls", "sep"}:
            step[role][1] = ids[step[role][0]]
        for marker in step.get("special_tokens", {}).values():
            marker["ids"] = [ids[token] for token in marker["tokens"]]
    return post_processor
