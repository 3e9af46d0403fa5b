"""What a pruned vocabulary costs: on the corpus, on held-out text, and in other scripts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.output.report.summary import Report

Cost = dict[str, Any]  # the `old_tokens` and `new_tokens` of some text


def notes(report: "Report") -> Iterator[tuple[str, str]]:
    facts: dict[str, Any] = next((stage["facts"] for stage in report["stages"] if stage["name"] == "train"), {})
    if "corpus_cost" not in facts:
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


def costs(facts: dict[str, Any]) -> list[tuple[str, Cost]]:
    """The rows of the page's table."""
    rows = [("The corpus", facts["corpus_cost"])]
    if held_out := facts.get("held_out_cost"):
        kind = "Held out of a trial pruning" if held_out["is_trial"] else "The validation split"
        rows.append((f"{kind}, {counted(held_out['documents'], 'document')}", held_out))
    rows += [(cost["name"], cost) for cost in facts.get("script_costs", [])]
    return [(name, cost) for name, cost in rows if cost["old_tokens"]]


def growth(cost: Cost) -> float:
    return cost["new_tokens"] / cost["old_tokens"] - 1 if cost["old_tokens"] else 0.0


def change(cost: Cost) -> str:
    return f"{growth(cost):+.{2 if abs(growth(cost)) < 0.1 else 0}%}"
