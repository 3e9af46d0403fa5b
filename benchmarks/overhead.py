"""What Prefect and a cluster's scheduler add to a run of many shards: python -m benchmarks.overhead [SHARDS]

The `prose` corpus is dealt to that many Parquet files. The function does the same work without Prefect, so all that a
command takes longer is counted against Prefect and the scheduler. Each run is a new process with an empty workspace.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from benchmarks.processes import environment

CORPUS = Path(__file__).parents[1] / "data" / "corpora" / "prose.parquet"
FUNCTION = "import sys, tokenmill; tokenmill.run(sys.argv[1], out=sys.argv[2], workspace=sys.argv[3], workers=2)"
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def deal(corpus: Path, folder: Path, shards: int) -> None:
    table = pq.read_table(corpus, columns=["text"])
    folder.mkdir()
    for shard in range(shards):
        start, stop = (len(table) * position // shards for position in (shard, shard + 1))
        pq.write_table(table[start:stop], folder / f"{shard:05}.parquet")


@contextmanager
def running(*words: Any, env: dict[str, str]) -> Iterator[psutil.Popen]:
    process = psutil.Popen([sys.executable, "-m", *words], env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(name: str, words: list[Any], out: Path, helpers: list[psutil.Process], env: dict[str, str]) -> None:
    before, start = cpu_seconds(helpers), time.perf_counter()
    subprocess.run([sys.executable, *words], env=env, check=True, capture_output=True)
    seconds, helping = time.perf_counter() - start, cpu_seconds(helpers) - before
    stages = json.loads((out / "report.json").read_bytes())["stages"]
    by_stage = {stage["name"]: round(stage["wall_seconds"], 1) for stage in stages}
    print(
        f"{name}: {seconds:.1f} s, and {helping:.1f} s of CPU in the server and the scheduler. {by_stage}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=int, nargs="?", default=8000)
    parser.add_argument("--corpus", type=Path, default=CORPUS)
    parser.add_argument("--only", choices=["function", "threads", "dask"], action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        env, corpus, contact = environment(folder), folder / "corpus", folder / "scheduler.json"
        ui = stack.enter_context(running("tokenmill", "ui", "--port", "0", env=env))
        deal(arguments.corpus, corpus, arguments.shards)
        ui.stdout.readline()
        helpers = ui.children()
        for kind in arguments.only or ["function", "threads", "dask"]:
            out, workspace = folder / f"{kind}-out", folder / f"{kind}-workspace"
            words = ["-m", "tokenmill", "run", corpus, "--out", out, "--workspace", workspace, "--workers", "2"]
            if kind == "function":
                words = ["-c", FUNCTION, corpus, out, workspace]
            elif kind == "dask":
                common = [*LOOPBACK, "--scheduler-file", contact]
                helpers.append(stack.enter_context(running("dask", "scheduler", "--port", "0", *common, env=env)))
                for _ in range(2):
                    worker = ["worker", "--nthreads", "1", "--memory-limit", "4GB", "--no-nanny", *common]
                    stack.enter_context(running("dask", *worker, env=env))
                from distributed import Client

                with Client(scheduler_file=str(contact), timeout=120) as client:
                    client.wait_for_workers(2)
                    words += ["--dask", client.scheduler.address]
            os.sync()
            measure(kind, words, out, helpers, env)


if __name__ == "__main__":
    main()
