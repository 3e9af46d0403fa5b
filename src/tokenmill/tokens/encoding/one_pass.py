"""From a source's bytes to ids in one step, for a job that only tokenizes.

Writing shards of text and reading them again would take longer than reading the source does, and half as much disk as
the ids. So the step that selects the documents hands them to the encoder. Its shards keep only the start of their first
documents, which the report quotes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import cast

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.kernels.strings import strings_of_arrow, strings_of_texts
from tokenmill.core.workspace.budget import COMPILED, Budget
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.formats.arrow_strings import cut_at, slices
from tokenmill.corpus.selection.drops import EXAMPLES_PER_REASON
from tokenmill.corpus.selection.file_ranges import LEAST_SHARD_BYTES
from tokenmill.corpus.selection.planning import ShardPlan
from tokenmill.corpus.selection.selecting import PlannedSelection
from tokenmill.corpus.selection.shard_building import SKIPPED_NAME, BuildFacts, build_shards
from tokenmill.corpus.selection.shard_reader import MOST_BATCH_BYTES
from tokenmill.settings import SelectSettings
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.words.text_batches import naming_the_longest
from tokenmill.tokens.encoding.document_shards import (
    TOKENS_NAME,
    DocumentStream,
    Encode,
    ShardEncoder,
    TokenizedFacts,
    TokenTotals,
    encoding_key,
    shared,
)
from tokenmill.tokens.encoding.markers import IdLayout

_QUOTED_BYTES = 4096
_MOST_IMBALANCE = 1.5  # the largest step against an even share. Beyond it, shards of text keep more workers busy


class OnePassFacts(BuildFacts):
    tokenized: list[TokenizedFacts]  # for each of its `files`


def can_pass(selection: PlannedSelection) -> bool:
    """Whether reading again, for another tokenizer, would cost about what reading shards of text costs.

    Kept columns need shards in between, since their types are settled only when all rows have been read.
    """
    return len(selection.plans) == len(selection.items) and not any(
        plan.choice.kept or plan.choice.examples or plan.layout.extractor or plan.transform or own.query or own.where
        for plan, own in zip(selection.plans, selection.settings, strict=True)
    )


def keeps_workers_busy(largest: float, total: float, workers: int) -> bool:
    """The sizes are those of the steps that read the files."""
    return largest <= max(LEAST_SHARD_BYTES, _MOST_IMBALANCE * total / workers)


def one_pass_steps(
    selection: PlannedSelection, base: Base, layout: IdLayout, budget: Budget
) -> list[Step[OnePassFacts]]:
    key, pace = encoding_key(base, layout), COMPILED.with_tokenizer(base.json)
    memory = budget.per_worker_at(pace)
    return [
        replace(
            cast(Step[OnePassFacts], step),
            key=make_key(key, "one pass", step.key),
            work=partial(_select_and_tokenize, replace(plan, memory=memory), settings, base, layout),
            pace=pace,
        )
        for step, plan, settings in zip(selection.steps, selection.plans, selection.settings, strict=True)
    ]


def shard_records(records: Sequence[Record[OnePassFacts]]) -> Iterator[Record[TokenizedFacts]]:
    """For each shard, what a step of its own would have left."""
    for record in records:
        for position, facts in enumerate(record.facts["tokenized"]):
            name = _tokens_name(position)
            own = {"facts": facts, "files": {name: record.files[name]}}
            yield cast(Record[TokenizedFacts], record.model_copy(update=own))


def _tokens_name(position: int) -> str:
    """Beside the step's record, where publishing finds its hash."""
    return f"{position:05}.{TOKENS_NAME}"


def _select_and_tokenize(
    plan: ShardPlan, settings: SelectSettings, base: Base, layout: IdLayout, context: StepContext
) -> OnePassFacts:
    encoder = shared(ShardEncoder, base, layout, layout)
    shards: list[_TokenizingShard] = []

    def start(encode: Encode, position: int, schema: pa.Schema) -> _TokenizingShard:
        seen = sum(shard.totals["documents"] for shard in shards[:position])
        shards[position:] = [_TokenizingShard(plan, layout, encode, context, position, seen)]
        return shards[-1]

    fast = encoder.fast()
    built = build_shards(plan, settings, context, partial(start, fast or encoder.slow))
    sample = [text for shard in shards for text in shard.stream.sample]
    if differed := encoder.differs(fast, sample, plan.memory):
        context.advance(-context.timing.rows, -context.timing.bytes)
        (context.folder / SKIPPED_NAME).unlink(missing_ok=True)  # reading adds to it
        built = build_shards(plan, settings, context, partial(start, encoder.slow))
    first = encoder.release(fast, differed, plan.label, context)
    tokenized: list[TokenizedFacts] = [
        {**first, "cache_resets": 0 if position else first["cache_resets"], **shard.totals}
        for position, shard in enumerate(shards)
    ]
    return {**built, "tokenized": tokenized}


class _TokenizingShard:
    """In place of a shard's Parquet file. `seen` is the number of the step's documents before it."""

    def __init__(
        self, plan: ShardPlan, layout: IdLayout, encode: Encode, context: StepContext, position: int, seen: int
    ) -> None:
        self.name = f"{position:05}.first.parquet"
        self._label, self._seen, self._path = plan.label, seen, context.folder / self.name
        self._open = ExitStack()
        self.stream = self._open.enter_context(
            DocumentStream.open(layout, pa.schema([]), encode, plan.memory, context, _tokens_name(position))
        )
        self._quoted: list[str] = []

    @property
    def totals(self) -> TokenTotals:
        return self.stream.totals

    def write_batch(self, batch: pa.RecordBatch) -> None:
        for text in batch.column(0)[: EXAMPLES_PER_REASON - len(self._quoted)]:
            self._quoted.append(str(text.as_buffer()[:_QUOTED_BYTES].to_pybytes(), errors="ignore"))
        for part in slices(batch, MOST_BATCH_BYTES):
            with naming_the_longest(self._label, self._seen + self.totals["documents"], part):
                self.stream.write(strings_of_arrow(part.column(0)), part)

    def close(self) -> None:
        self._open.close()
        quoted = strings_of_texts(self._quoted)
        pq.write_table(pa.Table.from_arrays([cut_at(quoted.data.data, quoted.offsets)], ["text"]), self._path)
