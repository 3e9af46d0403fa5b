"""One measurement, in a process of its own: `python -m benchmarks.clock FOLDER`, with FOLDER/order.json."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import tools
from benchmarks.measuring import Stopwatch, hold_to, peak_bytes

_FACTS = ("tier", "words", "reduced_share", "redone_shards")
_WARM_UP_VOCAB_SIZE = 1024
_WARM_UP_SHARD_SIZE = "50kB"  # several shards, so that the kernels which join them are loaded too


def main(folder: Path) -> None:
    order = json.loads((folder / "order.json").read_bytes())
    hold_to(order["cores"])
    tool, options = getattr(tools, order["function"]), order["options"]
    if order["in_new_process"]:
        tool = partial(_in_new_process, order["function"])
    if order["warm_up"]:
        (warm_up := folder / "warm-up/out").mkdir(parents=True)
        tool(Path(order["warm_up"]), warm_up, **_smaller(order["function"], options))
        shutil.rmtree(warm_up.parent)
    (out := folder / "timed/out").mkdir(parents=True)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the warm-up's peak memory
    (folder / "started").touch()
    stopwatch = Stopwatch()
    tool(Path(order["source"]), out, **options)
    result = stopwatch.read() | {"peak_memory_bytes": _peak_bytes(order)}
    (folder / "stopped").touch()
    (folder / "result.json").write_text(json.dumps(result | _reported(out)))


def _in_new_process(function: str, source: Path, out: Path, **options: Any) -> None:
    call = f"{function}(Path({str(source)!r}), Path({str(out)!r}), **{options!r})"
    subprocess.run([sys.executable, "-c", f"from benchmarks.tools import Path, {function}; {call}"], check=True)


def _smaller(function: str, options: dict[str, Any]) -> dict[str, Any]:
    smaller = {"vocab_size": _WARM_UP_VOCAB_SIZE} if "vocab_size" in options else {}
    return options | smaller | ({"shard_size": _WARM_UP_SHARD_SIZE} if function in ("function", "train") else {})


def _peak_bytes(order: dict[str, Any]) -> int:
    """Exact, but for this process alone. The harness samples the whole tree, and keeps the larger figure."""
    if order["in_new_process"]:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return peak_bytes()


def _reported(out: Path) -> dict[str, Any]:
    if not (out / "report.json").exists():
        return {}
    stages = {stage["name"]: stage for stage in json.loads((out / "report.json").read_bytes())["stages"]}
    if any(stage["cached"] for stage in stages.values()):
        raise ValueError("Some tasks were cached, so the workspace was not empty.")
    facts = {name: value for stage in stages.values() for name, value in stage["facts"].items() if name in _FACTS}
    return facts | {"stage_seconds": {name: stage["wall_seconds"] for name, stage in stages.items()}}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
