"""Clusters of near copies, from the stored signatures.

In each band, a document is paired with the first one that has the same values there. A pair whose whole signatures
agree well enough joins one cluster. So a cluster of any size costs one pair a document, and the result depends on the
order of the documents alone. An example has two signatures, and a pair of examples must be near in each.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import load_eight, mix, prefetch
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import signed, unsigned
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.cleaning.matching import HASHES, SIGNATURES_NAME, SIGNED_NAME, Bands
from tokenmill.corpus.splits.hashes import stays

_KEYS_AT_ONCE = 1 << 16
_WINDOW_DOCUMENTS = 1 << 17  # whose signatures are mapped into memory at once
_SLOT_BYTES = 16
_SLOTS_PER_KEY = 1.6
_AHEAD = 16  # how many keys earlier a slot is fetched
_NO_KEY = 0


class _Window(NamedTuple):
    folder: Path
    skipped: int  # of the shard's documents
    start: int  # in the corpus
    size: int
    parts: int  # the signatures that a document has

    def signatures(self) -> np.ndarray:
        shape = (self.size, HASHES, self.parts)
        return np.memmap(self.folder / SIGNATURES_NAME, np.uint16, "r", self.skipped * 2 * HASHES * self.parts, shape)


class Signatures:
    """Those of a whole corpus. Each shard is given as the folder of its own and the numbers of its documents."""

    def __init__(self, shards: Sequence[tuple[Path, slice]], parts: int) -> None:
        self.windows = [
            _Window(folder, start - span.start, start, min(_WINDOW_DOCUMENTS, span.stop - start), parts)
            for folder, span in shards
            for start in range(span.start, span.stop, _WINDOW_DOCUMENTS)
        ]
        self._starts, self._parts = np.array([window.start for window in self.windows]), parts

    def are_near(self, pairs: np.ndarray, bands: Bands) -> np.ndarray:
        agrees = self._gather(pairs[:, 0]) == self._gather(pairs[:, 1])
        is_near = np.count_nonzero(agrees, axis=1) >= bands.least_agreement
        if self._parts > 1:  # the band that paired them had only half its values from each part
            in_bands = agrees[:, : bands.number * bands.width].reshape(len(pairs), *bands, self._parts)
            is_near &= in_bands.all(axis=2).any(axis=1)
        return np.asarray(is_near.all(axis=1))

    def similarities(self, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The estimated Jaccard similarity of each pair, in the part where it is least."""
        agreements = np.empty(len(ones))
        for start in range(0, len(ones), _KEYS_AT_ONCE):
            some = slice(start, start + _KEYS_AT_ONCE)
            agreements[some] = np.count_nonzero(self._gather(ones[some]) == self._gather(others[some]), axis=1).min(1)
        return np.round(agreements / HASHES, 2)

    def _gather(self, documents: np.ndarray) -> np.ndarray:
        signatures = np.empty((len(documents), HASHES, self._parts), np.uint16)
        order = np.argsort(documents)
        numbers, bounds = np.unique(self._starts.searchsorted(documents[order], "right") - 1, return_index=True)
        for number, places in zip(numbers, np.split(order, bounds[1:]), strict=True):
            signatures[places] = self.windows[number].signatures()[documents[places] - self._starts[number]]
        return signatures


