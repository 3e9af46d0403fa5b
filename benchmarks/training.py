"""Whether the loader keeps a GPU busy: python -m benchmarks.training

A small Llama trains on the same packed batches in three ways: from the loader, from a list that already lies on the
device, and from that list without the boundaries, so that the documents see each other. The rate counts tokens per
second of wall time. The three take turns, and the median counts. Without a GPU, a far smaller model runs on the CPU,
which shows only that the benchmark works.
"""

import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import tokenmill
from benchmarks.loader import VOCAB_SIZE, write_dataset
from benchmarks.measuring import command_line

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WIDTH, LAYERS, BATCH_SIZE, MAX_LENGTH, STEPS = (768, 12, 8, 2048, 40) if ON_GPU else (64, 1, 2, 64, 4)


def on_device(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: v.to(DEVICE, non_blocking=True) if torch.is_tensor(v) else v for name, v in batch.items()}


def make_training(attention: str) -> Callable[[Iterable[dict[str, Any]]], float]:
    """A function that trains on some batches, and returns its seconds."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 8 // 3,
        num_hidden_layers=LAYERS,
        num_attention_heads=WIDTH // 64,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=ON_GPU)

    def train(batches: Iterable[dict[str, Any]]) -> float:
        start = time.perf_counter()
        for batch in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        return time.perf_counter() - start

    return train


def measure(attention: str = "sdpa", steps: int = STEPS, repeats: int = 5) -> dict[str, Any]:
    """`attention` is as transformers names it, such as flash_attention_2. `steps` are those of each turn."""
    tokens, train = steps * BATCH_SIZE * MAX_LENGTH, make_training(attention)
    with tempfile.TemporaryDirectory(prefix="tokenmill-training-") as folder:
        dataset = write_dataset(Path(folder, "documents"), tokens // 100 + 100)
        loader = tokenmill.data_loader(dataset, batch_size=BATCH_SIZE, max_length=MAX_LENGTH, pack=True, prefetch=2)
        resident = [on_device(batch) for batch in islice(loader, steps)]
        unbounded = [{name: batch[name] for name in ("input_ids", "labels", "use_cache")} for batch in resident]

        def take_turns() -> list[float]:
            return [train(map(on_device, islice(loader, steps))), train(resident), train(unbounded)]

        take_turns()  # warms up
        ours, from_device, without = (tokens / np.median([take_turns() for _ in range(repeats)], axis=0)).tolist()
    return {
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "attention": attention,
        "tokens_per_second": round(ours),
        "against_batches_on_the_device": round(ours / from_device, 3),
        "with_boundaries_against_without": round(from_device / without, 3),
    }


if __name__ == "__main__":
    command_line(measure)
