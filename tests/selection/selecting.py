"""Running selection on local files, for tests."""

import json
import os
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from tests.stages import perform, plan_of
from tokenmill.core.workspace.budget import plan_budget
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile, stamp_of
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.selection.drops import RowTotals
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.sources.fetching import FetchedFiles
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.download import DownloadResult
from tokenmill.tasks.select import check_rows


@dataclass
class Selected:
    run: Run
    plan: Plan
    results: Results

    @property
    def corpus(self):
        return self.results.corpus

    def table(self, shards=None):
        shards = self.corpus.splits["train"] if shards is None else shards
        readers = [ShardReader(shard, keep=True) for shard in shards]
        batches = [batch for reader in readers for batch in reader]
        blanks = [reader.shard.in_place(reader.blanks.finish()) for reader in readers if reader.blanks.counts]
        self.results = Results((*self.results.stages, StageResult(drops=blanks)))
        check_rows(self.plan, self.results)
        return pa.Table.from_batches(batches)

    def texts(self, shards=None):
        return self.table(shards)["text"].to_pylist()

    @property
    def facts(self):
        rows = RowTotals.of(self.results.drops)
        totals = {"read": rows.read, "kept": rows.kept, "dropped": rows.dropped}
        return self.run.log.stages["select"].facts | {"rows": totals}

    @property
    def warnings(self):
        return "\n".join(self.run.log.warnings)

    @property
    def redone(self):
        return [record.label for stage in self.run.log.stages.values() for record in stage.records if not record.cached]

    @property
    def skipped(self):
        with open(self.facts["skipped_file"], encoding="utf-8") as file:
            return [json.loads(line) for line in file]


def select(*paths, workers=1, **settings):
    """The job's one source is the file, or the files' folder, of which just these are listed, in this order."""
    run = Run(Workspace.open(), plan_budget(None, workers))
    files = [SourceFile(path, str(path), path.stat().st_size, 0, stamp=stamp_of(path.stat())) for path in paths]
    plan = plan_of(run, os.path.commonpath(paths), flow="train" if "sample" in settings else "select", **settings)
    downloaded = DownloadResult(FetchedFiles(files, list(plan.sources), {}, {}), ["files"])
    return Selected(run, plan, perform(run, plan, "select", *["split"] * plan.splits, earlier=[downloaded]))


def texts(*paths, **settings):
    return select(*paths, **settings).texts()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path
