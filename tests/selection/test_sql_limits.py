"""SQL gives the same rows on every machine, and stays within the job's memory."""

import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import psutil
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.selection.selecting import parquet, write


def test_times_are_utc_and_gregorian_on_every_machine(tmp_path):
    times = [datetime(2023, 12, 31, tzinfo=UTC) + timedelta(hours=hour) for hour in range(48)]
    parquet(tmp_path / "a.parquet", {"text": ["post"] * 48, "posted": times})
    script = """
import tokenmill
query = "select posted::text as text, posted from source where year(posted) = 2023"
tokenmill.select("a.parquet", "out", query=query, where="posted >= '2023-12-31 22:00'")"""
    machine = {"TZ": "Asia/Tokyo", "LC_ALL": "th_TH.UTF-8"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | machine, check=True)
    texts = pq.read_table(next((tmp_path / "out").glob("*.parquet")))["text"].to_pylist()
    assert texts == ["2023-12-31 22:00:00+00", "2023-12-31 23:00:00+00"]


INFLATING = [
    {"query": "select repeat(text, 1100000) as text from source"},
    {"query": "select lpad(text, 1000000000, 'x') as text from source"},
    {"query": "select text from source where len(range(length(text) * 1000000)) > 0"},
    {"query": "select replace(replace(replace(text, 'o', text), 'o', text), 'o', text || text) as text from source"},
    {"where": "len(list_resize([1], length(text) * 2000000)) > 0"},
]


@pytest.mark.slow
def test_sql_that_outgrows_the_memory_is_refused_within_it(tmp_path):
    write(tmp_path / "a.txt", "".join(f"line {number} {'word ' * 100}\n" for number in range(20)))
    script = f"""
import tokenmill
for settings in {INFLATING}:
    try:
        tokenmill.select("a.txt", "out", memory="1GB", **settings)
    except tokenmill.TokenmillError as error:
        print(error)"""
    peak = 0
    with psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        while job.poll() is None:
            try:
                peak = max(peak, sum(process.memory_info().rss for process in [job, *job.children()]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.02)
        refusals = job.stdout.read().splitlines()
    assert len(refusals) == len(INFLATING) and all("a.txt, row 0" in line and "--memory" in line for line in refusals)
    assert peak < 10**9


@pytest.mark.parametrize("items", ["[text]", "list_transform(range(3), lambda n: text)"])
def test_rows_that_do_not_fit_together_are_taken_in_smaller_batches(tmp_path, items):
    """After many small rows the batches have grown, and then each row makes 30 MB on the way."""
    rows = {"text": [f"row {number}" for number in range(300)], "n": [1] * 294 + [30_000_000] * 6}
    query = f"select unnest({items}) || ' ' || strlen(repeat('x', n)) as text from source"
    result = tokenmill.select(parquet(tmp_path / "a.parquet", rows), tmp_path / "out", query=query, memory="1GB")
    expected = [f"{text} {n}" for text, n in zip(*rows.values(), strict=True) for _ in range(3 if "3" in items else 1)]
    assert pq.read_table(result.files)["text"].to_pylist() == expected
