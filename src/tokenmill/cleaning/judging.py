"""The step that applies the rules for single documents to a shard's stored facts. It reads no text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.cleaning.measuring import HITS_NAME, LANGUAGES_NAME, LINE_LENGTHS_NAME, SIGNALS_NAME
from tokenmill.cleaning.quality import RULES, Signals, Thresholds, active_rules, first_broken_rules, histogram_edges
from tokenmill.cleaning.signal_names import Signal
from tokenmill.selection.drops import DropLog
from tokenmill.selection.shards import Shard
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.records import Record
from tokenmill.workspace.steps import Step, StepContext

RULES_VERSION = 2
_DOCUMENTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Rules:
    """What one source asks of each document."""

    thresholds: Thresholds
    languages: list[int]  # the model's numbers for those that stay


def judge_step(shard: Shard, rules: Rules, facts: dict[str, Record]) -> Step:
    """`facts` has the steps that measured the shard, under `language`, `quality` and `overlap`."""
    keys = {kind: record.key for kind, record in facts.items()}
    folders = {kind: record.folder for kind, record in facts.items()}
    work = partial(_judge, next(iter(facts.values())).facts["documents"], rules, folders)
    key = make_key("judge", RULES_VERSION, keys, rules.thresholds, rules.languages)
    return Step(f"judge {shard.label}", key, work, after=tuple(keys.values()))


def _judge(documents: int, rules: Rules, folders: dict[str, Path], context: StepContext) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    dropped: dict[str, np.ndarray] = {}
    values: dict[str, np.ndarray] = {}
    is_open = np.ones(documents, bool)
    if "language" in folders:
        languages = np.fromfile(folders["language"] / LANGUAGES_NAME, np.uint8)
        is_open = np.isin(languages, rules.languages)
        dropped["language"] = ~is_open
        facts["languages"] = np.bincount(languages, minlength=256).tolist()
    if "quality" in folders:
        broken, measured = np.full(documents, -1, np.int8), np.full(documents, np.nan)
        facts |= _judge_quality(folders["quality"], rules.thresholds, is_open, broken, measured, context)
        for rule, _ in active_rules(rules.thresholds):
            dropped[rule.reason], values[rule.reason] = np.flatnonzero(broken == RULES.index(rule)), measured
        is_open &= broken < 0
    if "overlap" in folders:
        hits = np.fromfile(folders["overlap"] / HITS_NAME, np.int64).reshape(-1, 2)
        hits = hits[is_open[hits[:, 0]]]
        dropped["contaminated"] = hits[:, 0]
        facts["hits"] = np.bincount(hits[:, 1]).tolist()
    log = DropLog({rule.reason: f"{rule.threshold}={limit:g}" for rule, limit in active_rules(rules.thresholds)})
    log.add(documents, dropped, values)
    return facts | log.save(context)


def _judge_quality(
    folder: Path,
    thresholds: Thresholds,
    judged: np.ndarray,
    broken: np.ndarray,
    measured: np.ndarray,
    context: StepContext,
) -> dict[str, Any]:
    """Fills in each document's first broken rule and its value. The figures are of the `judged` documents."""
    edges = histogram_edges(thresholds)
    histograms = {meaning: np.zeros(len(bounds) - 1, np.int64) for meaning, bounds in edges.items()}
    failing: Counter[str] = Counter()
    for span, signals in _stored_signals(folder, len(judged)):
        context.advance(rows=span.stop - span.start)
        is_open = judged[span]
        measures = {rule.meaning: rule.measure for rule in RULES if rule.meaning in edges}
        values = {meaning: measure(signals, thresholds)[is_open] for meaning, measure in measures.items()}
        for meaning, bounds in edges.items():
            histograms[meaning] += np.histogram(np.clip(values[meaning], bounds[0], bounds[-1]), bounds)[0]
        broken[span] = first_broken_rules(signals, thresholds)
        for rule, limit in active_rules(thresholds):
            failing[rule.reason] += int(np.count_nonzero(rule.drops(values[rule.meaning], limit)))
            is_first = broken[span] == RULES.index(rule)
            measured[span][is_open & is_first] = values[rule.meaning][is_first[is_open]]
    dropped = int(np.count_nonzero(judged & (broken >= 0)))
    counts = {meaning: histogram.tolist() for meaning, histogram in histograms.items()}
    return {"judged": int(np.count_nonzero(judged)), "dropped": dropped, "failing": dict(failing), "histograms": counts}


def _stored_signals(folder: Path, documents: int) -> Iterator[tuple[slice, Signals]]:
    with open(folder / SIGNALS_NAME, "rb") as signals, open(folder / LINE_LENGTHS_NAME, "rb") as lines:
        for start in range(0, documents, _DOCUMENTS_AT_ONCE):
            counts = np.fromfile(signals, np.int32, _DOCUMENTS_AT_ONCE * len(Signal)).reshape(-1, len(Signal)).T.copy()
            lengths = np.fromfile(lines, np.uint16, counts[Signal.FILLED_LINES].sum())
            yield slice(start, start + counts.shape[1]), Signals(counts, lengths)
