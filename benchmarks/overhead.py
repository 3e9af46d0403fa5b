"""What Prefect and a cluster's scheduler add to a run of many shards: python -m benchmarks.overhead

The `prose` corpus is dealt to that many Parquet files. The function does the same work without Prefect, so all that a
command takes longer is counted against Prefect and the scheduler. Each run is a new process with an empty workspace.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from benchmarks.measuring import PROSE, command_line
from benchmarks.processes import environment, prefect_server, started

FUNCTION = "import sys, tokenmill; tokenmill.run(sys.argv[1], out=sys.argv[2], workspace=sys.argv[3], workers=2)"
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def deal(corpus: Path, folder: Path, shards: int) -> None:
    table = pq.read_table(corpus, columns=["text"])
    folder.mkdir()
    for shard in range(shards):
        start, stop = (len(table) * position // shards for position in (shard, shard + 1))
        pq.write_table(table[start:stop], folder / f"{shard:05}.parquet")


def cpu_seconds_of(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(name: str, words: list[Any], out: Path, helpers: list[psutil.Process], env: dict[str, str]) -> None:
    before, start = cpu_seconds_of(helpers), time.perf_counter()
    subprocess.run([sys.executable, *words], env=env, check=True, capture_output=True)
    seconds, helping = time.perf_counter() - start, cpu_seconds_of(helpers) - before
    stages = json.loads((out / "report.json").read_bytes())["stages"]
    by_stage = {stage["name"]: round(stage["wall_seconds"], 1) for stage in stages}
    print(
        f"{name}: {seconds:.1f} s, and {helping:.1f} s of CPU in the server and the scheduler. {by_stage}", flush=True
    )


def main(shards: int = 8000, corpus: Path = PROSE, kinds: str = "function,threads,dask") -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        dealt, contact = folder / "corpus", folder / "scheduler.json"
        deal(corpus, dealt, shards)
        server = stack.enter_context(prefect_server(folder))
        env, helpers = environment(folder) | stack.enter_context(server.serving()), list(server.processes)

        def start_dask(*words: Any) -> psutil.Process:
            command = [sys.executable, "-m", "dask", *words, *LOOPBACK, "--scheduler-file", contact]
            return psutil.Process(stack.enter_context(started(command, env, folder / "dask.log")).pid)

        for kind in kinds.split(","):
            out, workspace = folder / f"{kind}-out", folder / f"{kind}-workspace"
            words = ["-m", "tokenmill", "run", dealt, "--out", out, "--workspace", workspace, "--workers", "2"]
            if kind == "function":
                words = ["-c", FUNCTION, dealt, out, workspace]
            elif kind == "dask":
                helpers.append(start_dask("scheduler", "--port", "0"))
                for _ in range(2):
                    start_dask("worker", "--nthreads", "1", "--memory-limit", "4GB", "--no-nanny")
                from distributed import Client

                with Client(scheduler_file=str(contact), timeout=120) as client:
                    client.wait_for_workers(2)
                    words += ["--dask", client.scheduler.address]
            os.sync()
            measure(kind, words, out, helpers, env)


if __name__ == "__main__":
    command_line(main)
