"""From what is known of each shard to the splits of the corpus: copies, held-out rows and the sample.

A shard's hashes depend on that shard alone, and the key of what stays of it on that choice alone,
so a file added at the end leaves the earlier shards and all that was made from them cached.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step
from tokenmill.corpus.cleaning.matching import bands_for
from tokenmill.corpus.selection.drops import DropFacts, Drops
from tokenmill.corpus.selection.shards import Corpus, Mask, Shard, drops_of
from tokenmill.corpus.splits.copies import VIEWS, Choices, CopyCluster, ExaminedShard, assign_roles, compares_texts
from tokenmill.corpus.splits.hashes import Hashing, Screen, hash_step
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

SPLITS_VERSION = 4


@dataclass(frozen=True)
class Splits:
    corpus: Corpus
    drops: list[Drops]
    documents: dict[str, int]  # in each split and in the sample
    clusters: list[CopyCluster]  # the largest


def make_splits(
    run: Run,
    sources: Sequence[Source],
    corpus: Corpus,
    signatures: Mapping[int, Record[DropFacts]],
    screen_of: Callable[[Source], Screen | None],
) -> Splits:
    """`signatures` are the steps that signed the shards for near copies, by the shards' positions."""
    shards = sorted(corpus.shards, key=lambda shard: shard.position)
    choices = [_choices(sources[shard.source], shard) for shard in shards]
    for_copies = compares_texts(choices)
    hashings = [
        Hashing(
            for_copies,
            bool(of.example_columns),
            tuple(sorted(of.mask)),
            screen_of(of) if for_copies or signatures else None,
        )
        for of in sources
    ]
    # Whole shards are hashed, so that a new threshold of cleaning reads no text.
    steps = {
        shard.position: hash_step(shard.whole, hashing)
        for shard, choice in zip(shards, choices, strict=True)
        if (hashing := hashings[shard.source]).screen
        or for_copies
        or choice.validation
        or choice.sample < 1
        or shard.position not in signatures
    }
    hashed = dict(zip(steps, run.execute(list(steps.values())), strict=True))
    read = [hashed.get(shard.position) or signatures[shard.position] for shard in shards]
    records = [(hashed.get(shard.position), signatures.get(shard.position)) for shard in shards]
    examined = [
        ExaminedShard(
            shard, choice, hashings[shard.source].are_examples, first.folder, *(of.folder if of else None for of in own)
        )
        for shard, choice, first, own in zip(shards, choices, read, records, strict=True)
    ]
    keys = [[record and record.key for record in own] for own in records]
    key = make_key(
        "splits", SPLITS_VERSION, keys, choices, [(shard.position, shard.split, shard.key) for shard in shards]
    )
    after = (*(key for own in keys for key in own if key), *(key for s in shards if s.mask for key in s.made_by))
    work = partial(assign_roles, examined, run.budget.per_worker)
    (roles,) = run.execute([Step("copies and splits", key, work, after=after)])
    views = [_views(shard, roles, np.load(first.path("sizes.npy"))) for shard, first in zip(shards, read, strict=True)]
    kept = (view[name] for view in views for name in ("train", "validation"))
    result = Corpus.of(kept, sample=(view["sample"] for view in views))
    documents = Counter({"train": 0, "validation": 0, "sample": sum(shard.rows for shard in result.training)})
    documents.update({name: sum(shard.rows for shard in split) for name, split in result.splits.items()})
    drawn = sum(view["validation"].rows for view, choice in zip(views, choices, strict=True) if not choice.held_out)
    _check_draws(run, documents, drawn, any(choice.validation for choice in choices))
    saved = zip(shards, roles.facts["copies"], strict=True)
    copies = [Drops.load(roles, own, shard.source, shard.position) for shard, own in saved]
    return Splits(result, drops_of(shards, read) + copies, dict(documents), roles.facts["clusters"])


def _choices(source: Source, shard: Shard) -> Choices:
    bands = bands_for(source.near_duplicates) if source.near_duplicates else None
    if shard.split != "train":
        return Choices(source.deduplicate, 0, 1, source.seed, bands, held_out=True)
    # A default is a whole number, and would give another key than the same value does when it is set.
    return Choices(source.deduplicate, float(source.validation), float(source.sample), source.seed, bands)


def _views(shard: Shard, record: Record, sizes: np.ndarray) -> dict[str, Shard]:
    """What the shard gives to train, to the sample, and to validation or the split that it was given as."""
    name = f"{shard.position}.roles"
    stored = record.path(name) if name in record.files else None
    views = {view: shard.masked(Mask(stored, len(sizes), roles), record.key, sizes) for view, roles in VIEWS.items()}
    if shard.split == "train":
        views["validation"] = replace(views["validation"], split="validation")
    return views


def _check_draws(run: Run, documents: Counter[str], drawn: int, draws: bool) -> None:
    train = documents["train"]
    if drawn and not train:
        raise TokenmillError(f"All {drawn:,} documents fell to the validation split. Lower --validation.")
    if train and not documents["sample"]:
        raise TokenmillError(f"The sample holds none of the {train:,} documents. Raise --sample.")
    if train and draws and not drawn:
        run.warn(f"None of the {train:,} documents fell to the validation split. Raise --validation.")
