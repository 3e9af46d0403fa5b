"""Refusing a job that plainly cannot fit its disk, before it fetches or writes anything.

A refusal cannot be overruled, so whatever is in doubt counts as nothing. A job that the sizes of its files alone show
to fit, as most do, pays only for a look at those.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from tokenmill.core.places.addresses import is_address
from tokenmill.core.workspace.files import bytes_under
from tokenmill.corpus.formats.file_types import format_of, packing_of
from tokenmill.corpus.sources.listings import LocalFile
from tokenmill.errors import TokenmillError
from tokenmill.flows.chain import CHAIN, Stage
from tokenmill.job import Source
from tokenmill.output.publishing.destinations import located
from tokenmill.settings import names_function
from tokenmill.tasks.download import find_sources
from tokenmill.units import MB, format_bytes

if TYPE_CHECKING:
    from tokenmill.core.workspace.run import Run
    from tokenmill.corpus.sources.fetching import FoundSource
    from tokenmill.flows.extrapolation import Extrapolation
    from tokenmill.tasks import Plan

_BYTES_PER_TEXT = 2  # few jobs store more, for downloads, shards and ids together
_MOST_SIZES = 1000  # of one source's files; they stand for the others
_SAMPLE_BYTES, _RANKS = 8 * MB, (1 / 4, 1)
_TRUSTED = 2 / 3  # of an estimate
_LEAST_KEPT = 1 / 4  # of a sample's rows. What a stricter filter keeps may lie in a few places, and mislead
_COMPRESSING = ("zfs", "btrfs", "bcachefs")  # these may hold more than they have free


def find_sources_that_fit(run: Run, plan: Plan) -> list[FoundSource]:
    found = find_sources(run, plan)
    if not all(entry.listing for entry in found):  # a Python object may be read only once
        return found
    refusal = None
    with suppress(Exception):  # a trial that fails must not stop the run, which will say what is wrong, and where
        most = _BYTES_PER_TEXT * sum(map(_text_bytes, found))
        is_tight = any(most > (free := _free(own)) and most > free + bytes_under(own) for own in _folders(plan))
        if is_tight and not _stores_no_rows(plan, found):
            from tokenmill.corpus.sources.sampling import listed_files
            from tokenmill.flows.extrapolation import extrapolate

            whole = extrapolate(plan, found, listed_files(found), _SAMPLE_BYTES, _RANKS, _foreseeable(plan))
            refusal = lack_of_room(whole)
    if refusal:
        raise TokenmillError(refusal)
    return found


def lack_of_room(whole: Extrapolation) -> str | None:
    """Whatever a stage has stored may be of this job, and then takes no more room."""
    plan, rows = whole.plan, whole.trials[-1].rows
    filters = any(map(_filters, plan.sources))
    may_mislead = (
        whole.share < 1
        and filters
        and (rows.kept < _LEAST_KEPT * rows.read or not rows.kept or not whole.sample.is_spread)
    )
    stages = [] if may_mislead else [stage for stage in _foreseeable(plan)[1:] if stage.grows_with == "rows"]
    sizes = {stage.name: whole.cost(stage).bytes for stage in stages}
    if plan.only_tokenizes:
        sizes.pop("select", None)  # it may do without shards of text
    sizes[CHAIN[0].name] = whole.download([file for file in whole.files if file.is_remote]).bytes
    root, *out = _folders(plan)
    needed = sum(max(0, _TRUSTED * size - bytes_under(root / name)) for name, size in sizes.items())
    if needed > _free(root) + bytes_under(root / "partial"):
        return _refusal(
            needed / _TRUSTED, root, "Free some space, as with `tokenmill cache prune`, or choose another --workspace."
        )
    if out and CHAIN[-1] in stages and (needed := _TRUSTED * whole.output_bytes - bytes_under(out[0])) > _free(out[0]):
        return _refusal(needed / _TRUSTED, out[0], "Free some space, or choose another --out.")
    return None


def _refusal(needed: float, folder: Path, remedy: str) -> str:
    return (
        f"This job needs about {format_bytes(needed)} in {folder}, but that disk has {format_bytes(_free(folder))} "
        f"free. {remedy}"
    )


def _foreseeable(plan: Plan) -> list[Stage]:
    """The job's stages, up to the first that a sample cannot stand for.

    A user's function or iterator must not see rows twice, since it may remember them. Copies lie all over a corpus.
    """
    sources = plan.sources
    benchmarks = [item.path if isinstance(item, Source) else item for own in sources for item in own.decontaminate]
    unknown = {
        "select": any(own.transform for own in sources),
        "clean": any(names_function(own.score) for own in sources) or not all(isinstance(b, str) for b in benchmarks),
        "split": any(own.deduplicate or own.near_duplicates for own in sources),
        "count": not plan.tokenizes and plan.learns,  # the rest takes little room
    }
    end = next((at for at, stage in enumerate(CHAIN) if unknown.get(stage.name)), None)
    return [stage for stage in CHAIN[:end] if stage.when(plan) and stage.grows_with != "nothing"]


def _stores_no_rows(plan: Plan, found: list[FoundSource]) -> bool:
    """Whether it only learns from local Parquet files, which are read where they lie."""
    if plan.tokenizes or not plan.learns or any(own.mask or _filters(own) for own in plan.sources):
        return False
    files = [(entry, entry.listing, path) for entry in found if entry.listing for path, _ in entry.chosen[:_MOST_SIZES]]
    return all(
        format_of(path, entry.source.format).kind == "parquet"
        and isinstance(listing.file(listing.outer(path)), LocalFile)
        for entry, listing, path in files
    )


def _filters(source: Source) -> bool:
    return bool(source.cleans or source.query or source.changed(lambda marks: marks.decides == "drops"))


def _text_bytes(entry: FoundSource) -> float:
    assert entry.listing
    some = entry.chosen[:: len(entry.chosen) // _MOST_SIZES + 1]
    sizes = sum(entry.listing.size(path) * packing_of(path, entry.source.format) for path, _ in some)
    return sizes * len(entry.chosen) / max(1, len(some))


def _folders(plan: Plan) -> list[Path]:
    """The workspace, and the output if it lies on another disk. Otherwise its files are links."""
    root = plan.workspace.root
    if not plan.saves or is_address(plan.job.out):
        return [root]
    out = Path(located(plan.job.out)).absolute()
    return [root] if _existing(out).stat().st_dev == root.stat().st_dev else [root, out]


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _free(folder: Path) -> float:
    usage = shutil.disk_usage(folder := _existing(folder).resolve())
    if not usage.total:  # some network file systems do not tell
        return float("inf")
    mounts = [own for own in psutil.disk_partitions(all=True) if folder.is_relative_to(own.mountpoint)]
    if mounts and max(mounts, key=lambda own: len(own.mountpoint)).fstype in _COMPRESSING:
        return 4 * usage.free
    return usage.free
