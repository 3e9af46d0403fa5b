"""The tokenize stage: from shards of documents to the dataset."""

from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import tokenizers

from tokenmill.counting.stage import WORDS_VERSION
from tokenmill.dataset.layout import TokenInfo, dataset_files
from tokenmill.encoding.markers import Layout, plan_layout
from tokenmill.encoding.shards import TOKENS_NAME, ShardEncoder, release_encoder, shared_encoder
from tokenmill.job import Job, make_job
from tokenmill.kernels.strings import strings_of_texts
from tokenmill.selection.reading import settle_rows
from tokenmill.selection.shards import Corpus, Shard
from tokenmill.splitting.chunk_table import warm_up_growth
from tokenmill.tokenizer.base import Base, dump_spec
from tokenmill.units import MB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

__all__ = ["dataset_outputs", "tokenize_corpus", "warm_up"]

ENCODING_VERSION = 2  # raise it when anything in this package changes a result


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, list[Record]]
    info: TokenInfo


def tokenize_corpus(run: Run, job: Job, base: Base, corpus: Corpus) -> Dataset:
    shards = [shard for split in corpus.splits.values() for shard in split]
    with run.stage("tokenize") as stage:
        layout, info = plan_layout(base, job)
        key = make_key(ENCODING_VERSION, WORDS_VERSION, tokenizers.__version__, base.key, astuple(layout))
        work = partial(_tokenize_shard, base, layout, run.budget.per_worker)
        steps = [
            Step("tokenize", shard.label, make_key(key, shard.key), partial(work, shard), shard.text_bytes)
            for shard in shards
        ]
        try:
            records = run.execute(steps)
        finally:
            release_encoder()
        stage.facts |= _facts(records) | {"dtype": layout.dtype}
    settle_rows(run, shards, [record.facts["tally"] for record in records])
    in_order = iter(records)
    return Dataset({name: [next(in_order) for _ in split] for name, split in corpus.splits.items()}, info)


def dataset_outputs(dataset: Dataset) -> Outputs:
    splits = {
        name: [(record.path(TOKENS_NAME), record.files[TOKENS_NAME].hash) for record in _with_documents(records)]
        for name, records in dataset.splits.items()
    }
    return {f"dataset/{name}": content for name, content in dataset_files(splits, dataset.info).items()}


def _with_documents(records: list[Record]) -> list[Record]:
    """An empty split keeps one file, for its columns."""
    return [record for record in records if record.facts["documents"]] or records[:1]


def warm_up(base: Base) -> None:
    """Load the kernels that tokenizing needs, or compile them. `base` may be yet untrained."""
    warm_up_growth()
    model = base.spec["model"]
    vocab = [["?", 0.0]] if model["type"] == "Unigram" else {"?": 0}
    tiny = model | {"vocab": vocab, "merges": [], "unk_id": 0, "unk_token": "?"}
    stand_in = Base(base.name, dump_spec(base.spec | {"model": tiny}))
    if fast := ShardEncoder(stand_in, plan_layout(stand_in, make_job({}))[0]).fast():
        fast(strings_of_texts([" ".join(["café", *base.added_tokens[:1]])]), 100 * MB)


def _tokenize_shard(base: Base, layout: Layout, memory: int, shard: Shard, context: StepContext) -> dict[str, Any]:
    return shared_encoder(base, layout)(shard, memory, context)


def _facts(records: list[Record]) -> dict[str, Any]:
    facts = {name: records[0].facts[name] for name in ("tier", "splitter", "tier_reason")}
    facts |= {
        name: sum(record.facts[name] for record in records)
        for name in ("documents", "tokens", "special_tokens_in_text")
    }
    facts["redone_shards"] = sum(record.facts["redone"] for record in records)
    facts["cache_resets"] = sum(record.facts["cache_resets"] for record in records if not record.cached)
    return facts
