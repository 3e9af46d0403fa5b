"""What a job costs with an empty workspace, scaled up from trials of the chain on a sample.

Two samples of different sizes tell what a stage costs once from what it costs for each row.
"""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import xxhash

from tokenmill.core.places.remote import RemoteFile
from tokenmill.corpus.formats.inputs import explain_damage
from tokenmill.corpus.selection.file_ranges import LEAST_SHARD_BYTES, file_groups, shards_per_file
from tokenmill.corpus.sources.fetching import FoundSource
from tokenmill.corpus.sources.listings import LocalFile
from tokenmill.corpus.sources.sampling import ListedFile, Sample, draw_sample
from tokenmill.errors import TokenmillError
from tokenmill.flows.chain import CHAIN, Stage
from tokenmill.flows.trials import NO_TRIAL, StageCost, Trial, try_out
from tokenmill.tasks import Plan
from tokenmill.tokens.encoding.one_pass import keeps_workers_busy
from tokenmill.units import KB, MB

_LEAST_SAMPLE_BYTES = 2 * MB  # a smaller job is simply run
_PATIENCE_SECONDS = 1.5  # after a trial that took longer, no larger one is made
_LARGE_FILE_BYTES = 4 * MB
_SCALING = 0.85  # twice the workers are 1.8 times as fast: they share the memory, and some wait for the last
_CLUSTER_SIZES = [2 * 1.1**step for step in range(150)]

Figure = Callable[[Trial], float]


