"""The candidate pieces (Unigram's tokens) that are not yet pruned, with their probabilities."""

import numpy as np

from tokenmill.counting.table import WordTable
from tokenmill.tokenizer.byte_level import unspell_bytes
from tokenmill.training.alphabet import code_of
from tokenmill.training.pieces.lattice import PIECE, count_parts
from tokenmill.training.pieces.matches import UNKNOWN, Matches, build_trie, find_matches, find_prefixes

_LEAST_COUNT = 0.1  # keeps the score of an unused piece finite


class Model:
    """Index 0 of every array is the unknown piece. Each character of a piece is a piece too, and is never pruned."""

    def __init__(self, tokens: list[str], counts: list[int], byte_level: bool, most_nodes: int) -> None:
        self.tokens = np.array(["", *tokens], object)
        table = _as_table(self.tokens.tolist(), byte_level)
        self.trie = build_trie(table, byte_level, most_nodes)
        self.spellings = find_matches(table, byte_level, self.trie)
        self.pieces = np.empty(len(self.tokens), PIECE)
        self.pieces["length"] = np.maximum(self.spellings.lengths, 1)
        self.pieces["prefix"] = find_prefixes(table, byte_level, self.trie)
        self.longest = int(self.pieces["length"].max())
        self.fit(np.array([0, *counts], np.float64))

    def __len__(self) -> int:
        return len(self.pieces) - 1

    def fit(self, counts: np.ndarray) -> None:
        self.counts = counts
        floored = np.maximum(counts, _LEAST_COUNT)
        self.pieces["probability"] = floored / floored[1:].sum()
        self.pieces["probability"][UNKNOWN] = 1.0

    def prune(self, size: int) -> np.ndarray:
        """Keep the `size` pieces that would be missed most. Returns, for each old piece, its longest kept prefix."""
        kept = np.zeros(len(self.pieces), bool)
        kept[np.argsort(-self._worth(), kind="stable")[: size + 1]] = True
        kept_prefixes = np.arange(len(kept))
        while not kept[kept_prefixes].all():
            kept_prefixes = np.where(kept[kept_prefixes], kept_prefixes, self.pieces["prefix"][kept_prefixes])
        new_numbers = (np.cumsum(kept, dtype=np.int32) - 1)[kept_prefixes]
        longest, lengths, counts = self.spellings
        self.spellings = Matches(new_numbers[longest[np.repeat(kept, lengths)]], lengths[kept], counts[kept])
        self.tokens, self.counts, self.pieces = self.tokens[kept], self.counts[kept], self.pieces[kept]
        self.pieces["prefix"] = new_numbers[self.pieces["prefix"]]
        return new_numbers

    def scored(self) -> list[tuple[str, float]]:
        """The pieces with their log probabilities, the likeliest first."""
        scores = np.log(self.pieces["probability"][1:]).tolist()
        return sorted(zip(self.tokens[1:], scores, strict=True), key=lambda piece: (-piece[1], piece[0]))

    def _worth(self) -> np.ndarray:
        """How many tokens longer the text gets without each piece. This compresses better than lost likelihood."""
        worth = self.counts * (count_parts(self.spellings, self.pieces) - 1)
        return np.where(self.pieces["length"] == 1, np.inf, worth)


def _as_table(tokens: list[str], byte_level: bool) -> WordTable:
    """In the tokens' order. A character that no word can hold is left empty."""
    encode = unspell_bytes if byte_level else str.encode
    spellings = [b"" if len(token) == 1 and code_of(token, byte_level) is None else encode(token) for token in tokens]
    offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
    return WordTable(np.frombuffer(bytearray().join(spellings), np.uint8), offsets, np.ones(len(tokens), np.int64))