def link_near_copies(
    signatures: Signatures, bands: Bands, verdicts: np.ndarray, firsts: np.ndarray, memory: int, context: StepContext
) -> None:
    """Point each document that still stays, in `firsts`, to the first one of its cluster."""
    with ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile(dir=context.folder)) for _ in range(bands.number)]
        for window in signatures.windows:
            context.advance()
            for file, keys in zip(files, _band_keys(window, bands, verdicts), strict=True):
                file.write(keys.data)
        slots = int(len(verdicts) * _SLOTS_PER_KEY)
        passes = slots * _SLOT_BYTES // memory + 1
        table = np.empty((slots // passes + 1024, 2), np.int64)
        for file in files:
            for part in range(passes):
                for pairs in _pairs(file, part, passes, table, firsts, context):
                    _join(pairs[signatures.are_near(pairs, bands)], firsts)
    _flatten(firsts)


def _band_keys(window: _Window, bands: Bands, verdicts: np.ndarray) -> np.ndarray:
    is_signed = np.fromfile(window.folder / SIGNED_NAME, np.bool_, window.size, offset=window.skipped)
    takes_part = is_signed & stays(verdicts[window.start : window.start + window.size])
    keys = np.empty((bands.number, window.size), np.int64)
    _hash_bands(np.asarray(window.signatures()).ravel().view(np.uint8), takes_part, bands.width, keys)
    return keys


@kernel
def _hash_bands(signatures: np.ndarray, takes_part: np.ndarray, width: int, keys: np.ndarray) -> None:
    size, stride = 2 * width, len(signatures) // len(takes_part)
    for document in range(len(takes_part)):
        for band in range(len(keys)):
            start, key = document * stride + band * size, 0
            for index in range(start, start + size - 8, 8):
                key = mix(key, load_eight(signatures, index))
            last = load_eight(signatures, start + size - 8) if size >= 8 else load_eight(signatures, start) << 16
            keys[band, document] = mix(key, last) | 1 if takes_part[document] else _NO_KEY


def _pairs(
    file: IO[bytes], part: int, parts: int, table: np.ndarray, firsts: np.ndarray, context: StepContext
) -> Iterator[np.ndarray]:
    """Documents that share a key of this part of a band, and are not yet in one cluster."""
    table.fill(_NO_KEY)
    file.seek(0)
    keys, pairs, count = np.empty(_KEYS_AT_ONCE, np.int64), np.empty((2 * _KEYS_AT_ONCE, 2), np.int64), 0
    for start in range(0, len(firsts), _KEYS_AT_ONCE):
        context.advance()
        size = file.readinto(keys.data) // keys.itemsize  # type: ignore[attr-defined]
        count += _find_pairs(keys[:size], start, part, parts, table, firsts, pairs[count:])
        if count >= _KEYS_AT_ONCE or (count and start + size == len(firsts)):
            yield pairs[:count]
            count = 0


@inlined
def _home(key: int, slots: int) -> int:
    return (key >> 32 & 0x7FFFFFFF) * slots >> 31


@kernel
def _find_pairs(
    keys: np.ndarray, start: int, part: int, parts: int, table: np.ndarray, firsts: np.ndarray, pairs: np.ndarray
) -> int:
    chosen = count = 0
    for place in range(len(keys)):
        key = keys[unsigned(place)]
        keys[unsigned(chosen)], pairs[unsigned(chosen), 1] = key, start + place
        chosen += (key != _NO_KEY) & ((key & 0xFFFFFFFF) * parts >> 32 == part)
    for place in range(chosen):
        prefetch(table, 2 * _home(keys[unsigned(min(place + _AHEAD, chosen - 1))], len(table)))
        key, document = keys[unsigned(place)], pairs[unsigned(place), 1]
        slot = _home(key, len(table))
        while table[unsigned(slot), 0] != key and table[unsigned(slot), 0] != _NO_KEY:
            slot = slot + 1 if slot + 1 < len(table) else 0
        if table[unsigned(slot), 0] == _NO_KEY:
            table[unsigned(slot), 0], table[unsigned(slot), 1] = key, document
        elif _root(firsts, table[unsigned(slot), 1]) != _root(firsts, document):
            pairs[count, 0], pairs[count, 1], count = table[unsigned(slot), 1], document, count + 1
    return count


@inlined
def _root(firsts: np.ndarray, document: int) -> int:
    """Each document points to an earlier one of its cluster, or to itself. Looking halves the way for the next time."""
    while firsts[unsigned(document)] != document:
        firsts[unsigned(document)] = firsts[unsigned(firsts[unsigned(document)])]
        document = signed(firsts[unsigned(document)])
    return document


@kernel
def _join(pairs: np.ndarray, firsts: np.ndarray) -> None:
    for pair in range(len(pairs)):
        one, other = _root(firsts, pairs[pair, 0]), _root(firsts, pairs[pair, 1])
        firsts[max(one, other)] = min(one, other)


@kernel
def _flatten(firsts: np.ndarray) -> None:
    for document in range(len(firsts)):
        firsts[document] = firsts[firsts[document]]
