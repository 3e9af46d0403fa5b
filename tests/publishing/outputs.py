"""Versions of an output, and what a reader would make of a folder that holds some of their files."""

import fnmatch
import json

from tokenmill.core.places.replacement import BLOCKER


def output(version, shards=2):
    """Every kind of part. Shard 0 and the list of splits are the same in all versions."""
    mark = str(version).encode()
    arrows = {f"dataset/train/{n:05}-{version * bool(n)}.arrow": b"ids" + mark * n for n in range(shards)}
    indexes = {
        "tokenmill.json": mark,
        "train/state.json": json.dumps(list(arrows)).encode(),
        "dataset_dict.json": b"{}",
    }
    return {
        "tokenizer": {"tokenizer/tokenizer.json": mark, "tokenizer/tokenizer_config.json": mark},
        "dataset": arrows | {f"dataset/{name}": content for name, content in indexes.items()},
        "shards": {f"part-{n:05}.parquet": b"texts" + mark * n for n in range(shards)},
        "report": {"report.json": mark},
    }


def flat(parts):
    return {name: content for files in parts.values() for name, content in files.items()}


def versions_that_open(files, *versions):
    """For each part that a reader would open, the versions to which it is equal. A mix is equal to none."""
    parquet = {name: files[name] for name in fnmatch.filter(files, "*.parquet")}
    opens = {
        "tokenizer": "tokenizer/tokenizer.json" in files,
        "dataset": "dataset/train/state.json" in files and "dataset/dataset_dict.json" in files,
        "shards": parquet and BLOCKER not in parquet.values(),
    }
    return [
        {
            position
            for position, version in enumerate(versions)
            if (parquet == version[part] if part == "shards" else version[part].items() <= files.items())
        }
        for part in opens
        if opens[part]
    ]


def is_never_a_mix(files, *versions):
    return bool(set(range(len(versions))).intersection(*versions_that_open(files, *versions)))
