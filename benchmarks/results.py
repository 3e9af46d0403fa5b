"""results.json: a row for each suite, corpus, task and tool. Measuring a row again replaces it."""

import json
import os
import platform
import statistics
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from tokenmill.core.workspace.budget import machine_memory
from tokenmill.core.workspace.files import write_atomically

Row = dict[str, Any]

RESULTS_FORMAT = 1
_LIBRARIES = (
    "tokenmill tokenizers transformers datasets pyarrow duckdb numba prefect torch "
    "gigabpe gigatoken rustbpe sentencepiece datatrove trl"
)


def load(path: Path) -> dict[str, Any]:
    results = json.loads(path.read_bytes()) if path.exists() else {"format_version": RESULTS_FORMAT, "rows": []}
    if results["format_version"] != RESULTS_FORMAT:
        raise SystemExit(f"{path} has another format. Choose a new file with --results.")
    return results


def save(path: Path, rows: list[Row]) -> None:
    """Times from two machines cannot be compared, so a contest's rows from another machine go."""
    here = {"machine": _machine()}
    results = load(path) | {"versions": _versions()}
    contests = set(map(contest_of, rows))
    kept = [row for row in results["rows"] if contest_of(row) not in contests or row["machine"] == here["machine"]]
    merged = {(*contest_of(row), row["tool"]): row for row in [*kept, *(row | here for row in rows)]}
    write_atomically(path, (json.dumps(results | {"rows": list(merged.values())}, indent=1) + "\n").encode())


def contest_of(row: Row) -> tuple[str, str, str]:
    return row["suite"], row["corpus"], row["task"]


def median(row: Row | None, figure: str = "wall_seconds") -> float | None:
    """None for a row that is missing, or failed in any run."""
    return statistics.median(run[figure] for run in row["runs"]) if row and not row["failure"] and row["runs"] else None


def least_seconds(row: Row | None) -> float | None:
    """The median, or the timeout of a tool that was stopped."""
    return median(row) or (row.get("least_seconds") if row else None)


def commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


def _machine() -> dict[str, Any]:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return {
        "processor": next(names, platform.machine()).rpartition(":")[2].strip(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(machine_memory() / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
