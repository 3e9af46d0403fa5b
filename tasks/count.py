"""Split a shard into words, and count them."""

from dataclasses import dataclass
from functools import partial

import tokenizers

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.selection.shards import Shard, drops_of
from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.counter import (
    CountedFacts,
    count_shard,
    shared_counter,
    splitting_rules,
)
from tokenmill.output.report.facts import CountFacts
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tokenizer.words import WORDS_VERSION
from tokenmill.tokenizer.words.tiers import Splitting


@dataclass(frozen=True)
class CountResult(StageResult):
    counts: list[tuple[Shard, Record[CountedFacts]]]
    splitting: Splitting

    def facts(self) -> CountFacts:
        return self.splitting.facts


def perform(run: Run, plan: Plan, earlier: Results) -> CountResult:
    shards, rules = earlier.corpus.training, splitting_rules(plan.tokenizer)
    if not shards:
        raise TokenmillError("No source is in the train split, so there is nothing to learn from. Add one that is.")
    splitting = shared_counter(rules).splitting
    key = make_key(WORDS_VERSION, tokenizers.__version__, rules)
    work = partial(count_shard, rules, run.budget.per_worker)
    records = run.execute([shard.step(make_key(key, shard.key), partial(work, shard)) for shard in shards])
    return CountResult(list(zip(shards, records, strict=True)), splitting, drops=drops_of(shards, records))
