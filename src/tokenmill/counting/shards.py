"""Counting the words of one shard into files of counts."""

from functools import lru_cache
from typing import Any

import numpy as np

from tokenmill.counting.counter import Counter, Tally
from tokenmill.counting.table import CHUNKS_NAME, WORDS_NAME, count_writer
from tokenmill.kernels.strings import Strings, strings_of_texts
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Shard
from tokenmill.splitting.chunk_table import warm_up_growth
from tokenmill.splitting.documents import for_each_batch
from tokenmill.splitting.tiers import splitting_pipeline
from tokenmill.tokenizer.base import Base, dump_spec
from tokenmill.units import MB
from tokenmill.workspace.steps import StepContext

WORDS_VERSION = 1  # raise it when anything in splitting/ or counting/ changes a result


def warm_up(base: Base) -> None:
    """Load the kernels that counting needs, or compile them."""
    counter = shared_counter(splitting_rules(base))
    text = " ".join(["café", *base.added_tokens[:1]])
    warm_up_growth()
    tally = Tally(counter, 100 * MB, lambda *found: None)
    tally.add(strings_of_texts([text]))
    tally.flush()


def splitting_rules(base: Base) -> str:
    """All of a base that its words depend on. Bases that differ only in their vocabulary share their counts."""
    pipeline = splitting_pipeline(base)
    added = [token | {"id": 0} for token in sorted(pipeline["added_tokens"], key=lambda token: token["content"])]
    return dump_spec(pipeline | {"added_tokens": added, "model": {"type": base.spec["model"]["type"]}})


@lru_cache(maxsize=2)
def shared_counter(rules: str) -> Counter:
    return Counter(Base("the base", rules))


def count_shard(rules: str, memory: int, shard: Shard, context: StepContext) -> dict[str, Any]:
    counter, reader = shared_counter(rules), ShardReader(shard)
    with count_writer(context.folder / WORDS_NAME) as words, count_writer(context.folder / CHUNKS_NAME) as chunks:

        def write(found: Strings, counts: np.ndarray, are_words: bool) -> None:
            with context.writing():
                (words if are_words else chunks).write(found.to_arrow(), counts)

        tally = Tally(counter, memory, write)
        for_each_batch(reader, context, lambda documents, _: tally.add(documents))
        tally.flush()
    context.timing.spilled_bytes = tally.spilled_bytes
    return reader.save(context) | {"has_chunks": chunks.rows > 0}
