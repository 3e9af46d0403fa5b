"""How often a model uses each of its tokens on the words of a corpus."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np

from tokenmill.counting.table import WordTable
from tokenmill.encoding.models import bpe, unigram, wordpiece
from tokenmill.encoding.models.common import FAILED, LEAST_SCRATCH
from tokenmill.kernels.strings import Strings, offsets_of_lengths, strings, texts_of
from tokenmill.splitting import reference
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.training.families import Model
from tokenmill.training.progress import Progress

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
