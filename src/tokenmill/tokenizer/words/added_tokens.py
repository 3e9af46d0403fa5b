"""Taking the added tokens out of documents, as `tokenizers` does. The text between them makes the segments."""

from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, models

from tokenmill.core.kernels.characters import BLANK, LOWER, SYMBOL, Characters
from tokenmill.core.kernels.jit import borrowing, inlined
from tokenmill.core.kernels.strings import Strings, character_before, decode, strings_of_texts, unsigned
from tokenmill.core.kernels.trie import ABSENT, Trie, longest_match, make_trie
from tokenmill.tokenizer.base import TokenizerJson

DOCUMENT_END = -1
_SINGLE_WORD, _LSTRIP, _RSTRIP, _AS_TEXT = 1, 2, 4, 8
_FLAGS = {"single_word": _SINGLE_WORD, "lstrip": _LSTRIP, "rstrip": _RSTRIP}
_MOST_OPENINGS = 12  # with more, looking for each in turn costs more than the search that it spares


class _Finder(NamedTuple):
    trie: Trie  # its values index `ids` and `flags`
    ids: np.ndarray
    flags: np.ndarray
    first_bytes: np.ndarray  # by byte: whether a token begins with it
    openings: np.ndarray  # the tokens' first two bytes, if those are few


class AddedTokens:
    def __init__(self, tokens: list[TokenizerJson], special_as_text: bool = False) -> None:
        """Tokens that are matched after normalizing come second. That is right only where there is no normalizer."""
        tokens = [token for token in tokens if token["content"]]
        rounds = ([token for token in tokens if token["normalized"] == normalized] for normalized in (False, True))
        self._finders = [_make_finder(group, special_as_text) for group in rounds if group]
        has_flags = any(token[flag] for token in tokens for flag in _FLAGS)
        self._characters = Characters(_classify) if has_flags else None

    def spans(self, documents: Strings) -> np.ndarray:
        """A row for each segment: its start, its end, and what follows it: a token's id or DOCUMENT_END."""
        spans = np.full((documents.size, 3), DOCUMENT_END, np.int64)
        spans[:, 0], spans[:, 1] = documents.offsets[:-1], documents.offsets[1:]
        for finder in self._finders:
            suspects = np.empty(len(spans), np.bool_)
            if _mark_suspects(finder.openings, documents.data, spans, suspects):
                spans = self._split(finder, documents, spans, suspects)
        return spans

    def _split(self, finder: _Finder, documents: Strings, spans: np.ndarray, suspects: np.ndarray) -> np.ndarray:
        if self._characters:
            self._characters.learn_all_in(documents)
        classes = self._characters.classes if self._characters else np.zeros(0, np.uint8)
        room = 4 * len(spans)
        while True:
            found = np.empty((room, 3), np.int64)
            room = _split(finder, classes, documents.data, spans, suspects, found)
            if room <= len(found):
                return found[:room]


def _make_finder(tokens: list[TokenizerJson], special_as_text: bool) -> _Finder:
    contents = [token["content"] for token in tokens]
    flags = [
        sum(bit for flag, bit in _FLAGS.items() if token[flag]) | _AS_TEXT * (special_as_text and token["special"])
        for token in tokens
    ]
    openings = sorted({content.encode()[:2] for content in contents})
    first_bytes = np.zeros(256, np.bool_)
    first_bytes[[opening[0] for opening in openings]] = True
    few = len(openings) <= _MOST_OPENINGS and all(len(opening) == 2 for opening in openings)
    return _Finder(
        make_trie(strings_of_texts(contents), np.arange(len(tokens))),
        np.array([token["id"] for token in tokens], np.int64),
        np.array(flags, np.int64),
        first_bytes,
        np.frombuffer(bytearray(b"".join(openings) if few else b""), np.uint8).reshape(-1, 2),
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


@borrowing
def _mark_suspects(openings: np.ndarray, data: np.ndarray, spans: np.ndarray, suspects: np.ndarray) -> bool:
    """Rules out most spans at the speed of memory: the inner loop compiles to vector instructions."""
    any_suspect = False
    for span in range(len(spans)):
        found = len(openings) == 0
        for opening in range(len(openings)):
            first, second = openings[opening, 0], openings[opening, 1]
            for index in range(spans[span, 0], spans[span, 1] - 1):
                found |= (data[unsigned(index)] == first) & (data[unsigned(index + 1)] == second)
        suspects[span] = found
        any_suspect |= found
    return any_suspect


@borrowing
def _split(
    finder: _Finder, classes: np.ndarray, data: np.ndarray, spans: np.ndarray, suspects: np.ndarray, found: np.ndarray
) -> int:
    """Gives the number of rows that `found` needs, which may be more than it has."""
    count = 0
    for span in range(len(spans)):
        first, last = spans[span, 0], spans[span, 1]
        text_start, index = first, first if suspects[span] else last
        while index < last:
            if not finder.first_bytes[data[unsigned(index)]]:
                index += 1
                continue
            token, stop = longest_match(finder.trie, data, index, last)
            start, index = index, max(stop, index + 1)
            if token == ABSENT or finder.flags[token] & _AS_TEXT:
                continue
            flags = finder.flags[token]
            if flags & _SINGLE_WORD and _touches_word(classes, data, first, start, stop, last):
                continue
            if flags & _LSTRIP:
                while start > text_start and _class_before(classes, data, first, start) == BLANK:
                    start = character_before(data, first, start)
                start = max(start, text_start)
            while flags & _RSTRIP and stop < last and classes[decode(data, stop, last)[0]] == BLANK:
                stop = decode(data, stop, last)[1]
            if start < stop:
                count = _note(found, count, text_start, max(start, text_start), finder.ids[token])
            text_start = stop
        count = _note(found, count, text_start, last, spans[span, 2])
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
def _note(found: np.ndarray, count: int, start: int, end: int, follower: int) -> int:
    if count < len(found):
        found[count, 0], found[count, 1], found[count, 2] = start, end, follower
    return count + 1
