"""Duplicates, the validation split and the sample: decided from hashes of the documents, and applied as masks.

A shard's hashes depend on that shard alone, and a masked shard's key on its own mask alone, so a file
added at the end leaves the earlier shards and all that was made from them cached.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.formats.strings import offsets_of, text_bytes
from tokenmill.job import SelectSettings
from tokenmill.selection.accounting import RowCount, reading_counts
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Corpus, Mask, Shard
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.run import Run
from tokenmill.workspace.steps import Step, StepContext

MASK_VERSION = 1
DUPLICATE, UNSAMPLED, SAMPLED, VALIDATION = range(4)
_VIEWS = {"train": (UNSAMPLED, SAMPLED), "validation": (VALIDATION,), "sample": (SAMPLED,)}
_SORT_BYTES_PER_DOCUMENT = 128


@dataclass(frozen=True)
class MaskedCorpus:
    corpus: Corpus
    rows: list[RowCount]
    documents: dict[str, int] | None = None  # in each split and in the sample, if there are masks


def apply_masks(run: Run, settings: SelectSettings, shards: list[Shard]) -> MaskedCorpus:
    if not settings.deduplicate and not settings.validation and settings.sample == 1:
        splits = _by_split(shards)
        return MaskedCorpus(Corpus(splits, splits.get("train", [])), [])
    hashed = run.execute([_hash_step(shard, settings.deduplicate) for shard in shards])
    rows = reading_counts(shards, hashed)
    choices = settings.model_dump(include={"deduplicate", "validation", "sample", "seed"})
    key = make_key("masks", MASK_VERSION, [record.key for record in hashed], choices)
    work = partial(_write_masks, [record.folder for record in hashed], SelectSettings(**choices), run.budget.per_worker)
    (masks,) = run.execute([Step("duplicates and splits", key, work)])
    views: dict[str, list[Shard]] = {name: [] for name in _VIEWS}
    for shard, record, facts in zip(shards, hashed, masks.facts["shards"], strict=True):
        copies = shard.rows - sum(record.facts["tally"].values()) - facts["train"]["rows"] - facts["validation"]["rows"]
        rows.append(RowCount(shard.source, dropped={"duplicate": copies}))
        for name, roles in _VIEWS.items():
            if facts[name]["rows"]:
                masked = _masked(shard, Mask(masks.path(f"{shard.position}.mask"), roles), facts[name])
                views[name].append(replace(masked, made_by=(masks.key,)))
    documents = {name: sum(shard.rows for shard in view) for name, view in views.items()}
    if any(documents.values()):
        _check_views(run, settings, documents)
    held_out = [
        replace(shard, split="validation") if shard.split == "train" else shard for shard in views["validation"]
    ]
    splits = _by_split(sorted(views["train"] + held_out, key=lambda shard: shard.position))
    return MaskedCorpus(Corpus(splits, [shard for shard in views["sample"] if shard.split == "train"]), rows, documents)


def _by_split(shards: list[Shard]) -> dict[str, list[Shard]]:
    names = sorted({shard.split for shard in shards}, key=lambda name: (name != "train", name != "validation", name))
    return {name: [shard for shard in shards if shard.split == name] for name in names}


def _check_views(run: Run, settings: SelectSettings, rows: dict[str, int]) -> None:
    if not rows["train"]:
        raise TokenmillError(f"All {rows['validation']:,} documents fell to the validation split. Lower --validation.")
    if not rows["sample"]:
        raise TokenmillError(f"The sample holds none of the {rows['train']:,} documents. Raise --sample.")
    if settings.validation and not rows["validation"]:
        run.warn(f"None of the {rows['train']:,} documents fell to the validation split. Raise --validation.")


def _masked(shard: Shard, mask: Mask, facts: dict[str, Any]) -> Shard:
    sized = replace(shard, rows=facts["rows"], text_bytes=facts["bytes"])
    return replace(sized, key=make_key(shard.key, facts["mask"]), mask=mask) if facts["mask"] else sized


def _hash_step(shard: Shard, deduplicate: bool) -> Step:
    key = make_key("hashes", MASK_VERSION, shard.key, deduplicate)
    return shard.step(key, partial(_hash_documents, shard, deduplicate), "hash")


def _hash_documents(shard: Shard, deduplicate: bool, context: StepContext) -> dict[str, Any]:
    """Store each document's hash and size; for deduplication also the first of each hash, sorted by hash."""
    reader = ShardReader(shard)
    high, low, sizes = np.empty(shard.rows, np.uint64), np.empty(shard.rows, np.uint64), np.empty(shard.rows, np.uint32)
    count = 0
    for batch in context.read(reader):
        rows = slice(count, count + len(batch))
        high[rows], low[rows] = _hashes(batch.column(0)).T
        sizes[rows] = np.diff(offsets_of(batch.column(0)))
        count = rows.stop
        context.advance(size=text_bytes(batch.column(0)))
    arrays: dict[str, np.ndarray] = {"hashes": high[:count], "sizes": sizes[:count]}
    if deduplicate:
        firsts = _first_copies(high[:count], low[:count])
        arrays["firsts"] = np.stack((high[firsts], low[firsts], firsts.astype(np.uint64)))
    with context.writing():
        for name, array in arrays.items():
            np.save(context.folder / name, array)
    return {"tally": reader.tally}


