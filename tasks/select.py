"""Turn the rows of the sources into shards of documents."""

from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.selection.accounting import RowTotals, totals_by_source
from tokenmill.selection.select import SelectedShards, select_documents
from tokenmill.selection.shards import Corpus
from tokenmill.tasks import CorpusResult, Plan, Results
from tokenmill.tasks.download import DownloadResult
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.run import Run


@dataclass(frozen=True)
class SelectResult(CorpusResult):
    selected: SelectedShards

    def facts(self) -> dict[str, Any]:
        return self.selected.findings


def perform(run: Run, plan: Plan, earlier: Results) -> SelectResult:
    fetched = earlier.of(DownloadResult).fetched
    selected = select_documents(run, fetched.sources, fetched.files)
    return SelectResult(selected, corpus=Corpus.of(selected.shards), drops=selected.drops)


def check_rows(plan: Plan, results: Results) -> None:
    """Refuse if nothing is left of the corpus, of its train split, or of a source that has a name or a share."""
    if not (selection := results.find(SelectResult)):
        return
    drops = results.drops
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
