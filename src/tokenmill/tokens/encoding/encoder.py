"""From documents to ids. On tiers 1 and 2 that is split, look up, copy: each distinct chunk is worked out once."""

import re
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from tokenmill.core.kernels.characters import EDGE
from tokenmill.core.kernels.strings import Strings, offsets_of_lengths
from tokenmill.tokenizer.algorithms import bpe, unigram, wordpiece
from tokenmill.tokenizer.algorithms.bpe import byte_fallback_ids, is_compilable
from tokenmill.tokenizer.algorithms.common import FAILED, LEAST_SCRATCH
from tokenmill.tokenizer.base import Base, TokenizerJson, parse_backend
from tokenmill.tokenizer.words import reference, scanners
from tokenmill.tokenizer.words.pipelines import SPACE_MARK, Family
from tokenmill.tokenizer.words.segments import chunker_and_scanner, segmenter_for
from tokenmill.tokenizer.words.tiers import Splitting, choose_splitting, on_tier_3
from tokenmill.tokens.encoding.id_cache import IdCache, IdWriter, Markers
from tokenmill.tokens.encoding.markers import IdLayout, special_ids

_MODELS = {"BPE": bpe, "Unigram": unigram, "WordLevel": wordpiece, "WordPiece": wordpiece}


class Encoded(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # of each document's ids
    special_tokens: int  # those that the text itself spells out


def splitting_for_ids(base: Base, layout: IdLayout) -> Splitting:
    """As for counting, unless the model or the post-processor stands in the way."""
    splitting, model = choose_splitting(base), base.spec["model"]
    if not splitting.family:
        return splitting
    if layout.repeats_text:
        return on_tier_3(base, "its post-processor does more than put markers around the text")
    if model.get("dropout"):
        return on_tier_3(base, "its model has dropout")
    if splitting.whole_segments:
        family = unjoined(model)
        return replace(splitting, family=family) if family else on_tier_3(base, "its model needs each text whole")
    if model["type"] == "BPE" and not bpe.is_compilable(model):
        family = replace(splitting.family, scanner=scanners.NONE)
        return replace(splitting, tier=2, family=family, reason="its BPE has a prefix, a suffix or millions of ids")
    return splitting


class SlowEncoder:
    """Tier 3, and the check of the other two."""

    def __init__(self, base: Base, layout: IdLayout) -> None:
        self._base, self._layout = base, layout

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._base.loaded and not self._layout.special_as_text:
            return self._base.loaded
        tokenizer = parse_backend(self._base.json)
        tokenizer.encode_special_tokens = self._layout.special_as_text
        return tokenizer

    def __call__(self, documents: Strings, memory: int) -> Encoded:
        parts, lengths, layout = [], [], self._layout
        for _, texts in reference.groups(documents, np.arange(documents.size), memory):
            ids, offsets = reference.encode(self._tokenizer, texts, layout.add_special_tokens)
            parts.append(ids.astype(layout.dtype))
            lengths.append(np.diff(offsets))
        ids = np.concatenate(parts)
        # The unknown token is left out: here it cannot be told from one that the model gave.
        unknown = self._base.unknown_token
        special = set(special_ids(self._base)) - {unknown and self._tokenizer.token_to_id(unknown)}
        as_markers = documents.size * sum(number in special for number in layout.prefix + layout.suffix)
        spelled = int(np.isin(ids, list(special)).sum()) - as_markers
        return Encoded(ids, offsets_of_lengths(np.concatenate(lengths)), spelled)


class Tables:
    """What the fast encoders of one tokenizer share."""

    def __init__(self, base: Base, layout: IdLayout, splitting: Splitting) -> None:
        assert splitting.family, "tier 3 has no tables"
        self.layout, self.special_ids = layout, np.array(special_ids(base), np.int64)
        self.segmenter = segmenter_for(base, splitting, layout.special_as_text)
        self.chunker, self.scanner = chunker_and_scanner(splitting.family, base.byte_level)
        self._model, self._pipeline = base.spec["model"], splitting.pipeline
        self.kernels = _MODELS[self._model["type"]]
        self.model = None if self.scanner.family == scanners.NONE else self.kernels.compile_model(self._model)

    @cached_property
    def chunk_tokenizer(self) -> Tokenizer:
        return reference.build(self._pipeline, self._model)


class FastEncoder:
    """For one thread at a time. It stays warm from shard to shard."""

    def __init__(self, tables: Tables) -> None:
        self._tables, layout = tables, tables.layout
        self._cache = IdCache(np.dtype(layout.dtype))
        markers = Markers(np.array(layout.prefix, np.int64), np.array(layout.suffix, np.int64))
        self._writer = IdWriter(self._cache.dtype, markers)
        self.cache_resets = 0

    def __call__(self, documents: Strings, memory: int) -> Encoded:
        """The ids hold until the next call."""
        segments, followers = self._tables.segmenter(documents)
        self._writer.start(documents.size)
        for chunks, first, segment_ends in self._tables.chunker.blocks(segments):
            if self._cache.outgrows(memory):
                self._cache = IdCache(self._cache.dtype)
                self.cache_resets += 1
            known = self._cache.table.size
            numbers = self._cache.table.number(chunks)
            if self._cache.table.size > known:
                self._work_out(known, memory)
            self._writer.add(self._cache, numbers, segment_ends, followers[first : first + len(segment_ends)])
        spelled = np.isin(followers, self._tables.special_ids).sum() if segments.size > documents.size else 0
        return Encoded(*self._writer.finish(), int(spelled))

    def _work_out(self, first: int, memory: int) -> None:
        """The ids of the chunks that are new, from the number `first` on."""
        chunks = self._cache.table.chunks(first)
        left = np.arange(chunks.size) if self._tables.model is None else self._by_kernels(chunks, first, memory)
        for positions, texts in reference.groups(chunks, left, memory) if len(left) else ():
            self._cache.store(first + positions, *reference.encode(self._tables.chunk_tokenizer, texts))

    def _by_kernels(self, chunks: Strings, first: int, memory: int) -> np.ndarray:
        """Gives the positions of the chunks that they leave to `tokenizers`."""
        kernels = self._tables.kernels
        words, firsts, unscanned = scanners.scan(self._tables.scanner, chunks)
        scratch_size = kernels.SCRATCH_PER_BYTE * (words.longest + LEAST_SCRATCH)
        if (needed := 8 * scratch_size) > memory:
            raise reference.TooLong(needed)
        ids, lengths = np.empty(len(words.data), np.int32), np.empty(words.size, np.int32)
        kernels.encode_words(self._tables.model, words, ids, lengths, np.empty(scratch_size, np.int64))
        failed = np.flatnonzero(lengths == FAILED)
        lengths[failed] = 0
        unscanned[np.searchsorted(firsts, failed, "right") - 1] = True
        offsets = offsets_of_lengths(lengths)[firsts]
        self._cache.store(np.arange(first, first + chunks.size), ids[: offsets[-1]], offsets)
        return np.flatnonzero(unscanned)


# Safe cuts for BPE without a pre-tokenizer: between two characters that no merge joins.
# Each ASCII character has a class of its own. The others share theirs, which costs some cuts and makes none unsafe.

_UNKNOWN = 255  # the model drops such a character, or fuses it with its like, so its neighbours may meet
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def unjoined(model: TokenizerJson) -> Family | None:
    """None where the model's tokens are more than their characters."""
    if model["type"] != "BPE" or model["ignore_merges"] or not is_compilable(model):
        return None
    parts = {part for merge in model["merges"] for part in merge}
    if model["unk_token"] in parts or (model["byte_fallback"] and any(map(_BYTE_TOKEN.fullmatch, parts))):
        return None
    safe = np.ones((256, 256), np.uint8)
    safe[[EDGE, _UNKNOWN], :] = safe[:, [EDGE, _UNKNOWN]] = 0
    for left, right in {(left[-1], right[0]) for left, right in model["merges"]}:
        safe[_class_of(left), _class_of(right)] = 0
    known = None if byte_fallback_ids(model) else model["vocab"]
    spelling = {ord(" "): SPACE_MARK}
    return Family(
        "cuts that no merge crosses", partial(_classify, known), lambda: safe, scanners.WHOLE, spelling=spelling
    )


def _class_of(character: str) -> int:
    code = ord(character.replace(SPACE_MARK, " "))
    return 1 + code if code < 128 else 129 + code % 126


def _classify(known: dict[str, int] | None, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    classes = [_class_of(c) if known is None or c.replace(" ", SPACE_MARK) in known else _UNKNOWN for c in characters]
    return np.array(classes), np.ones(len(characters), np.bool_)
