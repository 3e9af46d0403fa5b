"""Add up the counts of the shards into one word table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.counting.merging import CountedShard, Merge
from tokenmill.counting.table import TABLE_NAME
from tokenmill.counting.weights import weights_of_shares, whole_weights
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.count import CountResult
from tokenmill.wording import counted
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step


@dataclass(frozen=True)
class MergeResult(StageResult):
    record: Record
    weights: list[float]  # of each source; empty if all count the same

    @property
    def table(self) -> Path:
        return self.record.path(TABLE_NAME)

    @property
    def table_hash(self) -> str:
        return self.record.files[TABLE_NAME].hash

    def facts(self) -> dict[str, Any]:
        return self.record.facts


def perform(run: Run, plan: Plan, earlier: Results) -> MergeResult:
    result, most_bytes = earlier.of(CountResult), plan.job.max_table_size
    sizes = [(shard.source, record.timing.bytes) for shard, record in result.counts]
    by_source = plan.job.weights or weights_of_shares([source.share for source in plan.sources], sizes)
    unit, weights = whole_weights(by_source, [shard for shard, _ in result.counts])
    used = [(record, weight) for (_, record), weight in zip(result.counts, weights, strict=True) if weight]
    shards = [CountedShard(record.folder, weight, record.facts["has_chunks"]) for record, weight in used]
    merge = Merge(shards, unit, result.splitting.pipeline, most_bytes, run.budget.working, run.budget.workers)
    key = make_key(sorted((record.key, weight) for record, weight in used), unit, most_bytes)
    size = sum(file.size for record, _ in used for file in record.files.values())
    [record] = run.execute([Step(f"counts of {counted(len(shards), 'shard')}", key, merge, size)])
    return MergeResult(record, by_source)
