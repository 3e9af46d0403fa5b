"""Find the files of the sources, and fetch those that lie elsewhere."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile, stamp_of
from tokenmill.corpus.sources.fetching import FetchedFiles, FoundSource, fetch, look_up, source_label
from tokenmill.corpus.sources.folders import local_listing
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.output.publishing.destinations import check_inputs
from tokenmill.output.report.facts import DownloadFacts
from tokenmill.tasks import Plan, Results, StageResult


@dataclass(frozen=True)
class DownloadResult(StageResult):
    fetched: FetchedFiles
    labels: list[str]  # each source as the user wrote it

    def facts(self) -> DownloadFacts:
        facts: DownloadFacts = {"sources": self.labels}
        if self.fetched.hub_commits:
            facts["hub_commits"] = self.fetched.hub_commits
        if self.fetched.iterables:
            facts["iterables"] = [
                {"name": name, "bytes": timing.bytes, "seconds": timing.read_seconds}
                for name, timing in self.fetched.iterables.items()
            ]
        if self.fetched.beside:
            facts["left_out"] = dict(Counter(reason for *_, reason in self.fetched.beside))
        return facts


def perform(run: Run, plan: Plan, earlier: Results) -> DownloadResult:
    labels = [source_label(source, position) for position, source in enumerate(plan.sources)]
    fetched = fetch(run, (plan.find_sources or find_sources)(run, plan), plan.job.sources)
    if plan.saves:
        written = {
            "report": True,
            "shards": plan.kind.writes_shards,
            "tokenizer": plan.learns,
            "dataset": plan.tokenizes,
        }
        parts = [part for part, is_written in written.items() if is_written]
        check_inputs(plan.job.out, parts, [*fetched.files, *_other_inputs(plan)], hub_token=plan.hub_token)
    return DownloadResult(fetched, labels)


def find_sources(run: Run, plan: Plan) -> list[FoundSource]:
    return look_up(run, plan.sources, plan.hub_token, plan.job.out if plan.saves and plan.kind.writes_shards else None)


def _other_inputs(plan: Plan) -> Iterator[SourceFile]:
    """The files of the tokenizer that the run extends or prunes, and of its benchmarks, if they lie on this machine."""
    places = [item.path if isinstance(item, Source) else item for own in plan.sources for item in own.decontaminate]
    if plan.learns and plan.job.tokenizer:
        places += [os.path.join(plan.job.tokenizer, name) for name in ("tokenizer.json", "tokenizer/tokenizer.json")]
        places += [plan.job.tokenizer] if plan.job.tokenizer.endswith(".json") else []
    for place in dict.fromkeys(place for place in places if isinstance(place, str)):
        with suppress(TokenmillError, OSError):
            listing = local_listing(place)
            for path in (Path(listing.root, name) for name in listing.paths):
                yield SourceFile(path, str(path), 0, 0, stamp=stamp_of(path.stat()))
