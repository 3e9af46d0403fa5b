"""What a vocabulary holds before anything is learned: the base's reserved tokens, and the alphabet."""

from collections.abc import Iterable, Mapping

from tokenmill.errors import TokenmillError
from tokenmill.learning.alphabet import CharacterCounts
from tokenmill.tokenizer.base import Base, components
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, BYTE_TOKENS

_SPACE_MARK = "▁"


def falls_back_to_bytes(base: Base) -> bool:
    return bool(base.spec["model"].get("byte_fallback")) and not base.byte_level


def affixes(base: Base) -> tuple[str, str]:
    """What marks a token as not first in its word (`##`), and as last (`</w>`)."""
    model = base.spec["model"]
    return model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""


def reserved_tokens(base: Base) -> list[str]:
    """The first ids of a new vocabulary: added tokens, whatever else the pipeline names, then the byte tokens."""
    byte_tokens = BYTE_TOKENS if falls_back_to_bytes(base) else []
    return distinct([*base.added_tokens, *_pipeline_tokens(base), *byte_tokens])


def forbidden_tokens(base: Base) -> set[str]:
    """Spellings that mean something other than their text, so that ordinary text must never become them."""
    plain = {token["content"] for token in base.spec["added_tokens"] if not token["special"]}
    return set(reserved_tokens(base)) - plain


def least_size(base: Base) -> int:
    """The smallest vocabulary that any text could give."""
    has_alphabet = base.spec["model"]["type"] != "WordLevel"
    if has_alphabet and base.byte_level:
        return len(distinct([*reserved_tokens(base), *_byte_alphabet(base)]))
    return len(reserved_tokens(base)) + 1


def required_characters(base: Base) -> list[str]:
    """The mark that stands for a space. Spelled in byte tokens, it would not be decoded as one."""
    steps = components(base.spec["normalizer"]) + components(base.spec["pre_tokenizer"])
    marks = [step["replacement"] for step in steps if step["type"] == "Metaspace"]
    marks += [_SPACE_MARK for step in steps if step["type"] == "Replace" and step["content"] == _SPACE_MARK]
    return marks[:1]


def choose_alphabet(base: Base, counts: CharacterCounts, limit: int | None) -> list[str]:
    """The characters by code point, then their forms with the base's affixes."""
    if base.byte_level:
        return _byte_alphabet(base)
    ranked = distinct([*required_characters(base), *most_frequent_first(counts.total)])
    characters = sorted(ranked[:limit])
    inner = [character for character in characters if character in counts.inner]
    final = [character for character in characters if character in counts.final]
    return _with_affixes(base, characters, inner, final)


def check_alphabet_fits(start: list[str], size: int) -> None:
    if len(start) > size:
        raise TokenmillError(
            f"A vocabulary of {size:,} is too small for this text: its characters and the special tokens alone take "
            f"{len(start):,} ids. Raise --vocab-size, or keep only the frequent characters with --limit-alphabet."
        )


def most_frequent_first(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda token: (-counts[token], token))


def distinct(tokens: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(tokens))


def _byte_alphabet(base: Base) -> list[str]:
    """Every byte in every place, seen or not, so that no text is ever lost."""
    characters = sorted(BYTE_CHARACTERS)
    return _with_affixes(base, characters, characters, characters)


def _with_affixes(base: Base, characters: list[str], inner: list[str], final: list[str]) -> list[str]:
    prefix, suffix = affixes(base)
    return distinct(
        [
            *characters,
            *(prefix + character for character in inner),
            *(character + suffix for character in final),
            *(prefix + character + suffix for character in sorted({*inner} & {*final})),
        ]
    )


def _pipeline_tokens(base: Base) -> list[str]:
    tokens = [] if base.unknown_token is None else [base.unknown_token]
    for step in components(base.spec["post_processor"]):
        tokens += [step[role][0] for role in ("cls", "sep") if role in step]
        tokens += [token for marker in step.get("special_tokens", {}).values() for token in marker["tokens"]]
    return tokens
