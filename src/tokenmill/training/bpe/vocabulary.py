"""The vocabulary as it grows."""

from collections.abc import Sequence
from typing import NamedTuple


class Learned(NamedTuple):
    tokens: list[str]  # all of them, in id order
    merges: list[tuple[int, int]]  # the new ones
    counts: list[int]  # of each merge's pair, when it was merged
    sizes: list[int]  # of the vocabulary after each merge


class Vocabulary:
    def __init__(
        self, tokens: list[str], merges: Sequence[tuple[int, int]], prefix: str, suffix: str, forbidden: frozenset[str]
    ) -> None:
        self.learned = Learned(list(tokens), [], [], [])
        self.tokens = self.learned.tokens
        self.ids = {token: token_id for token_id, token in enumerate(tokens)}
        self.given = {(left, right) for left, right in merges}
        self.prefix, self.suffix, self.forbidden = prefix, suffix, forbidden

    def join(self, left: int, right: int) -> str:
        return self.tokens[left] + self.tokens[right].removeprefix(self.prefix)

    def add_new(self, lefts: list[int], rights: list[int], counts: list[int]) -> None:
        """Record merges that each make a new token."""
        tokens, start = self.tokens, len(self.tokens)
        merges = list(zip(lefts, rights, strict=True))
        for left, right in merges:
            tokens.append(self.join(left, right))
        self.ids.update(zip(tokens[start:], range(start, len(tokens)), strict=True))
        self.learned.merges.extend(merges)
        self.learned.counts.extend(counts)
        self.learned.sizes.extend(range(start + 1, len(tokens) + 1))

    def add(self, left: int, right: int, count: int) -> int:
        """Record any merge, and return its token's id."""
        token = self.join(left, right)
        token_id = self.ids.setdefault(token, len(self.tokens))
        if token_id == len(self.tokens):
            self.tokens.append(token)
        # A reused id can bring back a pair that was merged before.
        if (left, right) not in self.given and (left, right) not in self.learned.merges:
            self.learned.merges.append((left, right))
            self.learned.counts.append(count)
            self.learned.sizes.append(len(self.tokens))
        return token_id
