"""What the clean stage does for the quality rules: measure a shard, judge it, remove C4's lines, and sum up.

The kernels are imported when they are needed, so a run that finds its measurements cached does not pay for that.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.cleaning.quality.rules import (
    RULES,
    Signals,
    Thresholds,
    active_rules,
    first_broken_rules,
    histogram_edges,
    line_rules_of,
    removes_lines,
)
from tokenmill.corpus.cleaning.quality.signal_names import Signal

SIGNALS_VERSION = 2
LINES_VERSION = 1  # of what C4 leaves
FILES = ("signals.bin", "lines.bin", "left_lines.bin")
_DOCUMENTS_AT_ONCE = 1 << 16


class QualityCounts(TypedDict):
    """Of the documents of one shard that come as far as the quality rules."""

    judged: int
    dropped: int
    failing: dict[str, int]  # by the rule's reason
    histograms: dict[str, list[int]]  # by the signal's meaning


class RuleFigures(TypedDict):
    reason: str
    threshold: str
    limit: float
    is_minimum: bool
    failing: int  # also the documents that an earlier rule dropped


class SignalFigures(TypedDict):
    name: str
    edges: list[float]
    counts: list[int]
    rules: list[RuleFigures]


class QualityFigures(TypedDict):
    """Of one source, for the report."""

    judged: int
    dropped: int
    signals: list[SignalFigures]
    rules: str


def measuring_key(thresholds: Thresholds, stop_words: Sequence[str]) -> list[object]:
    return [SIGNALS_VERSION, LINES_VERSION, version("spacy"), list(stop_words), list(line_rules_of(thresholds))]


def start_measuring(thresholds: Thresholds, stop_words: Sequence[str]) -> Callable[[pa.Array], Sequence[np.ndarray]]:
    """The function gives, for a batch of texts, what to append to each of FILES."""
    from tokenmill.corpus.cleaning.quality.signals import QualityMeter

    return QualityMeter(stop_words, line_rules_of(thresholds)).measure


def text_key(thresholds: Thresholds) -> list[int] | None:
    """All that the text of a document depends on, or None if these rules change no text."""
    return [LINES_VERSION, *line_rules_of(thresholds)] if removes_lines(thresholds) else None


def start_editing(thresholds: Thresholds) -> Callable[[pa.Array], pa.Array]:
    from tokenmill.corpus.cleaning.quality.c4 import remove_lines

    return partial(remove_lines, line_rules_of(thresholds))


def judge_quality(
    folder: Path, documents: int, thresholds: Thresholds, is_open: np.ndarray, context: StepContext
) -> tuple[np.ndarray, np.ndarray, QualityCounts]:
    """For each open document, the place in RULES of the rule that drops it or -1, and the value that the rule saw.

    The figures are of the open documents too: those that come as far as these rules.
    """
    broken, seen = np.full(documents, -1, np.int8), np.full(documents, np.nan, np.float32)
    edges = histogram_edges(thresholds)
    histograms = {meaning: np.zeros(len(bounds) - 1, np.int64) for meaning, bounds in edges.items()}
    failing: Counter[str] = Counter()
    for span, signals in _stored_signals(folder, documents):
        context.advance(rows=span.stop - span.start)
        chosen = is_open[span]
        broken[span] = np.where(chosen, first_broken_rules(signals, thresholds), -1)
        values = {rule.meaning: rule.measure(signals, thresholds) for rule, _ in active_rules(thresholds)}
        for meaning, bounds in edges.items():
            histograms[meaning] += np.histogram(np.clip(values[meaning][chosen], bounds[0], bounds[-1]), bounds)[0]
        for rule, limit in active_rules(thresholds):
            failing[rule.reason] += int(np.count_nonzero(rule.drops(values[rule.meaning], limit) & chosen))
            np.copyto(seen[span], values[rule.meaning], where=broken[span] == RULES.index(rule))
    facts: QualityCounts = {
        "judged": int(np.count_nonzero(is_open)),
        "dropped": int(np.count_nonzero(broken >= 0)),
        "failing": dict(failing),
        "histograms": {meaning: histogram.tolist() for meaning, histogram in histograms.items()},
    }
    return broken, seen, facts


def _stored_signals(folder: Path, documents: int) -> Iterator[tuple[slice, Signals]]:
    paths = [folder / name for name in FILES]
    with open(paths[0], "rb") as signals, open(paths[1], "rb") as lines, open(paths[2], "rb") as left_lines:
        for start in range(0, documents, _DOCUMENTS_AT_ONCE):
            counts = np.fromfile(signals, np.int32, _DOCUMENTS_AT_ONCE * len(Signal)).reshape(-1, len(Signal)).T.copy()
            lengths = np.fromfile(lines, np.uint16, counts[Signal.FILLED_LINES].sum())
            left_lengths = np.fromfile(left_lines, np.uint16, counts[Signal.LEFT_FILLED_LINES].sum())
            yield slice(start, start + counts.shape[1]), Signals(counts, lengths, left_lengths)


def quality_figures(rule_set: str, thresholds: Thresholds, shards: Sequence[QualityCounts]) -> QualityFigures:
    signals: list[SignalFigures] = [
        {
            "name": meaning,
            "edges": edges.round(6).tolist(),
            "counts": np.sum([shard["histograms"][meaning] for shard in shards], axis=0).tolist(),
            "rules": [
                {
                    "reason": rule.reason,
                    "threshold": rule.threshold,
                    "limit": limit,
                    "is_minimum": rule.is_minimum,
                    "failing": sum(shard["failing"].get(rule.reason, 0) for shard in shards),
                }
                for rule, limit in active_rules(thresholds)
                if rule.meaning == meaning
            ],
        }
        for meaning, edges in histogram_edges(thresholds).items()
    ]
    judged, dropped = sum(shard["judged"] for shard in shards), sum(shard["dropped"] for shard in shards)
    return {"judged": judged, "dropped": dropped, "signals": signals, "rules": rule_set}
