"""Taking the added tokens out of documents, as `tokenizers` does. The text between them makes the segments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, models

from tokenmill.core.kernels.characters import BLANK, LOWER, SYMBOL, Characters
from tokenmill.core.kernels.intrinsics import load_eight, lowest_bit, prefetch, store_eight
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import (
    Strings,
    character_before,
    copy_bytes,
    decode,
    signed,
    strings,
    strings_of_texts,
    unsigned,
)
from tokenmill.core.kernels.trie import ABSENT, Trie, longest_match, make_trie
from tokenmill.core.kernels.vectors import LANES, TABLE_SIZE, match_pairs
from tokenmill.tokenizer.base import TokenizerJson
from tokenmill.tokenizer.words.cluster_normalizer import ClusterNormalizer

DOCUMENT_END = -1
_AHEAD = 4096  # bytes: the search is as fast as they come from memory
_SINGLE_WORD, _LSTRIP, _RSTRIP, _AS_TEXT = 1, 2, 4, 8
_FLAGS = {"single_word": _SINGLE_WORD, "lstrip": _LSTRIP, "rstrip": _RSTRIP}
_SHORT = 64  # a segment of up to so many bytes is copied as that many, which takes no branch


class Segments(NamedTuple):
    texts: Strings
    followers: np.ndarray  # for each segment: the id of the added token after it, or DOCUMENT_END


class _Finder(NamedTuple):
    trie: Trie  # its values index `ids` and `flags`
    ids: np.ndarray
    flags: np.ndarray
    openings: np.ndarray  # for `match_pairs`: where a token may begin


class _Found(NamedTuple):
    """Segments, while they are written."""

    data: np.ndarray
    offsets: np.ndarray
    followers: np.ndarray


class AddedTokens:
    def __init__(
        self, tokens: list[TokenizerJson], special_as_text: bool = False, normalizer: ClusterNormalizer | None = None
    ) -> None:
        """Tokens that are matched after normalizing come second. The segments come out normalized."""
        self._normalizer = normalizer
        early, late = ([t for t in tokens if t["content"] and t["normalized"] == kind] for kind in (False, True))
        self._early = _make_finder(early, special_as_text, str)
        self._late = _make_finder(late, special_as_text, normalizer.normalize if normalizer else str)
        has_flags = any(token[flag] for token in tokens for flag in _FLAGS)
        self._characters = Characters(_classify) if has_flags else None

    def __call__(self, documents: Strings) -> Segments:
        segments = self._split(self._early, Segments(documents, np.full(documents.size, DOCUMENT_END, np.int64)))
        if self._normalizer:
            segments = segments._replace(texts=self._normalizer(segments.texts))
        return self._split(self._late, segments)

    def _split(self, finder: _Finder | None, segments: Segments) -> Segments:
        texts = segments.texts
        if not finder or not _has_token(finder, texts):
            return segments
        if self._characters:
            self._characters.learn_all_in(texts)
        classes = self._characters.classes if self._characters else np.zeros(0, np.uint8)
        room = texts.size + len(texts.data) // 8
        while True:
            data = np.empty(len(texts.data) + _SHORT, np.uint8)
            found = _Found(data, np.empty(room + 1, np.int32), np.empty(room, np.int64))
            room = _split(finder, classes, segments, found)
            if room <= len(found.followers):
                return Segments(strings(data[: found.offsets[room]], found.offsets[: room + 1]), found.followers[:room])


def _make_finder(tokens: list[TokenizerJson], special_as_text: bool, normalize: Callable[[str], str]) -> _Finder | None:
    if not tokens:
        return None
    contents = [normalize(token["content"]) for token in tokens]
    flags = [
        sum(bit for flag, bit in _FLAGS.items() if token[flag]) | _AS_TEXT * (special_as_text and token["special"])
        for token in tokens
    ]
    # Each opening has one of eight bits. With more, those that are alike share one, which lets few others through.
    openings, tables = sorted({content.encode()[:2] for content in contents}), np.zeros((4, TABLE_SIZE), np.uint8)
    for number, opening in enumerate(openings):
        bit = 1 << 8 * number // len(openings)
        for table, half in zip(tables, (half for byte in opening for half in (byte & 15, byte >> 4)), strict=False):
            table[half] |= bit
        tables[2 * len(opening) :] |= bit
    return _Finder(
        make_trie(strings_of_texts(contents), np.arange(len(tokens))),
        np.array([token["id"] for token in tokens], np.int64),
        np.array(flags, np.int64),
        tables.ravel(),
    )


def _classify(characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """BLANK is what `rstrip` takes, and LOWER what `single_word` counts as part of a word."""
    stripping, single = "strip", "single"
    probe = Tokenizer(models.WordLevel({"?": 0, stripping: 1, single: 2}, "?"))
    probe.add_tokens([AddedToken(stripping, rstrip=True), AddedToken(single, single_word=True)])
    classes = [
        BLANK if probe.encode(stripping + c).ids == [1] else LOWER if probe.encode(single + c).ids == [0] else SYMBOL
        for c in characters
    ]
    return np.array(classes), np.ones(len(characters), np.bool_)


@inlined
def _next_token(finder: _Finder, data: np.ndarray, index: int, last: int) -> tuple[int, int, int]:
    """The first token from `index` on, with its start and its end; or ABSENT."""
    while index < last:
        if index + LANES < len(data):
            prefetch(data, index + _AHEAD)
            candidates = match_pairs(finder.openings, data, index)
            if not candidates:
                index += LANES
                continue
            index += lowest_bit(candidates)
        token, stop = longest_match(finder.trie, data, index, last)
        if token != ABSENT:
            return signed(token), index, stop
        index += 1
    return ABSENT, last, last


@kernel
def _has_token(finder: _Finder, texts: Strings) -> bool:
    """Or may have: it also finds one that lies across two texts."""
    return _next_token(finder, texts.data, signed(texts.offsets[0]), signed(texts.offsets[-1]))[0] != ABSENT


@kernel
def _split(finder: _Finder, classes: np.ndarray, segments: Segments, found: _Found) -> int:
    """Gives the number of segments, which may be more than `found` has room for."""
    data, offsets, count = segments.texts.data, segments.texts.offsets, 0
    found.offsets[0] = 0
    for text in range(len(offsets) - 1):
        first, last = signed(offsets[text]), signed(offsets[text + 1])
        text_start = index = first
        while True:
            token, start, stop = _next_token(finder, data, index, last)
            if token == ABSENT:
                break
            index, flags = stop, finder.flags[unsigned(token)]
            if flags & _AS_TEXT or (flags & _SINGLE_WORD and _touches_word(classes, data, first, start, stop, last)):
                continue
            if flags & _LSTRIP:
                while start > text_start and _class_before(classes, data, first, start) == BLANK:
                    start = character_before(data, first, start)
                start = max(start, text_start)
            if flags & _RSTRIP:
                stop = max(stop, text_start)  # or tokens in one long run of whitespace would each read to its end
            while flags & _RSTRIP and stop < last and classes[decode(data, stop, last)[0]] == BLANK:
                stop = decode(data, stop, last)[1]
            if start < stop:
                count = _note(found, count, data, text_start, max(start, text_start), finder.ids[unsigned(token)])
            text_start = stop
        count = _note(found, count, data, text_start, last, segments.followers[text])
    return count


@inlined
def _touches_word(classes: np.ndarray, data: np.ndarray, first: int, start: int, stop: int, last: int) -> bool:
    if start > first and _class_before(classes, data, first, start) == LOWER:
        return True
    return stop < last and classes[decode(data, stop, last)[0]] == LOWER


@inlined
def _class_before(classes: np.ndarray, data: np.ndarray, first: int, index: int) -> int:
    return classes[decode(data, character_before(data, first, index), index)[0]]


@inlined
def _note(found: _Found, count: int, data: np.ndarray, start: int, end: int, follower: int) -> int:
    if count < len(found.followers):
        used = signed(found.offsets[unsigned(count)])
        if end - start <= _SHORT <= len(data) - start:
            for step in range(0, _SHORT, 8):
                store_eight(found.data, used + step, load_eight(data, start + step))
        else:
            copy_bytes(data, start, found.data, used, end - start)
        found.offsets[unsigned(count + 1)], found.followers[unsigned(count)] = used + end - start, follower
    return count + 1
