"""The words and ids that `tokenizers` itself gives: the slow road, which is always right."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from tokenmill.core.collector import no_collections
from tokenmill.core.kernels.strings import Strings, offsets_of_lengths, strings, texts_of
from tokenmill.tokenizer.base import Base, TokenizerJson, dump_spec, encoding_error, parse_backend
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.units import MB

SLOW_ROAD_FACTOR = 250  # the bytes of memory that `tokenizers` may take for each byte of text
_MOST_GROUP_BYTES = MB // 2
_TEXT_OVERHEAD = 8  # a text costs as much memory as this many more bytes would

# A model that only spells: each byte falls back to its own token, and so does the NUL that is put after each word.
# A NUL of the text itself has tokens of its own, and added tokens get the ids after those.
_WORD_END, _NUL, _LAST_NUL = 0, 256, 257
_SPELLING_MODEL = {
    "type": "BPE",
    "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)} | {"\0": _NUL, "\0\0": _LAST_NUL},
    "merges": [],
    "byte_fallback": True,
    "end_of_word_suffix": "\0",
}
_BYTE_OF_CHARACTER = np.zeros(0x800, np.uint8)
_BYTE_OF_CHARACTER[[ord(character) for character in BYTE_CHARACTERS]] = np.arange(256)


class TooLong(Exception):
    """A text, or a word of it, takes more memory than the worker has."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


def groups(source: Strings, chosen: np.ndarray, memory: int) -> Iterator[tuple[np.ndarray, list[str]]]:
    """The `chosen` strings and their positions, in groups that `tokenizers` can take within `memory`."""
    lengths = (source.offsets[chosen + 1] - source.offsets[chosen]).astype(np.int64)
    if (needed := int(lengths.max(initial=0)) * SLOW_ROAD_FACTOR) > memory:
        raise TooLong(needed)
    ends = offsets_of_lengths(lengths + _TEXT_OVERHEAD)
    most, start = min(_MOST_GROUP_BYTES, memory // SLOW_ROAD_FACTOR), 0
    while start < len(chosen):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + most, "right")) - 1)
        yield chosen[start:stop], texts_of(source, chosen[start:stop])
        start = stop


def encode(tokenizer: Tokenizer, texts: Sequence[str], markers: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """All the ids, and the offsets of each text's."""
    try:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=markers)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise encoding_error(error) from None
    with no_collections():
        rows = [encoding.ids for encoding in encodings]
    offsets = offsets_of_lengths(np.fromiter(map(len, rows), np.int64, len(rows)))
    return np.fromiter(chain.from_iterable(rows), np.int64, offsets[-1]), offsets


def build(pipeline: TokenizerJson, model: TokenizerJson) -> Tokenizer:
    """`pipeline` holds the keys of a tokenizer.json that come before the model."""
    return parse_backend(dump_spec({"version": "1.0", "added_tokens": [], **pipeline, "model": model}))


def normalizing_with(steps: list[TokenizerJson]) -> Callable[[str], str]:
    return build({"normalizer": {"type": "Sequence", "normalizers": steps}}, _SPELLING_MODEL).normalizer.normalize_str


def unspelled(words: Strings) -> Strings:
    """The bytes that a byte-level model's characters stand for."""
    data = words.data.astype(np.int32)
    is_last = data < 0xC0  # a character of two bytes is kept at its second
    codes = np.where(data < 0x80, data, (np.roll(data, 1) & 0x1F) << 6 | data & 0x3F)
    return strings(_BYTE_OF_CHARACTER[codes[is_last]], offsets_of_lengths(is_last)[words.offsets])


class WordFinder:
    """Has `tokenizers` split texts into words, in batches, and with every rule of its whole pipeline."""

    def __init__(self, pipeline: TokenizerJson) -> None:
        added = [token | {"id": _LAST_NUL + 1 + n} for n, token in enumerate(pipeline.get("added_tokens", []))]
        self._tokenizer = build(pipeline | {"added_tokens": added}, _SPELLING_MODEL)
        self._byte_level = Base("", dump_spec(pipeline)).byte_level

    def __call__(self, texts: Sequence[str]) -> tuple[Strings, np.ndarray]:
        """The words, as the word table spells them, and the position of the text that each is from."""
        ids, offsets = encode(self._tokenizer, texts)
        is_end = (ids == _WORD_END) | (ids == _LAST_NUL)
        is_byte = (ids != _WORD_END) & (ids <= _LAST_NUL)
        values = np.where(ids < _NUL, ids, 0)[is_byte].astype(np.uint8)
        words = strings(values, np.concatenate(([0], np.cumsum(is_byte)[is_end])))
        owners = np.searchsorted(offsets, np.flatnonzero(is_end), "right") - 1
        return unspelled(words) if self._byte_level else words, owners

    def lists(self, texts: Sequence[str]) -> list[list[bytes]]:
        words, owners = self(texts)
        found: list[list[bytes]] = [[] for _ in texts]
        for word, owner in zip(words.to_arrow().to_pylist(), owners.tolist(), strict=True):
            found[owner].append(word)
        return found
