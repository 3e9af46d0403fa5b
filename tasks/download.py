"""Find the files of the sources, and fetch those that lie elsewhere."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.publishing.destinations import check_inputs
from tokenmill.sources.download import FetchedFiles, download, source_label
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.workspace.inputs import SourceFile, stamp_of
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
        facts["left_out"] = dict(Counter(reason for *_, reason in self.fetched.beside))
        return {name: fact for name, fact in facts.items() if fact}


def perform(run: Run, plan: Plan, earlier: Results) -> DownloadResult:
    labels = [source_label(source, position) for position, source in enumerate(plan.sources)]
    shards_out = plan.job.out if plan.saves and plan.flow == "select" else None
    fetched = download(run, plan.sources, plan.hub_token, given=plan.job.sources, shards_out=shards_out)
    if plan.saves:
        written = {"report": True, "shards": shards_out, "tokenizer": plan.learns, "dataset": plan.tokenizes}
        parts = [part for part, is_written in written.items() if is_written]
        check_inputs(plan.job.out, parts, [*fetched.files, *_changed_tokenizer(plan)], hub_token=plan.hub_token)
    return DownloadResult(fetched, labels)


def _changed_tokenizer(plan: Plan) -> list[SourceFile]:
    """The file of the tokenizer that the run extends or prunes."""
    given = os.path.expanduser(plan.job.tokenizer or "") if plan.learns else ""
    paths = [Path(given, name) for name in ("", "tokenizer.json", "tokenizer/tokenizer.json")] if given else []
    return [SourceFile(path, str(path), 0, 0, stamp=stamp_of(path.stat())) for path in paths if os.path.isfile(path)][
        :1
    ]
