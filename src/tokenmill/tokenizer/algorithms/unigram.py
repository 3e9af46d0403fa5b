"""Unigram: the pieces with the highest sum of scores. Sums and ties go as in `tokenizers`, to the last bit."""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import Strings, decode, unsigned
from tokenmill.core.kernels.trie import ABSENT, ROOT, Trie, child
from tokenmill.tokenizer.algorithms.common import FAILED, vocabulary_trie
from tokenmill.tokenizer.base import TokenizerJson

SCRATCH_PER_BYTE = 3  # for the best path that ends at each byte: its score, its last piece, and where that begins
_UNKNOWN_PENALTY = 10.0


class Unigram(NamedTuple):
    pieces: Trie
    scores: np.ndarray
    unknown: int
    unknown_score: float
    falls_back: bool


def compile_model(model: TokenizerJson) -> Unigram:
    pieces = vocabulary_trie({piece: number for number, (piece, _) in enumerate(model["vocab"])})
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    unknown = ABSENT if model["unk_id"] is None else model["unk_id"]
    return Unigram(pieces, scores, unknown, float(scores.min()) - _UNKNOWN_PENALTY, model["byte_fallback"])


@kernel
def encode_words(model: Unigram, words: Strings, ids: np.ndarray, lengths: np.ndarray, scratch: np.ndarray) -> None:
    room, used = len(scratch) // SCRATCH_PER_BYTE, 0
    totals, lasts, starts = scratch[:room].view(np.float64), scratch[room : 2 * room], scratch[2 * room :]
    for word in range(len(lengths)):
        data = words.data[words.offsets[word] : words.offsets[word + 1]]
        found = _find_paths(model, data, totals, lasts, starts)
        lengths[word] = _read_path(model, len(data), lasts, starts, ids[used:]) if found else FAILED
        used += max(lengths[word], 0)


@inlined
def _find_paths(model: Unigram, data: np.ndarray, totals: np.ndarray, lasts: np.ndarray, starts: np.ndarray) -> bool:
    for end in range(len(data) + 1):
        starts[unsigned(end)] = ABSENT
    totals[0], start = 0.0, 0
    while start < len(data):
        _, after = decode(data, start, len(data))
        node, is_known = ROOT, False
        for end in range(start + 1, len(data) + 1):
            node = child(model.pieces, node, data[unsigned(end - 1)])
            if node == ABSENT:
                break
            piece = model.pieces.values[unsigned(node)]
            if piece != ABSENT:
                _offer(totals, lasts, starts, start, end, piece, model.scores[unsigned(piece)])
                is_known |= end == after
        if not is_known:
            if model.unknown == ABSENT:
                return False
            _offer(totals, lasts, starts, start, after, model.unknown, model.unknown_score)
        start = after
    return True


@inlined
def _offer(
    totals: np.ndarray, lasts: np.ndarray, starts: np.ndarray, start: int, end: int, piece: int, score: float
) -> None:
    total = score + totals[unsigned(start)]
    if starts[unsigned(end)] == ABSENT or total > totals[unsigned(end)]:
        totals[unsigned(end)], lasts[unsigned(end)], starts[unsigned(end)] = total, piece, start


@inlined
def _read_path(model: Unigram, end: int, lasts: np.ndarray, starts: np.ndarray, ids: np.ndarray) -> int:
    """A run of unknown characters is one token."""
    count = 0
    while end > 0:
        piece, end = lasts[end], starts[end]
        if piece == model.unknown and model.falls_back:
            return FAILED
        if piece != model.unknown or count == 0 or ids[count - 1] != piece:
            ids[count] = piece
            count += 1
    for index in range(count // 2):
        ids[index], ids[count - 1 - index] = ids[count - 1 - index], ids[index]
    return count
