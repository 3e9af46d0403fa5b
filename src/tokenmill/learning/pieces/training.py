"""Learning a Unigram model from the word table.

The candidates are the tokens of a BPE vocabulary several times too large. Expectation maximization over the weighted
words gives them probabilities, and the pieces that would be missed least are pruned, a share at a time.
"""

import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.learning.alphabet import code_of, count_characters, table_length
from tokenmill.learning.bookkeeping import Progress, scaled, spare_memory
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.merges.training import learn_merges
from tokenmill.learning.pieces.lattice import PIECE, count_parts, expected_counts
from tokenmill.learning.pieces.matches import (
    STRETCH,
    UNKNOWN,
    Matches,
    build_trie,
    find_matches,
    find_prefixes,
    renumber,
)
from tokenmill.tokenizer.byte_level import unspell_bytes

# The candidate pieces (Unigram's tokens) that are not yet pruned, with their probabilities.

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
        self.pieces["probability"] = floored / _total(floored[1:])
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


def _total(values: np.ndarray) -> float:
    """NumPy's pairwise sum. Early versions of NumPy 2 round a longer array otherwise, which reorders tied pieces."""
    if len(values) <= 8192:
        return float(values.sum())
    half = len(values) // 16 * 8
    return _total(values[:half]) + _total(values[half:])


def _as_table(tokens: list[str], byte_level: bool) -> WordTable:
    """In the tokens' order. A character that no word can hold is left empty."""
    encode = unspell_bytes if byte_level else str.encode
    spellings = [b"" if len(token) == 1 and code_of(token, byte_level) is None else encode(token) for token in tokens]
    offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
    return WordTable(np.frombuffer(bytearray().join(spellings), np.uint8), offsets, np.ones(len(tokens), np.int64))


_DEFAULT_LONGEST = 16  # as in `tokenizers` and sentencepiece
_CANDIDATES_PER_PIECE = 3  # a fourth takes a third more time, for a text 0.05% shorter
_MOST_SPARE_CANDIDATES = 250_000
_KEPT_SHARE = 0.75
_STEPS = 2  # of expectation maximization, after each pruning
_BLOCK_BYTES = 1 << 19  # fixed, since floating-point sums depend on how they are grouped
_BYTES_PER_CANDIDATE = 400


def learn_pieces(
    table: WordTable,
    *,
    size: int,
    alphabet: list[str],
    byte_level: bool,
    max_token_length: int | None,
    min_frequency: int,
    forbidden: Collection[str],
    workers: int,
    memory: int,
    on_progress: Progress,
) -> list[tuple[str, float]]:
    """At most `size` pieces with their log probabilities, the likeliest first. All of `alphabet` is among them.

    A longer piece is made of the alphabet's characters, occurs at least `min_frequency` times, and is not `forbidden`.
    `memory` includes the table. What `on_progress` is given adds up to `size`.
    """
    if size < len(alphabet):
        raise TokenmillError(f"{size:,} pieces cannot hold {len(alphabet):,} characters. Raise --vocab-size.")
    most_candidates = size + min((_CANDIDATES_PER_PIECE - 1) * (size - len(alphabet)), _MOST_SPARE_CANDIDATES)
    first_share = size // 3  # about the share of the time that finding the candidates takes
    # The first merges are the slowest by far, since their pairs are everywhere.
    on_candidates = scaled(on_progress, first_share, most_candidates - len(alphabet), math.log1p)
    learned = learn_merges(
        table,
        tokens=alphabet,
        vocab_size=most_candidates,
        byte_level=byte_level,
        min_frequency=min_frequency,
        max_token_length=min(max_token_length or _DEFAULT_LONGEST, STRETCH),
        forbidden=forbidden,
        memory=memory,
        on_progress=on_candidates,
    )
    on_candidates(most_candidates)  # the text may have run out of pairs
    totals = count_characters(table, byte_level).total
    counts = [totals.get(character, 0) for character in alphabet] + learned.counts
    # What was seen once says nothing about new text. It only fills a vocabulary that would fall short.
    candidates = max(size, len(counts) - learned.counts.count(1))
    most_nodes = len(alphabet) + sum(len(learned.tokens[right]) for _, right in learned.merges)
    model = Model(learned.tokens[:candidates], counts[:candidates], byte_level, most_nodes)
    del learned, counts
    with ThreadPoolExecutor(_affordable_workers(table, byte_level, model, workers, memory)) as pool:
        _train(model, _cut_blocks(table), byte_level, size, pool, scaled(on_progress, size - first_share, size))
    return model.scored()


def _affordable_workers(table: WordTable, byte_level: bool, model: Model, workers: int, memory: int) -> int:
    per_worker = 16 * (len(model) + STRETCH * model.longest)
    shared = 4 * (table_length(table, byte_level) + len(table.counts)) + model.trie.nbytes
    spare = spare_memory(table, shared + len(model) * _BYTES_PER_CANDIDATE + per_worker, memory)
    return min(workers, 1 + spare // per_worker)


def _cut_blocks(table: WordTable) -> list[WordTable]:
    starts = np.searchsorted(table.offsets, np.arange(0, len(table.data), _BLOCK_BYTES))
    bounds = np.unique(np.append(starts, len(table.counts))).tolist()
    return [
        WordTable(table.data, table.offsets[start : stop + 1], table.counts[start:stop])
        for start, stop in pairwise(bounds)
    ]


def _shrinking_sizes(candidates: int, size: int) -> list[int]:
    sizes = [candidates]
    while sizes[-1] > size:
        sizes.append(max(size, int(sizes[-1] * _KEPT_SHARE)))
    return sizes


def _train(
    model: Model,
    blocks: list[WordTable],
    byte_level: bool,
    size: int,
    pool: ThreadPoolExecutor,
    on_progress: Progress,
) -> None:
    sizes = _shrinking_sizes(len(model), size)
    on_blocks = scaled(on_progress, size, len(blocks) * (1 + _STEPS * len(sizes)))
    matches: list[Matches] = []
    for found in pool.map(partial(find_matches, byte_level=byte_level, trie=model.trie), blocks):
        matches.append(found)
        on_blocks(1)
    for kept in sizes:
        if kept < len(model):
            list(pool.map(partial(renumber, new_numbers=model.prune(kept)), (block.longest for block in matches)))
        for _ in range(_STEPS):
            counts = np.zeros(len(model.pieces))
            for expected in pool.map(partial(expected_counts, pieces=model.pieces, longest=model.longest), matches):
                counts += expected
                on_blocks(1)
            model.fit(counts)
    on_blocks(1)  # an empty table has no blocks
