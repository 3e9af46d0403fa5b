"""The HTML pages, from the Jinja templates in templates/."""

import re
from functools import cache, partial
from typing import Any

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader, StrictUndefined
from markupsafe import Markup

from tokenmill import wording
from tokenmill.output.report import charts, comparison, sections, summary
from tokenmill.output.report.stage_figures import ratio
from tokenmill.units import format_bytes


def run_page(report: summary.Report) -> str:
    facts = partial(summary.stage_facts, report)
    return _environment().get_template("report.html").render(report=report, facts=facts, sections=sections.modules())


def comparison_page(quality: comparison.Quality) -> str:
    return _environment().get_template("compare.html").render(quality=quality)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        # Compiling the templates takes longer than a small run does. Raise the number when the options here change.
        bytecode_cache=FileSystemBytecodeCache(pattern="tokenmill-1-%s.cache"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "charts": charts,
        "comparison": comparison,
        "summary": summary,
        "notes": sections.notes,
        "ratio": ratio,
        "zip": zip,
    }
    environment.filters |= {
        "bytes": format_bytes,
        "counted": wording.counted,
        "number": "{:,}".format,
        "seconds": wording.format_seconds,
        "share": wording.format_share,
        "shorten": wording.shorten,
        "split_at_options": re.compile(r"(--[a-z-]+(?: \d\w*)?)").split,
    }
    return environment


def _printable(value: Any) -> Any:
    return wording.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
