"""Cleaning, beside datatrove, rensa and fastText: python -m benchmarks.cleaning COMMAND

tokenmill's figures are of a whole `select` with an empty workspace, in a new process. Of repeats, the median counts.
"""

import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import (
    CORPORA,
    PROSE,
    ROOT,
    Stopwatch,
    command_line,
    cpu_seconds,
    in_new_process,
    median_run,
    peak_bytes,
)

SAMPLE = ROOT / "data" / "sample.jsonl"
CRAWL = CORPORA / "warc"
JOBS: dict[str, dict[str, Any]] = {
    "no cleaning": {},
    "fineweb": {"quality": "fineweb"},
    "near_duplicates": {"near_duplicates": True},
}
PEERS = {"datatrove filters": "fineweb", "datatrove signatures": "near_duplicates", "rensa": "near_duplicates"}
RECIPE = {"language": "en", "quality": "fineweb", "near_duplicates": True, "mask": "email,ip"}
_WORDS, _WORD_BYTES, _FILE_ROWS, _COPY_SHARE = 20, 6, 500_000, 0.1
_TRAINING_TEXTS = 2000
_PAGES = 200_000


def select(source: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """With an empty workspace, after a call on the sample that loads the modules and the kernels."""
    import tokenmill

    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenmill.select(SAMPLE, folder / "few", workspace=folder / "a", progress=False, **settings)
        stopwatch = Stopwatch()
        result = tokenmill.select(source, folder / "out", workspace=folder / "b", progress=False, **settings)
        return stopwatch.read() | {
            "process_cpu_seconds": round(cpu_seconds(), 2),
            "peak_mb": peak_bytes() // 10**6,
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


def beside(ours: dict[str, Any], peer_seconds: float) -> dict[str, float]:
    ratios = {f"ratio_to_{name}": round(peer_seconds / ours[name], 1) for name in ours if "cpu" in name}
    return {"cpu_seconds": round(peer_seconds, 1)} | ratios


def speed(corpus: Path = PROSE, repeats: int = 3, peers_every: int = 1) -> dict[str, Any]:
    """CPU time of the quality rules and of near copies, and of the peers' work on texts that are already in memory.

    `peers_every` times datatrove's filters on every so many texts, and scales that up.
    """
    ours = {
        name: median_run([in_new_process(select, corpus, settings) for _ in range(repeats)], "cpu_seconds")
        for name, settings in JOBS.items()
    }
    peers = {}
    for peer, job in PEERS.items():
        seconds = in_new_process(peer_seconds, corpus, peer, peers_every if job == "fineweb" else 1)
        peers[peer] = beside(ours[job], seconds)
    return {"tokenmill": ours, "peers": peers}


def recipe(folder: Path = CRAWL, peers_every: int = 1) -> dict[str, Any]:
    """CPU time from WARC files to clean text, and of datatrove's steps with its extractor and with ours."""
    from benchmarks.cleaning_peers import recipe_seconds

    # The first run may have kernels to compile.
    ours = min((in_new_process(select, folder, RECIPE) for _ in range(2)), key=lambda run: run["process_cpu_seconds"])
    results = {"tokenmill": ours}
    for extractor in ("trafilatura", "resiliparse"):
        steps = in_new_process(recipe_seconds, folder, extractor, peers_every)
        results[f"datatrove with {extractor}"] = {"steps": steps} | beside(ours, sum(steps.values()))
    return results


def our_verdicts(texts: pa.Array, thresholds: Any, stop_words: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """For each document the reason for dropping it, or else the text that stays."""
    from tokenmill.corpus.cleaning.quality.quality_steps import start_editing, start_measuring
    from tokenmill.corpus.cleaning.quality.rules import RULES, Signals, first_broken_rules, removes_lines

    counts, *lengths = start_measuring(thresholds, stop_words)(texts)
    broken = first_broken_rules(Signals(counts.T, *lengths), thresholds)
    left = (start_editing(thresholds)(texts) if removes_lines(thresholds) else texts).to_pylist()
    return [(RULES[rule].reason, None) if rule >= 0 else (None, text) for rule, text in zip(broken, left, strict=True)]


def decisions(corpus: Path = PROSE, every: int = 1, quality: str = "fineweb,c4") -> dict[str, Any]:
    """Whether every document gets datatrove's reason, or if it stays, datatrove's text.

    `fineweb` begins with all of `gopher`, so equal reasons for it mean equal decisions for both.
    """
    from benchmarks.cleaning_peers import filters, verdict_of
    from tokenmill.corpus.cleaning.quality.rules import ENGLISH_STOP_WORDS, thresholds_of

    texts = [text.replace("\r\n", "\n") for text in texts_of(corpus)[::every] if text]
    results = {}
    for rules in quality.split(","):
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


def scale(documents: int = 20_000_000, memory: str = "2GB", one_cluster: bool = False) -> dict[str, Any]:
    """Time and memory of finding near copies among so many short documents, and among a tenth of them.

    `one_cluster` makes all documents near copies of one.
    """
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


def one_core_and_two(source: Path, settings: dict[str, Any], repeats: int) -> dict[str, Any]:
    turns = [
        [in_new_process(select, source, settings | {"workers": cores}, cores=cores) for cores in (1, 2)]
        for _ in range(repeats)
    ]
    one, two = (median_run(list(runs), "wall_seconds") for runs in zip(*turns, strict=True))
    return {"one core": one, "two cores": two, "ratio": round(one["wall_seconds"] / two["wall_seconds"], 2)}


def extraction(folder: Path = CRAWL, repeats: int = 3) -> dict[str, Any]:
    """Text from one WARC file, which is all those of the folder joined, on one core and on two."""
    with tempfile.TemporaryDirectory() as scratch:
        crawl = Path(scratch, "manuals.warc.gz")
        crawl.write_bytes(b"".join(map(Path.read_bytes, sorted(folder.glob("*.warc.gz")))))
        return one_core_and_two(crawl, {}, repeats)


def train_model(corpus: Path, path: Path) -> None:
    """It has the shape of DCLM's, with pairs of words and 100 dimensions, but a tenth of its buckets."""
    import fasttext

    texts = texts_of(corpus)[:_TRAINING_TEXTS]
    lines = (f"__label__{'hq' if at % 2 else 'lq'} {' '.join(text.split())}\n" for at, text in enumerate(texts))
    path.with_suffix(".txt").write_text("".join(lines), "utf-8")
    model = fasttext.train_supervised(str(path.with_suffix(".txt")), wordNgrams=2, bucket=200_000, epoch=1, verbose=0)
    model.save_model(str(path))


def predict_seconds(corpus: Path, path: Path) -> float:
    import fasttext

    model, texts = fasttext.load_model(str(path)), texts_of(corpus)
    start = time.process_time()
    model.predict([text.replace("\n", " ") for text in texts], k=-1)
    return round(time.process_time() - start, 2)


def scoring(corpus: Path = PROSE, repeats: int = 3) -> dict[str, Any]:
    """A fastText model on one core and on two, beside the model's own `predict`."""
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(train_model, corpus, model := Path(folder, "model.bin"))
        figures = one_core_and_two(corpus, {"score": model, "score_label": "hq", "top_score": 0.1}, repeats)
        return figures | {"predict_seconds": in_new_process(predict_seconds, corpus, model)}


def write_pages(folder: Path, listed: int) -> None:
    """Every page has a host of its own, and half of those are on the list."""
    with open(folder / "list.txt", "w") as file:
        file.writelines(f"some-site-{2 * number}.example\n" for number in range(listed))
    urls = [f"https://www.some-site-{number}.example/page" for number in range(_PAGES)]
    pq.write_table(pa.table({"text": urls, "url": urls}), folder / "pages.parquet")


def block(folder: Path, blocks: bool) -> dict[str, Any]:
    import tokenmill

    stopwatch, settings = Stopwatch(), {"block_domains": folder / "list.txt"} if blocks else {}
    result = tokenmill.select(
        folder / "pages.parquet", folder / "out", workspace=folder / "ws", progress=False, **settings
    )
    return stopwatch.read() | {"peak_mb": peak_bytes() // 10**6, "kept": result.documents}


def domains(listed: int = 5_000_000) -> dict[str, Any]:
    """Time and memory of a block list of so many domains."""
    with tempfile.TemporaryDirectory() as name:
        in_new_process(write_pages, Path(name), listed)
        return {"no list": in_new_process(block, Path(name), False), "list": in_new_process(block, Path(name), True)}


if __name__ == "__main__":
    command_line(speed, recipe, decisions, scale, extraction, scoring, domains)
