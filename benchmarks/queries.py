"""A query beside DuckDB's own COPY of it: python -m benchmarks.queries [--copies N] [--rounds N]

Both run in this process on all cores, after one round that loads them. tokenmill has an empty workspace each time.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

import tokenmill

PROSE = Path(__file__).parents[1] / "data" / "corpora" / "prose.parquet"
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


def with_tokenmill(path: Path, query: str, scratch: Path) -> None:
    tokenmill.select(path, scratch / "out", query=query, workspace=scratch / "workspace", progress=False)


def with_duckdb(path: Path, query: str, scratch: Path) -> None:
    with duckdb.connect(config={"temp_directory": str(scratch)}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute(f"COPY (WITH source AS (FROM '{path}') {query}) TO '{scratch / 'out.parquet'}'")


def timed(work: Callable[[Path], None]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    with tempfile.TemporaryDirectory() as scratch:
        wall, cpu = time.perf_counter(), time.process_time()
        work(Path(scratch))
        return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=4, help="of the prose corpus in the input")
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    parser.add_argument("--only", default="", help="the cases whose name holds this, like parquet or unnest")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_inputs(Path(folder), arguments.copies)
        timed(partial(with_tokenmill, PROSE, QUERIES["filter"]))
        cases = {f"{kind} {name}": (path, query) for kind, path in inputs.items() for name, query in QUERIES.items()}
        for case in filter(lambda case: arguments.only in case, cases):
            tools = [partial(tool, *cases[case]) for tool in (with_tokenmill, with_duckdb)]
            rounds = [[timed(tool) for tool in tools] for _ in range(arguments.rounds)]
            ours, theirs = (min(times) for times in zip(*rounds, strict=True))
            figures = {"seconds": ours[0], "duckdb_seconds": theirs[0], "ratio": ours[0] / theirs[0]}
            figures["cpu_ratio"] = ours[1] / theirs[1]
            print(json.dumps({"case": case} | {name: round(value, 2) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
