"""Write the documents that cleaning kept as Parquet files. Without cleaning, `select` writes them itself."""

from tokenmill.selection.select import shard_outputs
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.workspace.run import Run


def perform(run: Run, plan: Plan, earlier: Results) -> StageResult:
    files, rows = shard_outputs(run, earlier.corpus)
    return StageResult(rows=rows, outputs={"shards": files})
