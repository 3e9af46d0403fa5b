"""`pack="whole"` against TRL's `pack_dataset`, on tokenized chats: python -m benchmarks.packing

Both get the same saved Dataset, from the page cache, and run in one process after a warm-up on a few rows. TRL runs
with its defaults: best fit decreasing, 1,000 examples at a time, written to a new Arrow file. "packed" is the time
until every example has its row: for tokenmill, until the first batch. "batches" is the time until all batches of an
epoch have been made, for TRL by its own padding-free collator. Times are the CPU time of the process.
"""

import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import tokenmill
from benchmarks.measuring import command_line

WIDTH, BATCH_SIZE = 4096, 8


def write_chats(folder: Path, count: int) -> Any:
    """Log-normal lengths with median 400 and sigma 0.8, at most one row. The last two thirds of each are learned."""
    import datasets

    random, chunks = np.random.default_rng(0), []
    for start in range(0, count, 1000):
        lengths = random.lognormal(np.log(400), 0.8, min(1000, count - start)).astype(np.int32).clip(16, WIDTH)
        offsets = np.append(0, lengths.cumsum())
        ids = random.integers(1, 32768, offsets[-1], np.int32)
        is_prompt = np.arange(offsets[-1]) < np.repeat(offsets[:-1] + lengths // 3, lengths)
        columns = {"input_ids": ids, "labels": np.where(is_prompt, -100, ids)}
        chunks.append(pa.record_batch({name: pa.ListArray.from_arrays(offsets, v) for name, v in columns.items()}))
    datasets.Dataset(pa.Table.from_batches(chunks), fingerprint="chats").save_to_disk(folder)
    return datasets.load_from_disk(folder)


def with_tokenmill(chats: Any) -> tuple[int, Iterable[Any]]:
    loader = tokenmill.data_loader(chats, batch_size=BATCH_SIZE, max_length=WIDTH, pack="whole")
    batches = iter(loader)
    next(batches)
    return loader.counts.rows, batches


def with_trl(chats: Any) -> tuple[int, Iterable[Any]]:
    import torch
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    packed = pack_dataset(chats, WIDTH, map_kwargs={"load_from_cache_file": False})
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    return len(packed), torch.utils.data.DataLoader(packed, batch_size=BATCH_SIZE, collate_fn=collate)


def timed(pack: Callable[[Any], tuple[int, Iterable[Any]]], chats: Any, tokens: int, repeats: int) -> dict[str, Any]:
    pack(chats.select(range(64)).flatten_indices())
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        rows, batches = pack(chats)
        seconds.append(time.process_time() - start)
    packed = float(np.median(seconds))
    start = time.process_time()
    for _ in batches:
        pass
    return {
        "packed_seconds": round(packed, 3),
        "batches_seconds": round(packed + time.process_time() - start, 3),
        "rows": rows,
        "waste": round(1 - tokens / (rows * WIDTH), 5),
    }


def measure(chats: int = 200_000, repeats: int = 3) -> dict[str, Any]:
    import datasets
    import pyarrow.compute as pc
    import torch

    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(prefix="tokenmill-packing-") as folder:
        dataset = write_chats(Path(folder), chats)
        tokens = pc.sum(pc.list_value_length(dataset.data["input_ids"])).as_py()
        ours, theirs = (timed(pack, dataset, tokens, repeats) for pack in (with_tokenmill, with_trl))
    ratios = {name: round(theirs[f"{name}_seconds"] / ours[f"{name}_seconds"], 1) for name in ("packed", "batches")}
    return {"chats": chats, "tokens": tokens, "tokenmill": ours, "trl": theirs, "ratio": ratios}


if __name__ == "__main__":
    command_line(measure)
