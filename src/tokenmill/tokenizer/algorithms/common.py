"""What the models share.

Each has `compile_model(model)`, for the `model` section of a tokenizer.json, and the kernel
`encode_words(compiled, words, ids, lengths, scratch)`. That fills `ids`, word after word, and `lengths` with the number
of ids of each word, or with FAILED for a word that is left to `tokenizers`. `scratch` has `SCRATCH_PER_BYTE` int64
for each byte of the longest word, and for LEAST_SCRATCH more.
"""

from collections.abc import Mapping

import numpy as np

from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.core.kernels.trie import Trie, make_trie

FAILED = -1
LEAST_SCRATCH = 256


def vocabulary_trie(vocab: Mapping[str, int]) -> Trie:
    return make_trie(strings_of_texts(list(vocab)), np.fromiter(vocab.values(), np.int32, len(vocab)))
