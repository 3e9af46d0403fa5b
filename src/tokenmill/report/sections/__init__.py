"""The parts of a report that belong to one feature.

A module here has `notes(report)`, which yields (subject, sentence) for the terminal, Prefect and the page. It may have
`advice(report)`, which yields `Advice`. The page includes templates/sections/NAME.html, with the module as `section`.
"""

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def modules() -> dict[str, ModuleType]:
    return {module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)}
