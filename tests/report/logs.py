"""Run logs with chosen figures."""

import time

from tokenmill.core.workspace.budget import LIBRARY_BYTES, Budget
from tokenmill.core.workspace.records import Record, TaskTiming
from tokenmill.core.workspace.timings import RunLog, StageLog
from tokenmill.job import Job, make_job
from tokenmill.output.report.report_json import build_report
from tokenmill.units import GB, MB

HOSTILE = (
    "</title></svg></style><script>window.ran=1</script><img src=x.png onerror='window.ran=1'>\"&amp; "
    "[bold red]x[/] [/oops] :smile: | **b** `c` ![i](x.png) [l](x.html) \\"
)


def task(seconds=1.0, size=100 * MB, *, label="shard", cached=False, cpu=1, queued=0, read=0.1, write=0.1, spilled=0):
    """`cpu`, `queued`, `read` and `write` are shares of the task's time."""
    timing = TaskTiming(
        wall_seconds=seconds,
        cpu_seconds=seconds * cpu,
        queued_seconds=seconds * queued,
        read_seconds=seconds * read,
        write_seconds=seconds * write,
        rows=size // 1000,
        bytes=size,
        spilled_bytes=spilled,
    )
    return Record(stage="", key="", files={}, facts={}, warnings=[], timing=timing, label=label, cached=cached)


def make_log(stages, *, workers=4, cores=4, memory=8 * GB, facts=None, between=0.0):
    """Schedule each stage's tasks on the workers, `between` seconds apart, in a run that ends now."""
    log = RunLog(Budget(memory, memory - LIBRARY_BYTES, workers, cores))
    clock = 0.0
    for name, records in stages.items():
        free = [clock + 0.01] * workers
        fresh = [record.timing for record in records if not record.cached]
        for timing in fresh:
            worker = free.index(min(free))
            timing.started = free[worker]
            free[worker] += timing.wall_seconds + between
        cpu = sum(timing.cpu_seconds for timing in fresh)
        log.stages[name] = StageLog(name, clock, max(free) - clock, cpu, 500 * MB, records, (facts or {}).get(name, {}))
        log.stages[name].unit = "tokens" if name == "train" else "bytes"
        clock = max(free)
    log.started = time.time() - clock
    for stage in log.stages.values():
        stage.started += log.started
        for record in stage.records:
            record.timing.started += log.started
    return log


def healthy(**changed):
    stages = {
        "download": [],
        "select": [task(0.5) for _ in range(8)],
        "count": [task(0.4) for _ in range(8)],
        "merge": [task(0.5, 20 * MB)],
        "train": [task(3, 32768)],
        "tokenize": [task(0.8) for _ in range(8)],
    }
    return stages | changed


def report_of(stages, settings=None, **machine):
    return build_report(make_log(stages, **machine), make_job(settings or {}))


def hostile_report(text=HOSTILE):
    """Has `text` wherever a user's words can reach a report."""
    stages = healthy(select=[task(9, label=text), task(0.1), task(0.1)])
    facts = {
        "select": {
            "unsplittable": [{"name": text, "bytes": GB, "seconds": 9}],
            "rows": {"read": 3, "kept": 2, "dropped": {text: 1}},
        },
        "count": {"tier": 3, "splitter": text, "tier_reason": text},
    }
    log = make_log(stages, facts=facts)
    log.warnings.append(text)
    return build_report(log, Job.model_construct(sources=[text], where=text, special_tokens=[text]))
