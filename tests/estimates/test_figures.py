# ruff: noqa: F811
"""A dry run's figures beside those of the real run. Times are compared in benchmarks/estimates.py."""

import os
import random
from pathlib import Path

import pytest

from tests.chats import chat_tokenizer
from tests.estimates.dry_runs import FORMATS, check_estimate, dry_run, in_parts, lines, sorted_rows, table
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import create
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.corpus.sources import sampling

COMMON = ("jsonl", "zstd", "parquet", "csv")


def corpus(form="jsonl", rows=None, folder="corpus"):
    return create(Path(folder), FORMATS[form](rows or sorted_rows()))


@pytest.mark.parametrize(
    "form", [pytest.param(own, marks=() if own in COMMON else pytest.mark.slow) for own in FORMATS]
)
def test_a_corpus_that_is_sorted_by_kind(form, tokenizer):
    check_estimate("tokenize", corpus(form), "--tokenizer", tokenizer)


@pytest.mark.parametrize(
    "job",
    [
        ["run", "--vocab-size", "2000", "--validation", "0.1"],
        ["select", "--where", "kind = 'numbers'", "--keep", "kind"],
        ["select", "--min-characters", "400", "--near-duplicates", "--mask", "email"],
    ],
)
def test_other_jobs(job):
    check_estimate(*job, corpus())


def test_training_gives_no_tokens():
    assert check_estimate("train", corpus(), "--vocab-size", "2000", keys=["output_bytes"])["tokens"] is None


def test_sources_of_different_formats_and_sizes(tokenizer):
    rows = sorted_rows()
    parts = [corpus("zstd", rows[:4000], "a"), corpus("csv", rows[4000:], "b"), corpus("jsonl", rows[:3], "c")]
    check_estimate("tokenize", *parts, "--shares", "5,4,1", "--tokenizer", tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_chats(form):
    chats = [
        {"messages": [{"role": "user", "content": row["text"][:99]}, {"role": "assistant", "content": row["text"]}]}
        for row in sorted_rows()
    ]
    chat_tokenizer().save_pretrained("chatty")
    check_estimate("tokenize", corpus(form, chats), "--chat", "messages", "--tokenizer", "chatty")


@pytest.mark.parametrize(("times", "is_shuffled"), [(2, True), (30, True), (2, False)])
def test_copies_far_from_their_originals_and_beside_them(times, is_shuffled, monkeypatch):
    monkeypatch.setattr(sampling, "_WINDOWS", 32)
    prose = sorted_rows()[:4000]
    rows = [row for row in prose[: 5000 // times] for _ in range(times)] + prose[2500:]
    if is_shuffled:
        random.Random(0).shuffle(rows)
    check_estimate("select", corpus(rows=rows), "--deduplicate", keys=["output_bytes"])


def test_equal_files_take_their_room_in_the_workspace_once(tokenizer):
    for name in "bc":
        os.link(corpus(rows=sorted_rows() * 2) / "a.jsonl", f"corpus/{name}.jsonl")
    check_estimate("tokenize", "corpus", "--tokenizer", tokenizer)


def test_a_small_job_is_counted_exactly(tokenizer):
    estimate = dry_run("tokenize", corpus(rows=[{"text": "a1"}] * 7), "--tokenizer", tokenizer)
    assert (estimate["tokens"], estimate["sampled_share"]) == (14, 1)


def test_a_filter_that_the_sample_misses_is_no_mistake(tokenizer):
    rows = [*sorted_rows(), {"kind": "rare", "text": "here"}]
    estimate = dry_run("tokenize", corpus(rows=rows), "--where", "kind = 'rare'", "--tokenizer", tokenizer)
    assert estimate["tokens"] == 0 and "No row of the sample" in estimate["notes"][0]


def large_parts(suffix, write):
    return in_parts(sorted_rows(18_000), 4, suffix, write)


def check_remote(source, tokenizer, size, sent):
    estimate = dry_run("tokenize", *source, "--tokenizer", tokenizer)
    assert sent() < size / 4
    assert check_estimate("tokenize", *source, "--tokenizer", tokenizer)["tokens"] == estimate["tokens"]
    stages = dry_run("tokenize", *source, "--tokenizer", tokenizer)["stages"]
    assert stages[0]["status"] == "cached" and not any(stage["workspace_bytes"] for stage in stages)


@pytest.mark.slow
def test_only_the_sample_comes_from_a_web_server(web, tokenizer):
    files = large_parts(".jsonl", lines)
    urls = [web.add(f"/{name}", content) for name, content in files.items()]
    check_remote(urls, tokenizer, sum(map(len, files.values())), lambda: sum(web.sent.values()))


@pytest.mark.slow
def test_only_the_sample_comes_from_a_bucket(s3, server, tokenizer):
    files = large_parts(".parquet", lambda rows: table(rows, row_group_size=25, compression="none"))
    for name, content in files.items():
        s3.put(f"estimated/{name}", content)
    before = server.sent
    check_remote(["s3://corpus/estimated"], tokenizer, sum(map(len, files.values())), lambda: server.sent - before)


@pytest.mark.slow
def test_only_the_sample_comes_from_the_hub(hub, tokenizer):
    hub.push("lab/texts", files := large_parts(".jsonl", lines))
    check_remote(["lab/texts"], tokenizer, sum(map(len, files.values())), lambda: sum(hub.sent.values()))


def test_a_server_without_ranges_gives_the_start_of_its_file(web, tokenizer):
    web.ranges = False
    rows = random.Random(0).sample(sorted_rows(), 6000)
    estimate = check_estimate("tokenize", web.add("/a.jsonl", lines(rows)), "--tokenizer", tokenizer)
    assert "only be read from their start" in estimate["notes"][0]


def test_a_server_that_tells_no_size(web, tokenizer):
    web.ranges, web.headers = False, {"Content-Length": None}
    assert (
        dry_run("tokenize", web.add("/a.jsonl", lines([{"text": "a1"}] * 7)), "--tokenizer", tokenizer)["tokens"] == 14
    )


@pytest.mark.slow
def test_one_packed_file_is_written_as_shards_first_as_in_the_run(tokenizer):
    estimate = check_estimate("tokenize", corpus("zstd", sorted_rows(18_000)), "--tokenizer", tokenizer, "--workers", 4)
    assert estimate["stages"][1]["workspace_bytes"]
