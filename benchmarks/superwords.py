"""SuperBPE beside plain BPE: python -m benchmarks.superwords"""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenmill
from benchmarks.contests import order_for
from benchmarks.inputs import Corpora
from benchmarks.measuring import CORPORA, command_line
from benchmarks.processes import measure
from benchmarks.suites import Contest, Entry
from tokenmill.units import format_bytes

_SIZE, _SHARE = 65536, 0.3


def main(training_corpus: str = "grown-12") -> None:
    corpora = Corpora(CORPORA)
    with tempfile.TemporaryDirectory(dir=corpora.folder) as name:
        scratch = Path(name)

        def timed(corpus: str, entry: Entry, check: str | None = None) -> dict[str, Any]:
            order = order_for(corpora, Contest(corpus, "", "ids", []), entry) | {"check": check}
            return measure(order, scratch, float("inf"), {})

        tokens = [_held_out_tokens(corpora.get("prose"), scratch, share) for share in (0, _SHARE)]
        options = {"vocab_size": _SIZE, "memory": "4GB"}
        plain, spanning = (
            timed(training_corpus, Entry("", "train", options | {"superwords": share})) for share in (0, _SHARE)
        )
        given = {"tokenizer": str(scratch / f"{_SHARE}/tokenizer/tokenizer.json")}
        peer = timed("prose", Entry("", "datasets_map", given, "arrow"), "ids")
        ours = timed("prose", Entry("", "function", given | {"name": "tokenize"}), "ids")
    same = "equal ids" if peer["digest"] == ours["digest"] else "OTHER IDS"
    print(f"| size {_SIZE:,}, `superwords={_SHARE}` | SuperBPE | beside | |\n|---|---:|---:|---|")
    print(
        f"| tokens in a held-out 2% of `prose` | {tokens[1]:,} | plain BPE: {tokens[0]:,} "
        f"| {1 - tokens[1] / tokens[0]:.1%} fewer |"
    )
    print(
        f"| training on `{training_corpus}` with `memory=4GB` | {_cost(spanning)} | plain BPE: {_cost(plain)} "
        f"| {spanning['wall_seconds'] / plain['wall_seconds']:.2f}x the time |"
    )
    print(
        f"| tokenizing `prose` | {_cost(ours)} | `datasets.map`: {_cost(peer)} "
        f"| {peer['wall_seconds'] / ours['wall_seconds']:.1f}x as fast, {same} |"
    )


def _held_out_tokens(source: Path, scratch: Path, share: float) -> int:
    out = scratch / str(share)
    tokenmill.run(source, out, vocab_size=_SIZE, superwords=share, validation=0.02, workspace=scratch / "workspace")
    return json.loads((out / "dataset/tokenmill.json").read_bytes())["sources"]["validation"][0]["tokens"]


def _cost(run: dict[str, Any]) -> str:
    return f"{run['wall_seconds']:.1f} s, {format_bytes(run['peak_memory_bytes'])}"


if __name__ == "__main__":
    command_line(main)
