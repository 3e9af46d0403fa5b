"""A report in words and table cells. All of it is plain text, which each medium escapes in its own way."""

from collections import Counter
from collections.abc import Iterator

from tokenmill.job import Job
from tokenmill.output.report.facts import CountFacts
from tokenmill.output.report.schema import Report, StageFigures, facts_of, stage_named
from tokenmill.output.report.stage_figures import ratio, task_seconds
from tokenmill.units import MB, format_bytes
from tokenmill.wording import counted, format_count, format_seconds, format_share

STAGE_COLUMNS = ("Stage", "Time", "Share", "Tasks", "Cached", "MB/s", "Cores", "Read", "Compute", "Write", "Memory")
NO_ADVICE = "The measurements show nothing to change."
_SPLITTERS = {
    1: "compiled code (the fastest way)",
    2: "the tokenizers library, once for each distinct stretch of text",
    3: "the tokenizers library, on every document (the slowest way)",
}
_MOST_REASONS = 6
_LEAST_OTHER_SHARE = 0.02
_LEAST_QUEUED_SHARE = 0.25
_LEAST_DELAY_SECONDS = 1


def all_cached(report: Report) -> bool:
    stages = report["stages"]
    return any(stage["tasks"] for stage in stages) and all(stage["tasks"] == stage["cached"] for stage in stages)


def headline(report: Report) -> str:
    total = format_seconds(report["wall_seconds"])
    slowest = stage_named(report, report["slowest_stage"])
    if not slowest:
        return f"No stage ran, in {total}."
    opening = "Everything was cached. " if all_cached(report) else ""
    return (
        f"{opening}The slowest stage was {slowest['name']}: {format_seconds(slowest['wall_seconds'])} "
        f"of {total} ({format_share(slowest['share'])})."
    )


def stage_rows(report: Report) -> list[list[str]]:
    """A row for each stage, one for the time between them if there was any to speak of, and the total."""
    stages, seconds = report["stages"], report["wall_seconds"]
    rows = [_stage_cells(stage) for stage in stages]
    other = seconds - sum(stage["wall_seconds"] for stage in stages)
    if ratio(other, seconds) >= _LEAST_OTHER_SHARE:
        rows.append({"Stage": "other", "Time": format_seconds(other), "Share": format_share(other / seconds)})
    rows.append(
        {
            "Stage": "total",
            "Time": format_seconds(seconds),
            "Tasks": f"{sum(stage['tasks'] for stage in stages):,}",
            "Cached": f"{sum(stage['cached'] for stage in stages):,}",
            "Cores": f"{ratio(report['cpu_seconds'], seconds):.1f}",
            "Memory": format_bytes(report["peak_memory_bytes"]),
        }
    )
    return [[row.get(column, "") for column in STAGE_COLUMNS] for row in rows]


def _stage_cells(stage: StageFigures) -> dict[str, str]:
    cells = {
        "Stage": stage["name"],
        "Time": format_seconds(stage["wall_seconds"]),
        "Share": format_share(stage["share"]),
        "Tasks": f"{stage['tasks']:,}",
        "Cached": f"{stage['cached']:,}",
        "Cores": f"{stage['cores_used']:.1f}",
        "Memory": format_bytes(stage["peak_memory_bytes"]),
    }
    if rate := stage["bytes_per_second"] / MB:
        cells["MB/s"] = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}" if rate >= 0.1 else "<0.1"
    if task_seconds(stage):
        shares = (f"{share:.0%}" for share in task_shares(stage))
        cells.update(zip(("Read", "Compute", "Write"), shares, strict=True))
    return cells


def task_shares(stage: StageFigures) -> list[float]:
    """Of reading, computing and writing in the time of the stage's tasks."""
    parts = stage["read_seconds"], stage["compute_seconds"], stage["write_seconds"]
    return [ratio(seconds, task_seconds(stage)) for seconds in parts]


def totals(report: Report) -> Iterator[tuple[str, str, str]]:
    """The main figures, as (name, value, note)."""
    budget, seconds = report["budget"], report["wall_seconds"]
    yield "Wall time", format_seconds(seconds), f"{format_seconds(report['cpu_seconds'])} of CPU"
    yield "Cores used", f"{ratio(report['cpu_seconds'], seconds):.1f}", f"with {counted(budget['workers'], 'worker')}"
    yield "Peak memory", format_bytes(report["peak_memory_bytes"]), f"of {format_bytes(budget['memory_bytes'])}"
    if rows := facts_of(report).get("select", {}).get("rows"):
        yield "Documents", format_count(rows["kept"]), f"{format_count(rows['read'] - rows['kept'])} rows dropped"
    if (dataset := facts_of(report).get("tokenize")) and "tokens" in dataset:
        yield "Tokens", format_count(dataset["tokens"]), f"as {dataset['dtype']}"
    if quality := facts_of(report).get("train", {}).get("quality"):
        last = quality["tokenizers"][-1]
        yield "Bytes per token", f"{last['overall']['bytes_per_token']:.2f}", f"at size {last['vocab_size']:,}"


