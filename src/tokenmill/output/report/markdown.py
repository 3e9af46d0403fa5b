"""A report as Prefect artifacts."""

import base64
import re
from collections.abc import Iterable

from tokenmill.output.report.charts import timeline
from tokenmill.output.report.schema import Report
from tokenmill.output.report.sections import notes
from tokenmill.output.report.summary import NO_ADVICE, STAGE_COLUMNS, headline, stage_rows, warnings
from tokenmill.wording import printable

# What could start markup, and what a bare URL or an e-mail address needs to become a link.
_ACTIVE = re.compile(r"[\\`*_\[\]<>#|~&!$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_PANE_WIDTH = 560  # the UI shrinks a wider picture, and its labels with it


def artifacts(report: Report) -> dict[str, str]:
    """Markdown by artifact key."""
    return {
        "tokenmill-stages": _stages(report),
        "tokenmill-timeline": _timeline(report),
        "tokenmill-advice": _advice(report),
    }


def _stages(report: Report) -> str:
    rows = [list(STAGE_COLUMNS), [":--", *["--:"] * (len(STAGE_COLUMNS) - 1)]]
    for row in stage_rows(report):
        strong = row[0] == report["slowest_stage"]
        rows.append([f"**{_text(cell)}**" if strong and cell else _text(cell) for cell in row])
    middle = STAGE_COLUMNS.index("Cores")  # the UI's pane is too narrow for all the columns
    halves = (slice(1, middle), slice(middle, None))
    tables = ["\n".join(_table_row([row[0], *row[half]]) for row in rows) for half in halves]
    facts = [f"- **{subject}:** {_text(text)}" for subject, text in notes(report)]
    return _blocks("## Stages", _text(headline(report)), *tables, "\n".join(facts))


def _timeline(report: Report) -> str:
    image = base64.b64encode(timeline(report, _PANE_WIDTH).encode()).decode()
    return _blocks(
        "## Timeline",
        f"![When each stage and task ran](data:image/svg+xml;base64,{image})",
        "A pale band is a stage, and a bar is a task. The slowest stage is amber, and unusually slow tasks are red.",
    )


def _advice(report: Report) -> str:
    blocks = ["## Advice"] if report["advice"] else ["## Advice", NO_ADVICE]
    for advice in report["advice"]:
        blocks += [f"### {_text(advice['title'])}", f"**Measured:** {_text(advice['finding'])}"]
        blocks.append(f"**To change:** {_text(advice['remedy'])}")
    if report["warnings"]:
        blocks += ["## Warnings", *(f"**Warning:** {_text(message)}" for message in warnings(report))]
    return _blocks(*blocks)


def _text(text: str) -> str:
    """Safe anywhere but at the start of a line."""
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def _table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _blocks(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"
