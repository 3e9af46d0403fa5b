"""The parts of a report that belong to one feature.

A module here has `notes(report)`, which yields (subject, sentence) for the terminal, Prefect and the page. It may have
`advice(report)`, which yields `Advice`. The page includes templates/sections/NAME.html, with the module as `section`.
"""

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType

from tokenmill.output.report.summary import Report, delays, stage_notes


@cache
def modules() -> dict[str, ModuleType]:
    return {module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)}


def notes(report: Report) -> list[tuple[str, str]]:
    """All that a report says in sentences, as (subject, sentence)."""
    return [
        *stage_notes(report),
        *(note for module in modules().values() for note in module.notes(report)),
        *delays(report),
    ]
