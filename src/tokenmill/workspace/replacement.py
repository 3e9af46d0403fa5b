"""The order in which a new output replaces an old one, so that a mix of the two never opens as if it were whole.

Readers find an output's files in two ways. Most start from an index, such as a dataset's state.json: it is removed
first and comes back last. Others take whatever matches a glob, such as *.parquet: for as long as those files change,
a blocker lies among them, which matches the glob too and which no reader can open.
"""

import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

BLOCKER = b"tokenmill was stopped while it replaced the files of this folder. Run the same job again.\n"
GLOBBED = (".parquet", ".bin", ".ds")
# In the order in which they come back: each one leads readers to those before it.
_INDEXES = ("tokenizer.json", ".idx", ".ds.index", "state.json", "tokenmill.json", "dataset_dict.json")


@dataclass(frozen=True)
class Replacement:
    """Write `early` and `blockers`, remove `withdrawn` and `stale`, write `late`, and remove `blockers`."""

    early: list[str]  # new token shards, which nobody reads until an index lists them
    blockers: dict[str, str]  # each with its part
    withdrawn: list[str]
    stale: list[str]
    late: list[str]


def plan_replacement(
    old: Mapping[str, str],
    new: Mapping[str, str],
    unchanged: Container[str],
    globbed: tuple[str, ...] = GLOBBED,
    can_rename: bool = True,
) -> Replacement:
    """`old` and `new` give the part of each file, for the parts that are being replaced."""
    both = {**old, **new}
    guarded = {part for name, part in both.items() if _index_rank(name) or name.endswith(globbed)}
    changing = [name for name, part in both.items() if part in guarded and name not in unchanged]
    closed = set() if can_rename and len(changing) == 1 else {both[name] for name in changing}
    members = [name for name, part in both.items() if part in closed]
    blockers = {_blocker(name): both[name] for name in members if name.endswith(globbed)}
    withdrawn = sorted(filter(_index_rank, members), key=_index_rank, reverse=True)
    written = [name for name in new if name not in unchanged or name in withdrawn]
    return Replacement(
        early=[name for name in written if _is_early(name, old, globbed)],
        blockers=blockers,
        withdrawn=withdrawn,
        stale=[name for name in old if name not in new and name not in blockers],
        late=sorted((name for name in written if not _is_early(name, old, globbed)), key=_index_rank),
    )


def _is_early(name: str, old: Collection[str], globbed: tuple[str, ...]) -> bool:
    return name.endswith(".arrow") and not name.endswith(globbed) and name not in old


def _index_rank(name: str) -> int:
    """0 for a file that is no index."""
    return next((rank for rank, ending in enumerate(_INDEXES, 1) if name.endswith(ending)), 0)


def _blocker(name: str) -> str:
    """part-00007.parquet gives part-unfinished.parquet."""
    path = PurePosixPath(name)
    return str(path.with_stem(re.split(r"\d|unfinished", path.stem)[0] + "unfinished"))
