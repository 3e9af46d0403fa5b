"""Tokenizers side by side: a part of report.html, and the whole page of `tokenmill compare`."""

from collections.abc import Iterator
from typing import Any

from tokenmill.report import charts
from tokenmill.report.comparison import (
    MEASURE_COLUMNS,
    MEASURES,
    Quality,
    groups,
    is_lossy,
    measure_cells,
    provenance,
    short_names,
    tokenizer_names,
    verdict,
)
from tokenmill.report.markup import Content, Markup, tag
from tokenmill.report.stage_figures import ratio
from tokenmill.report.widgets import chart, definitions, gauge, header, hint, legend, page, row, section, table
from tokenmill.wording import counted, shorten

_LAYOUT_MARKS = str.maketrans({"\n": "↵", "\t": "⇥", "\r": "␍"})


def comparison_page(quality: Quality) -> str:
    names = ", ".join(tokenizer_names(quality))
    return page("tokenmill comparison", header("comparison", verdict(quality), names), quality_sections(quality))


def quality_sections(quality: Quality) -> list[Content]:
    return [_measures(quality), _compression(quality), _splits(quality)]


def _measures(quality: Quality) -> Markup:
    names, grouped = tokenizer_names(quality), groups(quality)
    longest = max(measures["bytes_per_token"] for _, _, group in grouped for measures in group)
    tables = [
        (
            tag("h3", source, " ", tag("small", extent, class_="muted")),
            table(("Tokenizer (size)", *MEASURE_COLUMNS), _measure_rows(names, group, longest)),
        )
        for source, extent, group in grouped
    ]
    meanings = tag("details", tag("summary", "What the measures mean"), definitions(MEASURES.items()))
    return section("Tokenizer quality", provenance(quality), tag("div", tables, class_="measures"), meanings)


def _measure_rows(names: list[str], group: list[dict[str, Any]], longest: float) -> Iterator[Markup]:
    fair = [measures["bytes_per_token"] for measures in group if not is_lossy(measures)]
    for name, measures in zip(names, group, strict=True):
        cells: dict[str, Content] = dict(zip(MEASURE_COLUMNS, measure_cells(measures), strict=True))
        value, label, colour = measures["bytes_per_token"], cells["Bytes/token"], charts.BLUE
        if is_lossy(measures):
            cells["Unknown"], colour = tag("span", cells["Unknown"], class_="lossy"), charts.GREY
        elif value == max(fair) > min(fair):
            label, colour = tag("b", label, class_="best"), charts.TEAL
        cells["Bytes/token"] = gauge([(ratio(value, longest), colour)], label)
        yield row([name, *cells.values()])


def _compression(quality: Quality) -> Markup | None:
    tokenizers = quality["tokenizers"]
    if len({tokenizer["vocab_size"] for tokenizer in tokenizers}) < 2:
        return None
    names = short_names(quality)
    series = [
        [
            charts.Point(name, tokenizer["pipeline"], tokenizer["vocab_size"], measures["bytes_per_token"])
            for name, tokenizer, measures in zip(names, tokenizers, group, strict=True)
        ]
        for _, _, group in groups(quality)
    ]
    return section(
        "Compression against size",
        "A line joins tokenizers that split text alike. Where it flattens, a larger vocabulary saves few tokens.",
        chart(charts.compression(series)),
        legend(zip((shorten(name, 60) for name, _, _ in groups(quality)), charts.SERIES, strict=False)),
    )


def _splits(quality: Quality) -> Markup:
    names = tokenizer_names(quality)
    blocks: list[Content] = []
    for index, source in enumerate(quality["sources"]):
        blocks.append(tag("h3", source["name"]))
        for name, tokenizer in zip(names, quality["tokenizers"], strict=True):
            pieces = tokenizer["sources"][index]["split"]
            label = tag("div", name, tag("small", counted(sum(piece["tokens"] for piece in pieces), "token")))
            blocks.append(
                tag("div", label, tag("p", map(_piece, pieces), class_="tokens", dir="auto"), class_="sample")
            )
    explanation = "Each colour is a token. A red underline marks text of several tokens, and red an unknown token."
    return tag("section", tag("h2", "Sample splits"), hint(explanation), blocks)


def _piece(piece: dict[str, Any]) -> Content:
    text = piece["text"].translate(_LAYOUT_MARKS)
    if not piece["tokens"]:
        return text
    if piece["unknown"]:
        return tag("span", text, class_="unknown", title="unknown")
    if piece["tokens"] > 1:
        return tag("span", text, class_="several", title=f"{piece['tokens']} tokens")
    return tag("span", text)
