"""The order in which a new output replaces an old one, so that a mix of the two never opens as if it were whole.

Readers find an output's files in two ways. Most start from an index, such as a dataset's state.json: it is removed
first and comes back last. Others take whatever matches a glob, such as *.parquet: for as long as those files change,
a blocker lies among them, which matches the glob too and which no reader can open.
"""

import re
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from tokenmill.core.places.manifests import Claim, Manifest

# Names inside the output folder, in the order in which they appear. A path is hard-linked where possible.
Outputs = Mapping[str, Path | bytes]

BLOCKER = b"tokenmill was stopped while it replaced the files of this folder. Run the same job again.\n"
GLOBBED = (".parquet", ".bin", ".ds")
# In the order in which they come back: each one leads readers to those before it.
_INDEXES = ("tokenizer.json", ".idx", ".ds.index", "state.json", "tokenmill.json", "dataset_dict.json")


@dataclass(frozen=True)
class Update:
    """The parts of an output that are to be replaced."""

    parts: Mapping[str, Outputs]
    report: Callable[[], Outputs] | None = None  # makes the part "report" once the others are in place, to time them
    sources: Sequence[str] = ()  # of the part "shards", as in the manifest
    kept: Collection[str] = ()  # files of these parts that stay as they are
    notices: Sequence[str] = ()

    @property
    def contents(self) -> dict[str, Path | bytes]:
        return {name: content for outputs in self.parts.values() for name, content in outputs.items()}

    @property
    def files(self) -> dict[str, str]:
        """The part of each file."""
        return {name: part for part, outputs in self.parts.items() for name in outputs}

    def with_report(self) -> "Update":
        return replace(self, parts={**self.parts, "report": self.report()}, report=None) if self.report else self

    def replaced(self, claims: Mapping[str, Claim]) -> dict[str, Claim]:
        """Those of our files that it overwrites or removes."""
        files = self.files
        return {
            name: claim
            for name, claim in claims.items()
            if name in files or (claim.part in self.parts and name not in self.kept)
        }

    def manifest(self, earlier: Manifest, new: Mapping[str, Claim]) -> Manifest:
        replaced = self.replaced(earlier.claims)
        claims = {name: claim for name, claim in earlier.claims.items() if name not in replaced} | dict(new)
        return Manifest(claims, self.sources if "shards" in self.parts else earlier.sources)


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
