"""From what is known of each shard to the splits of the corpus. Dropped documents are masked, not copied away.

A shard's hashes depend on that shard alone, and a masked shard's key on its own mask alone, so a file
added at the end leaves the earlier shards and all that was made from them cached.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tokenmill.cleaning.bands import bands_for
from tokenmill.cleaning.copies import VIEWS, Choices, ShardFacts, compares_texts, write_masks
from tokenmill.cleaning.hashes import hash_step
from tokenmill.cleaning.verdicts import REASONS
from tokenmill.errors import TokenmillError
from tokenmill.job import Job, Source
from tokenmill.selection.accounting import RowCount, reading_counts
from tokenmill.selection.shards import Corpus, Mask, Shard, Verdicts
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.records import Record
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step

MASK_VERSION = 1

ByShard = Mapping[int, Record]  # by the shard's position


@dataclass(frozen=True)
class MaskedCorpus:
    corpus: Corpus
    rows: list[RowCount]
    documents: dict[str, int] | None = None  # in each split and in the sample, if there are masks
    clusters: list[dict[str, int]] = field(default_factory=list)  # the largest: `shard`, `document` and `copies`


@dataclass(frozen=True)
class Findings:
    """The steps of the clean stage, where it ran."""

    read: ByShard = field(default_factory=dict)  # any one that read the shard's text
    signatures: ByShard = field(default_factory=dict)
    judged: ByShard = field(default_factory=dict)


def apply_masks(run: Run, job: Job, shards: list[Shard], findings: Findings | None = None) -> MaskedCorpus:
    """In a job that cleans, nothing is masked before the `findings` are there, since copies are decided last."""
    sources = job.resolved_sources()
    choices = [_choices(sources[shard.source], shard) for shard in shards]
    wants_hashes = [choice.validation > 0 or choice.sample < 1 or choice.deduplicate for choice in choices]
    if not shards or (findings is None and (any(source.cleans for source in sources) or not any(wants_hashes))):
        splits = _by_split(shards)
        return MaskedCorpus(Corpus(splits, splits.get("train", [])), [])
    found, for_copies = findings or Findings(), compares_texts(choices)
    steps = {
        shard.position: hash_step(shard, for_copies)
        for shard, wants in zip(shards, wants_hashes, strict=True)
        if wants or for_copies or shard.position not in found.read
    }
    hashed = dict(zip(steps, run.execute(list(steps.values())), strict=True))
    read = [hashed.get(shard.position) or found.read[shard.position] for shard in shards]
    masks = _decide(run, choices, read, hashed, found)
    rows = reading_counts(shards, read)
    for shard, facts in zip(shards, masks.facts["shards"], strict=True):
        rows.append(RowCount(shard.source, dropped=facts.get("dropped", {})))
    corpus = _corpus(shards, masks)
    documents = Counter({"train": 0, "validation": 0, "sample": sum(shard.rows for shard in corpus.training)})
    documents.update({name: sum(shard.rows for shard in split) for name, split in corpus.splits.items()})
    _check_splits(run, choices, documents, masks.facts["shards"])
    return MaskedCorpus(corpus, rows, dict(documents), masks.facts.get("clusters", []))


def _choices(source: Source, shard: Shard) -> Choices:
    bands = bands_for(source.near_duplicates) if source.near_duplicates else None
    if shard.split != "train":
        return Choices(source.deduplicate, 0, 1, source.seed, bands, held_out=True)
    # A default is a whole number, and would give another key than the same value does when it is set.
    return Choices(source.deduplicate, float(source.validation), float(source.sample), source.seed, bands)


def _decide(run: Run, choices: list[Choices], read: list[Record], hashed: ByShard, found: Findings) -> Record:
    kinds = (hashed, found.signatures, found.judged)
    records = [[kind.get(position) for kind in kinds] for position in range(len(read))]
    facts = [
        ShardFacts(choice, first.folder, *(record.folder if record else None for record in others))
        for choice, first, others in zip(choices, read, records, strict=True)
    ]
    keys = [[record.key if record else None for record in others] for others in records]
    if found.read or len(set(choices)) > 1 or choices[0].held_out:
        key = make_key("verdicts", MASK_VERSION, keys, choices)
    else:  # the key that such a job has always had
        settings = {name: getattr(choices[0], name) for name in ("deduplicate", "validation", "sample", "seed")}
        key = make_key("masks", MASK_VERSION, [record.key for record in read], settings)
    after = tuple(key for others in keys for key in others if key)
    step = Step("copies and splits", key, partial(write_masks, facts, run.budget.per_worker), after=after)
    (masks,) = run.execute([step])
    if masks.facts.get("duplicates"):  # stored by a version that did not note each copy's original
        (masks,) = run.execute([replace(step, label="originals of the copies", key=make_key("originals", key))])
    return masks


def _corpus(shards: list[Shard], masks: Record) -> Corpus:
    kept: list[Shard] = []
    training: list[Shard] = []
    verdicts = []
    for shard, facts in zip(shards, masks.facts["shards"], strict=True):
        path, originals = masks.path(f"{shard.position}.mask"), f"{shard.position}.originals.npy"
        verdicts.append(Verdicts(shard, path, masks.path(originals) if originals in masks.files else None, REASONS))
        for name, roles in VIEWS.items():
            if facts[name]["rows"]:
                split = "validation" if name == "validation" and shard.split == "train" else shard.split
                masked = replace(_masked(shard, Mask(path, roles), facts[name]), split=split, made_by=(masks.key,))
                (training if name == "sample" else kept).append(masked)
    return Corpus(_by_split(kept), training, tuple(verdicts))


def _by_split(shards: list[Shard]) -> dict[str, list[Shard]]:
    names = sorted({shard.split for shard in shards}, key=lambda name: (name != "train", name != "validation", name))
    return {name: [shard for shard in shards if shard.split == name] for name in names}


def _masked(shard: Shard, mask: Mask, facts: dict[str, Any]) -> Shard:
    sized = replace(shard, rows=facts["rows"], text_bytes=facts["bytes"])
    return replace(sized, key=make_key(shard.key, facts["mask"]), mask=mask) if facts["mask"] else sized


def _check_splits(run: Run, choices: list[Choices], documents: Counter[str], shards: list[dict[str, Any]]) -> None:
    """A corpus of which nothing at all is left is refused later, with the count of each reason."""
    for_training = [facts for choice, facts in zip(choices, shards, strict=True) if not choice.held_out]
    drawn, train = sum(facts["validation"]["rows"] for facts in for_training), documents["train"]
    if drawn and not train:
        raise TokenmillError(f"All {drawn:,} documents fell to the validation split. Lower --validation.")
    if for_training and not train and documents.total():
        dropped: Counter[str] = sum((Counter(facts.get("dropped")) for facts in for_training), Counter())
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items()) or "it has no text"
        raise TokenmillError(
            f"No document is left in the train split ({reasons}). "
            "Loosen the rules, and check that its sources are not the held-out ones."
        )
    if train and not documents["sample"]:
        raise TokenmillError(f"The sample holds none of the {train:,} documents. Raise --sample.")
    if train and not drawn and any(choice.validation for choice in choices):
        run.warn(f"None of the {train:,} documents fell to the validation split. Raise --validation.")
