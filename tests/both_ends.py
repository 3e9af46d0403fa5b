"""Prints, as JSON, results that must not depend on the versions of our dependencies. It works in argv[1]."""

import json
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

from datasets import load_from_disk

import tokenmill
from tests.chats import assistant, source_of, user
from tests.texts import sample_texts

LOADERS = {
    "padded": {"batch_size": 4, "max_length": 128},
    "by tokens": {"max_tokens": 1024, "max_length": 256, "seed": 5},
    "packed": {"batch_size": 2, "max_length": 128, "pack": True},
    "masked": {"batch_size": 4, "max_length": 128, "objective": "masked"},
}


def rows(out):
    return {split: own.to_dict() for split, own in load_from_disk(out / "dataset").items()}


def batches(out, **options):
    loader = tokenmill.data_loader(out / "dataset", **options)
    plain = lambda value: value.tolist() if hasattr(value, "tolist") else value  # noqa: E731
    return [{name: plain(value) for name, value in batch.items()} for _epoch in range(2) for batch in loader]


def results(folder):
    texts, common = sample_texts()[::4], {"workspace": folder / "workspace", "progress": False}
    for like in ("gpt2", "llama3", "o200k", "gemma", "bert", "t5"):
        tokenmill.run(iter(texts), folder / like, like=like, vocab_size=3000, validation=0.1, **common)
        yield (
            f"vocabulary and merges like {like}",
            json.loads((folder / like / "tokenizer/tokenizer.json").read_bytes()),
        )
        yield f"ids like {like}", rows(folder / like)
    for name, options in LOADERS.items():
        yield f"batches, {name}", batches(folder / ("bert" if name == "masked" else "gpt2"), **options)

    tokenizer = folder / "gpt2/tokenizer"
    halves = [
        tokenmill.Source(iter(texts[n::2] * 2), name=f"half{n}", share=share) for n, share in enumerate([0.8, 0.2])
    ]
    tokenmill.tokenize(halves, tokenizer, folder / "mix", near_duplicates=True, **common)
    yield "batches of a cleaned mix", batches(folder / "mix", **LOADERS["packed"])

    chats = [{"messages": [user(text[:60]), assistant(text[60:200])]} for text in texts if len(text) > 100]
    (template := folder / "template.jinja").write_text(source_of("smollm2"))
    tokenmill.tokenize(chats, tokenizer, folder / "chats", chat="messages", chat_template=str(template), **common)
    yield "ids and labels of chats", rows(folder / "chats")
    yield "batches of chats", batches(folder / "chats", batch_size=2, max_length=1024, pack="whole")


if __name__ == "__main__":
    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    print(json.dumps({"tokenizers": version("tokenizers"), **dict(results(Path(sys.argv[1])))}))
