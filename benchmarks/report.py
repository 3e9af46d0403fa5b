"""The tables of docs/benchmarks.md, from results.json. A suite's lie between `<!-- NAME -->` and `<!-- /NAME -->`."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.results import Row, least_seconds, median
from benchmarks.suites import SUITES
from tokenmill.units import MB, format_bytes

_STAGES = ("select", "count", "merge", "train", "tokenize")  # those that grow with the text
_MARKED = re.compile(r"(<!-- (\w+) -->).*?(<!-- /\2 -->)", re.S)


def write_report(path: Path, docs: Path) -> None:
    from benchmarks.chart import draw_chart

    measured = results.load(path)
    if not measured["rows"]:
        raise SystemExit(f"{path} holds no results. Run a suite first.")
    page = docs / "benchmarks.md"
    page.write_text(with_tables(page.read_text("utf-8"), measured), "utf-8")
    draw_chart(measured, docs / "images/benchmark.svg")


def with_tables(page: str, measured: dict[str, Any]) -> str:
    def filled(marked: re.Match[str]) -> str:
        opening, name, closing = marked.groups()
        text = _versions(measured) if name == "versions" else suite_tables(name, measured["rows"])
        return f"{opening}\n{text}\n{closing}"

    return _MARKED.sub(filled, page)


def _versions(measured: dict[str, Any]) -> str:
    return f"The libraries: {', '.join(f'{name} {version}' for name, version in measured['versions'].items())}."


def _where(rows: Iterable[Row]) -> str:
    """The machines of a table's rows, each with its latest day."""
    days: dict[str, set[str]] = {}
    for row in rows:
        machine = "{cores} cores ({processor}, {system}) with {memory_gb} GB of memory".format(**row["machine"])
        days.setdefault(machine, set()).add(row["date"])
    return " ".join(f"Measured on {machine}, {max(on)}." for machine, on in days.items())


def suite_tables(suite: str, all_rows: list[Row]) -> str:
    rows = {(row["corpus"], row["task"], row["tool"]): row for row in all_rows if row["suite"] == suite}
    if not rows:
        return "Not measured."
    contests_on, usual = SUITES[suite]
    corpora = dict.fromkeys([*usual, *(corpus for corpus, _, _ in rows)])
    contests = [
        [rows.get((contest.corpus, contest.task, entry.tool)) for entry in contest.entries]
        for corpus in corpora
        for contest in contests_on(corpus)
    ]
    if suite == "quality":
        return f"{_compression(contests)}\n\n{_where(rows.values())}"
    parts = [_comparison(contests)]
    if ratio := _ratio(rows.get(("wide", "train", "tokenmill")), rows.get(("prose", "train", "tokenmill"))):
        parts.append(f"`wide` takes {ratio} the time of `prose`.")
    if suite == "scale":
        parts += _growth(*(rows.get((corpus, "run", "function")) for corpus in ("grown-1.2", "grown-12")))
    if suite in ("scale", "workers"):
        parts += _stage_times(rows.values())
    return "\n\n".join([*parts, _where(rows.values())])


def _growth(small: Row | None, large: Row | None) -> list[str]:
    if not (small and large and (ratio := _ratio(large, small))):
        return []
    small_stages, large_stages = (
        statistics.median(sum(run["stage_seconds"].values()) for run in row["runs"]) for row in (small, large)
    )
    return [
        f"Ten times the text takes {ratio} the time; counting the stages alone, without the fixed cost of a start, "
        f"{_number(large_stages / small_stages)}x."
    ]


def _stage_times(rows: Iterable[Row]) -> list[str]:
    ours = [row for row in rows if median(row) and "stage_seconds" in row["runs"][0]]
    lines = [
        [f"`{row['corpus']}`", row["tool"]]
        + [_number(_stage_seconds(row, stage)) if stage in row["runs"][0]["stage_seconds"] else "" for stage in _STAGES]
        for row in ours
    ]
    header = ["text", "tool", *(f"{stage}, s" for stage in _STAGES)]
    return [_table(header, lines, numeric=range(2, len(header)))] if lines else []


def _stage_seconds(row: Row, stage: str) -> float:
    return statistics.median(run["stage_seconds"][stage] for run in row["runs"])


def _compression(contests: list[list[Row | None]]) -> str:
    lines = []
    for ours, peer in contests:
        if ours and peer:
            first, second = (median(row, "bytes_per_token") for row in (ours, peer))
            cells = [f"{value:.3f}" if value else row["failure"] for row, value in ((ours, first), (peer, second))]
            gain = f"{first / second - 1:+.2%}" if first and second else ""
            lines.append([f"`{ours['corpus']}`", f"`{ours['task']}`", peer["tool"], *cells, gain])
    header = ["text", "preset", "reference", "tokenmill, bytes per token", "reference, bytes per token", "difference"]
    return _table(header, lines, numeric=range(3, 6))


def _comparison(contests: list[list[Row | None]]) -> str:
    has_tasks = len({row["task"] for contest in contests for row in contest if row}) > 1
    lines = []
    for contest in contests:
        for position, row in enumerate(filter(None, contest)):
            size = f", {format_bytes(row['text_bytes'])}" if row["text_bytes"] else ""
            label = f"`{row['corpus']}`{size}" + f": {row['task']}" * has_tasks
            lines.append(["" if position else label, row["tool"], *_figures(row, contest[0])])
    header = ["text", "tool", "seconds", "range", "runs", "time ratio", "MB/s", "cores used", "peak memory", "result"]
    return _table(header, lines, numeric=range(2, 9))


def _figures(row: Row, reference: Row | None) -> list[str]:
    if (seconds := median(row)) is None:
        least = least_seconds(row)
        bound = [f"over {least:g}", "", "1", _ratio(row, reference)] if least else [""] * 4
        return [*bound, "", "", "", row["failure"]]
    walls = [run["wall_seconds"] for run in row["runs"]]
    notes = [] if row["verdict"] in (None, "reference") else [row["verdict"]]
    first = row["runs"][0]
    if first.get("reduced_share"):
        notes.append(f"word table reduced, affecting {first['reduced_share']:.1%} of the text")
    elif row["suite"] in ("memory", "scale") and "words" in first:
        notes.append(f"word table whole, {first['words']:,} words")
    if row["suite"] == "presets" and "tier" in first:
        notes.append(f"tier {first['tier']}")
    is_limit = row["tool"].startswith("bare read")
    if row["tool"] == "bare read" and reference is not row and (ratio := _ratio(reference, row)):
        notes.append(f"the first tool takes {ratio} as long")
    return [
        _number(seconds),
        f"{_number(min(walls))}–{_number(max(walls))}" if len(walls) > 1 else "",
        str(len(walls)),
        "" if is_limit else _ratio(row, reference),
        _number(row["text_bytes"] / MB / seconds),
        f"{statistics.median(run['cpu_seconds'] / run['wall_seconds'] for run in row['runs']):.1f}",
        format_bytes(max(run["peak_memory_bytes"] for run in row["runs"])),
        "; ".join(notes + [f"`{name}={value}`" for name, value in row["settings"].items()]),
    ]


def _ratio(above: Row | None, below: Row | None) -> str:
    top, bottom = least_seconds(above), median(below)
    return f"{'' if median(above) else 'over '}{_number(top / bottom)}x" if top and bottom else ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]], numeric: range) -> str:
    rule = ["---:" if column in numeric else "---" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))
