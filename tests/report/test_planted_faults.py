"""Real runs, each with one fault that the report must name.

No case rests on the machine's speed: a fault is planted as a size or a pause, far past the rule's threshold.
"""

import gzip
import json
import time
from pathlib import Path

import pytest
from tokenizers import Regex, pre_tokenizers

import tokenmill
from tests.report.small_tokenizers import byte_level
from tests.sources.web import Web, serving
from tokenmill.cli.main import main
from tokenmill.core.workspace.budget import LEAST_WORKER_BYTES, LIBRARY_BYTES
from tokenmill.output.report.schema import facts_of, stage_named

SAMPLE = Path(__file__).parents[2] / "data" / "sample.jsonl"
TEXTS = [json.loads(line)["text"] for line in SAMPLE.read_bytes().splitlines()]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
PAUSE_SECONDS = 3
LEAST_MEMORY = LIBRARY_BYTES + LEAST_WORKER_BYTES


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenmill.core.workspace.budget.machine_cores", lambda: 2)
    Path("corpus.jsonl").write_bytes(LINES)


def report_after(function, source, **options):
    function(source, out="out", **{"memory": "4GB"} | options)
    return json.loads(Path("out/report.json").read_text())


def only_advice(report, kind):
    assert [advice["kind"] for advice in report["advice"]] == [kind]
    [advice] = report["advice"]
    assert advice["title"] in Path("out/report.html").read_text("utf-8")
    return advice


@pytest.mark.parametrize("options", [{}, {"shard_size": "200kB"}], ids=["one shard", "several shards"])
def test_a_healthy_run_has_every_figure_and_no_advice(capsys, options):
    report = report_after(tokenmill.run, "corpus.jsonl", vocab_size=1000, **options)
    assert report["advice"] == []
    stages = {stage["name"]: stage for stage in report["stages"]}
    assert list(stages) == ["download", "select", "count", "merge", "train", "tokenize", "evaluate", "publish"]
    assert 0 < sum(stage["share"] for stage in stages.values()) <= 1.001
    for name in ("count", "tokenize"):
        assert (stages[name]["rows"], stages[name]["bytes"]) == (len(TEXTS), len("".join(TEXTS).encode()))
        assert stages[name]["facts"]["tier"] == 1
    figures = (
        "bytes_per_second",
        "cores_used",
        "read_seconds",
        "compute_seconds",
        "write_seconds",
        "peak_memory_bytes",
    )
    for name in ("select", "count", "tokenize"):
        assert [figure for figure in figures if not stages[name][figure] > 0] == []
    assert main(["report", "--no-open"]) == 0
    slowest = max(stages, key=lambda name: stages[name]["wall_seconds"])
    assert f"The slowest stage was {slowest}:" in capsys.readouterr().out


@pytest.fixture
def compiled():
    """A pause is judged against the rest of the run, which must not include imports and compiling."""
    tokenmill.tokenize(TEXTS[:5], byte_level(), "earlier")


def test_a_slow_server(monkeypatch, compiled):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(Web()) as web:
        url = web.add("/corpus.jsonl", LINES)
        web.on_request = lambda request: time.sleep(PAUSE_SECONDS if len(web.requests) == 2 else 0)  # after the probe
        report = report_after(tokenmill.tokenize, url, tokenizer=byte_level())
    advice = only_advice(report, "slow_source")
    assert advice["stage"] == "download" and url in advice["finding"]


def test_a_slow_generator(compiled):
    def documents():
        for text in TEXTS[:10]:
            time.sleep(PAUSE_SECONDS / 10)
            yield text

    advice = only_advice(report_after(tokenmill.tokenize, documents(), tokenizer=byte_level()), "slow_source")
    assert "source 1 (generator)" in advice["finding"]


def test_a_single_unsplittable_file():
    options = {"tokenizer": byte_level(), "shard_size": "2MB"}
    Path("all.jsonl.gz").write_bytes(gzip.compress(LINES * 10, compresslevel=0))
    advice = only_advice(report_after(tokenmill.tokenize, "all.jsonl.gz", **options), "unsplittable_file")
    assert "all.jsonl.gz" in advice["finding"] and "uncompressed JSONL" in advice["remedy"]
    Path("all.jsonl").write_bytes(LINES * 10)
    assert report_after(tokenmill.tokenize, "all.jsonl", **options)["advice"] == []


def test_one_giant_shard():
    Path("book.jsonl").write_text(json.dumps({"text": "\n".join(TEXTS * 5)}))
    sources, options = ["corpus.jsonl", "book.jsonl"], {"vocab_size": 500, "shard_size": "300kB"}
    advice = only_advice(report_after(tokenmill.train, sources, **options), "giant_shard")
    assert "book.jsonl" in advice["finding"] and "--max-characters" in advice["remedy"]
    only_advice(report_after(tokenmill.train, sources, max_characters=100_000, **options), "most_rows_dropped")


def test_a_tier_3_tokenizer():
    tokenizer = byte_level()
    pairs = pre_tokenizers.Split(Regex(r"(.)\1|."), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pairs, pre_tokenizers.ByteLevel(use_regex=False)])
    report = report_after(tokenmill.tokenize, TEXTS[:20], tokenizer=tokenizer)
    advice = only_advice(report, "tier_3")
    assert facts_of(report)["tokenize"]["tier_reason"].rstrip(".") in advice["finding"]
    assert "--tokenizer" in advice["remedy"]


def test_a_memory_budget_that_leaves_a_worker_out():
    report = report_after(tokenmill.train, "corpus.jsonl", vocab_size=500, shard_size="200kB", memory=LEAST_MEMORY)
    advice = only_advice(report, "tight_memory")
    assert "only 1 of 2 workers" in advice["finding"]
    assert len({task["worker"] for task in stage_named(report, "count")["task_list"]}) == 1
    memory = advice["remedy"].split("--memory ")[1].partition(",")[0]
    assert report_after(tokenmill.train, "corpus.jsonl", vocab_size=500, memory=memory)["advice"] == []


def test_a_memory_budget_that_the_words_outgrow():
    lines = (" ".join(map(str, range(first, first + 1000))) for first in range(0, 1_200_000, 1000))
    Path("numbers.txt").write_text("\n".join(lines))
    report = report_after(tokenmill.run, "numbers.txt", vocab_size=300, memory=LEAST_MEMORY, workers=1)
    finding = only_advice(report, "tight_memory")["finding"]
    assert "the count stage spilled" in finding and "empty its word cache" in finding
