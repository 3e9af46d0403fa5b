"""What the merge loop knows of how tokens are spelled: their lengths, and hashes that add up.

The loop cannot tell that a spelling is taken or forbidden, only that it may be. Python then compares the strings.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.learning.slots import EMPTY, find_slot, new_slots

_BASE = 0x2545F4914F6CDD1D
# `tail` is the hash without the prefix, and `scale` shifts a hash by the tail's characters.
_TOKEN = np.dtype([("whole", np.int64), ("tail", np.int64), ("scale", np.int64), ("length", np.int64)])
_KEY = np.dtype([("key", np.int64)])


class Spellings(NamedTuple):
    tokens: np.ndarray  # _TOKEN, by id
    known: np.ndarray  # _KEY: a hash table of the spellings that are taken or forbidden
    longest: int


def index_spellings(
    tokens: list[str], forbidden: Collection[str], size: int, prefix: str, suffix: str, longest: int
) -> Spellings:
    """With room for `size` tokens."""
    known = new_slots(size + len(forbidden), _KEY)
    spellings = Spellings(np.zeros(size + 2, _TOKEN), known, longest)
    describe(spellings.tokens[1:], known, tokens, prefix, suffix)
    describe(np.empty(len(forbidden), _TOKEN), known, list(forbidden), "", "")
    return spellings


def describe(rows: np.ndarray, known: np.ndarray, tokens: Sequence[str], prefix: str, suffix: str) -> None:
    codes = np.frombuffer("".join(tokens).encode("utf-32-le", "surrogatepass"), np.int32)
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    skipped = len(prefix) * np.fromiter((token.startswith(prefix) for token in tokens), bool, len(tokens))
    bare = (len(token.removeprefix(prefix).removesuffix(suffix) or token) for token in tokens)
    rows["length"][: len(tokens)] = np.fromiter(bare, np.int64, len(tokens))
    _hash_tokens(rows, known, codes, lengths, skipped)


@inlined
def is_too_long(spellings: Spellings, left: int, right: int) -> bool:
    return spellings.tokens[left].length + spellings.tokens[right].length > spellings.longest


@inlined
def spell(spellings: Spellings, left: int, right: int, merged: int) -> bool:
    """Describe the new token `merged`. Returns whether its spelling is certain to be free."""
    first, second, token = spellings.tokens[left], spellings.tokens[right], spellings.tokens[merged]
    token.whole = first.whole * second.scale + second.tail
    token.tail = first.tail * second.scale + second.tail
    token.scale = first.scale * second.scale
    token.length = first.length + second.length
    return _remember(spellings.known, token.whole)


@inlined
def _remember(known: np.ndarray, whole: int) -> bool:
    key = whole * _BASE | 1
    entry = known[find_slot(known, key)]
    is_new = entry.key == EMPTY
    entry.key = key
    return is_new


@kernel
def _hash_tokens(
    rows: np.ndarray, known: np.ndarray, codes: np.ndarray, lengths: np.ndarray, skipped: np.ndarray
) -> None:
    start = 0
    for index in range(len(lengths)):
        token = rows[index]
        token.whole, token.tail, token.scale = 0, 0, 1
        for offset in range(lengths[index]):
            code = codes[start + offset] + 1
            token.whole = token.whole * _BASE + code
            if offset >= skipped[index]:
                token.tail = token.tail * _BASE + code
                token.scale *= _BASE
        _remember(known, token.whole)
        start += lengths[index]
