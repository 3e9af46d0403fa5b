"""The train stage: from the word table to whole tokenizers."""

import json
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.counting.table import TABLE_NAME, WordTable, read_table
from tokenmill.gc_pause import no_collections
from tokenmill.job import Job
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.saving import tokenizer_files
from tokenmill.training.assembling import assemble
from tokenmill.training.bpe.pairs import warm_up_pruning
from tokenmill.training.extension import extend_model
from tokenmill.training.families import Limits, TrainingResources, train_models
from tokenmill.training.initial_vocabulary import least_size
from tokenmill.training.marks import share_of_cut_marks
from tokenmill.training.preparing import prepare_base
from tokenmill.units import GB
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

__all__ = ["extend_tokenizer", "prepare_base", "tokenizer_outputs", "train_tokenizers", "warm_up"]

TRAINING_VERSION = 1  # raise it when anything in this package changes a result
NEW_TOKENS_FORMAT = 1
NEW_TOKENS_NAME = "new_tokens.json"
_EXTENDED_NAME = "extended.json"
_MANY_CUT_MARKS = 0.02  # of all words


def train_tokenizers(run: Run, job: Job, base: Base, table: Record) -> list[Base]:
    """One tokenizer for each of the job's sizes, in ascending order. `base` comes from `prepare_base`."""
    sizes = sorted(set(job.vocab_size))
    kind = base.spec["model"]["type"]
    trained, reached = [], []
    with run.stage("train") as stage:
        if job.limit_alphabet and base.byte_level:
            run.warn("--limit-alphabet has no effect on a byte-level base: its alphabet is always the 256 bytes.")
        # Unigram trains each size anew. One at a time, since each may use all the memory.
        for group in [[size] for size in sizes] if kind == "Unigram" else [sizes]:
            label = f"{kind}, {' and '.join(f'{size:,}' for size in group)} tokens"
            work = partial(_train, base, table.path(TABLE_NAME), group, _limits(job), _means(run))
            [record] = run.execute([Step("train", label, _key(job, base, table, group), work, size=group[-1])])
            reached += record.facts["vocab_sizes"]
            trained += [_read(f"tokenizer-{size}", record.path(f"{size}.json"), base) for size in group]
        stage.facts |= {"base": base.name, "model": kind, "vocab_sizes": reached}
    return trained


def tokenizer_outputs(trained: Sequence[Base]) -> Outputs:
    """The largest as `tokenizer`; and if there are several, each in a folder of its name."""
    folders = {tokenizer.name: tokenizer for tokenizer in trained} if len(trained) > 1 else {}
    return {
        f"{folder}/{name}": content
        for folder, tokenizer in (folders | {"tokenizer": trained[-1]}).items()
        for name, content in tokenizer_files(tokenizer).items()
    }


def extend_tokenizer(run: Run, job: Job, base: Base, table: Record) -> tuple[Base, Outputs]:
    """The base with `job.new_tokens` more tokens. Its outputs tell which old ids each new token is made of."""
    count = job.new_tokens or 0
    with run.stage("train") as stage:
        key = _key(job, base, table, "extend", count, base.new_special_tokens)
        work = partial(_extend, base, table.path(TABLE_NAME), count, _limits(job), _means(run))
        [record] = run.execute([Step("train", f"BPE, {count:,} new tokens", key, work, size=count)])
        stage.facts |= {"base": base.name, "model": "BPE"} | record.facts
        extended = _read(f"{base.name}, extended", record.path(_EXTENDED_NAME), base)
        new_tokens = record.path(NEW_TOKENS_NAME).read_bytes()
    return extended, {**tokenizer_outputs([extended]), f"tokenizer/{NEW_TOKENS_NAME}": new_tokens}


def warm_up(base: Base) -> None:
    """Load or compile the kernels of the base's family, by training on a few words."""
    table = WordTable.from_counts({bytes(word): 2 for word in permutations(b"abcd")})
    list(train_models(base, table, [least_size(base) + 20], Limits(), TrainingResources(GB, 1), lambda made: None))
    if base.spec["model"]["type"] != "WordLevel":
        warm_up_pruning()


def _limits(job: Job) -> Limits:
    return Limits(job.min_frequency, job.max_token_length, job.limit_alphabet)


def _means(run: Run) -> TrainingResources:
    return TrainingResources(run.budget.working, run.budget.workers)


def _key(job: Job, base: Base, table: Record, *wanted: Any) -> str:
    versions = TRAINING_VERSION, tokenizers.__version__
    return make_key(versions, table.files[TABLE_NAME].hash, base.json, astuple(_limits(job)), wanted)


def _read(name: str, path: Path, base: Base) -> Base:
    return Base(name, path.read_bytes().decode(), base.config)


def _train(
    base: Base, table_path: Path, sizes: list[int], limits: Limits, means: TrainingResources, context: StepContext
) -> dict[str, Any]:
    table = _read_words(table_path, context, "The multilingual preset keeps them together: try --like multilingual.")
    reached = []
    with no_collections():
        models = train_models(base, table, sizes, limits, means, partial(context.advance, 0))
        for size, model in zip(sizes, models, strict=True):
            reached.append(len(model["vocab"]))
            if reached[-1] < size:
                context.warn(f"The vocabulary has {reached[-1]:,} tokens, not {size:,}. {_shortfall_advice(limits)}")
            _write(context, f"{size}.json", assemble(base, model))
    return {"vocab_sizes": reached}


def _extend(
    base: Base, table_path: Path, count: int, limits: Limits, means: TrainingResources, context: StepContext
) -> dict[str, Any]:
    table = _read_words(table_path, context, "An extension has to keep the pattern; a new tokenizer can have another.")
    with no_collections():
        model, old_size, new_tokens = extend_model(base, table, count, limits, means, partial(context.advance, 0))
    if len(new_tokens) < count:
        context.warn(f"The vocabulary gained {len(new_tokens):,} tokens, not {count:,}. {_shortfall_advice(limits)}")
    _write(context, _EXTENDED_NAME, assemble(base, model))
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
