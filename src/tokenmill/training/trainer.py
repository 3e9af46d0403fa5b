"""From the word table to the JSON of whole tokenizers."""

import json
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from tokenmill.counting.table import WordTable, read_table
from tokenmill.memory import no_collections
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.saving import NEW_TOKENS_FORMAT, NEW_TOKENS_NAME
from tokenmill.training.assembling import assemble
from tokenmill.training.bpe.pairs import warm_up_pruning
from tokenmill.training.extension import extend_model
from tokenmill.training.families import Limits, TrainingResources, train_models
from tokenmill.training.initial_vocabulary import least_size
from tokenmill.training.marks import share_of_cut_marks
from tokenmill.units import GB
from tokenmill.workspace.steps import StepContext

TRAINING_VERSION = 1  # raise it when anything in this package changes a result
EXTENDED_NAME = "extended.json"
_MANY_CUT_MARKS = 0.02  # of all words


def warm_up(base: Base) -> None:
    """Load or compile the kernels of the base's family, by training on a few words."""
    table = WordTable.from_counts({bytes(word): 2 for word in permutations(b"abcd")})
    list(train_models(base, table, [least_size(base) + 20], Limits(), TrainingResources(GB, 1), lambda made: None))
    if base.spec["model"]["type"] != "WordLevel":
        warm_up_pruning()


def train_sizes(
    base: Base, table_path: Path, sizes: list[int], limits: Limits, resources: TrainingResources, context: StepContext
) -> dict[str, Any]:
    table = _read_words(table_path, context, "The multilingual preset keeps them together: try --like multilingual.")
    reached = []
    with no_collections():
        models = train_models(base, table, sizes, limits, resources, partial(context.advance, 0))
        for size, model in zip(sizes, models, strict=True):
            reached.append(len(model["vocab"]))
            if reached[-1] < size:
                context.warn(f"The vocabulary has {reached[-1]:,} tokens, not {size:,}. {_shortfall_advice(limits)}")
            _write(context, f"{size}.json", assemble(base, model))
    return {"vocab_sizes": reached}


def extend_base(
    base: Base, table_path: Path, count: int, limits: Limits, resources: TrainingResources, context: StepContext
) -> dict[str, Any]:
    table = _read_words(table_path, context, "An extension has to keep the pattern; a new tokenizer can have another.")
    with no_collections():
        model, old_size, new_tokens = extend_model(base, table, count, limits, resources, partial(context.advance, 0))
    if len(new_tokens) < count:
        context.warn(f"The vocabulary gained {len(new_tokens):,} tokens, not {count:,}. {_shortfall_advice(limits)}")
    _write(context, EXTENDED_NAME, assemble(base, model))
    listing = {"format_version": NEW_TOKENS_FORMAT, "old_size": old_size, "tokens": new_tokens}
    _write(context, NEW_TOKENS_NAME, json.dumps(listing) + "\n")
    return {"old_size": old_size, "vocab_sizes": [old_size + len(new_tokens)]}


def _read_words(path: Path, context: StepContext, remedy_for_marks: str) -> WordTable:
    with context.reading():
        table = read_table(path)
    context.advance(rows=len(table.counts))
    if (share := share_of_cut_marks(table)) >= _MANY_CUT_MARKS:
        context.warn(
            f"The base cuts combining marks, such as vowel signs, off their letters: {share:.0%} of the words begin "
            f"with one, and no token can reach across such a cut. {remedy_for_marks}"
        )
    return table


def _write(context: StepContext, name: str, text: str) -> None:
    with context.writing():
        (context.folder / name).write_bytes(text.encode())


def _shortfall_advice(limits: Limits) -> str:
    given = [f"--{name.replace('_', '-')}" for name, value in vars(limits).items() if value]
    loosen = f", or loosen {' or '.join(given)}" if given else ""
    return f"The text holds nothing more to learn: give it more text{loosen}."
