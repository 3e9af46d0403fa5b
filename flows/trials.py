"""The chain itself, run in two ways that leave the workspace and the output as they are: on a sample in a scratch
folder, and on the real files as far as its steps are cached."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from tokenmill.core.places.addresses import is_address
from tokenmill.core.workspace.files import bytes_under
from tokenmill.core.workspace.records import Facts, Record
from tokenmill.core.workspace.run import Listener, Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import ProgressCallback, Step
from tokenmill.core.workspace.store import RECORD_NAME, Workspace
from tokenmill.core.workspace.timings import StageLog
from tokenmill.corpus.selection.drops import RowTotals
from tokenmill.corpus.selection.file_ranges import file_groups
from tokenmill.corpus.selection.selecting import shard_outputs
from tokenmill.corpus.sources.fetching import FoundSource
from tokenmill.corpus.sources.fingerprints import hashed_before
from tokenmill.corpus.sources.sampling import ListedFile
from tokenmill.flows.chain import CHAIN, Stage, run_chain
from tokenmill.tasks import Plan, Results
from tokenmill.tasks.select import NothingLeft, source_files
from tokenmill.units import MB

_MOST_HASHED_BYTES = 400 * MB  # more would take a noticeable time, so such files count as new
_MOST_FIRST_LOOKS = 500
_ATTEMPTS = 6


@dataclass(frozen=True)
class StageCost:
    seconds: float = 0
    bytes: float = 0  # in the workspace
    batches: Sequence[tuple[float, float]] = ()  # the same two, for each batch of steps
    steps: int = 0
    text_bytes: int = 0  # that they read


@dataclass(frozen=True)
class Trial:
    """What the chain did with a sample."""

    share: float  # of the corpus
    stages: dict[str, StageCost] = field(default_factory=dict)
    output_bytes: int = 0
    warnings: Sequence[str] = ()
    results: Results | None = None  # None if no row was left
    copies: int = 0  # that were dropped
    originals: int = 0  # of those

    def cost(self, stage: str) -> StageCost:
        return self.stages.get(stage, StageCost())

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.stages.values())

    @property
    def words(self) -> float:
        """The size of the distinct words."""
        return self.cost("merge").batches[-1][1] if self.cost("merge").batches else 0

    @property
    def tokens(self) -> int:
        return _tokens(self.results) or 0

    @cached_property
    def rows(self) -> RowTotals:
        return RowTotals.of(self.results.drops if self.results else [])


NO_TRIAL = Trial(0)


def _tokens(results: Results | None) -> int | None:
    counts = (result.facts().get("tokens") for result in (results.stages if results else ()))
    return next((count for count in counts if isinstance(count, int)), None)


class _Batches(Listener):
    """The records of each stage's batches of steps."""

    def __init__(self) -> None:
        self.of: dict[str, list[list[Record]]] = {}

    def planned(self, steps: Sequence[Step]) -> None:
        self._batch: list[Record] = []
        self.of.setdefault(steps[0].stage, []).append(self._batch)

    def step_finished(self, step: Step, record: Record) -> None:
        self._batch.append(record)


def try_out(plan: Plan, found: list[FoundSource], share: float, folder: Path, stages: Sequence[Stage] = CHAIN) -> Trial:
    """Run the job on these sources, with one worker, so that no step is slowed by another."""
    out = folder / "out"
    plan = replace(
        plan,
        job=plan.job.model_copy(update={"out": str(out)}),
        workspace=Workspace.open(folder / "workspace"),
        budget=replace(plan.budget, workers=1, starts_processes=False),
        find_sources=lambda *_: found,
        is_trial=True,
        is_sample=share < 1,
    )
    results, batches = None, _Batches()
    with Run(plan.workspace, plan.budget, listener=batches) as run, suppress(NothingLeft):
        results = run_chain(run, plan, stages=stages)
    places = [own.read_originals() for own in (results.drops if results else ()) if own.originals]
    originals = [(shard, document) for own in places for shard, document in own.tolist() if shard >= 0]
    costs = {name: _cost(stage, batches.of.get(name, [])) for name, stage in run.log.stages.items()}
    return Trial(share, costs, bytes_under(out), run.log.warnings, results, len(originals), len(set(originals)))


def _cost(stage: StageLog, batches: list[list[Record]]) -> StageCost:
    """Time in which a step waited for a core does not count, but time in which it waited for anything else does."""

    def seconds(records: Sequence[Record]) -> float:
        return sum(record.timing.wall_seconds - record.timing.queued_seconds for record in records)

    def size(records: Sequence[Record]) -> int:
        """Small steps keep all the texts that they drop, but large ones hardly any."""
        files = (file for record in records for name, file in record.files.items() if not name.endswith(".texts"))
        stored = sum(file.size for file in files)
        return stored + sum(record.path(RECORD_NAME).stat().st_size for record in records if record.folder.exists())

    records = list({record.key: record for record in stage.records}.values())
    spent = max(stage.cpu_seconds, seconds([record for record in records if not record.cached]))
    weights = [(seconds(batch), size(batch)) for batch in batches]
    read = sum(record.timing.bytes for record in records)
    return StageCost(max(0, spent - stage.compile_seconds), size(records), weights, len(records), read)


# What is cached.


@dataclass
class Stored:
    """What the workspace has of a job."""

    files: Collection[str] = ()  # the names of those that the chain was followed with; the others are new
    downloads: set[str] = field(default_factory=set)  # the names of the remote files that it has
    # For each stage that was reached, the share of each batch of steps that is missing. The first gap ends the chain.
    missing: dict[str, list[float]] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)  # that it has, by stage
    ends_in: str | None = None  # the stage of that gap
    tokens: int | None = None  # if it has all of the job
    warnings: Sequence[str] = ()


