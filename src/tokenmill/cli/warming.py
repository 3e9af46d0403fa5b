"""Loading the kernels before the first stage, so that its figures are those of the work."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill.flows.plan import Plan
    from tokenmill.reports.progress import Display


def warm_up(plan: "Plan", display: "Display") -> None:
    packages = ["words", "training"] * plan.learns + ["encoding"] * plan.tokenizes
    if packages and not plan.job.dask:
        with display.waiting("Loading the kernels (the first run compiles them)"):
            for package in packages:
                import_module(f"tokenmill.{package}.stage").warm_up(plan.tokenizer)
