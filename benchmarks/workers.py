"""How work in Python spreads over the workers, and how much of the compiled steps' time holds the GIL.

    python -m benchmarks.workers speedup [--chats 200000] [--runs 3]
    python -m benchmarks.workers gil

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
_SAMPLES_PER_SECOND = 250
_COMPILED_JOBS = {
    "train": {"vocab_size": 32768},
    "tokenize": {"tokenizer": TOKENIZER},
    "select": {"quality": "gopher", "near_duplicates": True},
}


def tidy(text: str) -> str | None:
    """The transform: it unescapes HTML, hides addresses, and leaves out repeated lines."""
    lines = (" ".join(line.split()) for line in _ADDRESS.sub("[address]", html.unescape(text)).splitlines())
    return "\n".join(dict.fromkeys(lines)) or None


def _perform(function: str, settings: dict[str, Any], folder: Path, *prefix: Any) -> tuple[float, list[dict[str, Any]]]:
    """The seconds of the whole process, and the report's stages. The output is left in `folder`."""
    settings = settings | {"out": folder / "out", "workspace": folder / "workspace"}
    command = [
        *map(str, prefix),
        sys.executable,
        "-W",
        "ignore",
        "-c",
        _CALL,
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


def gil(corpora: Path = CORPORA, corpus: str = "code", jobs: str = "train,tokenize,select") -> dict[str, Any]:
    """For each job on one worker, the share of its steps' CPU time in which they hold the GIL, as py-spy samples it.

    `select` cleans with Gopher's rules and near copies. Loading modules and kernels happens once, and is left out.
    """
    figures = {}
    for job in jobs.split(","):
        with tempfile.TemporaryDirectory() as folder:
            stacks = Path(folder, "stacks")
            spy = ["py-spy", "record", "--gil", "--nonblocking", "-r", _SAMPLES_PER_SECOND, "-f", "raw", "-o", stacks]
            settings = {"source": corpora / f"{corpus}.parquet", "workers": 1} | _COMPILED_JOBS[job]
            _, stages = _perform(job, settings, Path(folder), *spy, "--")
            held: Counter[str] = Counter()
            for stack, _, count in (line.rpartition(" ") for line in stacks.read_text().splitlines()):
                if "perform (tokenmill/core/workspace/steps.py" in stack and "<frozen importlib" not in stack:
                    held[stack.rpartition(";")[2]] += int(count)
        seconds = sum(task["cpu_seconds"] for stage in stages for task in stage["task_list"])
        share = 1 / _SAMPLES_PER_SECOND / seconds
        figures[job] = {
            "step_cpu_seconds": round(seconds, 2),
            "gil_share": round(held.total() * share, 3),
            "most_at": {place: round(count * share, 3) for place, count in held.most_common(5)},
        }
    return figures


if __name__ == "__main__":
    command_line(speedup, gil)
