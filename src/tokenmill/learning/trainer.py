"""From the word table to the JSON of whole tokenizers."""

import json
import unicodedata
from bisect import bisect_left
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NotRequired, TypedDict

from tokenmill.core.collector import no_collections
from tokenmill.core.workspace.steps import StepContext
from tokenmill.learning.assembling import assemble
from tokenmill.learning.counting.table import WordTable, read_table
from tokenmill.learning.extension import extend_model
from tokenmill.learning.families import Limits, TrainingResources, train_models
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.saving import NEW_TOKENS_FORMAT, NEW_TOKENS_NAME

TRAINING_VERSION = 1  # raise it when anything in this package changes a result
EXTENDED_NAME = "extended.json"
_MANY_CUT_MARKS = 0.02  # of all words


class Cost(TypedDict):
    """The tokens of some text before and after pruning. None if a tokenizer cannot encode it."""

    old_tokens: int | None
    new_tokens: int | None


class LearnedFacts(TypedDict):
    """Of every step that makes a vocabulary."""

    vocab_sizes: list[int]
    superwords: NotRequired[int]
    old_size: NotRequired[int]  # of a tokenizer that was extended or pruned
    corpus_cost: NotRequired[Cost]


def train_sizes(
    base: Base, table_path: Path, sizes: list[int], limits: Limits, resources: TrainingResources, context: StepContext
) -> LearnedFacts:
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
) -> LearnedFacts:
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
    may_have_many = _share_of_words(table, [_ALL_SEARCHED]) >= _MANY_CUT_MARKS  # listing the marks takes a while
    if may_have_many and (share := _share_of_words(table, _mark_ranges())) >= _MANY_CUT_MARKS:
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


# Noticing a split pattern that cuts combining marks, such as Indic vowel signs, off their letters.

# The blocks of scripts that write with marks. Variation selectors, which follow emoji, are left out.
_SEARCHED = (range(0x300, 0x2000), range(0x3000, 0x3100), range(0xA600, 0xAC00), range(0x11000, 0x12000))
_ALL_SEARCHED = chr(_SEARCHED[0].start).encode(), chr(_SEARCHED[-1].stop).encode()


def _share_of_words(table: WordTable, ranges: list[tuple[bytes, bytes]]) -> float:
    """The share of the text's words that begin with a character in one of the ranges."""
    find = partial(bisect_left, range(len(table.counts)), key=partial(_beginning, table))
    cut = sum(table.counts[find(first) : find(beyond)].sum(dtype=float) for first, beyond in ranges)
    return float(cut / table.counts.sum(dtype=float)) if cut else 0.0


def _beginning(table: WordTable, index: int) -> bytes:
    return table.data[table.offsets[index] : table.offsets[index + 1]][:4].tobytes()


@cache
def _mark_ranges() -> list[tuple[bytes, bytes]]:
    """In UTF-8, which sorts like the code points: the first mark of each run, and the character after its last."""
    runs = (
        list(run)
        for codes in _SEARCHED
        for is_mark, run in groupby(codes, lambda code: unicodedata.category(chr(code)) in ("Mn", "Mc"))
        if is_mark
    )
    return [(chr(run[0]).encode(), chr(run[-1] + 1).encode()) for run in runs]
