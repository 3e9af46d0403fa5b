"""Continuing the merges of a trained BPE model.

New merges rank after all old ones, so a text is first cut as it always was, and can then only get shorter.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.core.late_imports import pc
from tokenmill.learning.alphabet import count_characters
from tokenmill.learning.bookkeeping import Progress
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.families import Limits, Model, TrainingResources
from tokenmill.learning.initial_vocabulary import BYTE_TOKENS, affixes, falls_back_to_bytes, most_frequent_first
from tokenmill.learning.merges.training import cut_to_size, learn_merges
from tokenmill.tokenizer.base import Base, TokenizerJson, dump_spec
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, unspell_bytes


class Extension(NamedTuple):
    model: Model
    old_size: int
    new_tokens: list[TokenizerJson]  # of each: its id, its spelling, and the old ids that it is made of


def extend_model(
    base: Base, table: WordTable, new_tokens: int, limits: Limits, resources: TrainingResources, on_progress: Progress
) -> Extension:
    model = base.spec["model"]
    # Added tokens move into the model's vocabulary: outside it, `tokenizers` would renumber them to follow the new.
    old_ids = model["vocab"] | {token["content"]: token["id"] for token in base.spec["added_tokens"]}
    old_tokens = _in_id_order(old_ids)
    old_size = len(old_tokens) - len(base.new_special_tokens)
    if model["ignore_merges"]:
        table = _without_words(table, model["vocab"], base.byte_level)
    characters = _new_characters(base, table, old_ids, limits.limit_alphabet)
    start = [*old_tokens, *sorted(characters)]
    prefix, suffix = affixes(base)
    learned = learn_merges(
        table,
        tokens=start,
        vocab_size=old_size + new_tokens + len(characters),
        byte_level=base.byte_level,
        merges=[(old_ids[left], old_ids[right]) for left, right in model["merges"]],
        prefix=prefix,
        suffix=suffix,
        min_frequency=limits.min_frequency,
        max_token_length=limits.max_token_length,
        forbidden=old_ids,  # a new way to an old token would let old merges follow a new one
        memory=resources.memory,
        on_progress=on_progress,
    )
    tokens, merges = cut_to_size(learned, len(start), old_size + new_tokens, characters)
    ids = {token: token_id for token_id, token in enumerate(tokens) if token_id >= old_size or token in old_ids}
    pairs = [(learned.tokens[left], learned.tokens[right]) for left, right in merges]
    parts = _special_token_parts(base) | {character: _byte_ids(character, old_ids) for character in characters}
    for left, right in pairs:
        made_of = [part for side in (left, right) for part in parts.get(side) or [old_ids[side]]]
        parts.setdefault(left + right.removeprefix(prefix), made_of)
    described = [{"id": ids[token], "token": token, "old_ids": parts[token]} for token in tokens[old_size:]]
    return Extension(model | {"vocab": ids, "merges": [*model["merges"], *pairs]}, old_size, described)


def _in_id_order(ids: Mapping[str, int]) -> list[str]:
    """An id that no token has stays free: the empty token holds its place."""
    tokens = [""] * (max(ids.values()) + 1)
    for token, token_id in ids.items():
        tokens[token_id] = token
    return tokens


def _without_words(table: WordTable, tokens: Collection[str], byte_level: bool) -> WordTable:
    """Under `ignore_merges` a word that is a token is never merged, so a merge learned from it might never be used."""
    spelled = frozenset(BYTE_CHARACTERS).issuperset
    known = [unspell_bytes(t) for t in tokens if spelled(t)] if byte_level else [token.encode() for token in tokens]
    buffers = [None, pa.py_buffer(table.offsets), pa.py_buffer(table.data)]
    words = pa.Array.from_buffers(pa.large_binary(), len(table.counts), buffers)
    stays = ~pc.is_in(words, pa.array(known, pa.large_binary())).to_numpy(zero_copy_only=False)
    lengths = np.diff(table.offsets)
    return WordTable(table.data[np.repeat(stays, lengths)], np.append(0, lengths[stays].cumsum()), table.counts[stays])


def _new_characters(base: Base, table: WordTable, old_ids: Mapping[str, int], limit: int | None) -> dict[str, int]:
    """The counts of the characters that an id of their own is sure to shorten: now they take one token per byte."""
    if not falls_back_to_bytes(base) or any(affixes(base)):
        return {}
    merged = {token for pair in base.spec["model"]["merges"] for token in pair}
    lone_bytes = {byte for byte, token in enumerate(BYTE_TOKENS) if token in old_ids and token not in merged}
    counts = count_characters(table, byte_level=False).total
    new = [c for c in most_frequent_first(counts) if c not in old_ids and lone_bytes.issuperset(c.encode())]
    return {character: counts[character] for character in new[:limit]}


def _byte_ids(character: str, old_ids: Mapping[str, int]) -> list[int]:
    return [old_ids[BYTE_TOKENS[byte]] for byte in character.encode()]


def _special_token_parts(base: Base) -> dict[str, list[int]]:
    """A new special token is made of the ids that its spelling had as ordinary text."""
    if not base.new_special_tokens:
        return {}
    added = [token for token in base.spec["added_tokens"] if token["content"] not in base.new_special_tokens]
    old = Tokenizer.from_str(dump_spec(base.spec | {"added_tokens": added}))
    return {token: old.encode(token, add_special_tokens=False).ids for token in base.new_special_tokens}
