"""The loader against the stock route, and its start on a very large dataset: python -m benchmarks.loader

The stock route is `load_from_disk`, `with_format("torch")` and a `DataLoader` with `DataCollatorWithPadding`. It is
handed the loader's own batches as lists of row numbers, and makes no labels; the loader's time includes planning and
labels. Both run on one thread, on files in the page cache.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

import tokenmill
from benchmarks.measuring import command_line, new_process
from tokenmill.output.publishing.destinations import publish
from tokenmill.tokens.dataset.layout import TokenInfo, dataset_files, ids_type
from tokenmill.units import MB

BATCH_SIZE, MAX_LENGTH, VOCAB_SIZE = 32, 1024, 32768
CHUNK_ROWS, SHARD_ROWS = 8192, 500_000
STARTS: dict[str, dict[str, Any]] = {
    "batch_size": {"batch_size": BATCH_SIZE},
    "max_tokens": {"max_tokens": 16384},
    "pack": {"batch_size": BATCH_SIZE, "pack": True},
}


def write_shard(path: Path, rows: int, longest: int | None) -> None:
    """Log-normal lengths with median 200 and sigma 1."""
    random = np.random.default_rng(0)
    with pa.ipc.new_stream(path, pa.schema({"input_ids": ids_type("uint16")})) as writer:
        for start in range(0, rows, CHUNK_ROWS):
            lengths = random.lognormal(np.log(200), 1, min(CHUNK_ROWS, rows - start)).astype(int).clip(2, longest)
            ids = random.integers(1, VOCAB_SIZE, lengths.sum(), np.uint16)
            column = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), ids)
            writer.write_batch(pa.record_batch({"input_ids": column}))


def write_dataset(folder: Path, rows: int, longest: int | None = None) -> Path:
    """Past one shard, the files are hard links to it: 30 million such rows would take 20 GB of disk."""
    folder.mkdir()
    write_shard(folder / "shard", min(rows, SHARD_ROWS), longest)
    shards = [(folder / "shard", "same")] * -(-rows // SHARD_ROWS)
    info = TokenInfo(tokenizer="random", vocab_size=VOCAB_SIZE, pad_id=0)
    publish(folder / "dataset", {"dataset": dataset_files({"train": shards}, info)})
    return folder / "dataset"


def stock_loader(dataset: Path, batches: list[list[int]]) -> Iterable[Any]:
    import datasets
    import tokenizers
    import torch
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    collate = transformers.DataCollatorWithPadding(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    )
    rows = datasets.load_from_disk(dataset)["train"].with_format("torch")
    return torch.utils.data.DataLoader(rows, batch_sampler=batches, collate_fn=collate)


def seconds_of_a_pass(make_loader: Callable[[], Iterable[Any]]) -> float:
    """Of CPU time, which on one thread is the time on the clock without the noise of other programs."""
    start = time.process_time()
    for _ in make_loader():
        pass
    return time.process_time() - start


def throughput(dataset: Path, repeats: int) -> dict[str, Any]:
    import datasets
    import torch

    torch.set_num_threads(1)

    def ours() -> Any:
        return tokenmill.data_loader(dataset, batch_size=BATCH_SIZE, max_length=MAX_LENGTH)

    column = datasets.load_from_disk(dataset)["train"].with_format("numpy")["input_ids"]
    row_of = {ids.astype(np.int64).tobytes(): row for row, ids in enumerate(column[:])}
    batches = list(ours())
    rows = [[row_of[ids[ids > 0].tobytes()] for ids in batch["input_ids"].numpy()] for batch in batches]
    stock = stock_loader(dataset, rows)
    equal = all(torch.equal(a[name], b[name]) for a, b in zip(stock, batches, strict=True) for name in a)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    places = sum(batch["input_ids"].numel() for batch in batches)
    del batches
    passes = [(seconds_of_a_pass(ours), seconds_of_a_pass(lambda: stock)) for _ in range(repeats)]
    our_seconds, stock_seconds = np.median(passes, axis=0).tolist()
    return {
        "rows": sum(map(len, rows)),
        "same_batches": equal,
        "tokens_per_second": round(tokens / our_seconds),
        "stock_tokens_per_second": round(tokens / stock_seconds),
        "ratio": round(stock_seconds / our_seconds, 1),
        "padding": round(1 - tokens / places, 4),
    }


def first_batch(dataset: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Runs in a new process. The time includes importing PyTorch."""
    start = time.perf_counter()
    import torch  # noqa: F401

    imported = time.perf_counter()
    loader = tokenmill.data_loader(dataset, max_length=MAX_LENGTH, **options)
    next(iter(loader))
    return {
        "documents": loader.counts.documents,
        "seconds": round(time.perf_counter() - start, 2),
        "import_seconds": round(imported - start, 2),
    }


def watched_first_batch(dataset: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Adds the whole process's peak memory without its mapped files, sampled every 2 ms."""
    with new_process() as pool:
        process, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        result = pool.submit(first_batch, dataset, options)
        while not result.done():
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.002)
        return result.result() | {"peak_mb": round(peak / MB)}


def measure(rows: int = 20_000, large_rows: int = 30_000_000, repeats: int = 3) -> dict[str, Any]:
    """`rows` are for the comparison, and `large_rows` for the first batch. Of the passes, the median counts."""
    with tempfile.TemporaryDirectory(prefix="tokenmill-loader-") as folder:
        large = write_dataset(Path(folder, "large"), large_rows)
        starts = {name: watched_first_batch(large, options) for name, options in STARTS.items()}
        small = write_dataset(Path(folder, "small"), rows, MAX_LENGTH)
        return {"throughput": throughput(small, repeats), "first_batch": starts}


if __name__ == "__main__":
    command_line(measure)
