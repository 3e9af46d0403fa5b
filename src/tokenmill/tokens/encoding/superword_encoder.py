"""Encoding with SuperBPE, whose words are whole paragraphs and so never come again.

BPE applies all it can of the early merges before any later one. The early merges stay inside ordinary words, so the
text is cut wherever none of them joins two bytes, and each distinct chunk is worked out once. The late merges then
run on the ids, of which there are a fifth as many as bytes. The result is exact wherever the line between early and
late is drawn.
"""

import numpy as np

from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import Strings, offsets_of_lengths, signed, strings, unsigned
from tokenmill.tokenizer.algorithms import bpe
from tokenmill.tokenizer.algorithms.common import LEAST_SCRATCH
from tokenmill.tokenizer.base import Base, TokenizerJson
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.words.added_tokens import DOCUMENT_END, AddedTokens
from tokenmill.tokenizer.words.numbers import cut_at_numbers, cuts_only_at_numbers
from tokenmill.tokenizer.words.reference import TooLong
from tokenmill.tokenizer.words.segments import Segmenter
from tokenmill.tokens.encoding.encoder import Encoded
from tokenmill.tokens.encoding.id_cache import IdCache, IdWriter, Markers
from tokenmill.tokens.encoding.markers import IdLayout, special_ids

_BYTE_OF = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
_SPACE = BYTE_CHARACTERS[ord(" ")]
_IDS = np.dtype(np.int32)
_NO_IDS = np.empty(0, np.int64)


def has_superwords(base: Base, layout: IdLayout) -> bool:
    model = base.spec["model"]
    if model["type"] != "BPE" or model["dropout"] or model["ignore_merges"] or layout.repeats_text:
        return False
    return cuts_only_at_numbers(base) and all(byte in model["vocab"] for byte in _BYTE_OF) and bpe.is_compilable(model)


class EarlyMerges:
    """A byte-level model, compiled to work on raw bytes, and the pairs of bytes that none of its merges joins."""

    def __init__(self, model: TokenizerJson) -> None:
        compiled = bpe.compile_model(model | {"ignore_merges": False})
        byte_ids = np.array([model["vocab"][character] for character in BYTE_CHARACTERS], np.int32)
        self.model = compiled._replace(characters=np.zeros_like(compiled.characters), byte_ids=byte_ids)
        self.safe = np.ones(256 * 256, np.uint8)
        for before, after in {(left[-1], right[0]) for left, right in model["merges"]}:
            if before in _BYTE_OF and after in _BYTE_OF:
                self.safe[_BYTE_OF[before] << 8 | _BYTE_OF[after]] = 0


class EarlyEncoder:
    """For one thread at a time."""

    def __init__(self, merges: EarlyMerges) -> None:
        self._merges, self._cache = merges, IdCache(_IDS)
        self._writer = IdWriter(_IDS, Markers(_NO_IDS, _NO_IDS))
        self.cache_resets = 0

    def __call__(self, words: Strings, memory: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids, which hold until the next call, and the offsets of each word's."""
        if self._cache.outgrows(memory):
            self._cache = IdCache(_IDS)
            self.cache_resets += 1
        ends, word_ends = np.empty(len(words.data) + 2, np.int32), np.empty(words.size, np.int32)
        count = _cut_chunks(self._merges.safe, words, ends, word_ends)
        table, known = self._cache.table, self._cache.table.size
        numbers = table.number(strings(words.data, ends[:count]))
        if table.size > known:
            new = table.chunks(known)
            ids, lengths = np.empty(new.offsets[-1] - new.offsets[0], np.int32), np.empty(new.size, np.int32)
            bpe.encode_words(self._merges.model, new, ids, lengths, _scratch(new.longest, memory))
            offsets = offsets_of_lengths(lengths)
            self._cache.store(np.arange(known, table.size), ids[: offsets[-1]], offsets)
        self._writer.start(words.size)
        self._writer.add(self._cache, numbers, word_ends, np.full(words.size, DOCUMENT_END, np.int64))
        return self._writer.finish()


class SuperwordTables:
    """What the encoders of one tokenizer share."""

    def __init__(self, base: Base, layout: IdLayout) -> None:
        model = base.spec["model"]
        self.layout, self.special_ids = layout, np.array(special_ids(base), np.int64)
        self.segmenter = Segmenter(AddedTokens(base.spec["added_tokens"], layout.special_as_text), None)
        spanning = (rank for rank, (left, right) in enumerate(model["merges"]) if _spans_words(left, right))
        self.early = EarlyMerges(model | {"merges": model["merges"][: next(spanning, None)]})
        self.model = bpe.compile_model(model)


def _spans_words(left: str, right: str) -> bool:
    return right[0] == _SPACE and left[-1].isascii()  # whitespace and other scripts are spelled in other characters


class SuperwordEncoder:
    """For one thread at a time. It stays warm from shard to shard."""

    def __init__(self, tables: SuperwordTables) -> None:
        self._tables, self._early = tables, EarlyEncoder(tables.early)
        self.cache_resets = 0

    def __call__(self, documents: Strings, memory: int) -> Encoded:
        tables, layout = self._tables, self._tables.layout
        segments, followers = tables.segmenter(documents)
        words, firsts = cut_at_numbers(segments)
        ids, offsets = self._early(words, memory)
        self.cache_resets, self._early.cache_resets = self.cache_resets + self._early.cache_resets, 0
        _merge_words(tables.model, ids, offsets, _scratch(int(np.diff(offsets).max(initial=0)), memory))
        ends, is_last = offsets[firsts[1:]], followers == DOCUMENT_END
        ids = np.insert(ids[: offsets[-1]], ends[~is_last], followers[~is_last]).astype(layout.dtype)
        bounds = np.append(0, (ends + np.cumsum(~is_last))[is_last])
        if markers := layout.prefix + layout.suffix:
            places = np.column_stack([bounds[:-1]] * len(layout.prefix) + [bounds[1:]] * len(layout.suffix))
            ids = np.insert(ids, places.ravel(), np.tile(markers, documents.size))
            bounds += len(markers) * np.arange(len(bounds))
        return Encoded(ids, bounds, int(np.isin(followers, tables.special_ids).sum()))


def _scratch(longest: int, memory: int) -> np.ndarray:
    size = bpe.SCRATCH_PER_BYTE * (longest + LEAST_SCRATCH)
    if 8 * size > memory:
        raise TooLong(8 * size)
    return np.empty(size, np.int64)


@kernel
def _cut_chunks(safe: np.ndarray, words: Strings, ends: np.ndarray, word_ends: np.ndarray) -> int:
    data, count = words.data, 1
    ends[0] = words.offsets[0]
    for word in range(len(word_ends)):
        end = signed(words.offsets[word + 1])
        for index in range(words.offsets[word] + 1, end):
            ends[unsigned(count)] = index
            count += safe[unsigned(signed(data[unsigned(index - 1)]) << 8 | signed(data[unsigned(index)]))]
        ends[unsigned(count)], word_ends[word] = end, count
        count += 1
    return count


@kernel
def _merge_words(model: bpe.Bpe, ids: np.ndarray, offsets: np.ndarray, scratch: np.ndarray) -> None:
    """In place: the words close up, and `offsets` follows them."""
    start = used = 0
    for word in range(len(offsets) - 1):
        count = offsets[word + 1] - start
        if count > 1:
            count = bpe.merge_by_queue(model, ids[start:], count, scratch)
        for step in range(count):
            ids[unsigned(used + step)] = ids[unsigned(start + step)]
        start, used = offsets[word + 1], used + count
        offsets[word + 1] = used
