"""What report.json holds. A report of an earlier release has the same layout, but lacks the later keys."""

from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from tokenmill.output.report.facts import (
    CleanFacts,
    CountFacts,
    DownloadFacts,
    MaskFacts,
    MergeFacts,
    Quality,
    RunRows,
    SelectFacts,
    SplitFacts,
    TokenizeFacts,
    TrainFacts,
)

if TYPE_CHECKING:
    from tokenmill.output.provenance.recording import ProvenanceFacts

REPORT_FORMAT = 1


class TaskFigures(TypedDict):
    label: str
    worker: str
    start_seconds: float
    wall_seconds: float
    cpu_seconds: float
    read_seconds: float
    write_seconds: float
    rows: int
    bytes: int
    spilled_bytes: int


class RunningTasks(TypedDict):
    """The mean number of running tasks in equal steps of time, for a stage with too many tasks to list."""

    start_seconds: float
    step_seconds: float
    running: list[float]


class AnyStageFacts(TypedDict, total=False):
    """What any stage may have. `facts_of` gives the rest."""

    compile_seconds: float


class StageFigures(TypedDict):
    name: str
    start_seconds: float
    wall_seconds: float
    share: float
    cpu_seconds: float
    cores_used: float
    peak_memory_bytes: int
    tasks: int
    cached: int
    rows: int
    bytes: int
    bytes_per_second: int
    read_seconds: float
    compute_seconds: float
    write_seconds: float
    queued_seconds: float
    spilled_bytes: int
    stragglers: list[TaskFigures]
    task_list: list[TaskFigures]
    activity: RunningTasks | None
    facts: AnyStageFacts


class Advice(TypedDict):
    kind: str
    stage: str | None
    title: str
    finding: str
    remedy: str


class Report(TypedDict):
    format_version: int
    tokenmill_version: NotRequired[str]
    started: str
    wall_seconds: float
    cpu_seconds: float
    peak_memory_bytes: int
    slowest_stage: str | None
    advice: list[Advice]
    warnings: list[str]
    sources: list[str]
    source_count: int
    settings: dict[str, object]
    budget: dict[str, int]
    stages: list[StageFigures]
    provenance: NotRequired["ProvenanceFacts"]
    is_shared: NotRequired[bool]


class _SelectAndRows(SelectFacts, RunRows):
    """The rows of the whole run stand under `select`."""


class _TrainAndQuality(TrainFacts):
    quality: NotRequired[Quality]  # what `evaluate` measured


class FactsByStage(TypedDict, total=False):
    download: DownloadFacts
    select: _SelectAndRows
    clean: CleanFacts
    split: SplitFacts
    mask: MaskFacts
    count: CountFacts
    merge: MergeFacts
    train: _TrainAndQuality
    tokenize: TokenizeFacts


def facts_of(report: Report) -> FactsByStage:
    """The `facts` of each module in tasks/ returns the type that its name has here."""
    return cast(FactsByStage, {stage["name"]: stage["facts"] for stage in report["stages"]})


def stage_named(report: Report, name: str | None) -> StageFigures | None:
    return next((stage for stage in report["stages"] if stage["name"] == name), None)
