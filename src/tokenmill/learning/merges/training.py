"""Learning BPE merges from the word table.

The pair with the highest count is merged next, and a tie goes to the lowest (left id, right id). Overlapping
occurrences all count, and are merged from the left.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter

import numpy as np

from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.merges.memory_plan import plan_memory
from tokenmill.learning.merges.rounds import Learned, Rounds, Vocabulary
from tokenmill.learning.merges.setup import character_ids, group_by_count, index_merges, lay_out
from tokenmill.learning.merges.spellings import index_spellings

__all__ = ["Learned", "learn_merges"]


def learn_merges(
    table: WordTable,
    *,
    tokens: list[str],
    vocab_size: int,
    byte_level: bool,
    merges: Sequence[tuple[int, int]] = (),
    prefix: str = "",
    suffix: str = "",
    min_frequency: int = 0,
    max_token_length: int | None = None,
    forbidden: Collection[str] = (),
    memory: int,
    on_progress: Callable[[int], None],
) -> Learned:
    """Grow the vocabulary `tokens` to `vocab_size`, or until no pair is left.

    The given `merges` are applied to the words first. Nothing merges across a character that is not in `tokens`.
    A merge that spells an existing token reuses its id; one that spells a `forbidden` token is passed over.
    `max_token_length` is inclusive, in characters, without the prefix and suffix. `memory` includes the table.
    """
    vocabulary = Vocabulary(tokens, merges, prefix, suffix, frozenset(forbidden))
    vocab_size = min(vocab_size, len(tokens) + len(table.data))
    if vocab_size <= len(tokens):
        return vocabulary.learned
    likely_count = _likely_count(table, vocab_size)
    runs = group_by_count(table)
    plan = plan_memory(table, runs, byte_level, vocab_size, vocab_size - len(tokens), len(merges), memory)
    given = [(left + 1, right + 1, vocabulary.ids[vocabulary.join(left, right)] + 1) for left, right in merges]
    arena = np.empty(plan.entries, np.int32)
    ids = character_ids(tokens, byte_level, prefix, suffix)
    text = lay_out(table, runs, byte_level, ids, index_merges(given) if given else None, arena, lambda: on_progress(0))
    del runs, given
    spellings = index_spellings(tokens, forbidden, vocab_size, prefix, suffix, max_token_length or len(table.data))
    Rounds(vocabulary, spellings, text, arena, plan, vocab_size, min_frequency, on_progress, likely_count).run()
    return vocabulary.learned


def _likely_count(table: WordTable, vocab_size: int) -> int:
    """Of the `vocab_size + 1` most frequent words, one never becomes a token, so one of its pairs is always on offer.

    No merge then has a lower count than that word, unless a limit rules the pair out.
    """
    rank = len(table.counts) - vocab_size - 1
    return int(np.partition(table.counts, rank)[rank]) if rank >= 0 else 0


# Cutting one BPE training down to a size.


def cut_to_size(
    learned: Learned, start: int, size: int, optional: Mapping[str, int]
) -> tuple[list[str], list[tuple[int, int]]]:
    """The tokens and merges of a vocabulary of at most `size`, from a training that began with `start` tokens.

    `optional` holds the counts of the characters that could fall back to their bytes. They compete with the merges
    for ids, by the tokens that each saves. A character is worth at least its count, and so at least as much as any
    merge that holds it: no merge that stays needs a character that went.
    """
    worth = {character: count * max(1, len(character.encode()) - 1) for character, count in optional.items()}
    characters = sorted(worth.items(), key=lambda entry: (-entry[1], entry[0]))
    ranked = heapq.merge(characters, _merged_tokens(learned, start), key=itemgetter(1), reverse=True)
    dropped = optional.keys() - {token for token, _ in islice(ranked, size - start + len(optional))} if worth else set()
    end = size + len(dropped)
    merges = learned.merges[: bisect_left(learned.sizes, end) + 1] if end > start else []
    return [token for token in learned.tokens[:end] if token not in dropped], merges


def _merged_tokens(learned: Learned, start: int) -> Iterator[tuple[str, int]]:
    """Each token that a merge made, with its count. A merge that spelled an existing token made none."""
    for count, size in zip(learned.counts, learned.sizes, strict=True):
        if size > start:
            start = size
            yield learned.tokens[size - 1], count
