"""The count and merge stages: from shards of documents to the word table."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tokenizers

from tokenmill.counting.count_files import CHUNKS_NAME, WORDS_NAME, count_writer
from tokenmill.counting.counter import Counter, Tally
from tokenmill.counting.merging import CountedShard, Merge
from tokenmill.counting.weights import whole_weights
from tokenmill.job import Job
from tokenmill.kernels.strings import Strings, strings_of_texts
from tokenmill.selection.reading import ShardReader, settle_rows
from tokenmill.selection.shards import Corpus, Shard
from tokenmill.splitting.chunk_table import warm_up_growth
from tokenmill.splitting.documents import for_each_batch
from tokenmill.splitting.tiers import splitting_pipeline
from tokenmill.tokenizer.base import Base, dump_spec
from tokenmill.units import MB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

__all__ = ["count_words", "merge_counts", "warm_up"]

WORDS_VERSION = 1  # raise it when anything in this package changes a result


def count_words(run: Run, base: Base, corpus: Corpus) -> list[Record]:
    """One record for each of `corpus.training`."""
    with run.stage("count") as stage:
        rules = _rules(base)
        stage.facts |= _counter(rules).splitting.facts
        key = make_key(WORDS_VERSION, tokenizers.__version__, rules)
        work = partial(_count_shard, rules, run.budget.per_worker)
        records = run.execute(
            [
                Step("count", shard.label, make_key(key, shard.key), partial(work, shard), shard.text_bytes)
                for shard in corpus.training
            ]
        )
    settle_rows(run, corpus.training, [record.facts["tally"] for record in records])
    return records


def merge_counts(run: Run, job: Job, base: Base, corpus: Corpus, counts: Sequence[Record]) -> Record:
    with run.stage("merge") as stage:
        unit, weights = whole_weights(job.weights, corpus.training)
        used = [(record, weight) for record, weight in zip(counts, weights, strict=True) if weight]
        shards = [CountedShard(record.folder, weight, record.facts["has_chunks"]) for record, weight in used]
        pipeline = _counter(_rules(base)).splitting.pipeline
        merge = Merge(shards, unit, pipeline, job.max_table_size, run.budget.working, run.budget.workers)
        key = make_key(sorted((record.key, weight) for record, weight in used), unit, job.max_table_size)
        size = sum(file.size for record, _ in used for file in record.files.values())
        [table] = run.execute([Step("merge", f"counts of {len(shards):,} shards", key, merge, size)])
        stage.facts |= table.facts
    return table


def warm_up(base: Base) -> None:
    """Load the kernels that counting needs, or compile them."""
    counter = _counter(_rules(base))
    text = " ".join(["café", *base.added_tokens[:1]])
    warm_up_growth()
    tally = Tally(counter, 100 * MB, lambda *found: None)
    tally.add(strings_of_texts([text]))
    tally.flush()


def _rules(base: Base) -> str:
    """All of a base that its words depend on. Bases that differ only in their vocabulary share their counts."""
    pipeline = splitting_pipeline(base)
    added = [token | {"id": 0} for token in sorted(pipeline["added_tokens"], key=lambda token: token["content"])]
    return dump_spec(pipeline | {"added_tokens": added, "model": {"type": base.spec["model"]["type"]}})


@lru_cache(maxsize=2)
def _counter(rules: str) -> Counter:
    return Counter(Base("the base", rules))


def _count_shard(rules: str, memory: int, shard: Shard, context: StepContext) -> dict[str, Any]:
    counter, reader = _counter(rules), ShardReader(shard)
    with count_writer(context.folder / WORDS_NAME) as words, count_writer(context.folder / CHUNKS_NAME) as chunks:

        def write(found: Strings, counts: np.ndarray, are_words: bool) -> None:
            with context.writing():
                (words if are_words else chunks).write(found.to_arrow(), counts)

        tally = Tally(counter, memory, write)
        for_each_batch(reader, context, lambda documents, _: tally.add(documents))
        tally.flush()
    context.timing.spilled_bytes = tally.spilled_bytes
    return {"tally": reader.tally, "has_chunks": chunks.rows > 0}
