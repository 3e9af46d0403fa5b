"""Running selection on local files, for tests."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.job import make_job
from tokenmill.selection.reading import ShardReader, settle_rows
from tokenmill.selection.select import select_documents
from tokenmill.selection.shards import Corpus, SourceFile
from tokenmill.sources.folders import local_file
from tokenmill.workspace.budget import plan_budget
from tokenmill.workspace.run import Run
from tokenmill.workspace.store import Workspace


@dataclass
class Selected:
    run: Run
    corpus: Corpus

    def table(self, shards=None):
        shards = self.corpus.splits["train"] if shards is None else shards
        readers = [ShardReader(shard, keep=True) for shard in shards]
        batches = [batch for reader in readers for batch in reader]
        settle_rows(self.run, shards, [reader.tally for reader in readers])
        return pa.Table.from_batches(batches)

    def texts(self, shards=None):
        return self.table(shards)["text"].to_pylist()

    @property
    def facts(self):
        return self.run.log.stages["select"].facts

    @property
    def warnings(self):
        return "\n".join(self.run.log.warnings)

    @property
    def redone(self):
        return [record.label for record in self.run.log.stages["select"].records if not record.cached]

    @property
    def skipped(self):
        with open(self.facts["skipped_file"], encoding="utf-8") as file:
            return [json.loads(line) for line in file]


def select(*paths, workers=1, **settings):
    run = Run(Workspace.open(), plan_budget(None, workers))
    files = [SourceFile(path, str(path), path.stat().st_size, 0, stamp=local_file(str(path)).stamp) for path in paths]
    return Selected(run, select_documents(run, make_job(settings), files))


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
