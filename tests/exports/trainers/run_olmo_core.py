"""Runs the manual's lines in each folder, and notes what OLMo-core reads there."""

import json
import sys
from contextlib import chdir
from pathlib import Path

from olmo_core.data import NumpyDataLoaderConfig, NumpyPackedFSLDatasetConfig


def packed_documents(split, tokenizer, **options):
    """Each document is found by `doc_lens`, which is what keeps attention within it."""
    dataset = NumpyPackedFSLDatasetConfig.glob(
        f"out/olmo/{split}/*.npy", tokenizer=tokenizer, sequence_length=1024, generate_doc_lengths=True, **options
    ).build()
    dataset.prepare()
    documents = []
    for row in map(dataset.__getitem__, range(len(dataset))):
        parts = zip(*(row[name].split(row["doc_lens"].tolist()) for name in ("input_ids", "label_mask")), strict=True)
        documents += [ids[learned].tolist() for ids, learned in parts if learned.any()]
    return documents


def read(lines):
    exec(lines, names := {})
    loader = NumpyDataLoaderConfig(global_batch_size=1024, seed=0).build(names["dataset"].build())
    loader.reshuffle(1)
    return {
        "rows": [row for batch in loader for row in batch["input_ids"].tolist()],
        "train": packed_documents("train", names["tokenizer"]),
        "by the index": packed_documents("train", names["tokenizer"], use_array_if_local=False),
        "validation": packed_documents("validation", names["tokenizer"]),
    }


if __name__ == "__main__":
    for folder in sys.argv[2:]:
        with chdir(folder):
            Path("read.json").write_text(json.dumps(read(sys.argv[1])))
