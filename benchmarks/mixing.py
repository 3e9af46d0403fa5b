"""A mixed loader against the plain one, and its start on a very large dataset: python -m benchmarks.mixing

Both loaders read the same three sources, on one thread, from files in the page cache. A pass includes making the
loader and planning the epoch. The rate counts real tokens, not padding, per second of CPU time.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import tokenmill
from benchmarks.loader import (
    CHUNK_ROWS,
    MAX_LENGTH,
    SHARD_ROWS,
    STARTS,
    VOCAB_SIZE,
    seconds_of_a_pass,
    watched_first_batch,
)
from benchmarks.measuring import command_line
from tokenmill.output.publishing.destinations import publish
from tokenmill.tokens.dataset.layout import SourceInfo, TokenInfo, dataset_files, ids_type

# Each source's part of the rows, its median length, and its share. The ids of source n are n + 1, modulo 3.
SOURCES = {"web": (0.8, 200, 0.6), "code": (0.1, 500, 0.3), "wiki": (0.1, 120, 0.1)}
STRETCH_STEPS = 100


def write_dataset(folder: Path, rows: int) -> Path:
    """Log-normal lengths with sigma 1. Past one shard, a source's files are hard links to it."""
    folder.mkdir()
    shards, sources, random = [], [], np.random.default_rng(0)
    for number, (name, (part, median, share)) in enumerate(SOURCES.items()):
        copies = -(-round(rows * part) // (SHARD_ROWS // 5))
        lengths = random.lognormal(np.log(median), 1, round(rows * part / copies)).astype(int).clip(2)
        with pa.ipc.new_stream(folder / name, pa.schema({"input_ids": ids_type("uint16")})) as writer:
            for chunk in np.split(lengths, range(CHUNK_ROWS, len(lengths), CHUNK_ROWS)):
                ids = random.integers(0, VOCAB_SIZE // 3, chunk.sum(), np.uint16) * 3 + (number + 1)
                writer.write_batch(
                    pa.record_batch({"input_ids": pa.LargeListArray.from_arrays([0, *chunk.cumsum()], ids)})
                )
        shards += [(folder / name, name)] * copies
        sources.append(SourceInfo(name=name, rows=len(lengths) * copies, tokens=lengths.sum() * copies, share=share))
    info = TokenInfo(tokenizer="random", vocab_size=VOCAB_SIZE, pad_id=0, sources={"train": sources})
    publish(folder / "dataset", {"dataset": dataset_files({"train": shards}, info)})
    return folder / "dataset"


def tokens_by_step(dataset: Path, options: dict[str, Any]) -> np.ndarray:
    batches = (batch["input_ids"].numpy() for batch in tokenmill.data_loader(dataset, **options))
    return np.array([np.bincount((ids[ids > 0] - 1) % 3, minlength=3) for ids in batches])


def compare(dataset: Path, mixed: dict[str, Any], repeats: int) -> dict[str, Any]:
    plain, shares = mixed | {"mix": False}, np.array([share for _, _, share in SOURCES.values()])
    totals, plain_tokens = tokens_by_step(dataset, mixed).cumsum(axis=0), tokens_by_step(dataset, plain).sum()
    loaders = [partial(tokenmill.data_loader, dataset, **options) for options in (mixed, plain)]
    passes = [list(map(seconds_of_a_pass, loaders)) for _ in range(repeats)]
    rates = [totals[-1].sum(), plain_tokens] / np.median(passes, axis=0)
    stretches = totals[STRETCH_STEPS:] - totals[:-STRETCH_STEPS]
    stretch_errors = np.abs(stretches / stretches.sum(axis=1, keepdims=True) - shares)
    return {
        "mixed_tokens_per_second": round(rates[0]),
        "plain_tokens_per_second": round(rates[1]),
        "ratio": round(rates[0] / rates[1], 2),
        "epoch_error_points": round(100 * np.abs(totals[-1] / totals[-1].sum() - shares).max(), 3),
        "worst_stretch_error_points": round(100 * stretch_errors.max(), 2),
    }


def measure(rows: int = 60_000, large_rows: int = 30_000_000, repeats: int = 5) -> dict[str, Any]:
    """`rows` are for the comparison, and `large_rows` for the first batch. Of the passes, the median counts."""
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="tokenmill-mixing-") as folder:
        small = write_dataset(Path(folder, "small"), rows)
        rates = {name: compare(small, way | {"max_length": MAX_LENGTH}, repeats) for name, way in STARTS.items()}
        large = write_dataset(Path(folder, "large"), large_rows)
        return {"rate": rates, "first_batch": {name: watched_first_batch(large, way) for name, way in STARTS.items()}}


if __name__ == "__main__":
    command_line(measure)
