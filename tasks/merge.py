"""Add up the counts of the shards into one word table."""

from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Facts, Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, Work
from tokenmill.learning.counting.merging import (
    CountFile,
    SumFacts,
    TableFacts,
    TableLimit,
    add_counts,
    split_chunks,
    write_table,
)
from tokenmill.learning.counting.table import CHUNKS_NAME, TABLE_NAME, WORDS_NAME
from tokenmill.learning.counting.weights import weights_of_shares, whole_weights
from tokenmill.output.report.facts import MergeFacts
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.count import CountResult
from tokenmill.tokenizer.base import TokenizerJson
from tokenmill.units import MB
from tokenmill.wording import counted

_FILES_PER_STEP = 64
_SPLIT_BYTES, _MOST_SPLIT_PARTS = 4 * MB, 64


@dataclass(frozen=True)
class MergeResult(StageResult):
    record: Record[TableFacts]
    weights: list[float]  # of each source; empty if all count the same

    @property
    def table(self) -> Path:
        return self.record.path(TABLE_NAME)

    @property
    def table_hash(self) -> str:
        return self.record.files[TABLE_NAME].hash

    def facts(self) -> MergeFacts:
        return self.record.facts


def perform(run: Run, plan: Plan, earlier: Results) -> MergeResult:
    """Counts are added up as a tree, so that only the last few files meet in a single step."""
    result = earlier.of(CountResult)
    sizes = [(shard.source, record.timing.bytes) for shard, record in result.counts]
    by_source = plan.job.weights or weights_of_shares([source.share for source in plan.sources], sizes)
    unit, weights = whole_weights(by_source, [shard for shard, _ in result.counts])
    used = [(record, weight) for (_, record), weight in zip(result.counts, weights, strict=True) if weight]
    files = [_file(record, WORDS_NAME, weight) for record, weight in used]
    if chunks := [_file(record, CHUNKS_NAME, weight) for record, weight in used if record.facts["has_chunks"]]:
        files += _split(run, chunks, result.splitting.pipeline)
    files = _fewer(run, files, "words")
    limit = TableLimit(plan.job.max_table_size, plan.tokenizer.spec["model"]["type"] == "Unigram")
    key = make_key(sorted((record.key, weight) for record, weight in used), unit, limit.given or astuple(limit))
    work = partial(write_table, files, unit, limit, run.budget.working)
    [record] = run.execute([_step(f"word table of {counted(len(used), 'shard')}", key, work, files)])
    return MergeResult(record, by_source)


def _split(run: Run, chunks: list[CountFile], pipeline: TokenizerJson) -> list[CountFile]:
    """What the compiled code left to `tokenizers` is split once for each distinct chunk."""
    [distinct] = _add(run, [_fewer(run, chunks, "unsplit text")], "unsplit text")
    size = distinct.facts["word_bytes"]
    parts = min(size // _SPLIT_BYTES + 1, _MOST_SPLIT_PARTS)
    memory = run.budget.working // min(parts, run.budget.workers)
    steps = [
        Step(
            f"split part {part + 1} of {parts}",
            make_key("split", distinct.key, part, parts),
            partial(split_chunks, distinct.path(WORDS_NAME), part, parts, pipeline, memory),
            size // parts,
        )
        for part in range(parts)
    ]
    return [_file(record) for record in run.execute(steps)]


def _fewer(run: Run, files: list[CountFile], what: str) -> list[CountFile]:
    while len(files) > _FILES_PER_STEP:
        groups = [files[start : start + _FILES_PER_STEP] for start in range(0, len(files), _FILES_PER_STEP)]
        files = [replace(_file(sums), largest_batch=sums.facts["largest_batch"]) for sums in _add(run, groups, what)]
    return files


def _add(run: Run, groups: list[list[CountFile]], what: str) -> list[Record[SumFacts]]:
    memory = run.budget.working // min(len(groups), run.budget.workers)
    steps = [
        _step(
            f"add {what}, group {number} of {len(groups)}",
            make_key("add", [(file.step, file.path.name, file.weight) for file in group]),
            partial(add_counts, group, memory),
            group,
        )
        for number, group in enumerate(groups, 1)
    ]
    return run.execute(steps)


def _step(label: str, key: str, work: Work[Facts], files: list[CountFile]) -> Step[Facts]:
    return Step(label, key, work, sum(file.size for file in files), after=tuple(file.step for file in files))


def _file(record: Record, name: str = WORDS_NAME, weight: int = 1) -> CountFile:
    return CountFile(record.path(name), record.files[name].size, record.key, weight)
