"""Telling the user what selection met: warnings, skipped rows, and files that one task had to read alone."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.selection.planning import SELECT_VERSION, ShardPlan
from tokenmill.corpus.selection.shard_building import SKIPPED_NAME
from tokenmill.units import MB

_LARGE_BYTES = 32 * MB


def report_findings(run: Run, plans: Sequence[ShardPlan], records: Sequence[Record]) -> dict[str, Any]:
    """Give the warnings, and return the figures for the report."""
    facts: dict[str, Any] = {}
    done = list(zip(plans, records, strict=True))
    facts["unsplittable"] = [
        {"name": plan.label, "bytes": plan.ranges[0].file.size, "seconds": record.timing.wall_seconds}
        for plan, record in done
        if plan.unsplittable and plan.size >= _LARGE_BYTES
    ]
    if surrogates := sum(record.facts["surrogates"] for record in records):
        facts["replaced_surrogates"] = surrogates
    _warn(run, done)
    if skipped := sum(dict(record.facts["drops"]["counts"]).get("malformed", 0) for record in records):
        path = _save_skipped(run, done)
        facts["skipped_file"] = str(path)
        rows = "1 malformed row was" if skipped == 1 else f"{skipped:,} malformed rows were"
        run.warn(f"{rows} skipped, and saved to {path}")
    return facts


def _warn(run: Run, done: Sequence[tuple[ShardPlan, Record]]) -> None:
    """One warning for each kind of finding, however many files share it."""
    names: dict[str, dict[str, None]] = {}
    for plan, record in done:
        for message, places in record.facts["notes"].items():
            names.setdefault(message, {}).update({plan.ranges[i].file.name + member: None for i, member in places})
    for message, files in names.items():
        run.warn(f"{next(iter(files))}{', like other files,' if len(files) > 1 else ''} {message}")


def _save_skipped(run: Run, done: Sequence[tuple[ShardPlan, Record]]) -> Path:
    lists, keys = [], []
    lines_before = 0
    for plan, record in done:
        lines_before = lines_before if plan.ranges[0].continues else 0
        if SKIPPED_NAME in record.files:
            names = [part.file.name for part in plan.ranges]
            lists.append((record.path(SKIPPED_NAME), names, lines_before))
            keys.append((record.key, names, lines_before))
        lines_before += record.facts["lines"]
    step = Step("skipped rows", make_key("skipped", SELECT_VERSION, keys), partial(_join_skipped, lists))
    return run.execute([step])[0].path(SKIPPED_NAME)


def _join_skipped(lists: Sequence[tuple[Path, list[str], int]], context: StepContext) -> dict[str, Any]:
    # A byte that is not UTF-8 is written as the JSON escape of its lone surrogate, so that nothing is lost.
    with open(context.folder / SKIPPED_NAME, "w", encoding="utf-8", errors="backslashreplace") as joined:
        for path, names, lines_before in lists:
            context.advance()
            with open(path) as file:
                for index, member, word, line, reason, content in map(json.loads, file):
                    row = {"file": names[index] + member, word: lines_before + line, "reason": reason}
                    print(json.dumps(row | {"content": content}, ensure_ascii=False), file=joined)
    return {}
