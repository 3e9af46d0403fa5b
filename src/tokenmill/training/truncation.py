"""Cutting one BPE training down to a size."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import itemgetter

from tokenmill.training.merges import Learned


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
