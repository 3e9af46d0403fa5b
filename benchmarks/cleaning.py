"""Cleaning beside datatrove and rensa: python -m benchmarks.cleaning speed | recipe | decisions | scale

speed      CPU time of a whole `select`, and of the peers' work alone, on texts that they already have in memory
recipe     CPU time from WARC files to clean text, and of datatrove's steps with its extractor and with ours
decisions  whether every document of a corpus gets datatrove's reason, or if it stays, datatrove's text
scale      time and memory of finding near copies among millions of short documents
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import crawl

CORPORA = Path(__file__).parents[1] / "data" / "corpora"
SAMPLE = CORPORA.parent / "sample.jsonl"
JOBS: dict[str, dict[str, Any]] = {
    "no cleaning": {},
    "fineweb": {"quality": "fineweb"},
    "near_duplicates": {"near_duplicates": True},
}
PEERS = {"datatrove filters": "fineweb", "datatrove signatures": "near_duplicates", "rensa": "near_duplicates"}
RECIPE = {"language": "en", "quality": "fineweb", "near_duplicates": True, "mask": "email,ip"}
_WORDS, _WORD_BYTES, _FILE_ROWS, _COPY_SHARE = 20, 6, 500_000, 0.1


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cpu_seconds() -> float:
    """Of this process and of those that it has waited for."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def select(source: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """With an empty workspace, after a call on the sample that loads the modules and the kernels."""
    import tokenmill

    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenmill.select(SAMPLE, folder / "few", workspace=folder / "a", progress=False, **settings)
        wall, cpu = time.perf_counter(), cpu_seconds()
        result = tokenmill.select(source, folder / "out", workspace=folder / "b", progress=False, **settings)
        return {
            "cpu_seconds": round(cpu_seconds() - cpu, 2),
            "process_cpu_seconds": round(cpu_seconds(), 2),
            "wall_seconds": round(time.perf_counter() - wall, 2),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6,
            "kept": result.documents,
            "dropped": sum(result.dropped.values()),
        }


def texts_of(corpus: Path) -> list[str]:
    return pq.read_table(corpus, columns=["text"])["text"].to_pylist()


def peer_seconds(source: Path, peer: str, every: int) -> float:
    from rensa import RMinHash

    from benchmarks import cleaning_peers

    texts, steps = texts_of(source)[::every], cleaning_peers.filters("fineweb")
    cleaning_peers.verdict_of("This loads spaCy.", steps)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        if peer == "datatrove filters":
            Counter(cleaning_peers.verdict_of(text, steps)[0] for text in texts)
        elif peer == "datatrove signatures":
            cleaning_peers.sign(texts, folder)
        else:  # rensa takes shingles, so Python makes them, with no more normalizing than lower case
            for words in (text.lower().split() for text in texts):
                shingles = zip(*(words[shift:] for shift in range(5)), strict=False)
                RMinHash(112, 0).update(list(map(" ".join, shingles)))
        return round((time.process_time() - start) * every, 2)


def speed(corpus: Path, repeats: int, peers_every: int) -> dict[str, Any]:
    ours = {}
    for name, settings in JOBS.items():
        runs = sorted(
            (in_new_process(select, corpus, settings) for _ in range(repeats)), key=lambda r: r["cpu_seconds"]
        )
        ours[name] = runs[len(runs) // 2]
    peers = {}
    for peer, job in PEERS.items():
        seconds = in_new_process(peer_seconds, corpus, peer, peers_every)
        ratios = {f"ratio_to_{name}": round(seconds / ours[job][name], 1) for name in ours[job] if "cpu" in name}
        peers[peer] = {"cpu_seconds": seconds} | ratios
    return {"tokenmill": ours, "peers": peers}


def recipe(folder: Path, peers_every: int) -> dict[str, Any]:
    from benchmarks.cleaning_peers import recipe_seconds

    # The first run may have kernels to compile.
    ours = min((in_new_process(select, folder, RECIPE) for _ in range(2)), key=lambda run: run["process_cpu_seconds"])
    results = {"tokenmill": ours}
    for extractor in ("trafilatura", "resiliparse"):
        steps = in_new_process(recipe_seconds, folder, extractor, peers_every)
        seconds = round(sum(steps.values()), 1)
        ratios = {f"ratio_to_{name}": round(seconds / ours[name], 1) for name in ours if "cpu" in name}
        results[f"datatrove with {extractor}"] = {"steps": steps, "cpu_seconds": seconds} | ratios
    return results


def our_verdicts(texts: pa.Array, thresholds: Any, stop_words: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """For each document the reason for dropping it, or else the text that stays."""
    from tokenmill.corpus.cleaning.quality.quality_steps import start_editing, start_measuring
    from tokenmill.corpus.cleaning.quality.rules import RULES, Signals, first_broken_rules, removes_lines

    counts, *lengths = start_measuring(thresholds, stop_words)(texts)
    broken = first_broken_rules(Signals(counts.T, *lengths), thresholds)
    left = (start_editing(thresholds)(texts) if removes_lines(thresholds) else texts).to_pylist()
    return [(RULES[rule].reason, None) if rule >= 0 else (None, text) for rule, text in zip(broken, left, strict=True)]


def decisions(corpus: Path, every: int, first: int, quality: list[str]) -> dict[str, Any]:
    """`fineweb` begins with all of `gopher`, so equal reasons for it mean equal decisions for both."""
    from benchmarks.cleaning_peers import filters, verdict_of
    from tokenmill.corpus.cleaning.quality.rules import ENGLISH_STOP_WORDS, thresholds_of

    texts = [text.replace("\r\n", "\n") for text in texts_of(corpus)[first::every] if text]
    results = {}
    for rules in quality:
        steps, thresholds = filters(rules), thresholds_of(rules, {})
        reasons: Counter[str] = Counter()
        different = 0
        for start in range(0, len(texts), 1000):
            batch = texts[start : start + 1000]
            for text, ours in zip(batch, our_verdicts(pa.array(batch), thresholds, ENGLISH_STOP_WORDS), strict=True):
                theirs = verdict_of(text, steps)
                different += theirs != ours
                reasons[theirs[0] or "kept"] += 1
        results[rules] = {"documents": len(texts), "different": different, "reasons": dict(reasons.most_common())}
    return results


def write_documents(folder: Path, documents: int, one_cluster: bool) -> None:
    """Random words. A tenth of the documents are an earlier one of any file, with another last word."""
    from tokenmill.core.kernels.strings import offsets_of_lengths

    random, stock = np.random.default_rng(0), []
    for start in range(0, documents, _FILE_ROWS):
        rows = min(_FILE_ROWS, documents - start)
        letters = random.integers(ord("a"), ord("z") + 1, (rows, _WORDS, _WORD_BYTES), np.uint8)
        letters[:, :, -1] = ord(" ")
        stock.append(letters[: 1 if one_cluster else rows // 50].copy())
        originals = stock[0] if one_cluster else np.concatenate(stock)
        copies = slice(rows - int(rows * (1 if one_cluster else _COPY_SHARE)), rows)
        letters[copies, :-1] = originals[random.integers(len(originals), size=rows - copies.start), :-1]
        offsets = offsets_of_lengths(np.full(rows, _WORDS * _WORD_BYTES)).astype(np.int32)
        texts = pa.Array.from_buffers(pa.string(), rows, [None, pa.py_buffer(offsets), pa.py_buffer(letters)])
        pq.write_table(pa.table({"text": texts}), folder / f"{start:010}.parquet", 50_000, use_dictionary=False)


def scale(documents: int, memory: str, one_cluster: bool) -> dict[str, Any]:
    results = {}
    for count in (documents // 10, documents):
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_documents, Path(folder), count, one_cluster)
            results[count] = in_new_process(select, Path(folder), {"near_duplicates": True, "memory": memory})
    small, large = results.values()
    return {
        **results,
        "ratios": {name: round(large[name] / small[name], 1) for name in ("cpu_seconds", "wall_seconds")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of = {function: commands.add_parser(function.__name__) for function in (speed, recipe, decisions, scale)}
    for function, command in of.items():
        command.set_defaults(function=function)
        if function in (speed, decisions):
            command.add_argument("--corpus", type=Path, default=CORPORA / "prose.parquet")
    of[speed].add_argument("--repeats", type=int, default=3, help="of each of our jobs; the median counts")
    for command in (of[speed], of[recipe]):
        command.add_argument("--peers-every", type=int, default=1, help="time peers on every Nth text, and scale up")
    of[recipe].add_argument("--folder", type=Path, default=crawl.FOLDER, help="made by benchmarks.crawl --make")
    of[decisions].add_argument("--every", type=int, default=1, help="compare only every Nth document")
    of[decisions].add_argument("--first", type=int, default=0, help="and begin with this one")
    of[decisions].add_argument("--quality", nargs="+", default=["fineweb", "c4"])
    of[scale].add_argument("--documents", type=int, default=20_000_000, help="a tenth of them is measured too")
    of[scale].add_argument("--memory", default="2GB")
    of[scale].add_argument("--one-cluster", action="store_true", help="make all documents near copies of one")
    arguments = vars(parser.parse_args())
    print(json.dumps(arguments.pop("function")(**arguments), indent=1))


if __name__ == "__main__":
    main()