class _WouldRun(BaseException):
    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = set(names)  # of the files that the missing steps read


@dataclass(frozen=True)
class _ReadOnly(Workspace):
    """The first look at a file's columns is quick, and the keys depend on it. So that is done, in `scratch`."""

    scratch: Workspace | None = None
    spent: dict[str, int] = field(default_factory=lambda: {"looks": 0, "hashed": 0})

    def complete(self, step: Step[Facts], progress: ProgressCallback | None = None) -> Record[Facts]:
        if record := self.load(step):
            return record
        self.spent["looks"] += len(step.inputs)
        if self.spent["looks"] > _MOST_FIRST_LOOKS or not self.scratch:
            raise _WouldRun
        return self.scratch.complete(step, progress)

    def before_hashing(self, files: Sequence[SourceFile]) -> None:
        self.spent["hashed"] += sum(file.size for file in files if not file.hash)
        if self.spent["hashed"] > 2 * _MOST_HASHED_BYTES:
            raise _WouldRun


def look_in_workspace(plan: Plan, found: list[FoundSource], files: Sequence[ListedFile], scratch: Path) -> Stored:
    """Files of which nothing is stored are left out, and the chain is followed again, for what the others have."""
    workspace = _ReadOnly(plan.workspace.root, scratch=Workspace.open(scratch / "workspace"))
    out = str(scratch / "out") if is_address(plan.job.out) else plan.job.out
    plan = replace(plan, job=plan.job.model_copy(update={"out": out}), workspace=workspace, is_trial=True)
    names, stored = {file.name for file in files}, Stored()
    for _ in range(_ATTEMPTS):
        only: dict[int, dict[str, Path | None]] = {entry.position: {} for entry in found}
        for file in files:
            if file.name in names:
                only[file.entry.position][file.path] = None
        narrowed = [entry.reading_only(only[entry.position]) for entry in found]
        is_whole = all(file.name in names for file in files)
        stored = Stored(names, stored.downloads)
        new = _follow(replace(plan, find_sources=lambda *_, own=narrowed: own, is_sample=not is_whole), stored)  # type: ignore[misc]
        if not names & new or not names - new:
            break
        names = names - new
    return stored


def _follow(plan: Plan, stored: Stored) -> set[str]:
    """Fills in `stored`. Returns the names of the files that the chain stopped at, if they have no step stored."""
    served: set[str] = set()

    def execute(
        workspace: Workspace, steps: Sequence[Step], workers: int, progress: object, done: Callable[[int, Record], None]
    ) -> None:
        records, stage = [workspace.load(step) for step in steps], steps[0].stage
        lacking = [step for step, record in zip(steps, records, strict=True) if not record]
        having = [step for step, record in zip(steps, records, strict=True) if record]
        (stored.downloads if stage == "download" else served).update(_names_in(having, stage))
        stored.steps[stage] = stored.steps.get(stage, 0) + len(having)
        share = sum(step.size + 1 for step in lacking) / sum(step.size + 1 for step in steps)
        stored.missing.setdefault(stage, []).append(share)
        if lacking:
            raise _WouldRun(name.removesuffix(" (schema)") for name in _names_in(lacking, stage))
        for position, record in enumerate(records):
            assert record
            done(position, record)

    def enter(name: str) -> None:
        stored.ends_in = name
        if name in rerun:
            raise _WouldRun

    # Such a function runs in every run, and planning its steps removes their earlier results.
    rerun = {"select" for source in plan.sources if not getattr(source.transform, "is_cached", True)}
    rerun |= {"clean" for source in plan.sources if not getattr(source.score, "is_cached", True)}
    try:
        with Run(plan.workspace, replace(plan.budget, starts_processes=False), execute) as run:
            results = run_chain(run, plan, enter, stages=CHAIN[:1])
            stored.warnings = list(run.log.warnings)
            stored.ends_in = CHAIN[1].name
            if unknown := _never_hashed(plan, source_files(results)):
                return unknown
            results = run_chain(run, plan, enter, stages=CHAIN[1:-1], earlier=results)
            if plan.kind.writes_shards:
                stored.ends_in = CHAIN[-1].name
                with run.stage(stored.ends_in):
                    shard_outputs(run, results.corpus)
            stored.ends_in, stored.tokens = None, None if plan.is_sample else _tokens(results)
    except _WouldRun as gap:
        return gap.names - served
    except NothingLeft:
        stored.ends_in = None
    return set()


def _names_in(steps: Sequence[Step], stage: str) -> Iterator[str]:
    for step in steps:
        yield from (file.name for file in step.inputs)
        if stage == "download" and not step.inputs:
            yield step.label


def _never_hashed(plan: Plan, files: Sequence[SourceFile]) -> set[str]:
    """Those whose hash it would take too long to get. A file that was only moved or touched is among them."""
    unknown = [
        file
        for (source, _), members in groupby(files, lambda file: (file.source, file.split))
        for group in file_groups(list(members), plan.sources[source].shard_size)
        if not hashed_before(plan.workspace, group)
        for file in group
    ]
    is_empty = not any((plan.workspace.root / stage.name).is_dir() for stage in CHAIN[1:])
    is_slow = sum(file.size + MB // 20 for file in unknown) > _MOST_HASHED_BYTES
    return {file.name for file in (files if is_empty else unknown if is_slow else ())}
