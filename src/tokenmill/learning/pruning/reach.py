"""Which tokens a tokenizer has to keep, and which ones no text can reach."""

from collections.abc import Collection, Iterable

from tokenmill.learning.initial_vocabulary import (
    BYTE_TOKENS,
    affixes,
    falls_back_to_bytes,
    required_characters,
    reserved_tokens,
)
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, unspell_bytes
from tokenmill.tokenizer.words.reference import WordFinder
from tokenmill.tokenizer.words.tiers import splitting_pipeline

_SURROUNDINGS = ("{0}", "a{0}a", "{0}{0}", "a {0} a", "1{0}1", "({0}(")
_TEXTS_AT_ONCE = 8192
_BYTE_ALPHABET = frozenset(BYTE_CHARACTERS)


def required_tokens(base: Base) -> set[str]:
    """Special, added and byte tokens, and every token without which some text would be lost."""
    tokens = base.token_ids().keys()
    required = {*reserved_tokens(base), *required_characters(base)} & tokens
    texts = {token: bare_text(base, token) for token in tokens - required}
    characters = {token for token, text in texts.items() if len(text) == 1}
    if falls_back_to_bytes(base) and not any(affixes(base)):
        spare = {token for token in characters if required.issuperset(BYTE_TOKENS[byte] for byte in token.encode())}
        return required | (characters - spare)
    if base.spec["model"]["type"] != "BPE":  # these models can know a character from a longer token alone
        prefix, _ = affixes(base)
        for token, text in texts.items():
            first = token[: len(token) - len(text) + 1]
            if first not in tokens or any(prefix + character not in tokens for character in text[1:]):
                characters.add(token)
    return required | (characters if base.byte_level else characters - outside_words(base, characters))


def bare_text(base: Base, token: str) -> str:
    """The token without its `##` or `</w>`."""
    prefix, suffix = affixes(base)
    token = token.removeprefix(prefix) or token
    return token.removesuffix(suffix) or token


def outside_words(base: Base, tokens: Iterable[str]) -> set[str]:
    """Those that the normalizer or the pre-tokenizer never lets through whole, such as BERT's `[unused0]` and `##!`.

    Each is tried in several surroundings. A token that is part of a character cannot be tried, and is let through.
    """
    find_words, byte_level, (prefix, _) = WordFinder(splitting_pipeline(base)), base.byte_level, affixes(base)
    marks: Collection[str] = [] if byte_level else required_characters(base)
    untried: dict[str, tuple[str, bytes]] = {}
    outside = set()
    for token in tokens:
        text = bare_text(base, token)
        if byte_level and not _BYTE_ALPHABET.issuperset(text):
            outside.add(token)
            continue
        wanted = unspell_bytes(text) if byte_level else text.encode()
        try:
            text = wanted.decode()
        except UnicodeDecodeError:
            continue
        untried[token] = "".join(" " if character in marks else character for character in text), wanted
    for surrounding in _SURROUNDINGS:
        pending = list(untried)
        for start in range(0, len(pending), _TEXTS_AT_ONCE):
            some = pending[start : start + _TEXTS_AT_ONCE]
            found = find_words.lists([surrounding.format(untried[token][0]) for token in some])
            for token, words in zip(some, found, strict=True):
                goes_on_word = bool(prefix) and token.startswith(prefix) and token != prefix
                if any(untried[token][1] in word[goes_on_word:] for word in words):
                    del untried[token]
    return outside | untried.keys()
