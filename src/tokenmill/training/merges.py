"""Learning BPE merges from the word table.

The pair with the highest count is merged next, and a tie goes to the lowest (left id, right id). Overlapping
occurrences all count, and are merged from the left.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tokenmill.counting.table import WordTable
from tokenmill.training.bpe.layout import character_ids, group_by_count, index_merges, lay_out
from tokenmill.training.bpe.memory_plan import plan_memory
from tokenmill.training.bpe.rounds import Rounds
from tokenmill.training.bpe.spellings import index_spellings
from tokenmill.training.bpe.vocabulary import Learned, Vocabulary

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
    runs = group_by_count(table)
    plan = plan_memory(table, runs, byte_level, vocab_size, vocab_size - len(tokens), len(merges), memory)
    given = [(left + 1, right + 1, vocabulary.ids[vocabulary.join(left, right)] + 1) for left, right in merges]
    arena = np.empty(plan.entries, np.int32)
    ids = character_ids(tokens, byte_level, prefix, suffix)
    text = lay_out(table, runs, byte_level, ids, index_merges(given) if given else None, arena, lambda: on_progress(0))
    del runs, given
    spellings = index_spellings(tokens, forbidden, vocab_size, prefix, suffix, max_token_length or len(table.data))
    Rounds(vocabulary, spellings, text, arena, plan, vocab_size, min_frequency, on_progress).run()
    return vocabulary.learned
