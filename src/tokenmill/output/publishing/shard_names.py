"""Names for the shards at an address, where a new name would mean a new upload.

Readers that go by a glob take the shards in the order of their names. So a shard that is there already keeps its
name, and a new one gets a name that sorts into its place:

    0-0_50000    before 00000
    00003
    00003_50000  between 00003 and 00004
    00004
"""

import json
import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import pairwise

from tokenmill.core.places.manifests import Claim, content_hash
from tokenmill.core.places.replacement import Outputs

Rank = tuple[int, ...]  # it sorts as its spelling does

_SHARD = re.compile(
    r"(?P<start>dataset/[^/]+/|(?:[^/]+/)?part-)(?P<rank>(?:0-0|\d{5})(?:_\d{5})*)(?P<end>-[0-9a-f]{32}\.arrow|\.parquet)"
)
_BEFORE_ALL, _MIDDLE, _LAST = -1, 50_000, 99_999
_LONGEST_RANK = 24  # so that the name still fits a file system


def renamed_to_stay(parts: Mapping[str, Outputs], there: Mapping[str, Claim]) -> dict[str, Outputs]:
    """`there` are our files at the address."""
    contents = {name: content for files in parts.values() for name, content in files.items()}
    old = _by_folder(sorted(there))
    names: dict[str, str] = {}
    for start, shards in _by_folder(list(contents)).items():
        earlier = [(_rank(shard), there[shard[0]].hash) for shard in old.get(start, ())]
        if earlier and (ranks := _ranks(earlier, [content_hash(contents[shard[0]]) for shard in shards])):
            names |= {
                shard[0]: start + _spelled(rank) + shard["end"] for shard, rank in zip(shards, ranks, strict=True)
            }
    for name, content in contents.items():
        if names and name.endswith("/state.json") and isinstance(content, bytes):
            contents[name] = _listing(content, name.removesuffix("state.json"), names)
    return {part: {names.get(name, name): contents[name] for name in files} for part, files in parts.items()}


def _by_folder(names: Sequence[str]) -> dict[str, list[re.Match[str]]]:
    folders: dict[str, list[re.Match[str]]] = {}
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        folders.setdefault(shard["start"], []).append(shard)
    return folders


def _ranks(earlier: Sequence[tuple[Rank, str | None]], hashes: Sequence[str]) -> list[Rank] | None:
    """None if no shard stays, or if no name is left between two that do."""
    matcher = SequenceMatcher(None, [known for _, known in earlier], hashes, autojunk=False)
    staying: list[tuple[int, Rank]] = []
    for old, new, size in matcher.get_matching_blocks():
        for step in range(size):
            if not staying or staying[-1][1] < earlier[old + step][0]:  # a stopped upload may have left two of a rank
                staying.append((new + step, earlier[old + step][0]))
    ranks: list[Rank] = []
    for (after, low), (before, high) in pairwise([(-1, (_BEFORE_ALL,)), *staying, (len(hashes), (_LAST + 1,))]):
        if not staying or (new_ranks := _between(low, high, before - after - 1)) is None:
            return None
        ranks += [*new_ranks, high]
    return ranks[:-1]


def _between(low: Rank, high: Rank, count: int) -> list[Rank] | None:
    """Counting on from a neighbour keeps the names short when a file arrives at the same place every night."""
    for *stem, first in ((*low[:-1], low[-1] + 1), (*high[:-1], high[-1] - count), (*low, _MIDDLE)):
        ranks = [(*stem, number) for number in range(first, first + count)]
        if all(low < rank < high and 0 <= rank[-1] <= _LAST and len(rank) <= _LONGEST_RANK for rank in ranks):
            return ranks
    return None


def _rank(shard: re.Match[str]) -> Rank:
    return tuple(_BEFORE_ALL if number == "0-0" else int(number) for number in shard["rank"].split("_"))


def _spelled(rank: Rank) -> str:
    return "_".join("0-0" if number == _BEFORE_ALL else f"{number:05}" for number in rank)


def _listing(state: bytes, folder: str, names: Mapping[str, str]) -> bytes:
    """A split's state.json, with the new names."""
    fields = json.loads(state)
    for file in fields["_data_files"]:
        file["filename"] = names.get(folder + file["filename"], file["filename"]).removeprefix(folder)
    return json.dumps(fields, indent=1).encode()
