"""Turn the rows of the sources into shards of documents."""

from dataclasses import dataclass
from typing import Any

from tokenmill.cleaning.masks import apply_masks
from tokenmill.selection.select import SelectedShards, select_documents, shard_outputs
from tokenmill.tasks import CorpusResult, Plan, Results
from tokenmill.tasks.download import DownloadResult
from tokenmill.workspace.run import Run


@dataclass(frozen=True)
class SelectResult(CorpusResult):
    selected: SelectedShards  # before any mask
    documents: dict[str, int] | None

    def facts(self) -> dict[str, Any]:
        return self.selected.findings | ({"documents": self.documents} if self.documents else {})


def perform(run: Run, plan: Plan, earlier: Results) -> SelectResult:
    fetched = earlier.of(DownloadResult).fetched
    selected = select_documents(run, fetched.sources, fetched.files)
    masked = apply_masks(run, plan.job, selected.shards)
    rows, outputs = selected.rows + masked.rows, {}
    if plan.flow == "select" and not plan.cleans:
        outputs["shards"], written = shard_outputs(run, masked.corpus)
        rows += written
    return SelectResult(selected, masked.documents, corpus=masked.corpus, rows=rows, outputs=outputs)
