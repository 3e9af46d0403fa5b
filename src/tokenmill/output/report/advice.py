"""What held a run back and what to change, from its figures.

Each rule needs both a cause and a cost. Time alone misleads: a first run compiles kernels, and a busy machine
stretches everything. So balance is judged by bytes, and waiting by the CPU time that went with it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tokenmill.core.workspace.budget import LEAST_WORKER_BYTES, Budget
from tokenmill.job import Job
from tokenmill.output.report.schema import Advice, Report, StageFigures, facts_of
from tokenmill.output.report.stage_figures import ratio, task_seconds
from tokenmill.output.report.summary import word_splitting
from tokenmill.units import GB, MB, format_bytes
from tokenmill.wording import counted, format_rate, format_seconds, format_share

_SHARD_STAGES = ("select", "clean", "mask", "count", "tokenize")
_LEAST_SHARE = 0.1  # of the run; a smaller cost is not worth a change
_LEAST_WAIT_SECONDS = 2
_LEAST_IDLE_SECONDS = 0.25
_SLOW_BYTES_PER_SECOND = 50 * MB
_MOSTLY = 0.6
_WAITING_CPU_SHARE = 0.2
_LEAST_IDLE_SHARE = 0.25
_LARGE_SHARD_BYTES = 32 * MB
_LARGE_FILE_BYTES = 8 * MB  # compressed
_OVERSIZE = 2  # times --shard-size
_MANY_TASKS = 100
_AMPLE_WORKER_BYTES = 5 << 29  # a worker's table of words grows no further with more

_Wait = Literal["read_seconds", "write_seconds"]


def make_advice(kind: str, stage: str | None, title: str, finding: str, remedy: str) -> Advice:
    return Advice(kind=kind, stage=stage, title=title, finding=finding, remedy=remedy)


@dataclass(frozen=True)
class _Evidence:
    stages: dict[str, StageFigures]  # only those that did work in this run
    report: Report
    seconds: float
    trains_anew: bool  # rather than extending a tokenizer, or using it as it is
    job: Job
    budget: Budget

    def among(self, *names: str) -> list[StageFigures]:
        return [self.stages[name] for name in names if name in self.stages]

    def costs(self, seconds: float, least: float) -> bool:
        return seconds >= max(least, _LEAST_SHARE * self.seconds)

    def idle_share(self, largest: float, total: float) -> float:
        """The share of the largest piece's time that an even spread over the workers would save."""
        return 1 - ratio(total / min(self.budget.workers, self.budget.cores), largest) if largest else 0


def advise(report: Report, job: Job, budget: Budget) -> list[Advice]:
    stages = report["stages"]
    worked = {stage["name"]: stage for stage in stages if stage["tasks"] > stage["cached"]}
    trains_anew = any(stage["name"] == "count" for stage in stages) and not job.new_tokens
    evidence = _Evidence(worked, report, sum(stage["wall_seconds"] for stage in stages), trains_anew, job, budget)
    rules = (
        _slow_source,
        _slow_iterable,
        _slow_disk,
        _unsplittable,
        _local_transform,
        _giant_shard,
        _tier_3,
        _memory,
        _idle_cores,
        _tiny_shards,
    )
    return [advice for rule in rules for advice in rule(evidence)]


def _slow_source(run: _Evidence) -> Iterator[Advice]:
    for stage in run.among("download", "select"):
        if not _waited(run, stage, "read_seconds"):
            continue
        slowest = max(stage["task_list"], key=lambda task: task["read_seconds"])
        yield make_advice(
            "slow_source",
            stage["name"],
            "The source is slow",
            f"The {stage['name']} stage spent {_share_of_tasks(stage, 'read_seconds')} of its time waiting for data: "
            f"{format_bytes(stage['bytes'])} came in {format_seconds(stage['wall_seconds'])} "
            f"({format_rate(stage['bytes_per_second'])}). The longest wait was for {slowest['label']}.",
            "Copy the source to a local disk, or run nearer to it. Keep the same --workspace: "
            "a file that has not changed is not fetched again.",
        )
        return


def _slow_iterable(run: _Evidence) -> Iterator[Advice]:
    for source in facts_of(run.report).get("download", {}).get("iterables", ()):
        rate = ratio(source["bytes"], source["seconds"])
        if run.costs(source["seconds"], _LEAST_WAIT_SECONDS) and rate < _SLOW_BYTES_PER_SECOND:
            yield make_advice(
                "slow_source",
                "download",
                "The source is slow",
                f"The run waited {format_seconds(source['seconds'])} for {source['name']} to yield "
                f"{format_bytes(source['bytes'])} ({format_rate(rate)}).",
                "Pass the files that it reads, or store its documents once with tokenmill.select and pass that folder. "
                "An iterable is read by one thread, and again on every run.",
            )


