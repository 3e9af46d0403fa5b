"""Every document's ids against those of `tokenizers`, for the presets and for tokenizers from the Hub. Not timed."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from transformers import AutoTokenizer

import tokenmill
from benchmarks.checks import id_columns
from benchmarks.inputs import Corpora, Unavailable
from benchmarks.measuring import CORPORA
from benchmarks.suites import HUB_TOKENIZERS, PRESETS, REAL_CORPORA
from tokenmill.tokens.dataset.layout import split_files


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.exactness", description=__doc__)
    parser.add_argument("--corpora", type=Path, default=CORPORA, metavar="DIR")
    parser.add_argument("--corpus", nargs="+", default=REAL_CORPORA, metavar="NAME")
    parser.add_argument("--tokenizers", nargs="+", default=[*PRESETS, *HUB_TOKENIZERS], metavar="NAME")
    options = parser.parse_args(arguments)
    try:
        sources = [Corpora(options.corpora).get(corpus) for corpus in options.corpus]
    except Unavailable as reason:
        raise SystemExit(f"{options.corpora}: {reason}.") from None
    return 0 if all([_is_exact(source, name) for source in sources for name in options.tokenizers]) else 1


def differing_documents(source: Path, dataset: Path, tokenizer: Any) -> list[int]:
    """Their row numbers. A dataset with another number of rows raises ValueError."""
    rows = (row.values.to_numpy().tolist() for column in id_columns(split_files(dataset, "train")) for row in column)
    pairs = zip(rows, _reference_ids(source, tokenizer), strict=True)
    return [row for row, (ours, theirs) in enumerate(pairs) if ours != theirs]


def _is_exact(source: Path, name: str) -> bool:
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=source.parent) as scratch:
        out, settings = Path(scratch, "out"), {"workspace": Path(scratch, "workspace"), "progress": False}
        if name in PRESETS:
            tokenizer = tokenmill.train(source, like=name, **settings)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name)
        tokenmill.tokenize(source, tokenizer, out, **settings)
        stages = json.loads((out / "report.json").read_bytes())["stages"]
        facts = next(stage["facts"] for stage in stages if stage["name"] == "tokenize")
        differing = differing_documents(source, out / "dataset", tokenizer)
    # A shard is redone when its self-check fails, which is a fault even if the ids end up equal.
    redone = facts["redone_shards"]
    first = f", first row {differing[0]}" if differing else ""
    print(
        f"{source.stem:<14}{name:<38}tier {facts['tier']}, {redone} shards redone, "
        f"{len(differing)} of {pq.read_metadata(source).num_rows:,} documents differ{first}",
        flush=True,
    )
    return not (differing or redone)


def _reference_ids(source: Path, tokenizer: Any) -> Iterator[list[int]]:
    """What `tokenizer(text)` asks of its backend, without the offsets that it would work out too."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    for batch in pq.ParquetFile(source, pre_buffer=False).iter_batches(1000, columns=["text"]):
        yield from (encoding.ids for encoding in backend.encode_batch_fast(batch["text"].to_pylist()))


if __name__ == "__main__":
    sys.exit(main())
