"""Rows read = rows kept + rows dropped, by reason."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenmill.errors import TokenmillError
from tokenmill.selection.drops import REASONS, Drops


@dataclass(frozen=True)
class RowTotals:
    read: int
    dropped: dict[str, int]
    limits: dict[str, str]  # of the reasons that have one

    @classmethod
    def of(cls, all_drops: Iterable[Drops]) -> "RowTotals":
        read, dropped, limits = 0, Counter[str](), dict[str, str]()
        for drops in all_drops:
            read += drops.rows if drops.log else 0
            dropped.update(drops.counts)
            limits |= drops.limits
        return cls(read, dict(dropped), limits)

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def check_any_kept(self, subject: str, files: str) -> None:
        if not self.read:
            raise TokenmillError(f"{subject} is empty: there are no rows in {files}. Name files that hold text.")
        if not self.kept:
            raise TokenmillError(f"{subject} is empty: every row of {files} was dropped {self.explanation}")

    @property
    def explanation(self) -> str:
        """The end of a sentence that says that no row is left, and the remedy."""
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.dropped.items())
        most = max(self.dropped, key=self.dropped.__getitem__)
        return f"({reasons}). {REASONS.get(most) or f'Loosen {self.limits.get(most, most)}.'}"


def totals_by_source(all_drops: Sequence[Drops], sources: int) -> list[RowTotals]:
    groups: list[list[Drops]] = [[] for _ in range(sources)]
    for drops in all_drops:
        groups[drops.source].append(drops)
    return [RowTotals.of(group) for group in groups]
