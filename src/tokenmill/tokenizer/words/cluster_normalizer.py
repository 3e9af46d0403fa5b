"""Normalizing texts at the speed of a copy, for normalizers that look no further than one character and its marks.

Such a character with its marks is a cluster. Most are one character that stays as it is. `tokenizers` gets the
others, each distinct one once a batch.
"""

import numpy as np

from tokenmill.core.kernels.characters import EDGE, Characters, combining
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import (
    Strings,
    all_ascii,
    character_before,
    copy_bytes,
    decode,
    gather,
    signed,
    strings,
    strings_of_texts,
    texts_of,
    unsigned,
)
from tokenmill.tokenizer.base import TokenizerJson
from tokenmill.tokenizer.words.chunk_table import ChunkTable
from tokenmill.tokenizer.words.reference import normalizing_with

_STAYS, _CHANGES, _JOINS = 1, 2, 3  # the first two begin a cluster
_NEW_CHARACTER = -1
_SKIPPED = 32


class ClusterNormalizer:
    """Threads may use it at once."""

    def __init__(self, steps: list[TokenizerJson]) -> None:
        self._stages = [normalizing_with(steps[:count]) for count in range(1, len(steps) + 1)]
        self.normalize = self._stages[-1]
        self._characters = Characters(self._classify)
        self._ascii_stays = bool((self._characters.classes[:0x80] == _STAYS).all())

    def __call__(self, texts: Strings) -> Strings:
        starts, ends = np.empty((2, len(texts.data)), np.int32)
        while (count := _find(self._characters.classes, self._ascii_stays, texts, starts, ends)) == _NEW_CHARACTER:
            self._characters.learn_all_in(texts)
        if not count:
            return texts
        starts, ends, table = starts[:count], ends[:count], ChunkTable()
        numbers = table.number(gather(texts.data, starts, ends))
        old = texts_of(table.chunks(), np.arange(table.size))
        if (new := list(map(self.normalize, old))) == old:
            return texts
        clusters = strings_of_texts(new)
        growth = int(np.bincount(numbers) @ (clusters.lengths - table.chunks().lengths))
        data, offsets = np.empty(len(texts.data) + growth, np.uint8), np.zeros_like(texts.offsets)
        _replace(texts, starts, ends, numbers, clusters, data, offsets)
        return strings(data[: offsets[-1]], offsets)

    def _classify(self, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """A character joins the one before if any step may see a mark at its place, or nothing."""
        joins, forms = combining(characters), characters
        for normalize in self._stages:
            forms = list(map(normalize, characters))
            joins |= combining([form[:1] or "\u0301" for form in forms])
        stays = [form == character for form, character in zip(forms, characters, strict=True)]
        return np.select([joins, stays], [_JOINS, _STAYS], _CHANGES), np.ones(len(characters), np.bool_)


@kernel
def _find(classes: np.ndarray, ascii_stays: bool, texts: Strings, starts: np.ndarray, ends: np.ndarray) -> int:
    """The clusters that may change. Gives their count."""
    data, count = texts.data, 0
    for text in range(len(texts.offsets) - 1):
        first, end = signed(texts.offsets[text]), signed(texts.offsets[text + 1])
        index, last_end = first, -1
        while index < end:
            if ascii_stays and data[unsigned(index)] < 0x80:
                index = _skip_ascii(data, index, end)
                continue
            code, after = decode(data, index, end)
            kind = classes[unsigned(code)]
            if kind != _STAYS:
                if kind == EDGE:
                    return _NEW_CHARACTER
                if kind == _CHANGES or index != last_end:
                    has_base = kind == _JOINS and index > first
                    starts[count] = character_before(data, max(first, last_end), index) if has_base else index
                    count += 1
                ends[count - 1] = last_end = after
            index = after
    return count


@inlined
def _skip_ascii(data: np.ndarray, index: int, end: int) -> int:
    while index + _SKIPPED <= end and (
        all_ascii(data, index) & all_ascii(data, index + 8) & all_ascii(data, index + 16) & all_ascii(data, index + 24)
    ):
        index += _SKIPPED
    while index < end and data[unsigned(index)] < 0x80:
        index += 1
    return index


@kernel
def _replace(
    texts: Strings,
    starts: np.ndarray,
    ends: np.ndarray,
    numbers: np.ndarray,
    clusters: Strings,
    out: np.ndarray,
    offsets: np.ndarray,
) -> None:
    used = found = 0
    for text in range(len(offsets) - 1):
        index, end = signed(texts.offsets[text]), signed(texts.offsets[text + 1])
        while found < len(starts) and starts[found] < end:
            copy_bytes(texts.data, index, out, used, starts[found] - index)
            used += starts[found] - index
            start = signed(clusters.offsets[numbers[found]])
            length = clusters.offsets[numbers[found] + 1] - start
            copy_bytes(clusters.data, start, out, used, length)
            used, index, found = used + length, signed(ends[found]), found + 1
        copy_bytes(texts.data, index, out, used, end - index)
        used += end - index
        offsets[text + 1] = used
