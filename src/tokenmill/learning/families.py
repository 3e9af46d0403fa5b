"""Training each family of model. A result is the `model` section of a tokenizer.json."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tokenmill.learning.alphabet import count_characters
from tokenmill.learning.assembling import number_tokens
from tokenmill.learning.bookkeeping import Progress
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.initial_vocabulary import (
    affixes,
    check_alphabet_fits,
    choose_alphabet,
    distinct,
    falls_back_to_bytes,
    forbidden_tokens,
    required_characters,
    reserved_tokens,
)
from tokenmill.learning.merges.training import cut_to_size, learn_merges
from tokenmill.tokenizer.base import Base, TokenizerJson
from tokenmill.tokenizer.byte_level import spell_bytes

Model = TokenizerJson

# So low that Unigram spells out text that looks like a reserved token, as it must when special tokens count as text.
_RESERVED_SCORE = -1000.0
_SCORE_DECIMALS = 6  # a longer number can change in its last digit each time that `tokenizers` reads it


@dataclass(frozen=True)
class Limits:
    """The job's bounds on what is learned. All are part of the training key."""

    min_frequency: int = 0
    max_token_length: int | None = None
    limit_alphabet: int | None = None


@dataclass(frozen=True)
class TrainingResources:
    """What a training may use. None of it changes the result."""

    memory: int
    workers: int


def train_models(
    base: Base,
    table: WordTable,
    sizes: Sequence[int],
    limits: Limits,
    resources: TrainingResources,
    on_progress: Progress,
) -> Iterator[Model]:
    """One model for each of the ascending `sizes`."""
    kind = base.spec["model"]["type"]
    if kind == "Unigram":
        return (_train_unigram(base, table, size, limits, resources, on_progress) for size in sizes)
    if kind == "WordLevel":
        return _train_word_level(base, table, sizes, limits, on_progress)
    return _train_by_merging(base, table, sizes, limits, resources, on_progress)


def _train_by_merging(
    base: Base,
    table: WordTable,
    sizes: Sequence[int],
    limits: Limits,
    resources: TrainingResources,
    on_progress: Progress,
) -> Iterator[Model]:
    """BPE and WordPiece. The smaller sizes are cut from the largest."""
    counts = count_characters(table, base.byte_level)
    reserved = reserved_tokens(base)
    alphabet = choose_alphabet(base, counts, limits.limit_alphabet)
    start = distinct([*reserved, *alphabet])
    prefix, suffix = affixes(base)
    optional = {}
    if falls_back_to_bytes(base) and not prefix and not suffix:
        fixed = {*reserved, *required_characters(base)}
        optional = {character: counts.total[character] for character in alphabet if character not in fixed}
    check_alphabet_fits([token for token in start if token not in optional], sizes[0])
    on_progress(len(start) - len(optional))
    learned = learn_merges(
        table,
        tokens=start,
        vocab_size=sizes[-1] + len(optional),
        byte_level=base.byte_level,
        prefix=prefix,
        suffix=suffix,
        min_frequency=limits.min_frequency,
        max_token_length=limits.max_token_length,
        forbidden=forbidden_tokens(base),
        memory=resources.memory,
        on_progress=on_progress,
    )
    for size in sizes:
        tokens, merges = cut_to_size(learned, len(start), size, optional)
        model = base.spec["model"] | {"vocab": number_tokens(tokens)}
        if model["type"] == "BPE":
            model["merges"] = [(learned.tokens[left], learned.tokens[right]) for left, right in merges]
        yield model


def _train_unigram(
    base: Base, table: WordTable, size: int, limits: Limits, resources: TrainingResources, on_progress: Progress
) -> Model:
    from tokenmill.learning.pieces.training import learn_pieces

    reserved = reserved_tokens(base)
    limit = limits.limit_alphabet
    if falls_back_to_bytes(base):  # rare characters can do without an id
        limit = min(limit or size, max(1, (size - len(reserved)) // 2))
    alphabet = choose_alphabet(base, count_characters(table, base.byte_level), limit)
    start = distinct([*reserved, *alphabet])
    check_alphabet_fits(start, size)
    on_progress(len(start) - len(alphabet))
    pieces = learn_pieces(
        table,
        size=size - len(start) + len(alphabet),
        alphabet=alphabet,
        byte_level=base.byte_level,
        max_token_length=limits.max_token_length,
        min_frequency=limits.min_frequency,
        forbidden=reserved,
        workers=resources.workers,
        memory=resources.memory,
        on_progress=on_progress,
    )
    scores = dict.fromkeys(reserved, _RESERVED_SCORE) | {piece: round(s, _SCORE_DECIMALS) for piece, s in pieces}
    unknown_id = None if base.unknown_token is None else reserved.index(base.unknown_token)
    return base.spec["model"] | {"unk_id": unknown_id, "vocab": list(scores.items())}


def _train_word_level(
    base: Base, table: WordTable, sizes: Sequence[int], limits: Limits, on_progress: Progress
) -> Iterator[Model]:
    reserved = reserved_tokens(base)
    taken = set(reserved)
    alphabet = set(choose_alphabet(base, count_characters(table, base.byte_level), limits.limit_alphabet))
    words = (
        word
        for word in _words_by_count(table, base.byte_level, limits.min_frequency)
        if word not in taken and len(word) <= (limits.max_token_length or len(word)) and alphabet.issuperset(word)
    )
    tokens = [*reserved, *islice(words, sizes[-1] - len(reserved))]
    on_progress(len(tokens))
    for size in sizes:
        yield base.spec["model"] | {"vocab": number_tokens(tokens[:size])}


def _words_by_count(table: WordTable, byte_level: bool, least_count: int) -> Iterator[str]:
    """The most frequent first; equal counts in the table's order."""
    for index in np.argsort(-table.counts, kind="stable")[: np.count_nonzero(table.counts >= least_count)]:
        word = table.data[table.offsets[index] : table.offsets[index + 1]].tobytes()
        yield spell_bytes(word) if byte_level else word.decode()
