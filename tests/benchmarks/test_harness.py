"""The benchmark's bookkeeping, on made-up figures, and two real measurements of a few rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import results
from benchmarks.__main__ import main
from benchmarks.checks import fingerprint, verdict
from benchmarks.measuring import ROOT, command_line
from benchmarks.report import with_tables

PAGE = (ROOT / "docs/benchmarks.md").read_text("utf-8")


def row(tool, *seconds, **changes):
    runs = [{"wall_seconds": wall, "cpu_seconds": 2 * wall, "peak_memory_bytes": wall * 1e8} for wall in seconds]
    plain = {"suite": "train", "corpus": "code", "task": "train", "settings": {}, "failure": None, "verdict": None}
    return plain | {"date": "2026-01-01", "tool": tool, "text_bytes": 10**9, "runs": runs} | changes


def test_the_page_shows_the_stored_results():
    stored = ROOT / "benchmarks/results.json"
    assert with_tables(PAGE, results.load(stored)) == PAGE, "run: python -m benchmarks report"


def test_a_table_has_medians_ratios_bounds_and_failures(tmp_path):
    path = tmp_path / "results.json"
    results.save(path, [row("tokenmill", 99), row("gigabpe", 1, verdict="differs")])
    results.save(path, [row("tokenmill", 9, 2, 4), row("rustbpe", failure="out of memory")])
    results.save(path, [row("train_new_from_iterator", failure="stopped after 60 s", least_seconds=60)])
    page = with_tables("<!-- train --><!-- /train -->", results.load(path))
    assert "| `code`, 1.0 GB | tokenmill | 4.00 | 2.00–9.00 | 3 | 1.00x | 250 | 2.0 | 900.0 MB |  |" in page
    assert "| gigabpe | 1.00 |  | 1 | 0.25x | 1,000 | 2.0 | 100.0 MB | differs |" in page
    assert "| rustbpe |  |  |  |  |  |  |  | out of memory |" in page
    assert "| train_new_from_iterator | over 60 |  | 1 | over 15.0x |" in page


def test_a_function_gives_the_options_of_its_command(monkeypatch, capsys):
    def measure(large_rows: int = 5, corpus: Path = Path("a"), pairs: bool = False):
        return [large_rows, corpus.name, pairs]

    def other():
        return "other"

    for functions, words, printed in (
        ([measure], [], [5, "a", False]),
        ([measure], ["--large-rows", "7", "--corpus", "in/b", "--pairs"], [7, "b", True]),
        ([measure, other], ["other"], "other"),
    ):
        monkeypatch.setattr("sys.argv", ["benchmark", *words])
        command_line(*functions)
        assert json.loads(capsys.readouterr().out) == printed


def test_ids_are_equal_in_any_layout_but_not_with_other_boundaries(tmp_path):
    def as_arrow(name, *batches):
        (folder := tmp_path / name).mkdir()
        schema = pa.schema({"input_ids": pa.list_(pa.int32())})
        with pa.ipc.new_stream(str(folder / "ids.arrow"), schema) as writer:
            for batch in batches:
                writer.write_table(pa.table({"input_ids": batch}, schema))
        return fingerprint(folder, "ids")

    np.array([1, 2, 60_000], np.uint16).tofile(tmp_path / "0.ids")
    np.array([2, 1], np.int64).tofile(tmp_path / "0.lengths")
    raw = fingerprint(tmp_path, "ids")
    assert verdict(raw, as_arrow("batched", [[1, 2]], [[60_000]])) == "equal"
    assert verdict(raw, as_arrow("cut elsewhere", [[1], [2, 60_000]])) == "differs"
    assert verdict(raw, as_arrow("other id", [[1, 3], [60_000]])) == "differs"


def test_a_contest_is_measured_judged_and_added_to(tmp_path):
    pq.write_table(pa.table({"id": [0, 1], "text": ["one\n", 'a "second", too']}), tmp_path / "code.parquet")
    stored = tmp_path / "results.json"
    arguments = ["select", "--tasks", "CSV", "--runs", "1", "--corpora", str(tmp_path), "--results", str(stored)]
    assert main(arguments) == main([*arguments, "--tools", "DuckDB*", "--add"]) == 0
    rows = json.loads(stored.read_bytes())["rows"]
    assert [(row["tool"], len(row["runs"]), row["verdict"]) for row in rows] == [
        ("DuckDB COPY", 2, "reference"),
        ("tokenmill", 1, "equal"),
    ]
