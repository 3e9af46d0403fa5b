"""Running one contest: the tools take turns, and every turn is saved at once."""

import json
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.checks import verdict
from benchmarks.inputs import Corpora, Unavailable
from benchmarks.processes import Failed, Server, TimedOut, measure, prefect_server
from benchmarks.results import Row
from benchmarks.suites import Contest, Entry
from tokenmill.core.workspace.keys import hash_file
from tokenmill.units import format_bytes


@dataclass(frozen=True)
class Setup:
    suite: str
    corpora: Corpora
    results: Path
    scratch: Path
    runs: int
    slow_runs: int
    timeout: float  # for peers
    settings: dict[str, Any]  # further options for tokenmill
    adds_runs: bool = False  # to the stored ones, in place of replacing them


def order_for(corpora: Corpora, contest: Contest, entry: Entry) -> dict[str, Any]:
    """What clock.py is told. Makes any input that is still missing."""
    tiny = contest.corpus if contest.corpus.startswith("tiny-") else f"tiny-{contest.corpus}"
    options = dict(entry.options)
    if contest.tokenizes and entry.is_checked:
        options["tokenizer"] = str(corpora.tokenizer(contest.corpus, contest.preset))
    return {
        "function": entry.function,
        "options": options,
        "source": str(corpora.get(contest.corpus, entry.form)),
        "warm_up": str(corpora.get(tiny, entry.form)) if contest.is_timed else None,
        "held_out": None if contest.is_timed else str(corpora.get(contest.corpus.replace("sample-", "held-out-"))),
        "text_bytes": corpora.text_bytes(contest.corpus, entry.form),
        "check": contest.check if entry.is_checked else None,
        "cores": entry.cores,
        "in_new_process": entry.in_new_process,
        "variables": entry.variables,
        "python": str(corpora.python_with(entry.python)) if entry.python else sys.executable,
    }


def run_contest(setup: Setup, contest: Contest, entries: list[Entry]) -> bool:
    """False if one of our own entries failed."""
    rows = [_row(setup, contest, entry) for entry in entries]
    with ExitStack() as servers:
        server = servers.enter_context(prefect_server(setup.scratch)) if any(e.needs_server for e in entries) else None
        for turn in range(max(setup.runs, setup.slow_runs) if contest.is_timed else 1):
            for entry, row in zip(entries, rows, strict=True):
                if not row["failure"] and turn < (setup.slow_runs if entry.is_slow else setup.runs):
                    _take_turn(setup, contest, entry, row, turn, server)
                    results.save(setup.results, [row])
                    _judge(setup, contest, row)
                    print(_summary(row), flush=True)
    return not any(row["failure"] for entry, row in zip(entries, rows, strict=True) if entry.is_ours)


def _row(setup: Setup, contest: Contest, entry: Entry) -> Row:
    row = {
        "suite": setup.suite,
        "corpus": contest.corpus,
        "task": contest.task,
        "tool": entry.tool,
        "settings": setup.settings if entry.is_ours else {},
        "date": date.today().isoformat(),
        "commit": results.commit(),
        "text_bytes": 0,
        "runs": [],
        "failure": None,
        "verdict": None,
    }
    for stored in results.load(setup.results)["rows"] if setup.adds_runs else ():
        if all(stored[name] == row[name] for name in ("suite", "corpus", "task", "tool", "settings")):
            row["runs"] = stored["runs"]
    return row


def _take_turn(setup: Setup, contest: Contest, entry: Entry, row: Row, turn: int, server: Server | None) -> None:
    try:
        order = order_for(setup.corpora, contest, entry)
        order["options"] |= row["settings"]
        if turn and entry.is_whole_process:  # all that a warm-up leaves to such a process is on disk by now
            order["warm_up"] = None
        row["text_bytes"] = order["text_bytes"]
        setup.corpora.check_disk(order["text_bytes"] * contest.disk_share)
        _read_through(Path(order["source"]))
        with server.serving() if server and entry.needs_server else nullcontext({}) as variables:
            run = measure(order, setup.scratch, float("inf") if entry.is_ours else setup.timeout, variables)
    except TimedOut as reason:
        row |= {"failure": str(reason), "least_seconds": setup.timeout}
    except Unavailable as reason:
        row["failure"] = f"not run: {reason}"
    except Failed as reason:
        row["failure"] = str(reason)
    else:
        if tokens := run.pop("tokens", None):
            _tokens_path(setup, run["digest"]).write_text(json.dumps(tokens))
        row["runs"].append(run)


def _read_through(source: Path) -> None:
    """So that no tool is the one that pays for a cold page cache."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        hash_file(path)


def _tokens_path(setup: Setup, digest: str) -> Path:
    (folder := setup.corpora.folder / "prepared/vocabularies").mkdir(exist_ok=True)
    return folder / f"{digest}.json"


def _judge(setup: Setup, contest: Contest, latest: Row) -> None:
    """Hold every run of the contest against the first entry's first run, also those measured on another day."""
    stored = [
        row for row in results.load(setup.results)["rows"] if results.contest_of(row) == results.contest_of(latest)
    ]
    rows = [row for row in stored if row["runs"] and "digest" in row["runs"][0]]
    reference = next((row for row in rows if row["tool"] == contest.entries[0].tool), None)
    for row in rows:
        if reference is None:
            row["verdict"] = "not compared"
            continue
        ours = _with_tokens(setup, reference["runs"][0])
        verdicts = dict.fromkeys(verdict(ours, _with_tokens(setup, run)) for run in row["runs"])
        if row is reference:
            row["verdict"] = "reference" if len(verdicts) == 1 else "varies between runs"
        else:
            row["verdict"] = "; ".join(verdicts)
        if row["tool"] == latest["tool"]:
            latest["verdict"] = row["verdict"]
    results.save(setup.results, rows)


def _with_tokens(setup: Setup, run: dict[str, Any]) -> dict[str, Any]:
    path = _tokens_path(setup, run["digest"])
    return run | ({"tokens": json.loads(path.read_bytes())} if path.exists() else {})


def _summary(row: Row) -> str:
    label = f"{row['corpus']:<20}{row['task']:<22}{row['tool']:<27}"
    if row["failure"]:
        return label + row["failure"]
    run = row["runs"][-1]
    if "bytes_per_token" in run:
        return f"{label}{run['bytes_per_token']:8.3f} bytes per token"
    figures = (
        f"{run['wall_seconds']:8.2f} s {run['cpu_seconds']:8.2f} CPU s {format_bytes(run['peak_memory_bytes']):>9}"
    )
    surprises = [f"{name}={run[name]}" for name in ("reduced_share", "redone_shards") if run.get(name)]
    return "  ".join([label + figures, row["verdict"] or "", *surprises])