def settings(report: Report) -> Iterator[tuple[str, str]]:
    sizes = Job.marked(lambda marks: marks.word == "SIZE")
    for name, value in report["settings"].items():
        if name in sizes and isinstance(value, int):
            value = format_bytes(value)
        yield name, ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def warnings(report: Report) -> list[str]:
    return [message.replace("\n", " ") for message in report["warnings"]]


def stage_notes(report: Report) -> list[tuple[str, str]]:
    """What the stages did, as (subject, sentence)."""
    return [note for find in (_rows, _tiers, _words, _quality, _tokens) for note in find(report)]


def delays(report: Report) -> list[tuple[str, str]]:
    """The notes that explain a stage's time."""
    return [note for find in (_compiling, _stragglers, _crowding) for note in find(report)]


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    if rows := facts_of(report).get("select", {}).get("rows"):
        dropped = {reason: number for reason, number in rows["dropped"].items() if number}
        largest = Counter(dropped).most_common(_MOST_REASONS)
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in largest)
        if others := sum(dropped.values()) - sum(number for _, number in largest):
            reasons += f", and {others:,} for other reasons"
        sums = f"{rows['read']:,} read = {rows['kept']:,} kept + {sum(dropped.values()):,} dropped"
        yield "Rows", f"{sums} ({reasons})" if reasons else sums


def word_splitting(report: Report) -> dict[str, CountFacts]:
    """By the stages that split text into words."""
    stages = {"count": facts_of(report).get("count"), "tokenize": facts_of(report).get("tokenize")}
    return {name: facts for name, facts in stages.items() if facts and facts.get("tier")}


def _tiers(report: Report) -> Iterator[tuple[str, str]]:
    tiers = {}
    for name, facts in word_splitting(report).items():
        reason = (facts.get("tier_reason") or "").rstrip(".")
        tiers[name] = f"by {_SPLITTERS[facts['tier']]}{f': {reason}' if reason else ''}"
    if len(set(tiers.values())) == 1:
        yield "Split into words", next(iter(tiers.values()))
    else:
        yield from (("Split into words", f"to {name}, {text}") for name, text in tiers.items())


def _words(report: Report) -> Iterator[tuple[str, str]]:
    if (facts := facts_of(report).get("merge")) and "words" in facts:
        share = facts.get("reduced_share")
        reduced = f", reduced in a way that affects {format_share(share, 1)} of the text" if share else ""
        yield "Words", f"{facts['words']:,} distinct, in a table of {format_bytes(facts['table_bytes'])}{reduced}"


def _quality(report: Report) -> Iterator[tuple[str, str]]:
    if quality := facts_of(report).get("train", {}).get("quality"):
        sizes = ", ".join(
            f"{tokenizer['overall']['bytes_per_token']:.2f} at size {tokenizer['vocab_size']:,}"
            for tokenizer in quality["tokenizers"]
        )
        yield "Quality", f"bytes per token on {'held-out' if quality['held_out'] else 'training'} text: {sizes}"


def _tokens(report: Report) -> Iterator[tuple[str, str]]:
    facts = facts_of(report).get("tokenize")
    if not facts or "tokens" not in facts:
        return
    parts = [f"{counted(facts['tokens'], 'token')} in {counted(facts['documents'], 'document')}, as {facts['dtype']}"]
    if special := facts.get("special_tokens_in_text"):
        parts.append(f"{counted(special, 'special token')} spelled out in the text")
    if redone := facts.get("redone_shards"):
        parts.append(f"{counted(redone, 'shard')} redone by the tokenizers library")
    yield "Dataset", "; ".join(parts)


def _stragglers(report: Report) -> Iterator[tuple[str, str]]:
    for stage in report["stages"]:
        if stage["stragglers"]:
            tasks = (f"{task['label']} ({format_seconds(task['wall_seconds'])})" for task in stage["stragglers"])
            yield "Unusually slow tasks", f"in {stage['name']}: {', '.join(tasks)}"


def _compiling(report: Report) -> Iterator[tuple[str, str]]:
    spent = {stage["name"]: stage["facts"].get("compile_seconds", 0) for stage in report["stages"]}
    if sum(spent.values()) >= _LEAST_DELAY_SECONDS:
        parts = ", ".join(f"{format_seconds(seconds)} of {name}" for name, seconds in spent.items() if seconds)
        yield "First run", f"{parts} went to compiling kernels, which later runs reuse"


def _crowding(report: Report) -> Iterator[tuple[str, str]]:
    queued = sum(stage["queued_seconds"] for stage in report["stages"])
    share = min(ratio(queued, sum(map(task_seconds, report["stages"]))), 1)
    if queued >= _LEAST_DELAY_SECONDS and share >= _LEAST_QUEUED_SHARE:
        yield "Machine", f"busy, so tasks spent {format_share(share)} of their time waiting for a core"