def _slow_disk(run: _Evidence) -> Iterator[Advice]:
    waits: list[tuple[StageFigures, _Wait, str]] = [
        (stage, "write_seconds", "writing") for stage in run.stages.values()
    ]
    waits += [(stage, "read_seconds", "reading") for stage in run.among("clean", "mask", "count", "merge", "tokenize")]
    for stage, figure, verb in waits:
        if _waited(run, stage, figure):
            yield make_advice(
                "slow_disk",
                stage["name"],
                "The disk is slow",
                f"The {stage['name']} stage spent {_share_of_tasks(stage, figure)} of its time {verb}, "
                f"and kept only {stage['cores_used']:.1f} cores busy.",
                "Put the --workspace, and any Parquet sources, on a local SSD.",
            )
            return


def _waited(run: _Evidence, stage: StageFigures, figure: _Wait) -> bool:
    """Reading and writing include decoding and encoding, so they are a wait only if no core was wanted meanwhile.

    Tasks that queue for a core, or take turns at the interpreter's lock, use little CPU each and yet are not waiting.
    """
    busy = task_seconds(stage)
    share = ratio(stage[figure], busy)
    return (
        share >= _MOSTLY
        and run.costs(share * min(stage["wall_seconds"], busy), _LEAST_WAIT_SECONDS)
        and stage["cpu_seconds"] <= _WAITING_CPU_SHARE * busy
        and stage["cpu_seconds"] + stage["queued_seconds"] <= _MOSTLY * stage["wall_seconds"]
        and stage["bytes_per_second"] < _SLOW_BYTES_PER_SECOND
    )


def _share_of_tasks(stage: StageFigures, figure: _Wait) -> str:
    return format_share(min(ratio(stage[figure], task_seconds(stage)), 1))


def _unsplittable(run: _Evidence) -> Iterator[Advice]:
    for stage in run.among("select"):
        # A file that was selected by an earlier run took longer than any task of this one, or does not matter.
        longest = max(task["wall_seconds"] for task in stage["task_list"])
        unsplittable = facts_of(run.report)["select"].get("unsplittable", ())
        files = [file for file in unsplittable if file["seconds"] <= longest + 0.01]
        if not files:
            continue
        file = max(files, key=lambda file: file["seconds"])
        idle = run.idle_share(file["seconds"], task_seconds(stage))
        oversize = file["bytes"] >= _OVERSIZE * run.job.shard_size
        costly = file["bytes"] >= _LARGE_FILE_BYTES and run.costs(idle * file["seconds"], _LEAST_IDLE_SECONDS)
        if idle >= _LEAST_IDLE_SHARE and (oversize or costly):
            yield make_advice(
                "unsplittable_file",
                "select",
                "One file cannot be split",
                f"{file['name']} ({format_bytes(file['bytes'])}) can only be read from start to end. One worker spent "
                f"{format_seconds(file['seconds'])} on it, of the stage's {format_seconds(stage['wall_seconds'])}.",
                f"Cut it into {run.budget.workers} or more files, or store it as Parquet or uncompressed JSONL, "
                "which all workers read at once.",
            )


def _local_transform(run: _Evidence) -> Iterator[Advice]:
    for stage in run.among("select"):
        idle = run.idle_share(stage["wall_seconds"], stage["cpu_seconds"])
        if idle >= _LEAST_IDLE_SHARE and run.costs(idle * stage["wall_seconds"], _LEAST_WAIT_SECONDS):
            for transform in facts_of(run.report)["select"].get("local_transforms", ()):
                yield make_advice(
                    "local_transform",
                    "select",
                    "The transform ran in one process",
                    f"{transform['name']} could not be copied to worker processes: {transform['reason']}.",
                    "A function that only computes runs on all workers. If it needs a library, name it as "
                    "FILE.py:FUNCTION, and import the library only in that file.",
                )


