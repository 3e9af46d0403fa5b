"""The parts that both pages are built from."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenmill.report.markup import Content, Markup, tag

# A second line of defence: the browser itself refuses scripts and requests.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"


def page(title: str, *content: Content) -> str:
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>{style}</style></head>{tag('body', tag('main', content))}</html>\n"
    )


def header(kind: str, title: str, subtitle: str) -> Markup:
    brand = tag("div", tag("b", "tokenmill"), " ", kind, class_="brand")
    return tag("header", brand, tag("h1", title), tag("p", subtitle, class_="muted"))


def section(title: str, explanation: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), hint(explanation), content)


def hint(text: str) -> Markup | None:
    return tag("p", text, class_="hint") if text else None


def table(columns: Iterable[Content], rows: Iterable[Markup]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", column, scope="col") for column in columns)))
    return tag("div", tag("table", head, tag("tbody", rows)), class_="scroll")


def row(cells: Iterable[Content], kind: str | None = None) -> Markup:
    return tag("tr", (tag("td", cell) for cell in cells), class_=kind)


def gauge(parts: Sequence[tuple[float, str]], label: Content = None, description: str | None = None) -> Markup:
    """A bar of (share, colour) parts, end to end."""
    bars, left = [], 0.0
    for share, colour in parts:
        bars.append(tag("rect", x=f"{left:.1%}", width=f"{share:.1%}", height="100%", fill=colour))
        left += share
    bar = tag("svg", bars, role="img", aria_label=description, aria_hidden=None if description else "true")
    return tag("div", bar, label and tag("span", label), class_="gauge", title=description)


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    items = (tag("span", tag("i", style=f"background:{colour}"), name) for name, colour in entries)
    return tag("div", items, class_="legend")


def chart(svg: Markup) -> Markup:
    return tag("div", svg, class_="chart")


def definitions(entries: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", ((tag("dt", term), tag("dd", text)) for term, text in entries), class_="notes")
