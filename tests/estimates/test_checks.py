# ruff: noqa: F811
"""What a dry run says is cached, what it refuses, and that it changes nothing."""

from pathlib import Path

import pytest

from tests.estimates.dry_runs import dry_run, in_parts, lines, real_run, sorted_rows, statuses, table
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import create
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.cli.main import main
from tokenmill.corpus.sources import fingerprints
from tokenmill.flows import trials

ROWS = sorted_rows()[:400]


@pytest.fixture
def corpus():
    return create(Path("corpus"), in_parts(ROWS, 4, ".jsonl", lines))


def steps_in(workspace):
    return sorted(workspace.glob("*/*/record.json"))


def test_it_prints_a_table_and_leaves_nothing(corpus, workspace, capsys):
    assert main(["run", "corpus", "--vocab-size", "300", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "would run" in printed and "tokens" in printed and "No output was written" in printed
    assert list(Path().iterdir()) == [corpus] and not steps_in(workspace)


def test_it_follows_what_a_change_redoes(corpus, workspace):
    job = ["run", corpus, "--min-characters", "9", "--vocab-size"]
    real = real_run(*job, 300)
    stored, estimate = steps_in(workspace), dry_run(*job, 300)
    assert (estimate["tokens"], estimate["workspace_bytes"]) == (real["tokens"], 0)
    assert [name for name, status in statuses(estimate).items() if status == "would run"] == ["publish"]
    assert list(statuses(dry_run(*job, 310)).values()) == ["nothing to do", *["cached"] * 3, *["would run"] * 4]
    create(corpus, {"00150.jsonl": lines(sorted_rows()[-50:])})
    assert list(statuses(dry_run(*job, 300)).values()) == ["nothing to do", *["partly cached"] * 2, *["would run"] * 5]
    assert steps_in(workspace) == stored


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("suffix", "write"), [(".jsonl", lines), (".parquet", table)])
def test_a_late_file_costs_its_own_share(tokenizer, monkeypatch, suffix, write, is_large):
    monkeypatch.setattr(fingerprints, "_SETTLE_NS", 0)
    job = ["tokenize", create(Path("corpus"), in_parts(ROWS, 4, suffix, write)), "--tokenizer", tokenizer]
    first = real_run(*job)
    create(Path("corpus"), {f"00150{suffix}": write(sorted_rows()[400:500])})
    with monkeypatch.context() as patch:
        if is_large:
            patch.setattr(trials, "_MOST_HASHED_BYTES", 0)
        estimate = dry_run(*job)
    assert statuses(estimate)["tokenize"] == "partly cached"
    assert estimate["workspace_bytes"] == pytest.approx(first["workspace_bytes"] / 4, rel=0.2)


@pytest.mark.slow
def test_a_new_threshold_finds_the_measurements(corpus):
    real_run("select", corpus, "--quality", "gopher", "--quality-thresholds", "min_stop_words=off")
    estimate = dry_run(
        "select", corpus, "--quality", "gopher", "--quality-thresholds", "min_stop_words=off,min_doc_words=60"
    )
    assert statuses(estimate)["clean"] == "partly cached"


def test_a_function_that_is_not_cached_keeps_its_earlier_results(corpus, workspace):
    Path("fix.py").write_text("def fix(text):\n    return text.upper()\n")
    real_run("select", corpus, "--transform", "fix.py:fix")
    stored = steps_in(workspace)
    assert statuses(dry_run("select", corpus, "--transform", "fix.py:fix"))["select"] == "would run"
    assert steps_in(workspace) == stored


@pytest.mark.parametrize("count", [10, 6000])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--column", "body"], 'corpus/a.jsonl has no column "body"'),
        (["--where", "knd = 1"], "knd"),
        (["--out", "corpus/a.jsonl"], "is not a folder"),
        (["missing.jsonl"], "missing.jsonl"),
    ],
)
def test_a_mistake_is_refused_as_in_a_run(capsys, count, options, message):
    create(Path("corpus"), {"a.jsonl": lines(sorted_rows()[-count:])})
    assert main(["select", "corpus", *options, "--dry-run"]) == 1
    assert message in capsys.readouterr().err


def test_json_alone_is_refused(corpus, capsys):
    assert main(["select", "corpus", "--json"]) == 1
    assert "--dry-run" in capsys.readouterr().err


def test_nothing_is_written_to_an_address(corpus, s3, server, hub):
    server.requests.clear()
    for out in ("s3://corpus/dry", "hf://datasets/lab/dry"):
        assert dry_run("run", corpus, "--vocab-size", 300, "--out", out)["tokens"]
    assert {method for method, _ in server.requests} <= {"GET", "HEAD"} and not hub.commits