@dataclass(frozen=True)
class Extrapolation:
    plan: Plan
    files: Sequence[ListedFile]
    sample: Sample
    trials: Sequence[Trial]  # ever larger. The first has loaded the code, so its times are used only if need be

    @property
    def share(self) -> float:
        return self.trials[-1].share

    @property
    def tokens(self) -> float:
        return self._after_copies(lambda trial: trial.tokens, self._distinct if drops_copies(self.plan) else 1)

    @property
    def output_bytes(self) -> float:
        if not (self.plan.tokenizes or self.plan.kind.writes_shards):
            return self.trials[-1].output_bytes
        return self._after_copies(lambda trial: trial.output_bytes, self._distinct if drops_copies(self.plan) else 1)

    @property
    def loading_seconds(self) -> float:
        return max(0, self.trials[0].seconds - self.trials[1].seconds) if len(self.trials) > 1 else 0

    def download(self, files: Sequence[ListedFile]) -> StageCost:
        """Of Parquet, only the needed columns are fetched if that saves enough, and they are written anew."""
        excerpts = [own.excerpt for file, own in self.sample.cuttings if file.is_remote and own.excerpt]
        needed, written = (
            (sum(shares) / len(excerpts) for shares in zip(*excerpts, strict=True)) if excerpts else (1, 1)
        )
        sizes = Counter[bool]()
        for file in files:
            cost = file.file.ranges if isinstance(file.file, RemoteFile) else None
            sizes[bool(cost and needed < cost.share and file.is_parquet)] += file.size
        seconds = (sizes[False] + sizes[True] * needed) * self.sample.seconds_per_byte
        return StageCost(seconds, sizes[False] + sizes[True] * written)

    def cost(self, stage: Stage) -> StageCost:
        """Its seconds are those of all the workers together."""

        def seconds_of(trial: Trial) -> float:
            return trial.cost(stage.name).seconds

        last = self.trials[-1].cost(stage.name)
        if stage.grows_with == "nothing":
            return last
        if stage.grows_with == "words":
            growth = (self._distinct / self.share) ** self._word_exponent
            small, large = self._timed
            slope = (last.seconds - seconds_of(small)) / max(1, large.words - small.words)
            seconds = last.seconds + min(max(0, slope) * large.words, last.seconds) * (growth - 1)
            return replace(last, seconds=seconds, bytes=last.bytes * (growth if stage.name == "merge" else 1))
        order = [own.name for own in CHAIN]
        scale = self._after_copies if order.index(stage.name) > order.index("split") else self._line
        size = scale(lambda trial: trial.cost(stage.name).bytes, self._distinct)
        if stage.grows_with == "words of shards" and last.text_bytes and self.share < 1:
            size *= min(1, last.text_bytes / last.steps / self._shard_bytes(last)) ** (1 - self._word_exponent)
        seconds = self._line(seconds_of, self._distinct, self._timed[0]) / self._busy_workers(stage)
        return replace(last, seconds=seconds, bytes=size)

    @property
    def _timed(self) -> tuple[Trial, Trial]:
        """Times scatter, so they are compared between trials that lie far apart."""
        return [NO_TRIAL, *self.trials][min(2, len(self.trials) - 1)], self.trials[-1]

    def _line(self, figure: Figure, share: float, small: Trial | None = None) -> float:
        small, large = small or [NO_TRIAL, *self.trials][-2], self.trials[-1]
        if large.share >= 1:
            return figure(large)
        slope = (figure(large) - figure(small)) / (large.share - small.share)
        return figure(large) + max(0, slope) * max(0, share - large.share)

    def _after_copies(self, figure: Figure, share: float) -> float:
        """The line goes by the rows that are no copies."""
        small, large = [NO_TRIAL, *self.trials][-2:]
        before, at = (trial.share * (1 - _copy_share(trial)) for trial in (small, large))
        slope = (figure(large) - figure(small)) / (at - before) if at > before and large.share < 1 else 0
        return figure(large) + max(0, slope) * max(0, share * (1 - self._copies) - at)

    @cached_property
    def _copies(self) -> float:
        """The share of the rows that are copies. A sample has fewer, since it seldom holds a row and its copy.

        How many fewer follows from the size of the clusters, and the sample has two signs of that. Large clusters show
        several copies of one row. And copies that lie beside their originals show in a small sample as in a large one.
        """
        small, large = [NO_TRIAL, *self.trials][-2:]
        seen = _copy_share(large)
        if not (seen and small.results) or large.share >= 1:
            return seen
        few = small.copies - 2 * math.sqrt(small.copies)  # each sign is read with room for chance
        growth = seen * (small.rows.kept + small.copies) / few if few > 0 else math.inf
        per_original = (large.copies + 1) / large.originals

        def visible(size: float, share: float) -> float:
            """The share of such a cluster's sampled rows that show as copies."""
            return 1 - (1 - (1 - share) ** size) / (size * share)

        def fits(size: float) -> bool:
            less, more = (min(0.99, trial.share / self._distinct) for trial in (small, large))
            shown = 1 - (1 - more) ** size - size * more * (1 - more) ** (size - 1)
            has_enough = visible(size, more) * size * more >= per_original * shown
            return has_enough and visible(size, more) <= growth * visible(size, less)

        size = next(filter(fits, _CLUSTER_SIZES), _CLUSTER_SIZES[-1])
        return max(seen, visible(size, 1) * min(1, seen / visible(size, min(1, large.share / self._distinct))))

    @cached_property
    def _word_exponent(self) -> float:
        """Heaps' law: the number of distinct words is a power of the text's length."""
        small, large = [NO_TRIAL, *self.trials][-2:]
        if not (small.words and large.words) or large.share >= 1:
            return 0
        return min(1, max(0, math.log(large.words / small.words) / math.log(large.share / small.share)))

    def _shard_bytes(self, cost: StageCost) -> float:
        """About the text in one of the job's shards, if the sample had so much."""
        text_per_guess = cost.text_bytes / self.share / self.sample.total
        shards = 0.0
        for _, members in groupby(self.files, lambda file: file.entry.position):
            source = (files := list(members))[0].source
            for group in file_groups(files, source.shard_size):
                text = sum(file.text_bytes for file in group) * text_per_guess
                parts = min(shards_per_file(source), text // LEAST_SHARD_BYTES) if len(group) == 1 else 1
                shards += max(1, parts, text / source.shard_size)
        return cost.text_bytes / self.share / max(1, shards)

    def _busy_workers(self, stage: Stage) -> float:
        """A file that cannot be split keeps one worker busy while it is read."""
        unsplit = self.sample.largest_unsplit if stage is CHAIN[1] else 0
        parts = min(self.sample.total / max(1, unsplit), max(len(self.files), self.sample.total / LEAST_SHARD_BYTES))
        return math.pow(max(1, min(self.plan.budget.workers, self.plan.budget.cores, parts)), _SCALING)

    @cached_property
    def _distinct(self) -> float:
        """The share of the corpus that is left if equal files count once, as their steps do in the workspace.

        Links to one file are equal, and so are large files with the same size, start and end, if they are read alike.
        """
        if self.share >= 1:
            return 1
        sizes = Counter(file.size for file in self.files)
        reading = {entry.position: repr(entry.source.selection) for entry in self.sample.found}
        marks: dict[object, object] = {}
        lengths: dict[object, int] = {}
        for position, file in enumerate(self.files):
            inode = (file.size, file.file.stamp) if isinstance(file.file, LocalFile) else position
            mark: object = inode
            if file.size > _LARGE_FILE_BYTES and sizes[file.size] > 1 and not file.is_remote:
                mark = marks[inode] = marks.get(inode) or (file.size, _hash_of_ends(file))
            lengths[mark, reading[file.entry.position]] = file.text_bytes
        return sum(lengths.values()) / self.sample.total


def _hash_of_ends(file: ListedFile) -> bytes:
    with explain_damage(file.name), open(file.name, "rb") as opened:
        start = opened.read(4 * KB)
        opened.seek(-4 * KB, os.SEEK_END)
        return xxhash.xxh3_128_digest(start + opened.read())


def _copy_share(trial: Trial) -> float:
    return trial.copies and trial.copies / (trial.copies + trial.rows.kept)


def drops_copies(plan: Plan) -> bool:
    return any(source.deduplicate or source.near_duplicates for source in plan.sources)


def extrapolate(
    plan: Plan,
    found: list[FoundSource],
    files: Sequence[ListedFile],
    sample_bytes: int,
    ranks: Sequence[float],
    stages: Sequence[Stage] = CHAIN,
) -> Extrapolation:
    """Try the job on these shares of a sample, as long as that is quick."""
    sample = draw_sample(found, files, sample_bytes, plan.budget.workers)
    plan = replace(plan, is_uneven=not keeps_workers_busy(sample.largest_unsplit, sample.total, plan.budget.workers))
    trials: list[Trial] = []
    for rank in [1] if sample.is_whole and sample.total < _LEAST_SAMPLE_BYTES else ranks:
        is_whole = rank == 1 and sample.is_whole
        share = 1 if is_whole else min(sample.share(rank), 0.99)
        if not is_whole and share <= (1.5 * trials[-1].share if trials else 0):
            continue
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
            sources = [replace(entry, copies={}) for entry in found] if is_whole else sample.write(rank, Path(folder))
            try:
                trials.append(try_out(plan, sources, share, Path(folder), stages))
            except TokenmillError as error:
                if is_whole:
                    raise
                if rank < 1:  # so few rows may not do for the job, where more would
                    continue
                raise TokenmillError(
                    f"{error}\nThis was met in a sample, so rows and lines have other numbers."
                ) from None
        growing = sum(trials[-1].cost(stage.name).seconds for stage in stages if stage.grows_with == "rows")
        if len(trials) > 1 and growing > _PATIENCE_SECONDS:
            break
    if not trials:
        raise TokenmillError("The sample holds no row. Check that the sources' files have rows.")
    return Extrapolation(plan, files, sample, trials)
