"""The step that prunes a tokenizer: from the word table to the files of its result."""

import json
from functools import partial
from pathlib import Path

from tokenmill.core.collector import no_collections
from tokenmill.core.workspace.steps import StepContext
from tokenmill.learning.bookkeeping import scaled
from tokenmill.learning.counting.table import read_table
from tokenmill.learning.pruning.choosing import prune_vocabulary
from tokenmill.learning.trainer import LearnedFacts
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.saving import ID_MAP_FORMAT, ID_MAP_NAME

PRUNING_VERSION = 1  # raise it when anything in this package changes a result
PRUNED_NAME = "pruned.json"


def prune_base(base: Base, table_path: Path, size: int, progress: int, context: StepContext) -> LearnedFacts:
    """The step advances by `progress` in all."""
    with context.reading():
        table = read_table(table_path)
    context.advance(rows=len(table.counts))
    with no_collections():
        pruned = prune_vocabulary(base, table, size, scaled(partial(context.advance, 0), progress, size))
    if pruned.unreachable:
        context.warn(
            f"No text can reach {pruned.unreachable:,} of the tokens that were kept to fill the size. "
            f"With --vocab-size {size - pruned.unreachable} or less, all of them go."
        )
    id_map = {"format_version": ID_MAP_FORMAT, "old_size": len(pruned.new_ids), "old_to_new": pruned.new_ids}
    with context.writing():
        (context.folder / PRUNED_NAME).write_bytes(pruned.json.encode())
        (context.folder / ID_MAP_NAME).write_text(json.dumps(id_map) + "\n")
    return {
        "old_size": len(base.token_ids()),
        "vocab_sizes": [size],
        "corpus_cost": {"old_tokens": pruned.old_tokens, "new_tokens": pruned.new_tokens},
    }
