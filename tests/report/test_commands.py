import json
from pathlib import Path

import pytest

from tests.report.logs import healthy, make_log
from tests.report.small_tokenizers import byte_level
from tokenmill import __version__
from tokenmill.cli.main import main
from tokenmill.job import make_job
from tokenmill.output.publishing.destinations import publish
from tokenmill.output.report.report_json import build_report, report_outputs

BOTH = ["--tokenizer", "bytes.json", "--tokenizer", "pairs.json", "--no-open"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ab.txt").write_text("".join(f"{'ab' * length}\n" for length in range(1, 101)))
    Path("cd.txt").write_text("cdcd\n")
    byte_level().save("bytes.json")
    byte_level(("a", "b")).save("pairs.json")
    log = make_log(healthy())
    log.warnings.append("mind the gap")
    publish(Path("out"), {"report": report_outputs(build_report(log, make_job({})))})


def test_compare_prints_each_source_and_writes_one_page(capsys):
    assert main(["compare", "ab.txt", "cd.txt", *BOTH]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith("Bytes/token")][1:] == [
        "Bytes/token 1.00 2.00",
        "Bytes/token 1.00 1.00",
    ]
    assert "Length p90 180 90" in lines and "cd.txt 4 B from 1 document" in lines
    assert "pairs.json (257) needs 50.0% fewer tokens than bytes.json (256)." in lines
    assert "Compression against size" in Path("out/compare.html").read_text("utf-8")
    assert Path("out/report.html").exists()


def test_a_report_and_a_comparison_record_the_version():
    assert main(["compare", "ab.txt", *BOTH]) == 0
    for name in ("report", "compare"):
        assert json.loads(Path(f"out/{name}.json").read_text())["tokenmill_version"] == __version__
        assert f"tokenmill {__version__}" in Path(f"out/{name}.html").read_text("utf-8")


def test_compare_takes_every_size_of_a_run():
    sizes = {"tokenizer-1000": "pairs.json", "tokenizer-256": "bytes.json", "tokenizer": "pairs.json"}
    publish(Path("out"), {"tokenizer": {f"{name}/tokenizer.json": Path(file) for name, file in sizes.items()}})
    assert main(["compare", "ab.txt", "--tokenizer", "out", "--no-open"]) == 0
    tokenizers = json.loads(Path("out/compare.json").read_text())["tokenizers"]
    assert [tokenizer["vocab_size"] for tokenizer in tokenizers] == [256, 257]


def test_compare_takes_the_validation_split_of_a_job_file(capsys):
    Path("job.yaml").write_text("sources: [ab.txt]\nvalidation: 0.2\nvocab_size: 300\n")
    assert main(["compare", "--config", "job.yaml", *BOTH]) == 0
    assert 5 < json.loads(Path("out/compare.json").read_text())["overall"]["documents"] < 40
    assert "of the validation split" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ab.txt"], "Name the tokenizers"),
        (BOTH, "no text to compare on"),
        (["ab.txt", "--tokenizer", "missing.json"], "missing.json"),
        (["ab.txt", "--tokenizer", "llama3"], "no vocabulary"),
        (["missing.txt", *BOTH], "missing.txt"),
        (["ab.txt", *BOTH, "--sample-size", "much"], '"much" is not a size'),
        (["ab.txt", *BOTH, "--sample-size", "1"], "too small"),
        (["ab.txt", *BOTH, "--sample-size", "1TB", "--memory", "1GB"], "does not fit in memory"),
        (["cd.txt", *BOTH, "--validation", "0.0001"], "Raise --validation"),
    ],
)
def test_compare_explains_a_mistake(capsys, arguments, message):
    assert main(["compare", *arguments]) == 1
    assert message in capsys.readouterr().err and not Path("out/compare.html").exists()


@pytest.mark.parametrize("arguments", [[], ["out"], ["out/report.html"]])
def test_report_prints_the_table_and_opens_the_page(capsys, monkeypatch, arguments):
    opened = []
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr("webbrowser.open", lambda url: not opened.append(url))
    assert main(["report", *arguments]) == 0
    printed = capsys.readouterr().out
    assert "The slowest stage was train" in printed and "Warning: mind the gap" in printed
    assert opened == [Path("out/report.html").resolve().as_uri()]
    assert main(["report", "--no-open"]) == 0 and len(opened) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no report.json in other"),
        ('{"format_version": 1, "sta', "damaged"),
        ("[]", "not a tokenmill report"),
        ('{"format_version": 1}', "damaged"),
        ('{"format_version": 99}', "has format 99"),
    ],
)
def test_report_explains_a_bad_file(capsys, content, message):
    if content:
        Path("other").mkdir()
        Path("other/report.json").write_text(content)
    assert main(["report", "other"]) == 1
    assert message in capsys.readouterr().err
