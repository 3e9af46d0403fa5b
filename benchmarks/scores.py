"""Scoring and block lists: python -m benchmarks.scores cores | domains

cores    a whole `select` with a fastText model on one worker and on two, beside the model's own `predict`
domains  time and memory of a whole `select` with a block list of five million domains
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.cleaning import CORPORA, in_new_process, select, texts_of

_TRAINING_TEXTS = 2000
_PAGES = 200_000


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


def cores(corpus: Path, repeats: int) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.bin"
        in_new_process(train_model, corpus, model)
        for workers in (1, 2):
            settings = {"score": model, "score_label": "hq", "top_score": 0.1, "workers": workers}
            runs = [in_new_process(select, corpus, settings) for _ in range(repeats)]
            results[f"workers={workers}"] = sorted(runs, key=lambda run: run["wall_seconds"])[repeats // 2]
        one, two = (run["wall_seconds"] for run in results.values())
        return results | {
            "ratio": round(one / two, 2),
            "predict_seconds": in_new_process(predict_seconds, corpus, model),
        }


def write_pages(folder: Path, listed: int) -> None:
    """Every page has a host of its own, and half of those are on the list."""
    with open(folder / "list.txt", "w") as file:
        file.writelines(f"some-site-{2 * number}.example\n" for number in range(listed))
    urls = [f"https://www.some-site-{number}.example/page" for number in range(_PAGES)]
    pq.write_table(pa.table({"text": urls, "url": urls}), folder / "pages.parquet")


def block(folder: Path, blocks: bool) -> dict[str, Any]:
    import tokenmill

    start, settings = time.process_time(), {"block_domains": folder / "list.txt"} if blocks else {}
    result = tokenmill.select(
        folder / "pages.parquet", folder / "out", workspace=folder / "ws", progress=False, **settings
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6
    return {"cpu_seconds": round(time.process_time() - start, 2), "peak_mb": peak, "kept": result.documents}


def domains(listed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        in_new_process(write_pages, Path(name), listed)
        return {"no list": in_new_process(block, Path(name), False), "list": in_new_process(block, Path(name), True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of = {function: commands.add_parser(function.__name__) for function in (cores, domains)}
    for function, command in of.items():
        command.set_defaults(function=function)
    of[cores].add_argument("--corpus", type=Path, default=CORPORA / "prose.parquet")
    of[cores].add_argument("--repeats", type=int, default=3, help="the median counts")
    of[domains].add_argument("--listed", type=int, default=5_000_000)
    arguments = vars(parser.parse_args())
    print(json.dumps(arguments.pop("function")(**arguments), indent=1))


if __name__ == "__main__":
    main()
