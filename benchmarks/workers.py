"""How work in Python spreads over the workers, and how much of the compiled steps' time holds the GIL.

    python -m benchmarks.workers speedup [--chats 200000] [--runs 3]
    python -m benchmarks.workers gil [--workers 12]

Each run is a new process with an empty workspace.
"""

import html
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import xxhash

from benchmarks.measuring import CORPORA, ROOT, command_line

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CALL = "import json, sys, tokenmill; getattr(tokenmill, sys.argv[1])(**json.loads(sys.argv[2]), progress=False)"
_ADDRESS = re.compile(r"\b[\w.+-]+@[\w-]+\.[\w.-]+\b")
_ALWAYS_PROCESSES = "from tokenmill.core.workspace.budget import COMPILED; vars(COMPILED)['least_bytes'] = 0; "
_SAMPLES_PER_SECOND = 250
_WORK = re.compile(r"perform \([\w/]*workspace/steps\.py:\d+\);([\w.]+)")
_EXECUTING = re.compile(r"execute \(|complete \(|process_pool\.py|_sample_memory")
_COMPILED_JOBS = {
    "train": {"vocab_size": 32768},
    "tokenize": {"tokenizer": TOKENIZER},
    "select": {"quality": "gopher", "near_duplicates": True},
}


def tidy(text: str) -> str | None:
    """The transform: it unescapes HTML, hides addresses, and leaves out repeated lines."""
    lines = (" ".join(line.split()) for line in _ADDRESS.sub("[address]", html.unescape(text)).splitlines())
    return "\n".join(dict.fromkeys(lines)) or None


def _perform(
    function: str, settings: dict[str, Any], folder: Path, *prefix: Any, setup: str = ""
) -> tuple[float, list[dict[str, Any]]]:
    """The seconds of the whole process, and the report's stages. The output is left in `folder`."""
    settings = settings | {"out": folder / "out", "workspace": folder / "workspace"}
    command = [
        *map(str, prefix),
        sys.executable,
        "-W",
        "ignore",
        "-c",
        setup + _CALL,
        function,
        json.dumps(settings, default=str),
    ]
    started = time.perf_counter()
    subprocess.run(
        command, cwd=ROOT, check=not prefix, stdout=subprocess.DEVNULL
    )  # py-spy may miss the end of its child
    return time.perf_counter() - started, json.loads((folder / "out/report.json").read_bytes())["stages"]


def _fingerprint(out: Path) -> str:
    digest = xxhash.xxh3_64()
    for path in sorted([*out.glob("*.parquet"), *out.glob("dataset/**/*.arrow")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _one_against_two(function: str, settings: dict[str, Any], runs: int) -> dict[str, Any]:
    measured: dict[int, list[dict[str, float]]] = {1: [], 2: []}
    results = set()
    for workers in [1, 2] * runs:
        with tempfile.TemporaryDirectory() as folder:
            seconds, stages = _perform(function, settings | {"workers": workers}, Path(folder))
            results.add(_fingerprint(Path(folder, "out")))
        measured[workers].append(
            {
                "process_seconds": seconds,
                "stage_seconds": sum(stage["wall_seconds"] for stage in stages),
                "peak_megabytes": max(stage["peak_memory_bytes"] for stage in stages) / 1e6,
            }
        )
    one, two = ({name: round(median(run[name] for run in own), 2) for name in own[0]} for own in measured.values())
    ratios = {
        f"{name}_ratio": round(one[f"{name}_seconds"] / two[f"{name}_seconds"], 2) for name in ("process", "stage")
    }
    return {"one_worker": one, "two_workers": two, **ratios, "same_result": len(results) == 1}


def speedup(
    corpora: Path = CORPORA, chats: int = 200_000, runs: int = 3, jobs: str = "chats,transform"
) -> dict[str, Any]:
    """One worker against two, as medians of alternating runs: one file of chats, and a transform of `prose`.

    The job `compressed` has the chats in one .jsonl.zst.
    """
    import pyarrow as pa

    from benchmarks.chats import write_chats

    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "chats.jsonl")
        for job in jobs.split(","):
            if job == "transform":
                settings = {"source": corpora / "prose.parquet", "transform": "benchmarks.workers:tidy"}
                figures[job] = _one_against_two("select", settings, runs)
                continue
            if not source.exists():
                write_chats(source, chats, prose=corpora / "prose.parquet")
            path = source if job == "chats" else source.with_suffix(".jsonl.zst")
            if path != source:
                with source.open("rb") as plain, pa.output_stream(path) as packed:
                    shutil.copyfileobj(plain, packed)
            figures[job] = _one_against_two(
                "tokenize", {"source": path, "tokenizer": TOKENIZER, "chat": "messages"}, runs
            )
    return figures


def gil(
    corpora: Path = CORPORA, corpus: str = "code", jobs: str = "train,tokenize,select", workers: int = 1
) -> dict[str, Any]:
    """The time for which the run's own process holds the GIL, as py-spy samples it, against the CPU time of the steps.

    On one worker that is the share inside the steps. On a dozen, worker processes take the steps however small the
    corpus is, and it is what handing them over costs. Imports are left out. `select` cleans, with Gopher's rules and
    near copies.
    """
    figures = {}
    for job in jobs.split(","):
        with tempfile.TemporaryDirectory() as folder:
            stacks = Path(folder, "stacks")
            spy = ["py-spy", "record", "--gil", "--nonblocking", "-r", _SAMPLES_PER_SECOND, "-f", "raw", "-o", stacks]
            settings = {"source": corpora / f"{corpus}.parquet", "workers": workers} | _COMPILED_JOBS[job]
            _, stages = _perform(job, settings, Path(folder), *spy, "--", setup=_ALWAYS_PROCESSES)
            held: Counter[str] = Counter()
            for stack, _, count in (line.rpartition(" ") for line in stacks.read_text().splitlines()):
                if "<frozen importlib" not in stack and (kind := _kind_of(stack)):
                    held[kind] += int(count)
        seconds = sum(task["cpu_seconds"] for stage in stages for task in stage["task_list"])
        share = 1 / _SAMPLES_PER_SECOND / seconds
        figures[job] = {
            "step_cpu_seconds": round(seconds, 2),
            "gil_share": round(held.total() * share, 4),
            "of_which": {kind: round(count * share, 4) for kind, count in held.most_common()},
        }
    return figures


def _kind_of(stack: str) -> str | None:
    """The function that a step works in, or else whether the stack is that of executing steps."""
    if (work := _WORK.search(stack)) and work[1] != "_hand_over":
        return work[1]
    return "executing" if _EXECUTING.search(stack) else None


if __name__ == "__main__":
    command_line(speedup, gil)
