# ruff: noqa: F811
"""A job that plainly cannot fit its disk is refused at the start, and no other is."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import tokenmill
from tests.estimates.dry_runs import FORMATS, dry_run, lines, sorted_rows
from tests.sources.places import create
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.corpus.sources import sampling
from tokenmill.flows import extrapolation, room
from tokenmill.units import KB, MB


@pytest.fixture
def corpus():
    return create(Path("corpus"), FORMATS["jsonl"](sorted_rows()))


@pytest.fixture
def leave_free(monkeypatch):
    def leave(size):
        usage = SimpleNamespace(total=size + 1, used=1, free=size)
        monkeypatch.setattr(room, "shutil", SimpleNamespace(disk_usage=lambda path: usage))

    return leave


def test_a_run_and_a_dry_run_are_refused(corpus, tokenizer, workspace, leave_free):
    leave_free(MB)
    with pytest.raises(tokenmill.TokenmillError, match=r"needs about \d.\d MB in .* has 1.0 MB free.*--workspace"):
        tokenmill.tokenize(corpus, tokenizer, "out")
    with pytest.raises(tokenmill.TokenmillError, match="This job needs about"):
        tokenmill.run(corpus, "out", vocab_size=500)
    assert not list(workspace.glob("*/*/record.json")) and not Path("out").exists()
    assert "1.0 MB free" in dry_run("run", corpus, "--vocab-size", 500, status=1)["refusal"]


def test_a_download_is_refused_before_it_starts(web, leave_free):
    leave_free(MB)
    url = web.add("/a.jsonl", lines(sorted_rows() * 3))
    with pytest.raises(tokenmill.TokenmillError, match="This job needs"):
        tokenmill.select(url, "out", deduplicate=True)
    assert web.sent["/a.jsonl"] < len(web.files["/a.jsonl"]) / 2


def test_an_output_on_another_disk_is_named(corpus, tokenizer, monkeypatch):
    monkeypatch.setattr(room, "_folders", lambda plan: [plan.workspace.root, Path("out").absolute()])
    monkeypatch.setattr(room, "_free", lambda folder: MB if folder.name == "out" else 10**12)
    with pytest.raises(tokenmill.TokenmillError, match="choose another --out"):
        tokenmill.tokenize(corpus, tokenizer, "out")


def test_a_job_with_room_draws_no_sample(corpus, monkeypatch):
    monkeypatch.setattr(extrapolation, "draw_sample", lambda *_: pytest.fail("it has room"))
    assert tokenmill.select(corpus, "out").documents == 6000


def test_training_on_parquet_draws_no_sample(leave_free, monkeypatch):
    leave_free(MB)
    monkeypatch.setattr(extrapolation, "draw_sample", lambda *_: pytest.fail("it stores no text"))
    assert len(tokenmill.train(create(Path("corpus"), FORMATS["parquet"](sorted_rows())), vocab_size=500)) == 500


def test_a_trial_that_fails_does_not_stop_the_job(corpus, leave_free, monkeypatch):
    leave_free(MB)
    monkeypatch.setattr(extrapolation, "draw_sample", lambda *_: 1 / 0)
    assert tokenmill.select(corpus, "out").documents == 6000


def test_a_cached_job_runs_on_a_full_disk_also_under_a_new_name(corpus, tokenizer, leave_free):
    tokens = tokenmill.tokenize(corpus, tokenizer, "out").tokens
    leave_free(100 * KB)
    assert tokenmill.tokenize(shutil.copytree(corpus, "moved"), tokenizer, "again").tokens == tokens


def test_a_filter_that_keeps_only_the_start_of_a_stream_is_let_through(leave_free, monkeypatch):
    monkeypatch.setattr(sampling, "_SKIM_BYTES", 0)
    leave_free(400 * KB)
    rows = [row | {"number": number} for number, row in enumerate(sorted_rows()[::-1])]
    assert tokenmill.select(create(Path("corpus"), FORMATS["zstd"](rows)), "out", where="number < 500").documents == 500


@pytest.mark.parametrize("settings", [{"where": "length(text) < 150"}, {"deduplicate": True}])
def test_a_job_that_drops_most_rows_is_let_through(leave_free, tokenizer, settings):
    leave_free(300 * KB)
    corpus = create(Path("corpus"), FORMATS["parquet"](sorted_rows()[:1000] * 20))
    assert tokenmill.tokenize(corpus, tokenizer, "out", **settings).documents <= 1000


def test_a_function_never_sees_a_row_twice(corpus, leave_free):
    leave_free(100 * KB)
    seen = []
    tokenmill.select(corpus, "out", transform=lambda text: seen.append(text) or "short", workers=1)
    assert len(seen) == 6000
