"""The parts of a report that belong to one feature. Each has its template in templates/sections/."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.output.report import cleaning_section
from tokenmill.output.report.facts import TrainFacts
from tokenmill.output.report.schema import Report, facts_of
from tokenmill.output.report.summary import delays, stage_notes
from tokenmill.wording import counted, format_count, format_share, printable, shorten

if TYPE_CHECKING:
    from tokenmill.learning.trainer import Cost
    from tokenmill.tokens.dataset.mixing import DatasetSource


def notes(report: Report) -> list[tuple[str, str]]:
    """All that a report says in sentences, as (subject, sentence), for the terminal, Prefect and the page."""
    parts = stage_notes, cleaning_section.notes, _example_notes, _mix_notes, _dropped_notes, pruning_notes, delays
    return [note for part in parts for note in part(report)]


# Examples for fine-tuning: how much is learned, how long they are, and what a `max_length` would cut.

_NOUNS = {
    "chat": "chat",
    "completion": "prompt",
    "preference": "preference pair",
    "pair": "pair",
    "target": "example",
    "labelled": "labelled text",
}
_MOST_NAMED_CLASSES = 8


def _example_notes(report: Report) -> Iterator[tuple[str, str]]:
    examples = facts_of(report).get("tokenize", {}).get("examples")
    if not examples or not examples["lengths"]:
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


def _spread(lengths: dict[str, float]) -> str:
    return f"median {lengths['median']:,} tokens, 99% up to {lengths['p99']:,}, longest {lengths['longest']:,}"


# The sources of the dataset: their rows and tokens, their shares, and how often an epoch goes through each.

_MOST_MIX_NOTES = 12


class MixRow(NamedTuple):
    source: DatasetSource
    stored: float  # its share of the stored tokens
    drawn: float  # its share of an epoch's tokens
    too_often: bool


def mix_rows(report: Report) -> list[MixRow]:
    """The sources of the train split, if it has several."""
    sources = facts_of(report).get("tokenize", {}).get("sources", {}).get("train", [])
    if len(sources) < 2 or "epochs" not in sources[0]:
        return []
    from tokenmill.tokens.dataset.mixing import repeats_warning

    total = max(sum(source["tokens"] for source in sources), 1)
    return [
        MixRow(
            source,
            stored=source["tokens"] / total,
            drawn=source["tokens"] * source["epochs"] / total,
            too_often=bool(repeats_warning(source["name"], source["epochs"])),
        )
        for source in sources
    ]


def is_mixed(rows: list[MixRow]) -> bool:
    return any(row.source["share"] for row in rows)


def _mix_notes(report: Report) -> Iterator[tuple[str, str]]:
    sources = mix_rows(report)
    if not is_mixed(sources):
        return
    for source, _, drawn, _ in sources[:_MOST_MIX_NOTES]:
        yield (
            "Mix",
            f"{printable(shorten(source['name'], 40))}: {counted(source['rows'], 'row')}, "
            f"{format_count(source['tokens'])} tokens, share {format_share(drawn, 1)}, "
            f"{source['epochs']:,.2f} epochs",
        )
    if len(sources) > _MOST_MIX_NOTES:
        yield "Mix", f"and {counted(len(sources) - _MOST_MIX_NOTES, 'more source')}, listed in report.html"


# Each source's kept and dropped rows, with examples.


def _dropped_notes(report: Report) -> Iterator[tuple[str, str]]:
    reasons = [reason for source in report.get("provenance", {}).get("sources", []) for reason in source["dropped"]]
    if reasons:
        most = max(reasons, key=lambda reason: reason["rows"])["reason"]
        yield "Dropped rows", f"to see them, run: tokenmill show OUT --dropped {most}"


# What a pruned vocabulary costs: on the corpus, on held-out text, and in other scripts.


def pruning_notes(report: Report) -> Iterator[tuple[str, str]]:
    facts = facts_of(report).get("train")
    if not facts or "corpus_cost" not in facts:
        return
    sizes = f"From {facts['old_size']:,} tokens to {facts['vocab_sizes'][0]:,}."
    sentence = f"{sizes} The corpus changes in length by {change(facts['corpus_cost'])}"
    if held_out := facts.get("held_out_cost"):
        yield "Pruning", f"{sentence}, and held-out text by {change(held_out)}."
    else:
        yield "Pruning", f"{sentence}. For the cost on held-out text, run with --validation 0.05."
    if scripts := sorted(facts.get("script_costs", []), key=growth, reverse=True):
        worst = ", ".join(f"{cost['name']} {change(cost)}" for cost in scripts[:3])
        yield "Other scripts", f"Of {len(scripts)} short passages, these grow most: {worst}."


def costs(facts: TrainFacts) -> list[tuple[str, Cost]]:
    """The rows of the page's table of costs."""
    rows: list[tuple[str, Cost]] = [("The corpus", facts["corpus_cost"])]
    if held_out := facts.get("held_out_cost"):
        kind = "Held out of a trial pruning" if held_out["is_trial"] else "The validation split"
        rows.append((f"{kind}, {counted(held_out['documents'], 'document')}", held_out))
    rows += [(cost["name"], cost) for cost in facts.get("script_costs", [])]
    return [(name, cost) for name, cost in rows if cost["old_tokens"]]


def growth(cost: Cost) -> float:
    return cost["new_tokens"] / cost["old_tokens"] - 1 if cost["old_tokens"] and cost["new_tokens"] is not None else 0.0


def change(cost: Cost) -> str:
    return f"{growth(cost):+.{2 if abs(growth(cost)) < 0.1 else 0}%}"
