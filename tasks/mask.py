"""Replace the email and IP addresses in the rows that stay, and in their kept columns, by placeholders."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from tokenmill.core.workspace.budget import COMPILED, PYTHON
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.cleaning.masking import MASKS_VERSION, AddressMasker
from tokenmill.corpus.cleaning.rewriting import Change, Edit, RewriteFacts, rewrite_step, rewritten
from tokenmill.corpus.examples.canonical import map_texts
from tokenmill.corpus.selection.shards import Corpus, Shard, drops_of
from tokenmill.output.report.facts import MaskFacts
from tokenmill.tasks import CorpusResult, Plan, Results


@dataclass(frozen=True)
class MaskResult(CorpusResult):
    replaced: dict[str, int]  # by the kind of address

    def facts(self) -> MaskFacts:
        return {"replaced": self.replaced}


def perform(run: Run, plan: Plan, earlier: Results) -> MaskResult:
    corpus = earlier.corpus
    views: dict[int, list[Shard]] = defaultdict(list)
    for shard in corpus.shards:
        if plan.sources[shard.source].mask:
            views[shard.position].append(shard)
    steps = []
    for own in views.values():
        source = plan.sources[own[0].source]
        settings = sorted(set(source.mask)), bool(source.example_columns)
        pace = PYTHON if source.example_columns else COMPILED
        steps.append(rewrite_step(own, Edit("mask", [MASKS_VERSION, *settings], partial(_masking, *settings), pace)))
    records = dict(zip(views, run.execute(steps), strict=True))
    replaced = Counter[str]()
    for record in records.values():
        replaced.update(record.facts["replaced"])

    def masked(shards: Sequence[Shard]) -> list[Shard]:
        return [rewritten(shard, records[shard.position]) if shard.position in records else shard for shard in shards]

    drops = drops_of([own[0] for own in views.values()], list(records.values()))
    return MaskResult(dict(replaced), corpus=Corpus.of(masked(corpus.shards), masked(corpus.training)), drops=drops)


def _masking(kinds: Sequence[str], are_examples: bool, facts: RewriteFacts) -> Change:
    masker = AddressMasker(kinds)
    facts["replaced"] = masker.counts

    def change(batch: pa.RecordBatch) -> pa.RecordBatch:
        texts = map_texts(batch.column(0), masker) if are_examples else masker(batch.column(0))
        return pa.record_batch([texts, *map(masker, batch.columns[1:])], schema=batch.schema)

    return change
