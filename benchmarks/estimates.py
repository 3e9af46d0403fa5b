"""What --dry-run estimates, as a ratio to the real run: python -m benchmarks.estimates accuracy

Both are commands in new processes, with an empty workspace and without Prefect.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.inputs import Corpora
from benchmarks.measuring import CORPORA, Stopwatch, command_line
from tokenmill.core.workspace.files import bytes_under
from tokenmill.units import GB

CLEANING = ["--quality", "fineweb", "--near-duplicates", "--deduplicate", "--mask", "email,ip"]


def jobs(corpora: Corpora) -> dict[str, list[Any]]:
    code, gpt2 = corpora.get("code"), ["--tokenizer", corpora.tokenizer("code", None).parent]
    return {
        "run code": ["run", code],
        "train code": ["train", code],
        "tokenize code": ["tokenize", code, *gpt2],
        "tokenize code.zst": ["tokenize", corpora.get("code", "zst"), *gpt2],
        "select code, without copies": ["select", code, "--deduplicate", "--near-duplicates"],
        "clean and tokenize prose": ["tokenize", corpora.get("prose"), *gpt2, *CLEANING],
        "run multilingual, without copies": ["run", corpora.get("multilingual"), "--near-duplicates"],
    }


def command(arguments: list[Any], folder: Path) -> tuple[str, float]:
    """What it printed, and its seconds."""
    places = ["--workspace", folder / "workspace", "--out", folder / "out", "--no-prefect"]
    stopwatch = Stopwatch()
    done = subprocess.run([sys.executable, "-m", "tokenmill", *arguments, *places], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout, stopwatch.read()["wall_seconds"]


def compared(arguments: list[Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        printed, dry_seconds = command([*arguments, "--dry-run", "--json"], folder)
        real = {"seconds": command(arguments, folder)[1], "output_bytes": bytes_under(folder / "out")}
        real["workspace_bytes"] = bytes_under(folder / "workspace")
        for stage in json.loads((folder / "out/report.json").read_bytes())["stages"]:
            real |= {"tokens": stage["facts"]["tokens"]} if stage["name"] == "tokenize" else {}
    estimate = json.loads(printed)
    ratios = {key: round(estimate[key] / figure, 2) for key, figure in real.items()}
    return {"dry_run_seconds": dry_seconds, "real": real, "estimate / real": ratios}


def accuracy(corpora: Path = CORPORA, only: str = "") -> dict[str, Any]:
    """Of the jobs whose names hold `only`."""
    return {name: compared(job) for name, job in jobs(Corpora(corpora)).items() if only in name}


def size(corpora: Path = CORPORA, gigabytes: int = 50) -> dict[str, Any]:
    """The seconds of a dry run on files of so many gigabytes, which are hard links to those of `code`."""
    results = {}
    for form in ("parquet", "zst"):
        source = Corpora(corpora).get("code", form)
        files = sorted(source.iterdir()) if source.is_dir() else [source]
        with tempfile.TemporaryDirectory(dir=corpora) as name:
            (links := Path(name, "links")).mkdir()
            for copy in range(-(-gigabytes * GB // sum(file.stat().st_size for file in files))):
                for file in files:
                    os.link(file, links / f"{copy:04}-{file.name}")
            printed, seconds = command(["run", links, "--dry-run", "--json"], Path(name))
        results[form] = {"seconds": seconds} | {key: json.loads(printed)[key] for key in ("files", "input_bytes")}
    return results


if __name__ == "__main__":
    command_line(accuracy, size)
