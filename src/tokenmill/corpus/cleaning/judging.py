"""The step that applies the rules for single documents to a shard's stored facts. It reads no text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.measuring import DOMAINS_NAME, HITS_NAME, LANGUAGES_NAME
from tokenmill.corpus.cleaning.quality.quality_steps import judge_quality
from tokenmill.corpus.cleaning.quality.rules import RULES, Thresholds, active_rules
from tokenmill.corpus.cleaning.word_runs import LEAST_WORDS, RUN_WORDS
from tokenmill.corpus.selection.drops import DropLog
from tokenmill.corpus.selection.shards import Shard

RULES_VERSION = 3

Fact = Literal["domains", "language", "quality", "overlap"]


@dataclass(frozen=True)
class Rules:
    """What one source asks of each document."""

    thresholds: Thresholds
    languages: list[int]  # the model's numbers for those that stay
    limits: dict[str, str]  # the settings behind the reasons blocked_domain and language, for people


def judge_step(shard: Shard, rules: Rules, facts: Mapping[Fact, Record]) -> Step:
    """`facts` has the steps that measured the shard."""
    keys = {kind: record.key for kind, record in facts.items()}
    folders = {kind: record.folder for kind, record in facts.items()}
    work = partial(_judge, next(iter(facts.values())).facts["documents"], rules, folders)
    key = make_key("judge", RULES_VERSION, keys, rules.thresholds, rules.languages, rules.limits)
    return Step(f"judge {shard.label}", key, work, after=tuple(keys.values()))


def _judge(documents: int, rules: Rules, folders: Mapping[Fact, Path], context: StepContext) -> dict[str, Any]:
    """The figures of each rule are of the documents that come as far as it."""
    is_open, measured = np.ones(documents, bool), np.full(documents, np.nan)
    dropped: dict[str, np.ndarray] = {}
    facts: dict[str, Any] = {}

    def drop(reason: str, goes: np.ndarray, values: np.ndarray | None = None) -> None:
        places = dropped[reason] = np.flatnonzero(is_open & goes)
        is_open[places], measured[places] = False, np.nan if values is None else values[places]

    if "domains" in folders:
        is_blocked, has_host = np.fromfile(folders["domains"] / DOMAINS_NAME, bool).reshape(-1, 2).T
        facts["hosts"] = {"rows": documents, "named": int(np.count_nonzero(has_host))}
        drop("blocked_domain", is_blocked)
    if "language" in folders:
        languages = np.fromfile(folders["language"] / LANGUAGES_NAME, np.uint8)
        facts["languages"] = np.bincount(languages[is_open], minlength=256).tolist()
        drop("language", ~np.isin(languages, rules.languages), languages)
    if "quality" in folders:
        broken, values, figures = judge_quality(folders["quality"], documents, rules.thresholds, is_open, context)
        facts |= figures
        for place in np.unique(broken[broken >= 0]):
            drop(RULES[place].reason, broken == place, values)
    if "overlap" in folders:
        hits = np.fromfile(folders["overlap"] / HITS_NAME, np.int64).reshape(-1, 2)
        facts["hits"] = np.bincount(hits[is_open[hits[:, 0]], 1]).tolist()
        first = np.full(documents, np.inf)
        np.minimum.at(first, *hits.T)
        drop("contaminated", first < np.inf, first)
    limits = {rule.reason: f"{rule.threshold}={limit:g}" for rule, limit in active_rules(rules.thresholds)}
    limits["contaminated"] = f"{RUN_WORDS} words in a row, or a whole field of {LEAST_WORDS}"
    log = DropLog({reason: limit for reason, limit in (limits | rules.limits).items() if reason in dropped})
    log.add(documents, dropped, dict.fromkeys(dropped, measured))
    return facts | log.save(context)
