"""What pruning costs on text that it did not see: held-out documents, and passages in several scripts."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tokenmill.counting.table import WordTable, read_table
from tokenmill.memory import no_collections
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Shard
from tokenmill.splitting import reference
from tokenmill.splitting.tiers import splitting_pipeline
from tokenmill.tokenizer.backend import parse_backend
from tokenmill.tokenizer.base import Base
from tokenmill.training.progress import scaled
from tokenmill.training.pruning.passages import PASSAGES
from tokenmill.training.pruning.vocabulary import prune_vocabulary
from tokenmill.units import KB
from tokenmill.workspace.steps import StepContext

_SAMPLE_BYTES = 500 * KB
_MOST_SHARDS = 16
_HELD_OUT_EVERY = 10  # so that a small corpus keeps nine tenths of its documents for the trial
_MOST_BATCHES = 8  # of each shard, however few of its documents are short enough


def measure_cost(
    base: Base, pruned: Base, shards: Sequence[Shard], table_path: Path | None, progress: int, context: StepContext
) -> dict[str, Any]:
    """`shards` are the validation split, unless they were counted into the word table at `table_path`.

    Then the pruned tokenizer has seen them, so a trial is measured in its place: the same pruning, on the table without
    the words of the sample. The step advances by `progress` in all.
    """
    old, new, size = parse_backend(base.json), parse_backend(pruned.json), len(pruned.token_ids())
    scripts = [{"name": name} | _cost(old, new, [passage]) for name, passage in PASSAGES.items()]
    sample = _sample(shards, _HELD_OUT_EVERY if table_path else 1)
    on_progress = scaled(partial(context.advance, 0), progress, size)
    if sample and table_path:
        with no_collections():
            table = _without(read_table(table_path), base, sample)
            new = parse_backend(prune_vocabulary(base, table, size, on_progress).json)
    on_progress(size)
    held_out = {"documents": len(sample), "is_trial": bool(table_path)} | _cost(old, new, sample) if sample else None
    return {"held_out_cost": held_out, "script_costs": scripts}


def _cost(old: Tokenizer, new: Tokenizer, texts: list[str]) -> dict[str, int | None]:
    """Without a count, if the tokenizer lacks both a character of the texts and an unknown token."""
    try:
        return {"old_tokens": len(reference.encode(old, texts)[0]), "new_tokens": len(reference.encode(new, texts)[0])}
    except Exception:  # `tokenizers` raises nothing narrower
        return {"old_tokens": None, "new_tokens": None}


def _sample(shards: Sequence[Shard], every: int) -> list[str]:
    """Whole documents: the rest of one would give away its words."""
    chosen = shards[:: -(-len(shards) // _MOST_SHARDS) or 1]
    sample, room = [], 0
    for shard in chosen:
        room += _SAMPLE_BYTES // len(chosen)
        for document in islice(_documents(shard), every - 1, None, every):
            if (size := document.as_buffer().size) <= room:
                sample.append(document.as_py())
                room -= size
            if room < KB:
                break
    return sample


def _documents(shard: Shard) -> Iterator[Any]:
    for batch in islice(ShardReader(shard), _MOST_BATCHES):
        yield from batch.column("text")


def _without(table: WordTable, base: Base, texts: list[str]) -> WordTable:
    """The words of the texts are put after the others, each with the count -1."""
    words, _ = reference.WordFinder(splitting_pipeline(base))(texts)
    return WordTable(
        np.concatenate([table.data, words.data]),
        np.concatenate([table.offsets, table.offsets[-1] + words.offsets[1:].astype(np.int64)]),
        np.concatenate([table.counts, np.full(words.size, -1)]),
    )
