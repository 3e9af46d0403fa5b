"""What a tool left in its folder, in a form that can be compared between tools. Runs after the clock has stopped."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from tokenmill.core.workspace.keys import make_key
from tokenmill.tokenizer.byte_level import spell_bytes
from tokenmill.tokens.dataset.layout import split_files


def fingerprint(out: Path, kind: str) -> dict[str, Any]:
    """`digest` is equal for equal results. Vocabularies also give their `tokens`, to say how far they differ."""
    if kind == "vocabulary":
        return _vocabulary(out)
    values, lengths, documents = xxhash.xxh3_128(), xxhash.xxh3_128(), 0
    for batch_values, batch_lengths in _ids(out) if kind == "ids" else _texts(out):
        values.update(batch_values)
        lengths.update(batch_lengths.astype(np.int64))
        documents += len(batch_lengths)
    if not documents:
        raise ValueError("The tool saved no documents.")
    return {"digest": make_key(values.hexdigest(), lengths.hexdigest())}


def compression(out: Path, held_out: Path) -> dict[str, Any]:
    texts = pq.read_table(held_out)["text"].to_pylist()
    if (path := out / "sentencepiece.model").exists():
        import sentencepiece

        encoded = sentencepiece.SentencePieceProcessor(str(path)).encode(texts)
    else:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(out / "tokenizer/tokenizer.json"))
        encoded = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return {"bytes_per_token": round(sum(len(text.encode()) for text in texts) / sum(map(len, encoded)), 4)}


def verdict(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    if ours["digest"] == theirs["digest"]:
        return "equal"
    if not (ours.get("tokens") and theirs.get("tokens")):
        return "differs"
    if ours["tokens"] == theirs["tokens"]:
        return "same tokens, in the same order"
    shared = len(set(ours["tokens"]) & set(theirs["tokens"])) / len(set(ours["tokens"]))
    return f"differs: has {int(shared * 1000) / 10}% of our tokens"


def _vocabulary(out: Path) -> dict[str, Any]:
    if (path := out / "tokens.json").exists():
        tokens = [spell_bytes(bytes.fromhex(token)) for token in json.loads(path.read_bytes())]
    elif (path := out / "sentencepiece.vocab").exists():
        tokens = [line.rpartition("\t")[0] for line in path.read_text("utf-8").split("\n") if line]
    else:
        model = json.loads((out / "tokenizer/tokenizer.json").read_bytes())["model"]
        entries = [entry if isinstance(entry, str) else entry[0] for entry in model["vocab"]]
        tokens = ["".join(pair) for pair in model["merges"]] if "merges" in model else entries
        return {"digest": make_key(model["vocab"], model.get("merges")), "tokens": tokens}
    return {"digest": make_key(tokens), "tokens": tokens}


def _ids(out: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for path in sorted(out.glob("*.ids")):
        yield np.fromfile(path, np.uint16), np.fromfile(path.with_suffix(".lengths"), np.int64)
    streams = split_files(out / "dataset", "train") if (out / "dataset").exists() else sorted(out.glob("*.arrow"))
    for column in id_columns(streams):
        yield column.flatten().cast(pa.uint16()).to_numpy(), pc.list_value_length(column).to_numpy()


def id_columns(streams: list[Path]) -> Iterator[pa.Array]:
    for path in streams:
        with pa.memory_map(str(path)) as file:
            yield from (batch["input_ids"] for batch in pa.ipc.open_stream(file))


def _texts(out: Path) -> Iterator[tuple[Any, np.ndarray]]:
    for path in sorted(out.glob("*.parquet")):
        for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(1000, columns=["text"]):
            texts = batch["text"].cast(pa.large_binary())
            yield b"".join(texts.to_pylist()), pc.binary_length(texts).to_numpy()
