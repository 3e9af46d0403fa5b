"""A dataset's rows as text again, whole or token by token."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers.decoders import DecodeStream

from tokenmill.tokenizer.base import parse_backend
from tokenmill.tokens.dataset.layout import NO_LOSS, TokenInfo


class Token(NamedTuple):
    """One token as text. Tokens that each hold a part of one character stand together."""

    text: str
    ids: tuple[int, ...]
    is_special: bool
    is_learned: bool | None  # None for a row without labels


class Decoder:
    """Without a tokenizer, each id stands for itself."""

    def __init__(self, tokenizer_json: str | None, info: TokenInfo) -> None:
        self._backend = parse_backend(tokenizer_json) if tokenizer_json else None
        self._info = info
        self._special = set(info.special_ids)

    def text(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False) if self._backend else " ".join(map(str, ids))

    def document(self, ids: list[int]) -> str:
        """The text without the markers that tokenizing put around every document."""
        prefix, suffix = self._info.prefix_ids, self._info.suffix_ids
        start = len(prefix) if ids[: len(prefix)] == prefix else 0
        end = len(ids) - len(suffix) if ids[len(ids) - len(suffix) :] == suffix else len(ids)
        return self.text(ids[start:end])

    def learned(self, ids: list[int], labels: Sequence[int]) -> list[str]:
        """Each stretch of tokens that has a loss."""
        stretches = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != NO_LOSS)
        return [self.text([id for id, _ in pairs]) for is_learned, pairs in stretches if is_learned]

    def tokens(self, ids: list[int], labels: Sequence[int] | None = None) -> list[Token]:
        found, start = [], 0
        for end, text in self._texts(ids):
            is_learned = None if labels is None else any(label != NO_LOSS for label in labels[start:end])
            found.append(Token(text, tuple(ids[start:end]), ids[start] in self._special, is_learned))
            start = end
        return found

    def _texts(self, ids: list[int]) -> list[tuple[int, str]]:
        """Each piece of the text, with the number of ids up to its end."""
        if not self._backend:
            return [(end, f"{id} ") for end, id in enumerate(ids, 1)]
        stream = DecodeStream(skip_special_tokens=False)
        pieces = []
        for end, id in enumerate(ids, 1):
            try:
                text = stream.step(self._backend, id)
            except Exception:  # a decoder that takes back a space which it gave before, as WordPiece's does
                stream, text = DecodeStream(skip_special_tokens=False), self.text([id])
            if text is not None:
                pieces.append((end, text))
        done = pieces[-1][0] if pieces else 0
        return pieces if done == len(ids) else [*pieces, (len(ids), self.text(ids[done:]))]
