"""A trie of byte strings.

Its edges are a hash map in one int64 array. A slot is a key plus one (zero: the slot is free) and a value.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import mix
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import Strings, signed, unsigned

ABSENT = -1
ROOT = 0


def _free_slots(most_keys: int) -> np.ndarray:
    return np.zeros(2 << (2 * most_keys + 1).bit_length(), np.int64)


@inlined
def _slot_of(slots: np.ndarray, key: int) -> int:
    mask = len(slots) - 2
    slot = mix(key, 0) & mask
    while slots[unsigned(slot)] != key + 1 and slots[unsigned(slot)] != 0:
        slot = (slot + 2) & mask
    return slot


class Trie(NamedTuple):
    edges: np.ndarray  # a map from node << 8 | byte to node
    values: np.ndarray  # for each node, the value of the string that ends there, or ABSENT


def make_trie(keys: Strings, values: np.ndarray) -> Trie:
    """Of equal keys, the last one counts."""
    # Keys share most of their bytes, so this is room enough for a map that is at most half full, nearly always.
    most_edges = int(keys.offsets[-1]) // 2 + 1
    while True:
        trie = Trie(_free_slots(most_edges), np.full(most_edges + 1, ABSENT, np.int32))
        if _insert(trie, keys, values.astype(np.int32)):
            return trie
        most_edges *= 2


@kernel
def _insert(trie: Trie, keys: Strings, values: np.ndarray) -> bool:
    nodes = 1
    for index in range(len(values)):
        node = ROOT
        for position in range(keys.offsets[index], keys.offsets[index + 1]):
            edge = node << 8 | signed(keys.data[position])
            slot = _slot_of(trie.edges, edge)
            if trie.edges[slot] == 0:
                if nodes == len(trie.values):
                    return False
                trie.edges[slot], trie.edges[slot + 1] = edge + 1, nodes
                nodes += 1
            node = trie.edges[slot + 1]
        trie.values[node] = values[index]
    return True


@inlined
def child(trie: Trie, node: int, byte: int) -> int:
    slot = _slot_of(trie.edges, node << 8 | signed(byte))
    return trie.edges[unsigned(slot + 1)] if trie.edges[unsigned(slot)] else ABSENT


@inlined
def longest_match(trie: Trie, data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """The value and the end of the longest key that `data[start:end]` begins with."""
    node, value, stop = ROOT, ABSENT, start
    for index in range(start, end):
        node = child(trie, node, data[unsigned(index)])
        if node == ABSENT:
            break
        if trie.values[unsigned(node)] != ABSENT:
            value, stop = trie.values[unsigned(node)], index + 1
    return value, stop
