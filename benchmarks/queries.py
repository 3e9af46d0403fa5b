"""A query beside DuckDB's own COPY of it: python -m benchmarks.queries [--copies N] [--rounds N]

Both run in this process on all cores, after one round that loads them. tokenmill has an empty workspace each time.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

import tokenmill
from benchmarks.measuring import PROSE, Stopwatch, command_line, median_run

QUERIES = {
    "filter": "select text from source where id % 4 <> 0",
    "concat": "select concat('# ', id, chr(10), text) as text from source",
    "regexp_replace": r"select regexp_replace(text, '\s\s+', ' ', 'g') as text from source",
    "unnest": "select unnest(string_split(text, chr(10) || chr(10))) as text from source",
}


def write_inputs(folder: Path, copies: int) -> dict[str, Path]:
    table = pq.read_table(PROSE)
    paths = {"parquet": folder / "prose.parquet", "jsonl": folder / "prose.jsonl"}
    with pq.ParquetWriter(paths["parquet"], table.schema) as writer:
        for _ in range(copies):
            writer.write_table(table, row_group_size=5000)
    duckdb.sql(f"COPY (FROM '{paths['parquet']}') TO '{paths['jsonl']}'")
    return paths


def with_tokenmill(path: Path, query: str | None, scratch: Path) -> None:
    tokenmill.select(path, scratch / "out", query=query, workspace=scratch / "workspace", progress=False)


def with_duckdb(path: Path, query: str, scratch: Path) -> None:
    with duckdb.connect(config={"temp_directory": str(scratch)}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute(f"COPY (WITH source AS (FROM '{path}') {query}) TO '{scratch / 'out.parquet'}'")


def timed(work: Callable[[Path], object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        stopwatch = Stopwatch()
        work(Path(scratch))
        return stopwatch.read()


def main(copies: int = 3, rounds: int = 3, only: str = "") -> None:
    """The input has `copies` of `prose`. Of the rounds, the median counts. `only` is a part of a case's name."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_inputs(Path(folder), copies)
        timed(partial(with_tokenmill, PROSE, QUERIES["filter"]))
        cases = {f"{kind} {name}": (path, query) for kind, path in inputs.items() for name, query in QUERIES.items()}
        for case in filter(lambda case: only in case, cases):
            tools = [partial(tool, *cases[case]) for tool in (with_tokenmill, with_duckdb)]
            turns = [[timed(tool) for tool in tools] for _ in range(rounds)]
            ours, theirs = (median_run(list(runs), "wall_seconds") for runs in zip(*turns, strict=True))
            print(json.dumps({"case": case, "tokenmill": ours, "duckdb": theirs}), flush=True)


if __name__ == "__main__":
    command_line(main)
