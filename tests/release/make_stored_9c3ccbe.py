"""Writes stored_9c3ccbe.zip. It was run with the code of commit 9c3ccbe, and must never be run with another."""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import tokenmill

SAMPLE = Path(__file__).parents[2] / "data" / "sample.jsonl"
PRESETS = ("gpt2", "llama3", "o200k", "multilingual", "gemma", "bert", "t5")
JOB = {"vocab_size": 600, "validation": 0.2, "deduplicate": True, "keep": "id", "workspace": "workspace"}
LOADERS = {
    "padded": {"batch_size": 4, "max_length": 32},
    "by tokens": {"max_tokens": 128, "max_length": 64, "seed": 3},
    "packed": {"batch_size": 2, "max_length": 48, "pack": True},
}


def write_sources():
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [json.loads(line)["text"][:240] for line in SAMPLE.read_text("utf-8").split("\n")[:-1:12]]
    rows = [{"id": number, "text": text} for number, text in enumerate(texts + texts[:3])]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:30]))
    pq.write_table(pa.Table.from_pylist(rows[30:]), "b.parquet")


def digests(folder):
    """Of the tokenizer.json and the ids that each preset gives on the sample."""
    import datasets
    import xxhash

    found = {}
    for like in PRESETS:
        out = Path(folder, like)
        tokenmill.run(SAMPLE, out, like=like, vocab_size=4000, workspace=Path(folder, "workspace"))
        ids = json.dumps(list(datasets.load_from_disk(out / "dataset")["train"]["input_ids"]))
        found[like] = [
            xxhash.xxh3_64_hexdigest(data) for data in ((out / "tokenizer/tokenizer.json").read_bytes(), ids.encode())
        ]
    return found


def states():
    """For each loader, its state after three batches, and the batches that followed."""
    found = {}
    for name, options in LOADERS.items():
        loader = tokenmill.data_loader("out/dataset", **options)
        batches = iter(loader)
        first = [next(batches)["input_ids"].tolist() for _ in range(3)]
        found[name] = {"first": first, "state": loader.state_dict(), "rest": [b["input_ids"].tolist() for b in batches]}
    return found


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch, chdir(folder):
        write_sources()
        tokenmill.run(["a.jsonl", "b.parquet"], "out", **JOB)
        tokenmill.extend("a.jsonl", "out/tokenizer", new_tokens=20, out="extended", workspace="workspace")
        tokenmill.select("a.jsonl", "selected", validation=0.2, workspace="workspace")
        Path("expected.json").write_text(json.dumps({"loaders": states(), "digests": digests(scratch)}))
        shutil.copytree(SAMPLE.parents[1] / "deployments", "deployments")
        shutil.make_archive(str(target.with_suffix("")), "zip")
