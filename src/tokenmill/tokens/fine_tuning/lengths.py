"""How long the examples are, how much of them is learned, and what each usual `max_length` would cut."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np

from tokenmill.tokens.dataset.layout import NO_LOSS, PREFERENCE_COLUMNS
from tokenmill.tokens.fine_tuning.example_encoder import Columns

LIMITS = tuple(2**power for power in range(6, 18))
_CUTS = ("examples_cut", "tokens_cut", "learned_tokens_cut", "nothing_left")


class LengthFacts(TypedDict):
    input_ids: Sequence[Sequence[int]]  # each length, with how many examples have it
    target: Sequence[Sequence[int]]
    cuts: list[list[int]]  # `_CUTS` for each of `LIMITS`
    learned: int
    tokens: int


class LengthFigures(TypedDict):
    learned_tokens: int | None
    learned_share: float | None
    lengths: dict[str, float] | None
    target_lengths: dict[str, float] | None
    max_lengths: list[dict[str, int]]


class ExampleFigures(LengthFigures):
    """For the report."""

    kind: str
    count: int
    classes: int
    class_names: list[str]


class LengthTally:
    """Of one shard. Tallies add up exactly, so the report does not depend on the size of the shards."""

    def __init__(self) -> None:
        self._lengths: dict[str, Counter[int]] = {"input_ids": Counter(), "target": Counter()}
        self._cuts = np.zeros((len(LIMITS), len(_CUTS)), np.int64)
        self._learned = self._tokens = 0

    def add(self, columns: Columns, stays: np.ndarray, has_target: bool) -> None:
        self._tokens += int(columns.lengths[stays].sum())
        if "input_ids" not in columns.lists:
            self._add_preferences(*(columns.lists[name].lengths[stays] for name in PREFERENCE_COLUMNS))
            return
        ids, labels = columns.lists["input_ids"], columns.lists.get("labels")
        lengths = ids.lengths[stays]
        self._lengths["input_ids"].update(lengths.tolist())
        targets = labels.lengths[stays] if labels and has_target else np.zeros_like(lengths)
        if has_target:
            self._lengths["target"].update(targets.tolist())
            self._learned += int(targets.sum())
            self._tokens += int(targets.sum())
        running, starts = None, ids.offsets[:-1][stays]
        if labels and not has_target:
            running = np.concatenate(([0], np.cumsum(labels.values != NO_LOSS, dtype=np.int32)))
            self._learned += int((running[starts + lengths] - running[starts]).sum())
        for cuts, limit in zip(self._cuts, LIMITS, strict=True):
            over, target_over = np.maximum(lengths - limit, 0), np.maximum(targets - limit, 0)
            if not (cut := (over + target_over) > 0).any():
                break
            cuts[:3] += cut.sum(), over.sum() + target_over.sum(), target_over.sum()
            if running is not None:
                kept = running[starts[cut] + limit]
                cuts[2:] += (running[starts[cut] + lengths[cut]] - kept).sum(), (kept == running[starts[cut] + 1]).sum()

    def _add_preferences(self, prompts: np.ndarray, *answers: np.ndarray) -> None:
        """A trainer puts the prompt before each answer, so a pair is as long as its prompt and its longer answer."""
        lengths = prompts + np.maximum(*answers)
        self._lengths["input_ids"].update(lengths.tolist())
        self._lengths["target"].update(np.concatenate(answers).tolist())
        self._learned += int(np.sum(answers))
        for cuts, limit in zip(self._cuts, LIMITS, strict=True):
            learned_cut = np.clip(prompts + answers - limit, 0, answers).sum()
            cuts += (
                (lengths > limit).sum(),
                learned_cut + np.maximum(prompts - limit, 0).sum(),
                learned_cut,
                (prompts >= limit).sum(),
            )

    def facts(self) -> LengthFacts:
        return {
            "input_ids": sorted(self._lengths["input_ids"].items()),
            "target": sorted(self._lengths["target"].items()),
            "cuts": self._cuts.tolist(),
            "learned": self._learned,
            "tokens": self._tokens,
        }


def summary_of(tallies: Sequence[LengthFacts], has_loss: bool) -> LengthFigures:
    lengths, targets = _merged(own["input_ids"] for own in tallies), _merged(own["target"] for own in tallies)
    tokens, learned = sum(own["tokens"] for own in tallies), sum(own["learned"] for own in tallies)
    cuts = np.sum([tally["cuts"] for tally in tallies], axis=0).tolist()
    rows = [
        {"max_length": limit, **dict(zip(_CUTS, row, strict=True))} for limit, row in zip(LIMITS, cuts, strict=True)
    ]
    return {
        "learned_tokens": learned if has_loss else None,
        "learned_share": learned / tokens if has_loss and tokens else None,
        "lengths": _spread(lengths),
        "target_lengths": _spread(targets),
        # Up to the first limit that cuts nothing.
        "max_lengths": rows[: sum(row["examples_cut"] > 0 for row in rows) + 1],
    }


def _merged(tallies: Iterable[Sequence[Sequence[int]]]) -> Counter[int]:
    merged: Counter[int] = Counter()
    for pairs in tallies:
        merged.update({length: count for length, count in pairs})
    return merged


def _spread(counter: Counter[int]) -> dict[str, float] | None:
    if not counter:
        return None
    lengths, counts = np.array(sorted(counter.items())).T
    running = np.cumsum(counts)
    shares = {"median": 0.5, "p90": 0.9, "p99": 0.99, "longest": 1.0}
    places = {name: int(lengths[np.searchsorted(running, share * running[-1])]) for name, share in shares.items()}
    return {"shortest": int(lengths[0]), "mean": round(float(lengths @ counts / running[-1]), 1)} | places
