"""Drop copies, and draw the validation split and the tokenizer's sample."""

from dataclasses import dataclass
from typing import Any

from tokenmill.cleaning.splits import make_splits
from tokenmill.tasks import CorpusResult, Plan, Results
from tokenmill.workspace.run import Run


@dataclass(frozen=True)
class SplitResult(CorpusResult):
    documents: dict[str, int]  # in each split and in the sample
    clusters: list[dict[str, int]]  # the largest: `shard`, `document` and `copies`

    def facts(self) -> dict[str, Any]:
        return {"documents": self.documents}


def perform(run: Run, plan: Plan, earlier: Results) -> SplitResult:
    signatures = {}
    if plan.cleans:
        from tokenmill.tasks.clean import CleanResult

        signatures = earlier.of(CleanResult).signatures
    splits = make_splits(run, plan.sources, earlier.corpus, signatures)
    return SplitResult(splits.documents, splits.clusters, corpus=splits.corpus, drops=splits.drops)
