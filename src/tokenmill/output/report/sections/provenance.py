"""Each source's kept and dropped rows, with examples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill.output.report.summary import Report


def notes(report: Report) -> Iterator[tuple[str, str]]:
    reasons = [reason for source in report.get("provenance", {}).get("sources", []) for reason in source["dropped"]]
    if reasons:
        most = max(reasons, key=lambda reason: reason["rows"])["reason"]
        yield "Dropped rows", f"to see them, run: tokenmill show OUT --dropped {most}"
