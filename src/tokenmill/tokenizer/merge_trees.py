"""How a BPE model builds each of its tokens.

A list of merges may hold several ways to make a token, and tokens that no text ever becomes. But where a token is made
inside a longer word, no merge has crossed its edges, so it was made just as it is made when it stands alone. Encoding
each token's own spelling therefore finds the one merge that ever makes it, or shows that none does.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

_NO_MERGE = 1 << 62


class Build(NamedTuple):
    """With a `rank`, the merge of that rank makes the token of its two `parts`.

    Without one, `parts` is what the token's spelling stays as: the token itself, if it is one character.
    """

    parts: tuple[str, ...]
    rank: int | None
    length: int  # in characters


def find_builds(model: Mapping[str, Any]) -> dict[str, Build]:
    """For each token in the `model` section of a tokenizer.json."""
    prefix, suffix = model["continuing_subword_prefix"] or "", model["end_of_word_suffix"] or ""
    ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    builds = {}
    for token in model["vocab"]:
        for symbols in _spellings(token, prefix, suffix):
            builds[token] = build = _merge(symbols, ranks, prefix)
            if build.rank is not None or build.length == 1:
                break
    return builds


def _spellings(token: str, prefix: str, suffix: str) -> Iterator[list[str]]:
    """The symbols that the model starts from. A token that seems to have a prefix or a suffix may just spell one."""
    for start in dict.fromkeys([prefix if token.startswith(prefix) else "", ""]):
        for end in dict.fromkeys([suffix if token.endswith(suffix) else "", ""]):
            if text := token[len(start) : len(token) - len(end)]:
                symbols = [start + text[0], *(prefix + character for character in text[1:])]
                symbols[-1] += end
                yield symbols
    if not token:
        yield []


def _merge(symbols: list[str], ranks: Mapping[tuple[str, str], int], prefix: str) -> Build:
    length = len(symbols)
    pending = [ranks.get(pair, _NO_MERGE) for pair in pairwise(symbols)]
    while pending and (rank := min(pending)) != _NO_MERGE:
        if len(symbols) == 2:
            return Build(tuple(symbols), rank, length)
        at = pending.index(rank)
        symbols[at] += symbols.pop(at + 1)[len(prefix) :]
        del pending[at]
        for place in range(max(at - 1, 0), min(at + 1, len(pending))):
            pending[place] = ranks.get((symbols[place], symbols[place + 1]), _NO_MERGE)
    return Build(tuple(symbols), None, length)
