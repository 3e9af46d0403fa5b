"""A dry run: what is cached of a job, and what the rest will cost."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenmill.core.places.addresses import is_address
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.sources.sampling import listed_files
from tokenmill.flows.chain import CHAIN
from tokenmill.flows.extrapolation import Extrapolation, drops_copies, extrapolate
from tokenmill.flows.room import lack_of_room
from tokenmill.flows.trials import StageCost, Stored, look_in_workspace
from tokenmill.tasks import Plan
from tokenmill.tasks.download import find_sources
from tokenmill.units import MB

SAMPLE_BYTES = 48 * MB
_RANKS = (1 / 64, 1 / 16, 1 / 4, 1)

Status = Literal["cached", "partly cached", "would run", "nothing to do"]


@dataclass(frozen=True)
class StageEstimate:
    name: str
    status: Status
    cached_steps: int
    seconds: float
    workspace_bytes: int


@dataclass(frozen=True)
class Estimate:
    seconds: float  # for what is left to do
    output_bytes: int  # of the whole output
    workspace_bytes: int  # that the run would add
    tokens: int | None  # None if the job does not tokenize
    stages: list[StageEstimate]
    files: int
    input_bytes: int
    sampled_share: float
    notes: list[str]
    refusal: str | None  # why the job cannot fit its disk


def estimate_job(plan: Plan, start_seconds: float = 0) -> Estimate:
    """`start_seconds` is what the process needs before the first stage."""
    with Run(plan.workspace, plan.budget) as run, run.stage("download") as listing:
        found = find_sources(run, plan)
        files = listed_files(found)
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
        stored = look_in_workspace(plan, found, files, Path(scratch))
    whole = extrapolate(plan, found, files, SAMPLE_BYTES, _RANKS)
    stages = list(_stages(plan, whole, stored))
    tokens = round(whole.tokens) if stored.tokens is None else stored.tokens
    return Estimate(
        round(start_seconds + listing.cpu_seconds + whole.loading_seconds + sum(stage.seconds for stage in stages), 2),
        round(whole.output_bytes),
        sum(stage.workspace_bytes for stage in stages),
        tokens if plan.tokenizes else None,
        stages,
        len(files),
        sum(file.size for file in files),
        whole.share,
        [*dict.fromkeys([*plan.warnings, *run.log.warnings, *stored.warnings, *_notes(whole)])],
        lack_of_room(whole),
    )


def _stages(plan: Plan, whole: Extrapolation, stored: Stored) -> Iterator[StageEstimate]:
    wanted = [file for file in whole.files if file.is_remote and file.name not in stored.downloads]
    cost, is_past_gap = whole.download(wanted), stored.ends_in == CHAIN[0].name
    yield _stage(CHAIN[0].name, bool(wanted), stored, cost.seconds, cost.bytes)
    new = sum(file.text_bytes for file in whole.files if file.name not in stored.files) / whole.sample.total
    for stage in (stage for stage in CHAIN[1:] if stage.when(plan)):
        is_past_gap |= new > 0 and stage.grows_with == "words"  # new words give another tokenizer
        cost = whole.cost(stage)
        missing = (1.0, 1.0) if is_past_gap else _missing(cost, stored, stage.name)
        seconds, size = (new + (1 - new) * share for share in missing)
        would_run = stage is CHAIN[-1] or (seconds > 0 and bool(cost.steps))  # every run writes its report
        yield _stage(
            stage.name, would_run, Stored() if is_past_gap else stored, seconds * cost.seconds, size * cost.bytes
        )
        is_past_gap |= stored.ends_in == stage.name


def _stage(name: str, would_run: bool, stored: Stored, seconds: float, size: float) -> StageEstimate:
    steps = stored.steps.get(name, 0)
    status: Status = "cached" if steps else "nothing to do"
    if would_run:
        status = "partly cached" if steps else "would run"
    return StageEstimate(name, status, steps, round(seconds, 2), round(size))


def _missing(cost: StageCost, stored: Stored, name: str) -> tuple[float, float]:
    """The shares of a stage's time and size that the workspace lacks. The sample tells what each batch weighs."""
    if stored.ends_in != name:
        return 0, 0
    gaps = stored.missing.get(name) or [1]

    def share(weights: Sequence[float]) -> float:
        at = min(len(gaps), len(weights)) - 1
        return max(1e-9, (weights[at] * gaps[-1] + sum(weights[at + 1 :])) / sum(weights)) if sum(weights) else 1

    return share([seconds for seconds, _ in cost.batches]), share([size for _, size in cost.batches])


def _notes(whole: Extrapolation) -> Iterator[str]:
    plan = whole.plan
    if is_address(plan.job.out):
        yield "The upload is not in the time, and the right to write to the address was not tried."
    if plan.job.on_cluster:
        yield "The time is for this machine, not for the cluster."
    if whole.share >= 1:
        yield from whole.trials[-1].warnings
        return
    if not whole.trials[-1].results:
        yield "No row of the sample was kept, so the job will keep few or none. Check its filters."
    if drops_copies(plan):
        yield "A sample shows only some of the copies, so the output may be smaller."
    if not whole.sample.is_spread:
        yield "Some files can only be read from their start. If their rows are sorted, the figures may be far off."
