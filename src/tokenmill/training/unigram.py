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

from tokenmill.counting.table import WordTable
from tokenmill.errors import TokenmillError
from tokenmill.training.alphabet import count_characters, table_length
from tokenmill.training.memory import spare_memory
from tokenmill.training.merges import learn_merges
from tokenmill.training.pieces.lattice import expected_counts
from tokenmill.training.pieces.matches import STRETCH, Matches, find_matches, renumber
from tokenmill.training.pieces.model import Model
from tokenmill.training.progress import Progress, scaled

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
