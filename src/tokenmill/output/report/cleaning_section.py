"""What cleaning dropped: a funnel, the histograms of signals and scores, languages, benchmarks and clusters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from markupsafe import Markup

from tokenmill.output.report.advice import make_advice
from tokenmill.output.report.charts import BLUE, GREY, RED, tag
from tokenmill.output.report.schema import Advice, Report, facts_of, stage_named
from tokenmill.wording import counted, format_seconds, format_share

if TYPE_CHECKING:
    from tokenmill.corpus.cleaning.judging import SourceFigures
    from tokenmill.corpus.cleaning.scores import ScoreFigures
    from tokenmill.output.provenance.recording import KeptExample

_WIDTH, _HEIGHT, _MARGIN, _TOP, _BOTTOM = 300, 112, 14, 16, 92
_LISTED = 5
_NO_TEXT = ("not_a_page", "git", "binary")  # every crawl and repository is full of these
_ADDRESSES = {"email": "email", "ip": "IP"}
_LEAST_COSTLY_SECONDS = 10


class FunnelRow(NamedTuple):
    name: str
    dropped: int
    left: int
    limit: str = ""


class _Limit(TypedDict):
    limit: float
    is_minimum: bool


def notes(report: Report) -> Iterator[tuple[str, str]]:
    yield from _replaced_addresses(report)
    facts = facts_of(report).get("clean", {})
    if without_host := sum(source.get("without_host", 0) for source in facts.get("sources", ())):
        yield "Domains", f"the block list cannot apply to {counted(without_host, 'row')} whose url names no host"
    found: dict[str, int] = {}
    for source in facts.get("sources", ()):
        for code, count in source.get("language", {}).get("found", {}).items():
            found[code] = found.get(code, 0) + count
    if found:
        commonest = sorted(found.items(), key=lambda item: -item[1])[:_LISTED]
        yield "Languages", ", ".join(f"{code} {format_share(n / sum(found.values()))}" for code, n in commonest)
    if benchmarks := facts.get("benchmarks"):
        hit = sorted(((name, of["hits"]) for name, of in benchmarks.items() if of["hits"]), key=lambda item: -item[1])
        listed = [f"{name} in {counted(hits, 'document')}" for name, hits in hit[:_LISTED]]
        listed += [f"{len(hit) - _LISTED:,} more"] if len(hit) > _LISTED else []
        yield (
            "Benchmarks",
            f"found {', '.join(listed)}"
            if hit
            else f"no document overlaps the {counted(len(benchmarks), 'benchmark')}",
        )


def _replaced_addresses(report: Report) -> Iterator[tuple[str, str]]:
    if replaced := facts_of(report).get("mask", {}).get("replaced"):
        counts = [f"{n:,} {_ADDRESSES[kind]} address{'' if n == 1 else 'es'}" for kind, n in replaced.items()]
        yield "Masks", f"replaced {' and '.join(counts)}"


def advice(report: Report) -> Iterator[Advice]:
    yield from _most_rows_dropped(report)
    stage = stage_named(report, "clean")
    if not stage:
        return
    for source in facts_of(report)["clean"].get("sources", ()):
        yield from _one_rule_dominates(source)
    identifying = [task for task in stage["task_list"] if task["label"].startswith("identify ")]
    seconds = sum(task["wall_seconds"] for task in identifying)
    if (
        seconds >= _LEAST_COSTLY_SECONDS
        and stage["name"] == report["slowest_stage"]
        and 2 * seconds >= sum(task["wall_seconds"] for task in stage["task_list"])
    ):
        yield make_advice(
            "slow_language",
            "clean",
            "Finding the languages took most of the time",
            f"The clean stage took {format_seconds(stage['wall_seconds'])}, most of it for the language model.",
            "If the source has a column with the language, use --where on that instead of --language. "
            "Otherwise keep the --workspace: the languages are stored, and another choice of them reads no text.",
        )


def _most_rows_dropped(report: Report) -> Iterator[Advice]:
    """That may be just what was wanted, but only a look at the rows can tell."""
    for source in facts_of(report).get("select", {}).get("rows_by_source", ()):
        dropped = {reason: rows for reason, rows in source["dropped"].items() if reason not in _NO_TEXT}
        if sum(dropped.values()) > source["kept"]:
            reason, rows = max(dropped.items(), key=lambda item: item[1])
            yield make_advice(
                "most_rows_dropped",
                None,
                f"Most rows of {source['name']} were dropped",
                f"{sum(dropped.values()):,} were dropped and {source['kept']:,} stayed. The commonest reason is "
                f"{reason}, with {counted(rows, 'row')}.",
                f"Look at them with tokenmill show OUT --dropped {reason}. If they should have stayed, change the "
                "setting behind that reason.",
            )


def _one_rule_dominates(source: SourceFigures) -> Iterator[Advice]:
    """For one rule that does nearly all of the dropping. Rules that drop most of a source have their own advice."""
    quality = source.get("quality")
    if not quality or quality["dropped"] < 100 or not 0.25 <= quality["dropped"] / quality["judged"] <= 0.5:
        return
    worst = max((rule for signal in quality["signals"] for rule in signal["rules"]), key=lambda rule: rule["failing"])
    if worst["failing"] >= 0.8 * quality["dropped"]:
        yield make_advice(
            "one_rule_dominates",
            "clean",
            f"One quality rule drops much of {source['name']}",
            f"{format_share(worst['failing'] / quality['judged'])} of its documents fail "
            f"{worst['threshold']}={worst['limit']:g}, and the other rules add little.",
            f"Look at them with tokenmill show OUT --dropped {worst['reason']}. If they are good text, change "
            f"{worst['threshold']} in --quality-thresholds: the signals are stored, so no text is measured again.",
        )


def funnel(report: Report) -> list[FunnelRow]:
    """The reasons in the order in which they apply: selection's, then cleaning's, then those of tokenizing."""
    rows = facts_of(report)["select"]["rows"]
    order = [*facts_of(report)["clean"]["reasons"], "duplicate", "held_out_input", "near_duplicate"]
    reasons = list(rows["dropped"])
    first = next((at for at, reason in enumerate(reasons) if reason in order), len(reasons))
    later = [reason for reason in reasons[first:] if reason not in order]
    limits: dict[str, dict[str, None]] = {}
    for source in report.get("provenance", {}).get("sources", ()):
        for dropped in source["dropped"]:
            if limit := dropped.get("limit"):
                limits.setdefault(dropped["reason"], {})[limit] = None
    funnel = [FunnelRow("rows read", 0, rows["read"])]
    for reason in (*reasons[:first], *(reason for reason in order if reason in reasons), *later):
        count = rows["dropped"][reason]
        funnel.append(FunnelRow(reason, count, funnel[-1].left - count, "; ".join(limits.get(reason, ()))))
    return [*funnel, FunnelRow("rows kept", 0, rows["kept"])]


def score_histogram(score: ScoreFigures) -> Markup:
    """A limit beyond all scores has no place in the chart."""
    least, edges = score["least"], score["edges"]
    rules = [_Limit(limit=least, is_minimum=True)] if least is not None and edges[0] <= least <= edges[-1] else []
    return histogram("score", edges, score["counts"], rules)


def clusters(report: Report) -> list[KeptExample]:
    return list(report.get("provenance", {}).get("clusters", ()))


def histogram(name: str, edges: Sequence[float], counts: Sequence[int], rules: Sequence[_Limit]) -> Markup:
    """Bars beyond a threshold are red. Heights go by the square root, so that the rare values near one show."""
    grows = edges[-1] - edges[-2] > 2 * (edges[1] - edges[0])  # as the bins of a count of words do
    scale = math.log if grows else float
    span = (_WIDTH - 2 * _MARGIN) / (scale(edges[-1]) - scale(edges[0]))

    def x(value: float) -> float:
        return _MARGIN + (scale(max(value, edges[0])) - scale(edges[0])) * span

    marks = [tag("line", x1=_MARGIN, x2=_WIDTH - _MARGIN, y1=_BOTTOM, y2=_BOTTOM, stroke=GREY, opacity=0.4)]
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        if count:
            middle, height = (low + high) / 2, max((_BOTTOM - _TOP) * math.sqrt(count / max(counts)), 1)
            fails = any(middle < rule["limit"] if rule["is_minimum"] else middle > rule["limit"] for rule in rules)
            values = f"{_number(low)} and above" if high == edges[-1] else f"{_number(low)} to {_number(high)}"
            title = tag("title", f"{values}: {counted(count, 'document')}")
            box = {"x": x(low), "y": _BOTTOM - height, "width": x(high) - x(low) - 1, "height": height}
            marks.append(tag("rect", title, fill=RED if fails else BLUE, **box))
    for rule in rules:
        at = x(rule["limit"])
        marks.append(tag("line", x1=at, x2=at, y1=_TOP - 2, y2=_BOTTOM, stroke=RED, stroke_dasharray="3 2"))
        marks.append(tag("text", _number(rule["limit"]), x=at, y=_TOP - 5, text_anchor="middle", fill=RED))
    for edge, anchor in ((edges[0], "start"), (edges[len(edges) // 2], "middle"), (edges[-1], "end")):
        marks.append(tag("text", _number(edge), x=x(edge), y=_HEIGHT - 5, text_anchor=anchor, fill=GREY))
    description = f"How many documents have each value of: {name}"
    return tag("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=description, font_size=11)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
