"""Find the files of the sources, and fetch those that lie elsewhere."""

from dataclasses import dataclass
from typing import Any

from tokenmill.sources.download import FetchedFiles, download, source_label
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.workspace.run import Run


@dataclass(frozen=True)
class DownloadResult(StageResult):
    fetched: FetchedFiles
    labels: list[str]  # each source as the user wrote it

    def facts(self) -> dict[str, Any]:
        iterables = [
            {"name": name, "bytes": timing.bytes, "seconds": timing.read_seconds}
            for name, timing in self.fetched.iterables.items()
        ]
        facts = {"sources": self.labels, "hub_commits": self.fetched.hub_commits, "iterables": iterables}
        return {name: fact for name, fact in facts.items() if fact}


def perform(run: Run, plan: Plan, earlier: Results) -> DownloadResult:
    labels = [source_label(source, position) for position, source in enumerate(plan.sources)]
    return DownloadResult(download(run, plan.sources, plan.hub_token, is_corpus=True), labels)
