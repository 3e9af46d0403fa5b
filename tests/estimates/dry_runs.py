"""A corpus that is sorted by kind, in each format, and a dry run beside the real one."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import random
import string
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill.cli.main import Parser, main
from tokenmill.cli.stages import add_arguments, job_of
from tokenmill.core.workspace.files import bytes_under
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.sources import sampling
from tokenmill.flows import estimates, room
from tokenmill.flows.chain import run_chain
from tokenmill.flows.plan import make_plan
from tokenmill.units import KB


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """So that a few megabytes are a large corpus."""
    monkeypatch.setattr(estimates, "SAMPLE_BYTES", 600 * KB)
    monkeypatch.setattr(estimates, "_RANKS", (1 / 4, 1))
    monkeypatch.setattr(room, "_SAMPLE_BYTES", 400 * KB)
    monkeypatch.setattr(sampling, "_FILE_BYTES", KB)
    monkeypatch.setattr(sampling, "_REQUEST_BYTES", 32 * KB)


@cache
def sorted_rows(count=6000):
    """Short prose and then long numbers, which give three times the tokens for their size."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, 9))) for _ in range(60)]
    prose = [" ".join(draw.choices(words, k=draw.randint(20, 100))) for _ in range(count * 2 // 3)]
    numbers = ['"\n, '.join(str(draw.getrandbits(60)) for _ in range(draw.randint(20, 70))) for _ in range(count // 3)]
    return [{"kind": "prose", "text": text} for text in prose] + [{"kind": "numbers", "text": text} for text in numbers]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def comma_separated(rows):
    writer = csv.DictWriter(buffer := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def arrow(rows):
    whole = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(buffer := io.BytesIO(), whole.schema) as writer:
        writer.write_table(whole, 100)
    return buffer.getvalue()


def texts(rows):
    return {f"{number:05}.md": row["text"].encode() for number, row in enumerate(rows)}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def wet(rows):
    head = "WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: http://a.example/\r\nContent-Length: {}\r\n\r\n"
    return "".join(head.format(len(row["text"])) + row["text"] + "\r\n\r\n" for row in rows).encode()


def in_parts(rows, count, suffix, write):
    step = len(rows) // count
    return {f"{at:05}{suffix}": write(rows[at : at + step]) for at in range(0, len(rows), step)}


FORMATS = {
    "jsonl": lambda rows: {"a.jsonl": lines(rows)},
    "zstd": lambda rows: {"a.jsonl.zst": pa.compress(lines(rows), "zstd", asbytes=True)},
    "gzip parts": lambda rows: in_parts(rows, 12, ".jsonl.gz", lambda part: gzip.compress(lines(part), 1)),
    "bzip2": lambda rows: {"a.jsonl.bz2": bz2.compress(lines(rows), 1)},
    "array": lambda rows: {"a.json": json.dumps(rows, indent=1).encode()},
    "csv": lambda rows: {"a.csv": comma_separated(rows).encode()},
    "utf-16": lambda rows: {"a.csv": comma_separated(rows).encode("utf-16")},
    "lines": lambda rows: {"a.txt": "\n".join(row["text"].replace("\n", " ") for row in rows).encode()},
    "parquet": lambda rows: {"a.parquet": table(rows, row_group_size=200)},
    "one row group": lambda rows: {"a.parquet": table(rows, compression="zstd")},
    "repeated texts": lambda rows: {"a.parquet": table([row for row in rows[::20] for _ in range(40)] + rows[::3])},
    "arrow": lambda rows: {"a.arrow": arrow(rows)},
    "small files": texts,
    "zip": lambda rows: {"a.zip": zipped(in_parts(rows, 3, ".jsonl", lines))},
    "tar": lambda rows: {"a.tar.gz": tarred(in_parts(rows, 100, ".jsonl", lines))},
    "wet": lambda rows: {"a.wet.gz": gzip.compress(wet(rows), 1)},
}


def dry_run(*arguments, status=0):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert main([*map(str, arguments), "--dry-run", "--json"]) == status
    return json.loads(printed.getvalue())


def statuses(estimate):
    return {stage["name"]: stage["status"] for stage in estimate["stages"]}


def real_run(*arguments):
    """Its figures, under the keys of an estimate."""

    (parser := Parser()).set_defaults(command=arguments[0])
    add_arguments(parser)
    plan = make_plan(arguments[0], job_of(parser.parse_args([*map(str, arguments[1:])])), 0)
    before = bytes_under(plan.workspace.root)
    with Run(plan.workspace, plan.budget) as run:
        run_chain(run, plan)
    return {
        "tokens": run.log.stages["tokenize"].facts["tokens"] if plan.tokenizes else None,
        "output_bytes": bytes_under(Path(plan.job.out)),
        "workspace_bytes": bytes_under(plan.workspace.root) - before,
    }


def check_estimate(*arguments, keys=("tokens", "output_bytes", "workspace_bytes")):
    estimate, real = dry_run(*arguments), real_run(*arguments)
    assert estimate["sampled_share"] < 0.4
    ratios = {key: estimate[key] / real[key] for key in keys if real[key] is not None}
    assert all(0.8 < ratio < 1.2 for ratio in ratios.values()), ratios
    return estimate
