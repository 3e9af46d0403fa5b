"""`tokenizers` misreads the last bit of some scores in JSON, which breaks ties another way. No road may show that."""

import json
from functools import cache

import datasets
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import tokenmill
from tokenmill.tokenizer.loading import load_trained, to_transformers

T5 = "google-t5/t5-small"
# The pieces of a rule sum to the same score in any order, but for rounding. The ligature is left to `tokenizers`.
TEXTS = [f"{start}{'-' * length}" for start in ("", "* ", "|", "ﬁ") for length in range(1, 70)]


@cache
def t5():
    return AutoTokenizer.from_pretrained(T5)


def scores(backend):
    return [score for _, score in json.loads(backend.to_str())["model"]["vocab"]]


def padded():
    tokenizer = AutoTokenizer.from_pretrained(T5)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=4)  # this stays set on the backend
    return tokenizer


def on_tier_3():
    tokenizer = AutoTokenizer.from_pretrained(T5)
    tokenizer.add_tokens(["tokenmill"])
    return tokenizer


def from_json():
    return Tokenizer.from_str(t5().backend_tokenizer.to_str())


@pytest.mark.hub
@pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
@pytest.mark.parametrize(("make", "tier"), [(t5, 1), (padded, 1), (on_tier_3, 3), (from_json, 1)])
def test_ties_go_as_in_the_given_tokenizer(tmp_path, make, tier):
    tokenizer = make()
    tokenmill.tokenize(TEXTS, tokenizer, tmp_path)
    if isinstance(tokenizer, Tokenizer):
        expected = [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]
    else:
        expected = tokenizer(TEXTS)["input_ids"]
    assert list(datasets.load_from_disk(tmp_path / "dataset")["train"]["input_ids"]) == expected
    stages = json.loads((tmp_path / "report.json").read_bytes())["stages"]
    facts = next(stage["facts"] for stage in stages if stage["name"] == "tokenize")
    assert (facts["tier"], facts["redone_shards"]) == (tier, 0)


@pytest.mark.hub
def test_the_returned_tokenizer_has_the_given_scores():
    returned = to_transformers(load_trained(T5))
    assert scores(returned.backend_tokenizer) == scores(t5().backend_tokenizer)
    texts = [*TEXTS, "a <extra_id_3> b</s>"]
    assert returned(texts)["input_ids"] == t5()(texts)["input_ids"]


def test_trained_scores_survive_their_file(tmp_path):
    tokenmill.train(TEXTS, like="t5", vocab_size=115, out=tmp_path)
    path = tmp_path / "tokenizer/tokenizer.json"
    written = [score for _, score in json.loads(path.read_bytes())["model"]["vocab"]]
    assert scores(Tokenizer.from_file(str(path))) == written
