"""Choosing the tokens that stay, and making a tokenizer of them. They keep their order, so the ids only close up."""

from collections.abc import Collection, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.strings import Strings, offsets_of_lengths, strings, texts_of
from tokenmill.learning.assembling import assemble, number_tokens
from tokenmill.learning.bookkeeping import Progress, scaled
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.families import Model
from tokenmill.learning.pruning.reach import outside_words, required_tokens
from tokenmill.tokenizer.algorithms import bpe, unigram, wordpiece
from tokenmill.tokenizer.algorithms.common import FAILED, LEAST_SCRATCH
from tokenmill.tokenizer.base import Base, TokenizerJson
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.merge_trees import find_builds
from tokenmill.tokenizer.words import reference

_KEPT_SHARE = 0.75  # in each round, for WordPiece and Unigram


class Pruned(NamedTuple):
    json: str  # the tokenizer.json
    new_ids: list[int | None]  # by old id
    unreachable: int  # tokens that only stay because the size asks for more than can be reached
    old_tokens: int  # what the corpus takes with the old vocabulary
    new_tokens: int


def prune_vocabulary(base: Base, table: WordTable, size: int, on_progress: Progress) -> Pruned:
    """`size` is at least the number of required tokens. What `on_progress` is given adds up to it."""
    model, old_ids, required = base.spec["model"], base.token_ids(), required_tokens(base)
    sizes = [size] if model["type"] == "BPE" else _shrinking_sizes(len(old_ids), size)
    on_words = scaled(on_progress, size, (1 + len(sizes)) * len(table.counts))
    counts = count_tokens(model, table, base.byte_level, on_words)
    old_tokens = round(sum(counts.values()))
    optional = [token for token in counts if token not in required]
    unused = [token for token in optional if not counts[token]]
    unreachable = outside_words(base, unused) | (_outscored(model, unused) if model["type"] == "Unigram" else set())
    for round_size in sizes:
        if model["type"] == "BPE":
            ranked, unreachable = _rank_merged_tokens(model, counts, unreachable)
        else:
            ranked = _rank_by_count(model, optional, counts, unreachable)
        optional = [token for token in ranked if token not in required][: round_size - len(required)]
        smaller = _with_only(base, required.union(optional))
        counts = count_tokens(smaller, table, base.byte_level, on_words)
    new_ids: list[int | None] = [None] * (max(old_ids.values()) + 1)
    for new_id, old_id in enumerate(sorted(old_ids[token] for token in [*required, *optional])):
        new_ids[old_id] = new_id
    filled = len(unreachable.intersection(optional))
    return Pruned(assemble(base, smaller), new_ids, filled, old_tokens, round(sum(counts.values())))


def _rank_merged_tokens(model: Model, counts: dict[str, float], outside: set[str]) -> tuple[list[str], set[str]]:
    """All tokens, the most useful first, and those that cannot be reached. Each comes after the parts it is built of.

    Without a token, the text is one token longer for each time that its merge takes place, whether it then stays or
    is merged on. That number is never lower for a part, so any beginning of this order is a whole vocabulary.
    """
    builds, vocab = find_builds(model), model["vocab"]
    unreachable = {
        token
        for token, build in builds.items()
        if token in outside or (build.rank is None and build.length != 1 and not model["ignore_merges"])
    }
    by_length = sorted(vocab, key=lambda token: builds[token].length)
    made = dict(counts)
    for token in reversed(by_length):
        if builds[token].length > 1 and token not in unreachable:
            for part in filter(vocab.__contains__, builds[token].parts):
                made[part] += made[token]
                unreachable.discard(part)
    # Among tokens that the corpus needs equally, the one that was learned first was the commonest in the old corpus.
    learned_at: dict[str, int] = {}
    for token in by_length:
        parts, rank, length = builds[token]
        own = -1 if length == 1 else len(model["merges"]) if rank is None else rank
        learned_at[token] = max([own, *(learned_at.get(part, -1) for part in parts)])
        if length == 1 and model["byte_fallback"]:  # without an id, a character takes one token for each byte
            made[token] *= max(1, len(token.encode()) - 1)
    ranked = sorted(by_length, key=lambda token: (token in unreachable, -made[token], learned_at[token]))
    return ranked, unreachable


def _rank_by_count(model: Model, tokens: list[str], counts: dict[str, float], unreachable: set[str]) -> list[str]:
    """Among tokens that are used equally, the better score or the lower id was the commoner in the old corpus."""
    vocab = model["vocab"]
    rarity = vocab if isinstance(vocab, dict) else {token: -score for token, score in vocab}
    return sorted(tokens, key=lambda token: (token in unreachable, -counts[token], rarity[token]))


