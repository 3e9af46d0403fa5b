"""Turn the rows of the sources into shards of documents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.selection.drops import DropLog, Drops, RowLog, RowTotals, totals_by_source
from tokenmill.corpus.selection.origins import RunWriter
from tokenmill.corpus.selection.selecting import PlannedSelection, SelectedShards, plan_documents
from tokenmill.corpus.selection.shards import Corpus
from tokenmill.errors import TokenmillError
from tokenmill.output.report.facts import SelectFacts
from tokenmill.tasks import CorpusResult, Plan, Results, StageResult
from tokenmill.tasks.download import DownloadResult


@dataclass(frozen=True)
class SelectResult(CorpusResult):
    selected: SelectedShards

    def facts(self) -> SelectFacts:
        return {**self.selected.findings, "columns": self.selected.text_columns}


@dataclass(frozen=True)
class DeferredSelection(StageResult):
    """The job only tokenizes, and the steps of that stage read the sources. It gives the `SelectResult` too."""

    planned: PlannedSelection


def perform(run: Run, plan: Plan, earlier: Results) -> SelectResult | DeferredSelection:
    fetched = earlier.of(DownloadResult).fetched
    planned = plan_documents(run, fetched.sources, fetched.files)
    if plan.only_tokenizes and _takes_one_pass(run, plan, planned):
        return DeferredSelection(planned)
    return result_of(planned.carry_out(run), earlier)


def result_of(selected: SelectedShards, earlier: Results) -> SelectResult:
    left_out = earlier.of(DownloadResult).fetched.left_out
    drops = sorted([*_unlisted(left_out), *selected.drops], key=lambda own: own.source)
    return SelectResult(selected, corpus=Corpus.of(selected.shards), drops=drops)


def _takes_one_pass(run: Run, plan: Plan, planned: PlannedSelection) -> bool:
    """Either way gives the same rows, so the job goes the way of which the workspace holds something."""
    from tokenmill.tokens.encoding.markers import plan_layout
    from tokenmill.tokens.encoding.one_pass import can_pass, keeps_workers_busy, one_pass_steps

    if not can_pass(planned):
        return False
    steps = one_pass_steps(planned, plan.tokenizer, plan_layout(plan.tokenizer, plan.job)[0], run.budget)
    if any(run.workspace.load(replace(step, stage="tokenize")) for step in steps):
        return True
    sizes = [step.size for step in planned.steps]
    is_even = keeps_workers_busy(max(sizes, default=0), sum(sizes), run.budget.workers) and not plan.is_uneven
    return is_even and not any(map(run.has, planned.steps))


def _unlisted(left_out: Sequence[tuple[int, str, str]]) -> Iterator[Drops]:
    """Each file that was left out of a source, given with its name and its reason, is one dropped row."""
    for source, files in groupby(sorted(left_out), lambda file: file[0]):
        _, names, reasons = zip(*files, strict=True)
        log, runs = DropLog(), RunWriter()
        log.add(len(names), {reason: np.array(reasons) == reason for reason in dict.fromkeys(reasons)})
        runs.add_rows(np.arange(len(names)), np.zeros(len(names), np.int64))
        yield replace(log.finish(), source=source, log=RowLog(names, runs.finish() or ()))


class NothingLeft(Exception):
    """Of a sample, which proves no mistake in the job."""


def check_rows(plan: Plan, results: Results) -> None:
    """Refuse if nothing is left of the corpus, of its train split, or of a source that has a name or a share."""
    if not (selection := results.find(SelectResult)):
        return
    drops = results.drops
    if plan.is_sample:
        if not (RowTotals.of(drops).kept and (results.corpus.training or not plan.learns)):
            raise NothingLeft
        return
    RowTotals.of(drops).check_any_kept("The corpus", described_files(results))
    train = {shard.position for shard in selection.corpus.splits.get("train", ())}
    if train and "train" not in results.corpus.splits:
        lost = RowTotals.of(own for own in drops if own.shard in train)
        raise TokenmillError(f"No document is left in the train split {lost.explanation}")
    for position, totals in enumerate(totals_by_source(drops, len(plan.sources))):
        given, source = plan.job.sources[position], plan.sources[position]
        if source.share or (not isinstance(given, str) and given.model_fields_set != {"path"}):
            totals.check_any_kept(f"Source {source.name}", results.of(DownloadResult).labels[position])


def source_files(results: Results) -> list[SourceFile]:
    downloaded = results.find(DownloadResult)
    return downloaded.fetched.files if downloaded else []


def described_files(results: Results) -> str:
    files = source_files(results)
    return files[0].name if len(files) == 1 else f"{len(files):,} files"
