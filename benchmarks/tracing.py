"""The share of a plain job's CPU time that goes into tracing its rows: python -m benchmarks.tracing

Two runs of one job differ by more than this share, so the functions that trace are timed inside one run.
"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.measuring import PROSE
from benchmarks.queries import timed, with_tokenmill, write_inputs
from tokenmill.corpus.selection import selecting, shard_building
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.output.provenance.recording import Recorder
from tokenmill.tasks import publish

TRACING = [
    (shard_building._StepLog, "add"),
    (shard_building._StepLog, "save"),
    (ShardReader, "save"),
    (selecting, "logged_rows"),
    (Recorder, "__init__"),
    (Recorder, "facts"),
    (publish, "save_local_trace"),
    (publish, "trace_files"),
]
_SMALL_FILES = 10_000


def metered(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            seconds.append(time.thread_time() - start)

    return wrapper


def write_texts(folder: Path) -> dict[str, Path]:
    """Short lines with many blank ones, and many small files, are the most that a plain job has to trace."""
    texts = pq.read_table(PROSE)["text"].to_pylist()
    (folder / "lines.txt").write_text("\n".join(texts), encoding="utf-8")
    (folder / "small").mkdir()
    for number, text in enumerate(texts[:_SMALL_FILES]):
        (folder / "small" / f"{number}.txt").write_text(text, encoding="utf-8")
    return {"lines": folder / "lines.txt", "small files": folder / "small"}


def main() -> None:
    seconds: list[float] = []
    for owner, name in TRACING:
        setattr(owner, name, metered(getattr(owner, name), seconds))
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_inputs(Path(folder), 1) | write_texts(Path(folder))
        for case, path in [("warming up", inputs["parquet"]), *inputs.items()]:
            seconds.clear()
            cpu = timed(partial(with_tokenmill, path, None))["cpu_seconds"]
            print(json.dumps({"case": case, "cpu_seconds": round(cpu, 2), "share": round(sum(seconds) / cpu, 3)}))


if __name__ == "__main__":
    main()
