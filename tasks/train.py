"""Learn a vocabulary from the word table, or extend or prune one."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step
from tokenmill.job import Job
from tokenmill.learning.families import Limits, TrainingResources
from tokenmill.learning.trainer import (
    EXTENDED_NAME,
    TRAINING_VERSION,
    LearnedFacts,
    extend_base,
    train_sizes,
)
from tokenmill.output.report.facts import TrainFacts
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.count import CountResult
from tokenmill.tasks.merge import MergeResult
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.saving import ID_MAP_NAME, NEW_TOKENS_NAME, tokenizer_files

if TYPE_CHECKING:
    from tokenmill.learning.pruning.pruning_steps import CostFacts


@dataclass(frozen=True)
class TrainResult(StageResult):
    tokenizers: list[Base]  # those that the report compares; the last is the job's result
    base: Base
    records: list[Record[LearnedFacts]]
    cost: "CostFacts | None" = None  # of pruning

    def facts(self) -> TrainFacts:
        sizes = [size for record in self.records for size in record.facts["vocab_sizes"]]
        model = self.base.spec["model"]["type"]
        facts: TrainFacts = {**self.records[-1].facts, "base": self.base.name, "model": model, "vocab_sizes": sizes}
        return {**facts, **self.cost} if self.cost else facts


def perform(run: Run, plan: Plan, earlier: Results) -> TrainResult:
    if plan.job.superwords:
        return _train_superwords(run, plan.job, plan.tokenizer, earlier.of(CountResult), earlier.of(MergeResult))
    if plan.kind.learns == "prune":
        return _prune(run, plan, earlier)
    if plan.kind.learns == "extend":
        return _extend(run, plan.job, plan.tokenizer, earlier.of(MergeResult))
    return _train(run, plan, earlier.of(MergeResult))


def _train(run: Run, plan: Plan, words: MergeResult) -> TrainResult:
    """One tokenizer for each of the job's sizes, in ascending order."""
    job, base = plan.job, plan.tokenizer
    sizes, kind = sorted(set(job.vocab_size)), base.spec["model"]["type"]
    trained, records = [], []
    # Unigram trains each size anew. One at a time, since each may use all the memory.
    for group in [[size] for size in sizes] if kind == "Unigram" else [sizes]:
        label = f"{kind}, {' and '.join(f'{size:,}' for size in group)} tokens"
        work = partial(train_sizes, base, words.table, group, _limits(job), _resources(run))
        step = Step(label, _key(job, base, words, group), work, group[-1], "tokens", after=(words.record.key,))
        records += run.execute([step])
        trained += [_read(f"tokenizer-{size}", records[-1].path(f"{size}.json"), base) for size in group]
    return TrainResult(trained, base, records, outputs={"tokenizer": _files(trained)} if plan.saves else {})


def _train_superwords(run: Run, job: Job, base: Base, counted: CountResult, words: MergeResult) -> TrainResult:
    """Each size has its own point at which the merges begin to span words, so each is trained anew."""
    from tokenmill.learning.superwords.sample import take_sample
    from tokenmill.learning.superwords.training import SUPERWORDS_VERSION, train_superwords

    sizes = [(shard, record.timing.bytes) for shard, record in counted.counts]
    sample, keys = take_sample(run, sizes, words.weights, job.seed)
    trained, records = [], []
    for size in sorted(set(job.vocab_size)):
        key = _key(job, base, words, SUPERWORDS_VERSION, keys, [part.weight for part in sample], size, job.superwords)
        work = partial(train_superwords, base, words.table, sample, size, job.superwords, _limits(job), _resources(run))
        step = Step(f"SuperBPE, {size:,} tokens", key, work, size, "tokens", after=(words.record.key, *keys))
        records += run.execute([step])
        trained.append(_read(f"tokenizer-{size}", records[-1].path(f"{size}.json"), base))
    return TrainResult(trained, base, records, outputs={"tokenizer": _files(trained)})


def _extend(run: Run, job: Job, base: Base, words: MergeResult) -> TrainResult:
    """The base with `job.new_tokens` more tokens. Its outputs tell which old ids each new token is made of."""
    count = job.new_tokens or 0
    key = _key(job, base, words, "extend", count, base.new_special_tokens)
    work = partial(extend_base, base, words.table, count, _limits(job), _resources(run))
    [record] = run.execute([Step(f"BPE, {count:,} new tokens", key, work, count, "tokens")])
    extended = _read(f"{base.name}, extended", record.path(EXTENDED_NAME), base)
    files = _files([extended]) | {f"tokenizer/{NEW_TOKENS_NAME}": record.path(NEW_TOKENS_NAME).read_bytes()}
    return TrainResult([base, extended], base, [record], outputs={"tokenizer": files})


def _prune(run: Run, plan: Plan, earlier: Results) -> TrainResult:
    """The base, cut down to the job's size. Its outputs map the old ids to the new."""
    from tokenmill.learning.pruning.pruning_steps import PRUNED_NAME, PRUNING_VERSION, measure_cost, prune_base

    job, base, words, corpus = plan.job, plan.tokenizer, earlier.of(MergeResult), earlier.corpus
    [size] = job.vocab_size
    key = _key(job, base, words, "prune", PRUNING_VERSION, size)
    label = f"{base.spec['model']['type']}, pruned to {size:,} tokens"
    # Measuring the cost takes about as long as pruning does, so the two share the stage's progress.
    share = size // 2 if plan.saves else size
    records = run.execute([Step(label, key, partial(prune_base, base, words.table, size, share), share, "tokens")])
    pruned = _read(f"{base.name}, pruned", records[0].path(PRUNED_NAME), base)
    cost = None
    if plan.saves:
        validation = corpus.splits.get("validation", [])
        is_weighted = job.weights or any(source.share for source in plan.sources)
        # A document can be taken out of the word table again only if it was counted once.
        shards = validation or ([] if is_weighted else corpus.training)
        work = partial(measure_cost, base, pruned, shards, None if validation else words.table, size - share)
        key = make_key(key, "cost", bool(validation), [shard.key for shard in shards])
        inputs = tuple(dict.fromkeys(stamp for shard in shards for stamp in shard.inputs))
        cost = run.execute([Step("the cost of pruning", key, work, size - share, "tokens", inputs=inputs)])[0].facts
    files = _files([pruned]) | {f"tokenizer/{ID_MAP_NAME}": records[0].path(ID_MAP_NAME).read_bytes()}
    return TrainResult([base, pruned], base, records, cost, outputs={"tokenizer": files})


def _files(trained: Sequence[Base]) -> dict[str, bytes]:
    """The largest as `tokenizer`; and if there are several, each in a folder of its name."""
    folders = {tokenizer.name: tokenizer for tokenizer in trained} if len(trained) > 1 else {}
    return {
        f"{folder}/{name}": content
        for folder, tokenizer in (folders | {"tokenizer": trained[-1]}).items()
        for name, content in tokenizer_files(tokenizer).items()
    }


def _limits(job: Job) -> Limits:
    return Limits(job.min_frequency, job.max_token_length, job.limit_alphabet)


def _resources(run: Run) -> TrainingResources:
    return TrainingResources(run.budget.working, run.budget.workers)


def _key(job: Job, base: Base, words: MergeResult, *wanted: object) -> str:
    versions = TRAINING_VERSION, tokenizers.__version__
    return make_key(versions, words.table_hash, base.json, astuple(_limits(job)), wanted)


def _read(name: str, path: Path, base: Base) -> Base:
    return Base(name, path.read_bytes().decode(), base.config)
