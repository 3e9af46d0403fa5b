"""How many documents get other ids from each exported tokenizer, in the real runtime, than from `tokenizers`.

python -m benchmarks.tokenizer_formats [--corpora data/corpora]     with llama.cpp's llama-tokenize on the PATH
"""

import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import sentencepiece
import tiktoken
from tiktoken.load import load_tiktoken_bpe

import tokenmill
from benchmarks.measuring import CORPORA, command_line
from tokenmill.tokenizer.presets import PRESETS

SEPARATOR = "<|sep|>"  # a special token between the texts, so that one call of llama-tokenize takes them all
DOCUMENTS, CHARACTERS = 600, 1000  # from each corpus, and of each document


def load_tiktoken(ranks: Path, beside: Path) -> tiktoken.Encoding:
    saved = json.loads(beside.read_text())
    table = load_tiktoken_bpe(str(ranks), saved["sha256"])
    special = saved["special_tokens"]
    return tiktoken.Encoding("exported", pat_str=saved["pat_str"], mergeable_ranks=table, special_tokens=special)


def llama_tokenize(file: Path, text: str, *flags: str) -> list[int]:
    prompt = file.with_name("prompt")
    prompt.write_bytes(text.encode())
    command = ["llama-tokenize", "-m", str(file), "-f", str(prompt), "--ids", "--no-escape", "--log-disable", *flags]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def runtime_ids(format: str, files: list[Path], tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Without BOS and EOS."""
    if format == "tiktoken":
        return load_tiktoken(*files).encode_batch(texts, allowed_special="all", num_threads=1)
    if format == "sentencepiece":
        return sentencepiece.SentencePieceProcessor(str(files[0])).encode(texts)
    rows: list[list[int]] = [[]]
    separator = tokenizer.convert_tokens_to_ids(SEPARATOR)
    for token_id in llama_tokenize(files[0], SEPARATOR.join(texts), "--no-bos"):
        if token_id == separator:
            rows.append([])
        else:
            rows[-1].append(token_id)
    return rows


def documents(corpora: Path) -> list[str]:
    found = []
    for name in ("prose", "multilingual", "code"):
        file = pq.ParquetFile(corpora / f"{name}.parquet")
        groups = range(0, file.num_row_groups, -(-file.num_row_groups // 8))
        for group in groups:
            texts = file.read_row_group(group, ["text"])["text"]
            step = max(1, len(texts) * len(groups) // DOCUMENTS)
            found += [texts[row].as_py()[:CHARACTERS] for row in range(0, len(texts), step)]
    return found


def main(corpora: Path = CORPORA) -> None:
    texts = documents(corpora)
    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    print(f"Of {len(texts):,} documents, these differ:")
    for name, options in {**{name: {"like": name} for name in PRESETS}, "superwords": {"superwords": 0.3}}.items():
        tokenizer = tokenmill.train(iter(texts), vocab_size=16384, special_tokens=SEPARATOR, progress=False, **options)
        expected, cells = tokenizer(texts, add_special_tokens=False)["input_ids"], []
        for format in ("tiktoken", "sentencepiece", "gguf"):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    got = runtime_ids(format, tokenmill.export(tokenizer, folder, format=format), tokenizer, texts)
                except tokenmill.TokenmillError:
                    cells.append(f"{format} refused")
                else:
                    cells.append(f"{format} {sum(ids != wanted for ids, wanted in zip(got, expected, strict=True))}")
        print(f"{name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    command_line(main)
