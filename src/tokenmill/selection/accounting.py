"""Rows read = rows kept + rows dropped, by reason."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenmill.errors import TokenmillError
from tokenmill.selection.drops import Drops
from tokenmill.selection.shards import Shard
from tokenmill.workspace.records import Record

_REMEDIES = {
    "null": "Check that --column, --chat or --prompt names the right column.",
    "empty": "Check that --column, --chat or --prompt names the right column.",
    "malformed": "Run without --on-error skip to see why.",
    "where": "Loosen --where.",
    "query": "Loosen the query's WHERE.",
    "transform": "The transform must return the text that it keeps.",
    "transform_error": "Run without --on-error skip to see why.",
    "nothing_to_learn": "Check --loss, and the messages' weights.",
    "too_short": "Lower --min-characters.",
    "too_long": "Raise --max-characters.",
}


@dataclass(frozen=True)
class RowCount:
    """The rows of one source that were read, and those that were dropped for each reason."""

    source: int
    read: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    # Each stage that reads a shard meets the same null and empty texts. Counts that name one shard count once.
    shard: int | None = None
    blanks: Drops | None = None  # where in that shard they are


def reading_counts(shards: Sequence[Shard], records: Sequence[Record]) -> list[RowCount]:
    """What the steps that read these shards left out, as `ShardReader.save` stored it."""
    counts = []
    for shard, record in zip(shards, records, strict=True):
        blanks = Drops.load(record.folder, record.facts["blanks"]) if "blanks" in record.facts else None
        counts.append(RowCount(shard.source, dropped=record.facts["tally"], shard=shard.position, blanks=blanks))
        if dropped := record.facts.get("dropped"):
            counts.append(RowCount(shard.source, dropped=dropped))
    return counts


@dataclass(frozen=True)
class RowTotals:
    read: int
    dropped: dict[str, int]

    @classmethod
    def of(cls, counts: Iterable[RowCount]) -> "RowTotals":
        distinct = {(at,) if count.shard is None else count.shard: count for at, count in enumerate(counts)}.values()
        dropped: Counter[str] = Counter()
        for count in distinct:
            dropped.update(count.dropped)
        return cls(sum(count.read for count in distinct), dict(+dropped))

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def check_any_kept(self, subject: str, files: str) -> None:
        if not self.read:
            raise TokenmillError(f"{subject} is empty: there are no rows in {files}. Name files that hold text.")
        if not self.kept:
            reasons = ", ".join(f"{reason.replace('_', ' ')}: {count:,}" for reason, count in self.dropped.items())
            remedy = _REMEDIES.get(max(self.dropped, key=self.dropped.__getitem__), "Loosen that rule.")
            raise TokenmillError(f"{subject} is empty: every row of {files} was dropped ({reasons}). {remedy}")


def totals_by_source(counts: Iterable[RowCount], sources: int) -> list[RowTotals]:
    groups: list[list[RowCount]] = [[] for _ in range(sources)]
    for count in counts:
        groups[count.source].append(count)
    return [RowTotals.of(group) for group in groups]
