"""WordPiece: the longest token that fits, again and again. WordLevel is the same without tokens that go on a word."""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import Strings, signed, unsigned
from tokenmill.core.kernels.trie import ABSENT, Trie, longest_match
from tokenmill.tokenizer.algorithms.common import FAILED, vocabulary_trie
from tokenmill.tokenizer.base import TokenizerJson

SCRATCH_PER_BYTE = 0


class WordPiece(NamedTuple):
    first: Trie
    later: Trie  # the tokens that have the prefix, without it
    unknown: int
    most_characters: int


def compile_model(model: TokenizerJson) -> WordPiece:
    vocab, later = model["vocab"], {}
    if model["type"] == "WordPiece":
        prefix = model["continuing_subword_prefix"]
        later = {token.removeprefix(prefix): number for token, number in vocab.items() if token.startswith(prefix)}
    most_characters = min(model.get("max_input_chars_per_word", 2**62), 2**62)
    return WordPiece(
        vocabulary_trie(vocab), vocabulary_trie(later), vocab.get(model["unk_token"], ABSENT), most_characters
    )


@kernel
def encode_words(model: WordPiece, words: Strings, ids: np.ndarray, lengths: np.ndarray, scratch: np.ndarray) -> None:
    used = 0
    for word in range(len(lengths)):
        count = _pieces(model, words.data, signed(words.offsets[word]), signed(words.offsets[word + 1]), ids[used:])
        if count == FAILED and model.unknown != ABSENT:
            ids[used], count = model.unknown, 1
        lengths[word] = count
        used += max(count, 0)


@inlined
def _pieces(model: WordPiece, data: np.ndarray, index: int, end: int, ids: np.ndarray) -> int:
    characters = 0
    for position in range(index, end):
        characters += data[unsigned(position)] & 0xC0 != 0x80
    if characters > model.most_characters:
        return FAILED
    count = 0
    while index < end:
        ids[count], index = longest_match(model.later if count else model.first, data, index, end)
        if ids[count] == ABSENT:
            return FAILED
        count += 1
    return count
