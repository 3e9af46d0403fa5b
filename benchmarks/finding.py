"""`show --find` beside decoding every row with `tokenizers`: python -m benchmarks.finding [--corpus FILE] [--like NAME]

Both run on one thread, on files in the page cache. A rate is tokens per second of CPU time. Opening the folder and the
tokenizer is timed apart. Decoding is timed on the first rows alone.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tokenmill
from benchmarks.measuring import PROSE, command_line
from tokenmill.output.provenance.outputs import Output
from tokenmill.tokens.dataset.stored_split import Documents

# None of them is in the corpus, so every row is scanned and none is printed.
TEXTS = {"word": "zqxj", "common letters": "the the the then", "sentence": "It was the best of all the times that " * 4}
_DECODED_ROWS = 2000


def seconds_to_find(output: Output, text: str) -> float:
    start = time.process_time()
    assert not list(output.holding(text, "train"))
    return time.process_time() - start


def decoding_rate(out: Path, documents: Documents) -> float:
    tokenizer = Tokenizer.from_file(str(out / "tokenizer/tokenizer.json"))
    rows, start = np.arange(min(_DECODED_ROWS, len(documents))), time.process_time()
    assert not any(TEXTS["word"] in text for text in tokenizer.decode_batch(documents.values("input_ids", rows)))
    return int(documents.lengths[rows].sum()) / (time.process_time() - start)


def main(corpus: Path = PROSE, like: str = "gpt2") -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        tokenmill.run(corpus, out, like=like, workspace=f"{folder}/workspace", progress=False)
        documents = Documents(out / "dataset", "train")
        tokens, decoding = int(documents.lengths.sum()), decoding_rate(out, documents)
        seconds_to_find(Output(out), TEXTS["word"])  # loads the kernel
        for case, text in TEXTS.items():
            output = Output(out)
            first, again = seconds_to_find(output, text), seconds_to_find(output, text)
            rates = {"million_per_second": round(tokens / again / 1e6), "vs_decoding": round(tokens / again / decoding)}
            print(json.dumps({"case": case, "tokens": tokens, "opening_seconds": round(first - again, 2)} | rates))


if __name__ == "__main__":
    command_line(main)