def _hashes(texts: pa.Array) -> np.ndarray:
    """128 bits for each text, in two halves."""
    data = memoryview(texts.buffers()[2])
    digests = [xxhash.xxh3_128_digest(data[start:end]) for start, end in pairwise(offsets_of(texts).tolist())]
    return np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2)


def _first_copies(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """The position of the first of each distinct hash, in the order of the hashes."""
    order = np.lexsort((low, high))
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    return order[is_first]


def _write_masks(
    folders: Sequence[Path], settings: SelectSettings, memory: int, context: StepContext
) -> dict[str, Any]:
    paths = [context.folder / f"{position}.mask" for position in range(len(folders))]
    distinct = sum(_write_roles(folder, path, settings) for folder, path in zip(folders, paths, strict=True))
    if settings.deduplicate:
        passes = distinct * _SORT_BYTES_PER_DOCUMENT // memory + 1
        for index in range(passes):
            context.advance()
            _mark_duplicates(folders, paths, index * 2**64 // passes, (index + 1) * 2**64 // passes - 1)
    shards, duplicates = [], 0
    for folder, path in zip(folders, paths, strict=True):
        roles, sizes = np.fromfile(path, np.uint8), np.load(folder / "sizes.npy")
        duplicates += int(np.count_nonzero(roles == DUPLICATE))
        shards.append({name: _describe(np.isin(roles, view), sizes) for name, view in _VIEWS.items()})
    return {"shards": shards, "duplicates": duplicates}


def _write_roles(folder: Path, path: Path, settings: SelectSettings) -> int:
    """Give the roles that follow from one shard alone. Returns how many documents are not duplicates so far."""
    hashes = np.load(folder / "hashes.npy")
    roles = np.full(len(hashes), UNSAMPLED, np.uint8)
    roles[_draws(hashes, "sample", settings.seed) < settings.sample] = SAMPLED
    roles[_draws(hashes, "validation", settings.seed) < settings.validation] = VALIDATION
    if settings.deduplicate:
        is_copy = np.ones(len(roles), bool)
        is_copy[np.load(folder / "firsts.npy", mmap_mode="r")[2]] = False
        roles[is_copy] = DUPLICATE
    path.write_bytes(roles.tobytes())
    return int(np.count_nonzero(roles))


def _draws(hashes: np.ndarray, purpose: str, seed: int) -> np.ndarray:
    """A number in [0, 1) for each hash, by the finalizer of SplitMix64."""
    mixed = hashes ^ np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return ((mixed ^ (mixed >> 31)) >> 11) / 2**53


def _mark_duplicates(folders: Sequence[Path], paths: Sequence[Path], lowest: int, highest: int) -> None:
    """Mark the later copies among the hashes of one range. Each shard gives a slice of its sorted hashes."""
    slices = []
    for folder in folders:
        firsts = np.load(folder / "firsts.npy", mmap_mode="r")
        start, end = firsts[0].searchsorted(np.uint64(lowest)), firsts[0].searchsorted(np.uint64(highest), "right")
        slices.append(np.array(firsts[:, start:end]))
    bounds = np.cumsum([0, *(part.shape[1] for part in slices)])
    high, low, rows = np.concatenate(slices, axis=1)
    del slices
    is_copy = np.ones(len(rows), bool)
    is_copy[_first_copies(high, low)] = False
    for path, start, end in zip(paths, bounds, bounds[1:], strict=False):
        if len(copies := rows[start:end][is_copy[start:end]]):
            np.memmap(path, np.uint8, "r+")[copies] = DUPLICATE


def _describe(chosen: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
    mask = None if chosen.all() else xxhash.xxh3_128_hexdigest(chosen.tobytes())
    return {"rows": int(np.count_nonzero(chosen)), "bytes": int(sizes[chosen].sum()), "mask": mask}
