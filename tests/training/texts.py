"""Text and small tools that the tests of training share."""

import json
from pathlib import Path

import pytest

ROWS = [json.loads(line) for line in (Path(__file__).parents[2] / "data" / "sample.jsonl").read_bytes().splitlines()]
TRAINING = [row["text"] for number, row in enumerate(ROWS) if number % 5 == 2]
HELD_OUT = [row["text"] for row in ROWS[::5]]
ENGLISH = [row["text"] for row in ROWS if row["source"] == "en"][::4]
FOREIGN = [row["text"] for row in ROWS if row["source"] in ("ru", "ja", "de")]
AWKWARD = ["the 🦙 cat", "  two\tspaces \n\n and ਪੰਜਾਬੀ\r\n", "<0x41> \x00 e\u0301 ﬁ 12345", " ", "x"]


def write_texts(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def spec_of(tokenizer):
    return json.loads(tokenizer.backend_tokenizer.to_str())


def ids_of(tokenizer, texts):
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def learned_tokens(tokenizer):
    """The tokens of several characters that are neither added nor byte tokens, without their affixes."""
    tokens = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    bare = (token.removeprefix("##").removesuffix("</w>") for token in tokens if not token.startswith("<0x"))
    return [token for token in bare if len(token) > 1]


def never_read():
    yield pytest.fail("the source was read")
