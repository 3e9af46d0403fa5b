"""The stages, in their order. The functions, the commands and the deployments all run this chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from tokenmill.core.collector import no_collections
from tokenmill.errors import held_warnings
from tokenmill.tasks import Plan, Results

if TYPE_CHECKING:
    from tokenmill.core.workspace.run import Run


@dataclass(frozen=True)
class Stage:
    name: str  # of its module in tasks/, which is imported only if the stage runs
    when: Callable[[Plan], bool] = lambda plan: True
    # What its cost follows, for estimates. The words are the distinct ones, of the corpus or of each shard.
    grows_with: Literal["rows", "words", "words of shards", "nothing"] = "rows"


CHAIN = (
    Stage("download"),
    Stage("select"),
    Stage("clean", when=lambda plan: plan.cleans),
    Stage("split", when=lambda plan: plan.splits),
    Stage("mask", when=lambda plan: plan.masks),
    Stage("count", when=lambda plan: plan.learns, grows_with="words of shards"),
    Stage("merge", when=lambda plan: plan.learns, grows_with="words"),
    Stage("train", when=lambda plan: plan.learns, grows_with="words"),
    Stage("tokenize", when=lambda plan: plan.tokenizes),
    Stage("evaluate", when=lambda plan: plan.learns and plan.saves, grows_with="nothing"),
    Stage("publish", when=lambda plan: plan.saves),
)
STAGES = tuple(stage.name for stage in CHAIN)


def run_chain(
    run: Run,
    plan: Plan,
    *before_stage: Callable[[str], None],
    stages: Sequence[Stage] = CHAIN,
    earlier: Results | None = None,
) -> Results:
    from tokenmill.core.workspace.source_files import blaming_changes
    from tokenmill.tasks.select import check_rows, source_files

    _pass_on_warnings(run)
    for warning in plan.warnings:
        run.warn(warning)
    results = earlier or Results()
    for stage in stages:
        if stage.when(plan):
            with no_collections():
                perform = import_module(f"tokenmill.tasks.{stage.name}").perform
            for prepare in before_stage:
                prepare(stage.name)
            with run.stage(stage.name) as log, blaming_changes(source_files(results)):
                result = perform(run, plan, results)
                log.facts.update(result.facts())
                _pass_on_warnings(run)
            results = results.adding(result)
            check_rows(plan, results)
    return results


def _pass_on_warnings(run: Run) -> None:
    with held_warnings() as held:
        while held:
            run.warn(held.pop(0))
