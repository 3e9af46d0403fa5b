"""The CPU time of other models' patterns beside Qwen 2's: python -m benchmarks.patterns"""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq

import tokenmill
from benchmarks.inputs import Corpora
from benchmarks.measuring import CORPORA, Stopwatch, command_line
from benchmarks.published_patterns import NAMES, untrained
from benchmarks.tools import VOCAB_SIZE

_CHECKED_DOCUMENTS = 200


def main(corpora: Path = CORPORA, corpus: str = "prose", runs: int = 3) -> None:
    """Each tokenizer is trained on the corpus, and then tokenizes it, with an empty workspace.

    Imports are outside the clock, which would else hide much of a difference. Building the automata is inside: a
    process keeps those of only a few patterns, so each is gone before its next turn.
    """
    inputs = Corpora(corpora)
    _one_turn(inputs.get(f"tiny-{corpus}"), NAMES[-2:], defaultdict(list), vocab_size=1024)
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(runs):
        _one_turn(inputs.get(corpus), NAMES, seconds, VOCAB_SIZE)
    median = {key: statistics.median(values) for key, values in seconds.items()}
    print(f"| CPU seconds on `{corpus}` | train | | tokenize | |\n|---|---:|---:|---:|---:|")
    for name in NAMES:
        cells = [
            f"{median[name, task]:.2f} | {median[name, task] / median[NAMES[0], task]:.2f}x"
            for task in ("train", "tokenize")
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def _one_turn(
    source: Path, names: tuple[str, ...], seconds: dict[tuple[str, str], list[float]], vocab_size: int
) -> None:
    trained: dict[str, Any] = {}
    for name in names:
        with tempfile.TemporaryDirectory(dir=source.parent) as workspace:
            stopwatch = Stopwatch()
            trained[name] = tokenmill.train(source, like=untrained(name), vocab_size=vocab_size, workspace=workspace)
            seconds[name, "train"].append(stopwatch.read()["cpu_seconds"])
    texts = next(pq.ParquetFile(source).iter_batches(_CHECKED_DOCUMENTS))["text"].to_pylist()
    for name, tokenizer in trained.items():
        with tempfile.TemporaryDirectory(dir=source.parent) as workspace:
            stopwatch = Stopwatch()
            tokenmill.tokenize(source, tokenizer, f"{workspace}/out", workspace=f"{workspace}/work")
            seconds[name, "tokenize"].append(stopwatch.read()["cpu_seconds"])
            found = datasets.load_from_disk(f"{workspace}/out/dataset")["train"][: len(texts)]
            if found["input_ids"] != tokenizer(texts)["input_ids"]:
                raise SystemExit(f"The ids of {name} differ from those of tokenizers.")


if __name__ == "__main__":
    command_line(main)
