"""The HTML pages, from the Jinja templates in templates/."""

import re
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemBytecodeCache, ModuleLoader, PackageLoader, StrictUndefined
from markupsafe import Markup

from tokenmill import wording
from tokenmill.output.report import charts, cleaning_section, comparison, sections, summary
from tokenmill.output.report.facts import Quality
from tokenmill.output.report.schema import Report, facts_of, stage_named
from tokenmill.output.report.stage_figures import ratio
from tokenmill.units import format_bytes

# Compiling the templates takes longer than a small run does. A wheel has them as modules, and a checkout caches them.
_BUILT = Path(__file__).with_name("built")


def run_page(report: Report) -> str:
    template = _environment().get_template("report.html")
    return template.render(report=report, facts=facts_of(report), version=report.get("tokenmill_version"))


def comparison_page(quality: Quality) -> str:
    return _environment().get_template("compare.html").render(quality=quality, version=quality.get("tokenmill_version"))


def build_templates() -> None:
    """For the wheel's build."""
    _environment().compile_templates(_BUILT, zip=None, ignore_errors=False)


@cache
def _environment() -> Environment:
    is_built = _BUILT.is_dir()
    environment = Environment(
        loader=ModuleLoader(_BUILT) if is_built else PackageLoader(__package__),
        # Raise the number when the options here change.
        bytecode_cache=None if is_built else FileSystemBytecodeCache(pattern="tokenmill-1-%s.cache"),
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
        "cleaning": cleaning_section,
        "sections": sections,
        "stage_named": stage_named,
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


def _printable(value: object) -> object:
    return wording.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