def _giant_shard(run: _Evidence) -> Iterator[Advice]:
    found = []
    for stage in run.among("count", "tokenize"):
        task = max(stage["task_list"], key=lambda task: task["bytes"])
        idle = run.idle_share(task["bytes"], stage["bytes"])
        if idle >= _LEAST_IDLE_SHARE:
            found.append((idle * task["wall_seconds"], stage, task))
    if not found:
        return
    _, stage, task = max(found, key=lambda entry: entry[0])
    if task["bytes"] >= _OVERSIZE * run.job.shard_size:
        remedy = (
            "Cut its longest document up, or drop it with --max-characters: a shard outgrows the --shard-size of "
            f"{format_bytes(run.job.shard_size)} only for a document that large."
        )
    elif task["bytes"] >= _LARGE_SHARD_BYTES and run.costs(sum(entry[0] for entry in found), _LEAST_IDLE_SECONDS):
        size = max(1, min(stage["bytes"] // (4 * run.budget.workers), 128 * MB) // MB)
        remedy = f"Use --shard-size {size}MB, so that every worker gets several shards. A document is never cut."
    else:
        return
    yield make_advice(
        "giant_shard",
        stage["name"],
        "One shard is much too large",
        f"The shard {task['label']} holds {format_bytes(task['bytes'])} of {format_bytes(stage['bytes'])}. "
        f"It took {format_seconds(task['wall_seconds'])} of the {stage['name']} stage's "
        f"{format_seconds(stage['wall_seconds'])}, while other workers had nothing left to do.",
        remedy,
    )


def _tier_3(run: _Evidence) -> Iterator[Advice]:
    splitting = word_splitting(run.report)
    slow = run.among(*(name for name, facts in splitting.items() if facts["tier"] == 3))
    if not slow:
        return
    stage = max(slow, key=lambda stage: stage["wall_seconds"])
    reason = (splitting[stage["name"]].get("tier_reason") or "").rstrip(".")
    option = "--like" if run.trains_anew else "--tokenizer"
    yield make_advice(
        "tier_3",
        stage["name"],
        "This tokenizer takes the slowest path",
        f"Every document went through the tokenizers library{f' ({reason})' if reason else ''}. The {stage['name']} "
        f"stage ran at {format_rate(stage['bytes_per_second'])} and took {format_share(stage['share'])} of the run.",
        f"The result is exact. If you are free to choose, give {option} a tokenizer with a compiled splitter, "
        "such as one like gpt2, llama3 or o200k. If not, add cores.",
    )


def _memory(run: _Evidence) -> Iterator[Advice]:
    budget, signs = run.budget, []
    wanted = budget.workers if run.job.on_cluster else run.job.workers or budget.cores
    enough = budget.total
    if budget.workers < wanted:
        signs.append(f"only {budget.workers} of {wanted} workers could run")
        enough += wanted * LEAST_WORKER_BYTES - budget.working
    for stage in run.stages.values():
        if stage["name"] in _SHARD_STAGES and budget.per_worker >= _AMPLE_WORKER_BYTES:
            continue
        if stage["spilled_bytes"]:
            signs.append(f"the {stage['name']} stage spilled {format_bytes(stage['spilled_bytes'])} to disk")
        resets = facts_of(run.report)["tokenize"].get("cache_resets") if stage["name"] == "tokenize" else 0
        if resets:
            signs.append(f"the {stage['name']} stage had to empty its word cache {counted(resets, 'time')}")
        if stage["spilled_bytes"] or resets:
            enough = max(enough, 2 * budget.total)
    if signs and run.stages:
        yield make_advice(
            "tight_memory",
            None,
            "Memory is tight",
            f"With {format_bytes(budget.total)} of memory, {', and '.join(signs)}.",
            f"Try --memory {math.ceil(enough / GB)}GB, if the machine has it. The result is the same either way.",
        )


def _idle_cores(run: _Evidence) -> Iterator[Advice]:
    workers, cores = run.budget.workers, min(run.budget.cores, run.budget.working // LEAST_WORKER_BYTES)
    if run.job.on_cluster or workers != run.job.workers or workers >= cores:
        return
    bound = [
        stage
        for stage in run.among(*_SHARD_STAGES)
        if stage["tasks"] - stage["cached"] > workers and stage["cores_used"] >= _MOSTLY * workers
    ]
    seconds = sum(stage["wall_seconds"] for stage in bound)
    if run.costs(seconds * (1 - workers / cores), _LEAST_WAIT_SECONDS):
        yield make_advice(
            "idle_cores",
            None,
            "Cores were left idle",
            f"For {format_seconds(seconds)}, shards queued for {counted(workers, 'worker')}, "
            f"on a machine with {run.budget.cores} cores.",
            f"Use --workers {cores}, unless other programs need those cores.",
        )


def _tiny_shards(run: _Evidence) -> Iterator[Advice]:
    for stage in run.among("count", "tokenize"):
        tasks = stage["tasks"] - stage["cached"]
        between = stage["wall_seconds"] - task_seconds(stage) / run.budget.workers
        if (
            tasks >= max(_MANY_TASKS, stage["cached"])
            and run.job.shard_size < _LARGE_SHARD_BYTES
            and between >= _MOSTLY * stage["wall_seconds"]
            and run.costs(between, _LEAST_WAIT_SECONDS)
        ):
            yield make_advice(
                "tiny_shards",
                stage["name"],
                "The shards are too small",
                f"The {stage['name']} stage ran {tasks:,} tasks of about {format_bytes(stage['bytes'] / tasks)}, and "
                f"spent {format_seconds(between)} of its {format_seconds(stage['wall_seconds'])} between them.",
                "Use --shard-size 128MB.",
            )
            return
