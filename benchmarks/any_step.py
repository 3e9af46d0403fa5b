"""`loader.batch` and `loader.origins` at random steps of a very large dataset: python -m benchmarks.any_step

The pipeline tokenizes three sources of short texts, so that the dataset has a real trace. The loader's first batch
plans the epoch. The times are CPU seconds, and those of the slowest call; the first `origins` also opens the trace.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from benchmarks.measuring import command_line
from benchmarks.mixing import SOURCES

CALLS = 8
WAYS: dict[str, dict[str, Any]] = {
    "batch_size": {"batch_size": 256},
    "max_tokens": {"max_tokens": 4096},
    "pack": {"batch_size": 8, "max_length": 512, "pack": True},
    "whole": {"batch_size": 8, "max_length": 512, "pack": "whole"},
}


def write_dataset(folder: Path, rows: int) -> Path:
    texts, random = pa.array(["the" + " mill" * words for words in range(1, 9)]), np.random.default_rng(0)
    sources = []
    for name, (part, _, share) in SOURCES.items():
        column = texts.take(random.integers(0, len(texts), round(rows * part)))
        pq.write_table(pa.table({"text": column}), folder / f"{name}.parquet")
        sources.append(tokenmill.Source(folder / f"{name}.parquet", share=share))
    quiet: dict[str, Any] = {"workspace": folder / "workspace", "progress": False}
    tokenizer = tokenmill.train(iter(texts.to_pylist()), vocab_size=262, **quiet)
    tokenmill.tokenize(sources, tokenizer, folder / "out", **quiet)
    return folder / "out"


def seconds(call: Callable[[int], object], step: int) -> float:
    start = time.process_time()
    call(step)
    return round(time.process_time() - start, 3)


def slowest_calls(dataset: Path, options: dict[str, Any]) -> dict[str, float]:
    loader = tokenmill.data_loader(dataset, **options)
    next(iter(loader))
    steps = np.random.default_rng(0).integers(0, len(loader), (2, CALLS)).tolist()
    return {
        "batch_seconds": max(seconds(loader.batch, step) for step in steps[0]),
        "origins_seconds": max(seconds(loader.origins, step) for step in steps[1]),
    }


def measure(rows: int = 30_000_000) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="tokenmill-steps-") as folder:
        dataset = write_dataset(Path(folder), rows)
        return {
            name + ", mixed" * mix: slowest_calls(dataset, way | {"mix": mix})
            for name, way in WAYS.items()
            for mix in (False, True)
        }


if __name__ == "__main__":
    command_line(measure)
