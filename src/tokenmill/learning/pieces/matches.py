"""Where the pieces occur in the words.

The pieces that begin at one character are all prefixes of the longest. So each character stores only that one, and
each piece its longest proper prefix. The words are searched once, however often the pieces are pruned.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import kernel
from tokenmill.learning.alphabet import read_character, table_length
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.slots import EMPTY, find_slot, new_slots, pair_key

UNKNOWN = 0  # stands for any character outside the alphabet, and ends a chain of prefixes; real pieces count from 1
STRETCH = 1024  # a longer word is cut after every so many characters
TRIE_EDGE = np.dtype([("key", np.int64), ("piece", np.int64)])
_ROOT = np.int64(1)


class Matches(NamedTuple):
    longest: np.ndarray  # int32: a piece for each character of each word
    lengths: np.ndarray  # int32: of each word, in characters
    counts: np.ndarray  # int64: of each word


def build_trie(spellings: WordTable, byte_level: bool, most_nodes: int) -> np.ndarray:
    """A hash table from (node, character) to a piece. The node that an edge leads to is named after its slot."""
    trie = new_slots(most_nodes, TRIE_EDGE)
    _build_trie(spellings, byte_level, trie)
    return trie


def find_matches(words: WordTable, byte_level: bool, trie: np.ndarray) -> Matches:
    longest = np.empty(table_length(words, byte_level), np.int32)
    matches = Matches(longest, np.empty(len(words.counts), np.int32), words.counts)
    _find_matches(words, byte_level, trie, matches)
    return matches


def find_prefixes(spellings: WordTable, byte_level: bool, trie: np.ndarray) -> np.ndarray:
    """Each piece's longest proper prefix among the pieces."""
    prefixes = np.full(len(spellings.counts), UNKNOWN, np.int32)
    _find_prefixes(spellings, byte_level, trie, prefixes)
    return prefixes


@kernel
def renumber(pieces: np.ndarray, new_numbers: np.ndarray) -> None:
    for index in range(len(pieces)):
        pieces[index] = new_numbers[np.uint32(pieces[index])]


@kernel
def _build_trie(spellings: WordTable, byte_level: bool, trie: np.ndarray) -> None:
    for piece in range(len(spellings.counts)):
        at, end, node = spellings.offsets[piece], spellings.offsets[piece + 1], _ROOT
        while at < end:
            code, at = read_character(spellings.data, at, end, byte_level)
            slot = find_slot(trie, pair_key(node, code))
            trie[slot].key = pair_key(node, code)
            if at == end:
                trie[slot].piece = piece
            node = _ROOT + 1 + np.int64(slot)


@kernel
def _longest_piece(trie: np.ndarray, codes: np.ndarray, start: int, stop: int) -> int:
    node, piece = _ROOT, UNKNOWN
    for at in range(start, stop):
        slot = find_slot(trie, pair_key(node, codes[np.uint64(at)]))
        if trie[slot].key == EMPTY:
            break
        piece = trie[slot].piece if trie[slot].piece != UNKNOWN else piece
        node = _ROOT + 1 + np.int64(slot)
    return piece


@kernel
def _find_matches(words: WordTable, byte_level: bool, trie: np.ndarray, matches: Matches) -> None:
    cells, size = matches.longest, 0
    for word in range(len(words.counts)):
        at, end, start = words.offsets[word], words.offsets[word + 1], size
        while at < end:
            cells[size], at = read_character(words.data, at, end, byte_level)
            size += 1
        matches.lengths[word] = size - start
        for stretch in range(start, size, STRETCH):
            stop = min(stretch + STRETCH, size)
            for position in range(stretch, stop):
                cells[position] = _longest_piece(trie, cells, position, stop)


@kernel
def _find_prefixes(spellings: WordTable, byte_level: bool, trie: np.ndarray, prefixes: np.ndarray) -> None:
    for piece in range(len(spellings.counts)):
        at, end, node = spellings.offsets[piece], spellings.offsets[piece + 1], _ROOT
        while at < end:
            code, at = read_character(spellings.data, at, end, byte_level)
            slot = find_slot(trie, pair_key(node, code))
            if at < end and trie[slot].piece != UNKNOWN:
                prefixes[piece] = trie[slot].piece
            node = _ROOT + 1 + np.int64(slot)
