"""The two phases of SuperBPE's training."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from tokenmill.core.collector import no_collections
from tokenmill.core.kernels.strings import strings
from tokenmill.core.workspace.steps import StepContext
from tokenmill.errors import TokenmillError
from tokenmill.learning.assembling import assemble, number_tokens
from tokenmill.learning.counting.table import WordTable, read_table
from tokenmill.learning.families import Limits, Model, TrainingResources, train_models
from tokenmill.learning.initial_vocabulary import affixes, forbidden_tokens, least_size
from tokenmill.learning.merges.cells import BARRIER, index_text
from tokenmill.learning.merges.memory_plan import plan_for_cells
from tokenmill.learning.merges.rounds import Rounds, Vocabulary
from tokenmill.learning.merges.spellings import index_spellings
from tokenmill.learning.superwords.sample import SamplePart, read_sample
from tokenmill.learning.trainer import LearnedFacts
from tokenmill.tokenizer.base import Base, components, dump_spec
from tokenmill.tokenizer.words.added_tokens import AddedTokens
from tokenmill.tokenizer.words.numbers import PRE_TOKENIZER, cut_at_numbers
from tokenmill.tokenizer.words.segments import Segmenter
from tokenmill.tokens.encoding.superword_encoder import EarlyEncoder, EarlyMerges
from tokenmill.units import MB

SUPERWORDS_VERSION = 1  # raise it when anything in this package changes a result
_WEIGHT_UNIT = 64  # the merge loop counts in whole numbers


def check_superwords(base: Base, size: int, share: float) -> None:
    """Refuse, before any text is read, a base or a size that cannot have this share of superwords."""
    model, steps = base.spec["model"], components(base.spec["pre_tokenizer"])
    faults = {
        f"its model is {model['type']}, not BPE": model["type"] != "BPE",
        "it does not work on bytes": not base.byte_level,
        "it marks the starts or ends of words": model["type"] == "BPE" and any(affixes(base)),
        "its normalizer changes the text": bool(components(base.spec["normalizer"])),
        "it puts a space before the text": any(step.get("add_prefix_space") for step in steps),
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise TokenmillError(
            f"{base.name} cannot have superwords, because {fault}. Use --like gpt2, llama3, o200k or multilingual."
        )
    if (ordinary := _ordinary_size(size, share)) < (least := least_size(base)):
        raise TokenmillError(
            f"--superwords {share} leaves {ordinary:,} of {size:,} ids for ordinary tokens, but the bytes and special "
            f"tokens take {least:,}. Lower --superwords, or raise --vocab-size."
        )


def train_superwords(
    base: Base,
    table_path: Path,
    sample: Sequence[SamplePart],
    size: int,
    share: float,
    limits: Limits,
    resources: TrainingResources,
    context: StepContext,
) -> LearnedFacts:
    """Writes `SIZE.json`."""
    on_progress = partial(context.advance, 0)
    with no_collections():
        with context.reading():
            table = _cut_at_numbers(read_table(table_path))
        [model] = train_models(base, table, [_ordinary_size(size, share)], limits, resources, on_progress)
        del table
        ordinary = len(model["vocab"])
        model = _merge_across_words(base, model, sample, size, limits, resources.memory, on_progress)
    if (reached := len(model["vocab"])) < size:
        context.warn(f"The vocabulary has {reached:,} tokens, not {size:,}. The text holds nothing more to learn.")
    spanning = replace(base, json=dump_spec(base.spec | {"pre_tokenizer": PRE_TOKENIZER}))
    (context.folder / f"{size}.json").write_bytes(assemble(spanning, model).encode())
    return {"vocab_sizes": [reached], "superwords": reached - ordinary}


def _ordinary_size(size: int, share: float) -> int:
    return size - round(size * share)


def _cut_at_numbers(table: WordTable) -> WordTable:
    """The result cuts numbers in its own way, and would never use a token that reaches across such a cut.

    A word may now occur twice, which learning merges does not mind.
    """
    words, firsts = cut_at_numbers(strings(table.data, table.offsets))
    return WordTable(table.data, words.offsets.astype(np.int64), np.repeat(table.counts, np.diff(firsts)))


def _merge_across_words(
    base: Base,
    model: Model,
    sample: Sequence[SamplePart],
    size: int,
    limits: Limits,
    memory: int,
    on_progress: Callable[[int], None],
) -> Model:
    ids, forbidden = model["vocab"], forbidden_tokens(base)
    tokens = list(ids)
    parts, ends, weights = [np.array([BARRIER], np.int32)], [], sorted({part.weight for part in sample})
    for weight in weights:
        paths = [part.path for part in sample if part.weight == weight]
        parts += _cells(base, model, paths, memory, partial(on_progress, 0))
        ends.append(sum(map(len, parts)))
    cells, unit = ends[-1], 1 if weights == [1] else _WEIGHT_UNIT
    size = min(size, len(tokens) + cells)
    plan = plan_for_cells(cells, size, size - len(tokens), lambda needed: _spare(needed + 4 * cells, memory))
    arena = np.empty(plan.entries, np.int32)
    np.concatenate(parts, out=arena[:cells])
    del parts
    text = index_text(arena[:cells], np.array(ends, np.int32), np.rint(np.multiply(weights, unit)).astype(np.int64))
    given = [(ids[left], ids[right]) for left, right in model["merges"]]
    vocabulary = Vocabulary(tokens, given, "", "", frozenset(forbidden))
    spellings = index_spellings(tokens, forbidden, size, "", "", limits.max_token_length or 2**40)
    Rounds(vocabulary, spellings, text, arena, plan, size, limits.min_frequency * unit, on_progress).run()
    tokens, merges = vocabulary.tokens, vocabulary.learned.merges
    merges_spelled = [*model["merges"], *((tokens[left], tokens[right]) for left, right in merges)]
    return model | {"vocab": number_tokens(tokens), "merges": merges_spelled, "ignore_merges": False}


def _cells(
    base: Base, model: Model, sample: Sequence[Path], memory: int, pause: Callable[[], None]
) -> list[np.ndarray]:
    """The sample in the tokens of the first phase, as the merge loop takes it."""
    segmenter, encode = Segmenter(AddedTokens(base.spec["added_tokens"]), None), EarlyEncoder(EarlyMerges(model))
    parts = []
    for texts in chain.from_iterable(map(read_sample, sample)):
        ids, offsets = encode(cut_at_numbers(segmenter(texts).texts)[0], memory)
        lengths = np.diff(offsets)
        has_pair = lengths > 1
        parts.append(np.insert(ids[np.repeat(has_pair, lengths)] + 1, np.cumsum(lengths[has_pair]), BARRIER))
        pause()
    return parts


def _spare(needed: int, memory: int) -> int:
    if needed > memory:
        raise TokenmillError(
            f"Learning superwords takes more memory than the run has. Raise --memory by {-((memory - needed) // MB)}MB."
        )
    return memory - needed