def _outscored(model: Model, tokens: list[str]) -> set[str]:
    """The Unigram tokens that always lose to some way of spelling them with others."""
    _, offsets = reference.encode(reference.build({}, model), tokens)
    return {token for token, length in zip(tokens, offsets[1:] - offsets[:-1], strict=True) if length != 1}


def _shrinking_sizes(old_size: int, size: int) -> list[int]:
    """Other tokens take over the work of those that go, so the counts are taken again after each round."""
    sizes = [max(size, int(old_size * _KEPT_SHARE))]
    while sizes[-1] > size:
        sizes.append(max(size, int(sizes[-1] * _KEPT_SHARE)))
    return sizes


def _with_only(base: Base, kept: Collection[str]) -> Model:
    model = base.spec["model"]
    if model["type"] == "Unigram":
        ids = base.token_ids()  # of a token that is listed twice, only the last id is in use
        vocab = [entry for number, entry in enumerate(model["vocab"]) if entry[0] in kept and ids[entry[0]] == number]
        unknown = base.unknown_token and [token for token, _ in vocab].index(base.unknown_token)
        return model | {"vocab": vocab, "unk_id": unknown}
    changed: TokenizerJson = {
        "vocab": number_tokens(token for token in sorted(model["vocab"], key=model["vocab"].get) if token in kept)
    }
    if model["type"] == "BPE":
        skipped = len(model["continuing_subword_prefix"] or "")
        changed["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if left in kept and right in kept and left + right[skipped:] in kept
        ]
    return model | changed


# How often a model uses each of its tokens on the words of a corpus.

_KERNELS = {"BPE": bpe, "Unigram": unigram, "WordPiece": wordpiece}
_BLOCK_BYTES = 1 << 19
_SPELLED = np.array([list(character.encode().ljust(2, b"\0")) for character in BYTE_CHARACTERS], np.uint8)


def count_tokens(model: Model, table: WordTable, byte_level: bool, on_progress: Progress) -> dict[str, float]:
    """`model` is the `model` section of a tokenizer.json. What `on_progress` is given adds up to the table's words."""
    vocab, kernels = model["vocab"], _KERNELS[model["type"]]
    token_ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    if model.get("dropout"):
        model = model | {"dropout": None}
    compiled = None if kernels is bpe and not bpe.is_compilable(model) else kernels.compile_model(model)
    slow_tokenizer = cache(partial(reference.build, {}, model))
    counts = np.zeros(max(token_ids.values()) + 1)
    for words, word_counts in _blocks(table, byte_level):
        ids, lengths = np.empty(len(words.data), np.int32), np.full(words.size, FAILED, np.int32)
        if compiled is not None:
            scratch = np.empty(kernels.SCRATCH_PER_BYTE * (words.longest + LEAST_SCRATCH), np.int64)
            kernels.encode_words(compiled, words, ids, lengths, scratch)
        failed = np.flatnonzero(lengths == FAILED)
        lengths[failed] = 0
        counts += np.bincount(ids[: lengths.sum()], np.repeat(word_counts, lengths), len(counts))
        if len(failed):
            ids, offsets = reference.encode(slow_tokenizer(), texts_of(words, failed))
            counts += np.bincount(ids, np.repeat(word_counts[failed], np.diff(offsets)), len(counts))
        on_progress(words.size)
    counts = np.maximum(counts, 0)  # a table may have words taken away, with negative counts
    return dict(zip(token_ids, counts[list(token_ids.values())].tolist(), strict=True))


def _blocks(table: WordTable, byte_level: bool) -> Iterator[tuple[Strings, np.ndarray]]:
    """Some words at a time, spelled as the model sees them, with their counts."""
    starts = np.searchsorted(table.offsets, np.arange(0, len(table.data), _BLOCK_BYTES))
    for start, stop in pairwise(np.unique(np.append(starts, len(table.counts))).tolist()):
        data = table.data[table.offsets[start] : table.offsets[stop]]
        offsets = table.offsets[start : stop + 1] - table.offsets[start]
        if byte_level:
            spelled = _SPELLED[data]
            data, offsets = spelled[spelled > 0], offsets_of_lengths(1 + (spelled[:, 1] > 0))[offsets]
        yield strings(data, offsets), table.counts[start:stop]
