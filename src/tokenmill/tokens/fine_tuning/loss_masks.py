"""From spans of a text to its tokens: a token is learned if any of its characters lies in a span.

The compiled encoder gives no offsets. So a kernel lays each token's spelling against the text, from left to right.
If they agree to the end, that proves where each token lies. If not, as when a normalizer has changed the text,
`tokenizers` is asked for the offsets of that text.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import Strings, offsets_of_lengths, strings
from tokenmill.tokenizer.base import Base, dump_spec, parse_backend
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.words import reference
from tokenmill.tokenizer.words.pipelines import SPACE_MARK
from tokenmill.tokens.fine_tuning.ragged import Ragged

Spans = Sequence[tuple[int, int]]  # in characters, in order

_TAKES_SPACE_BEFORE, _TAKES_SPACE_AFTER = 1, 2  # an added token with `lstrip`, and with `rstrip`
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SPACE = 32


class TokenMasks:
    def __init__(self, base: Base, special_as_text: bool) -> None:
        self._base, self._special_as_text = base, special_as_text
        ids = base.token_ids()
        self._strips = np.zeros(max(ids.values()) + 1, np.uint8)
        for token in base.spec["added_tokens"]:
            self._strips[token["id"]] = _TAKES_SPACE_BEFORE * token["lstrip"] + _TAKES_SPACE_AFTER * token["rstrip"]
        # The other models drop or rewrite white space, so that their spellings do not show where they lie.
        self._spellings = _spellings(base, ids) if base.spec["model"]["type"] == "BPE" else None

    def __call__(self, texts: Strings, spans: Sequence[Spans], ids: Ragged, memory: int) -> np.ndarray:
        """For each of the texts' ids, whether it is learned."""
        learned, unproved = np.zeros(len(ids.values), np.bool_), np.ones(texts.size, np.bool_)
        offsets = ids.offsets
        if self._spellings:
            edges = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64)
            firsts = offsets_of_lengths(np.fromiter(map(len, spans), np.int64, len(spans)) * 2)
            values = ids.values.astype(np.int64)
            _lay_out(texts, edges, firsts, values, offsets, self._spellings, self._strips, learned, unproved)
        for rows, group in reference.groups(texts, np.flatnonzero(unproved), memory):
            for row, mask in zip(rows, self.by_offsets(group, [spans[row] for row in rows]), strict=True):
                learned[offsets[row] : offsets[row + 1]] = mask
        return learned

    def by_offsets(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[np.ndarray]:
        """The reference."""
        masks = []
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        for text, own_spans, encoding in zip(texts, spans, encodings, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            for token in np.flatnonzero(self._strips[encoding.ids]):  # the white space that it swallows does not count
                if (taken := text[starts[token] : ends[token]]).strip():
                    starts[token] += len(taken) - len(taken.lstrip())
                    ends[token] -= len(taken) - len(taken.rstrip())
            edges = np.array([*(span for span in own_spans if span[0] < span[1]), (len(text) + 2,) * 2])
            masks.append(edges[edges[:, 1].searchsorted(starts, "right"), 0] < np.maximum(ends, starts + 1))
        return masks

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """Without its post-processor, which may trim the offsets."""
        tokenizer = parse_backend(dump_spec(self._base.spec | {"post_processor": None}))
        tokenizer.encode_special_tokens = self._special_as_text
        return tokenizer


def _spellings(base: Base, ids: dict[str, int]) -> Strings:
    """For each id, the bytes of text that it stands for."""
    added = set(base.added_tokens)
    byte_level, byte_fallback = base.byte_level, base.spec["model"].get("byte_fallback")
    as_bytes = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}
    spellings = [b"\xff"] * (max(ids.values()) + 1)  # no text has this byte
    for token, number in ids.items():
        if token in added:
            spellings[number] = token.encode()
        elif byte_level:
            spellings[number] = token.translate(as_bytes).encode("latin-1", "replace")
        elif byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            spellings[number] = bytes.fromhex(byte[1])
        else:
            spellings[number] = token.replace(SPACE_MARK, " ").encode()
    lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))
    return strings(np.frombuffer(b"".join(spellings), np.uint8), offsets_of_lengths(lengths))


@kernel
def _lay_out(
    texts: Strings,
    edges: np.ndarray,
    firsts: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    spellings: Strings,
    strips: np.ndarray,
    learned: np.ndarray,
    unproved: np.ndarray,
) -> None:
    """`edges[firsts[row]:firsts[row + 1]]` are the starts and ends of a row's spans. They are turned into bytes."""
    data, spelled, starts = texts.data, spellings.data, spellings.offsets
    for row in range(len(firsts) - 1):
        at, end = np.int64(texts.offsets[row]), np.int64(texts.offsets[row + 1])
        edge, last_edge = firsts[row], firsts[row + 1]
        _to_bytes(data, at, end, edges, edge, last_edge)
        agrees = True
        for token in range(offsets[row], offsets[row + 1]):
            number = ids[token]
            first, stop = np.int64(starts[number]), np.int64(starts[number + 1])
            if strips[number] & _TAKES_SPACE_BEFORE:
                at = _past_white_space(data, at, end)
            # This loop is written out, since handing arrays to a function costs more than most tokens take to compare.
            same = 0
            while same < stop - first and at + same < end and data[at + same] == spelled[first + same]:
                same += 1
            if same < stop - first:
                # SentencePiece puts a space of its own before a text.
                agrees = spelled[first] == _SPACE and _stands_at(data, at, end, spelled, first + 1, stop)
                first += 1
                if not agrees:
                    break
            while edge < last_edge and (edges[edge + 1] <= at or edges[edge + 1] == edges[edge]):
                edge += 2
            learned[token] = edge < last_edge and at + np.maximum(stop - first, 1) > edges[edge]
            at += stop - first
            if strips[number] & _TAKES_SPACE_AFTER:
                at = _past_white_space(data, at, end)
        unproved[row] = not agrees or at != end


@inlined
def _to_bytes(data: np.ndarray, at: int, end: int, edges: np.ndarray, first: int, stop: int) -> None:
    characters = 0
    for edge in range(first, stop):
        while at < end and characters < edges[edge]:
            at += 1
            while at < end and data[at] & 0xC0 == 0x80:
                at += 1
            characters += 1
        edges[edge] = at


@inlined
def _stands_at(data: np.ndarray, at: int, end: int, spelled: np.ndarray, first: int, stop: int) -> bool:
    if at + stop - first > end:
        return False
    while first < stop and data[at] == spelled[first]:
        at += 1
        first += 1
    return first == stop


@inlined
def _past_white_space(data: np.ndarray, at: int, end: int) -> int:
    while at < end and (data[at] == _SPACE or 9 <= data[at] <= 13):
        at += 1
    return at
