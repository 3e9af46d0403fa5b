"""Drop copies, and draw the validation split and the tokenizer's sample."""

from dataclasses import dataclass
from functools import partial

from tokenmill.core.workspace.run import Run
from tokenmill.corpus.splits.copies import CopyCluster
from tokenmill.corpus.splits.dividing import make_splits
from tokenmill.corpus.splits.hashes import Screen
from tokenmill.job import Source
from tokenmill.output.report.facts import SplitFacts
from tokenmill.tasks import CorpusResult, Plan, Results


@dataclass(frozen=True)
class SplitResult(CorpusResult):
    documents: dict[str, int]  # in each split and in the sample
    clusters: list[CopyCluster]  # the largest

    def facts(self) -> SplitFacts:
        return {"documents": self.documents}


def perform(run: Run, plan: Plan, earlier: Results) -> SplitResult:
    signatures = {}
    if plan.cleans:
        from tokenmill.tasks.clean import CleanResult

        signatures = earlier.of(CleanResult).signatures
    splits = make_splits(run, plan.sources, earlier.corpus, signatures, partial(_screen, plan))
    return SplitResult(splits.documents, splits.clusters, corpus=splits.corpus, drops=splits.drops)


def _screen(plan: Plan, source: Source) -> Screen | None:
    if not (source.example_columns and plan.tokenizes):
        return None
    from tokenmill.tokens.fine_tuning.screening import screen_for

    return screen_for(plan.job, plan.base, source)
