"""What all the formats need to know about a tokenizer, and how they say that it does not fit."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from tokenmill.tokenizer.base import Base, TokenizerJson, parse_backend
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, BYTE_TOKENS, unspell_bytes
from tokenmill.wording import printable, shorten

_STRAY_SHARE = 0.001  # any corpus leaves a few tokens of scripts that are not its own


class Misfit(Exception):
    """The format cannot hold the tokenizer. The message names the step or the token at fault."""


@dataclass(frozen=True)
class Exported:
    files: dict[str, bytes]
    # The kinds of text on which the runtime gives other ids, each as a sentence that names the cause. Ordinary words
    # of the tokenizer's own scripts are never among them.
    differences: list[str] = field(default_factory=list)


class TokenType(IntEnum):
    """SentencePiece and GGUF use the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def quoted(text: str) -> str:
    return f'"{printable(shorten(text, 60))}"'


def step_name(step: TokenizerJson) -> str:
    pattern = step.get("pattern")
    return f"{step['type']} ({quoted(next(iter(pattern.values())))})" if pattern else step["type"]


def check_plain_bpe(model: TokenizerJson) -> None:
    if model["dropout"]:
        raise Misfit("its BPE model has dropout")
    if affix := model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise Misfit(f"its BPE model marks parts of words with {quoted(affix)}")


def check_own_words(base: Base, differs: Callable[[str], object], cause: str) -> None:
    """Refuse if `differs` holds for the text of more than a few stray tokens: they show the tokenizer's own scripts."""
    tokens = sorted(base.token_ids().keys() - {*base.added_tokens, *BYTE_TOKENS})
    if base.byte_level:
        is_spelled = frozenset(BYTE_CHARACTERS).issuperset
        tokens = [unspell_bytes(token).decode(errors="ignore") for token in tokens if is_spelled(token)]
    if len(found := list(filter(differs, tokens))) > _STRAY_SHARE * len(tokens):
        raise Misfit(f"ordinary words would get other ids, such as those with {quoted(max(found, key=len))}: {cause}")


def is_word(text: str) -> bool:
    return bool(text := text.strip()) and all(unicodedata.category(character)[0] in "LM" for character in text)


def check_no_added_word(base: Base, tokens: list[str], cause: str) -> None:
    """`add_tokens` is often given ordinary words. `cause` is why the runtime differs around these added tokens."""
    special = {token["content"] for token in base.spec["added_tokens"] if token["special"]}
    if word := next((token for token in tokens if token not in special and is_word(token)), None):
        raise Misfit(f"its added token {quoted(word)} is an ordinary word, and {cause}")


def tokens_by_id(base: Base) -> list[str | None]:
    """None stands for an id that no token has."""
    ids = base.token_ids()
    tokens: list[str | None] = [None] * (max(ids.values()) + 1)
    for token, token_id in ids.items():
        tokens[token_id] = token
    return tokens


def markers(base: Base) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    backend = parse_backend(base.json)
    text = backend.encode(next(iter(base.added_tokens), "a"), add_special_tokens=False)
    marked = backend.post_process(text)
    inside = [place for place, is_marker in enumerate(marked.special_tokens_mask) if not is_marker]
    if not inside or [marked.ids[place] for place in inside] != text.ids:
        raise Misfit("its post-processor does more than put markers around the text")
    return marked.ids[: inside[0]], marked.ids[inside[-1] + 1 :]


def added_token_differences(base: Base, *, leftmost_longest: bool = False) -> list[str]:
    """Every runtime looks for an added token just as it is spelled. Not all choose alike between two that overlap."""
    found = []
    rules = {"lstrip": "takes the spaces before it", "rstrip": "takes the spaces after it"}
    rules["single_word"] = "only counts as a whole word"
    normalizer = parse_backend(base.json).normalizer if base.spec["normalizer"] else None
    if normalizer:
        rules["normalized"] = "is looked for after the normalizer"
    for rule, effect in rules.items():
        if tokens := [token["content"] for token in base.spec["added_tokens"] if token[rule]]:
            found.append(f"Text that holds the added token {quoted(tokens[0])}, which {effect} ({rule}).")
        if normalizer and rule == "normalized":
            tokens = [t for t in tokens if any(normalizer.normalize_str(form) != form for form in (t, t.upper()))]
        check_no_added_word(base, tokens, f"{effect} ({rule})")
    beginnings = {token[:end]: token for token in base.added_tokens for end in range(1, len(token))}
    for token in [] if leftmost_longest else base.added_tokens:
        others = (beginnings.get(token[start:], token) for start in range(len(token)))
        if other := next((other for other in others if other != token), None):
            check_no_added_word(base, [token], f"overlaps {quoted(other)}")
            return [*found, f"Text in which the added tokens {quoted(token)} and {quoted(other)} overlap."]
    return found
