"""The sources of the dataset: their rows and tokens, their shares, and how often an epoch goes through each."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokenmill.wording import counted, format_count, format_share, printable, shorten

if TYPE_CHECKING:
    from tokenmill.output.report.summary import Report

_MOST_NOTES = 12


def sources_of(report: "Report") -> list[dict[str, Any]]:
    """Of the train split, if it has several. `stored` is a share of the stored tokens, `drawn` of an epoch's."""
    facts: dict[str, Any] = next((stage["facts"] for stage in report["stages"] if stage["name"] == "tokenize"), {})
    sources = facts.get("sources", {}).get("train", [])
    if len(sources) < 2 or "epochs" not in sources[0]:
        return []
    from tokenmill.tokens.dataset.mixing import repeats_warning

    total = max(sum(source["tokens"] for source in sources), 1)
    return [
        source
        | {
            "stored": source["tokens"] / total,
            "drawn": source["tokens"] * source["epochs"] / total,
            "too_often": bool(repeats_warning(source["name"], source["epochs"])),
        }
        for source in sources
    ]


def is_mixed(sources: list[dict[str, Any]]) -> bool:
    return any(source["share"] for source in sources)


def notes(report: "Report") -> Iterator[tuple[str, str]]:
    sources = sources_of(report)
    if not is_mixed(sources):
        return
    for source in sources[:_MOST_NOTES]:
        yield (
            "Mix",
            f"{printable(shorten(source['name'], 40))}: {counted(source['rows'], 'row')}, "
            f"{format_count(source['tokens'])} tokens, share {format_share(source['drawn'], 1)}, "
            f"{source['epochs']:,.2f} epochs",
        )
    if len(sources) > _MOST_NOTES:
        yield "Mix", f"and {counted(len(sources) - _MOST_NOTES, 'more source')}, listed in report.html"
