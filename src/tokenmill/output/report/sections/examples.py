"""Examples for fine-tuning: how much is learned, how long they are, and what a `max_length` would cut."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokenmill.wording import counted, format_share, printable, shorten

if TYPE_CHECKING:
    from tokenmill.output.report.summary import Report

_NOUNS = {
    "chat": "chat",
    "completion": "prompt",
    "preference": "preference pair",
    "pair": "pair",
    "target": "example",
    "labelled": "labelled text",
}
_MOST_NAMED_CLASSES = 8


def examples_of(report: "Report") -> dict[str, Any]:
    return next((stage["facts"].get("examples", {}) for stage in report["stages"] if stage["name"] == "tokenize"), {})


def notes(report: "Report") -> Iterator[tuple[str, str]]:
    if not (examples := examples_of(report)).get("lengths"):
        return
    sentence = counted(examples["count"], _NOUNS[examples["kind"]])
    if examples["learned_share"] is not None:
        sentence += f"; {format_share(examples['learned_share'])} of the tokens are learned"
    yield "Examples", sentence
    yield "Lengths", _spread(examples["lengths"])
    if examples["target_lengths"]:
        yield "Answers" if examples["kind"] == "preference" else "Targets", _spread(examples["target_lengths"])
    if cuts := [row for row in examples["max_lengths"] if row["examples_cut"]][-3:]:
        shares = [
            f"{row['max_length']:,} cuts {format_share(row['examples_cut'] / examples['count'], 1)}" for row in cuts
        ]
        yield "max_length", f"{', '.join(shares)} of the examples"
    if count := examples["classes"]:
        names = [printable(shorten(name, 30)) for name in examples["class_names"][:_MOST_NAMED_CLASSES]]
        yield "Classes", ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")


def _spread(lengths: dict[str, int]) -> str:
    return f"median {lengths['median']:,} tokens, 99% up to {lengths['p99']:,}, longest {lengths['longest']:,}"
