"""The loader and the stock route on datasets that the pipeline wrote."""

import json
import re

import datasets
import pytest
import torch
import transformers

import tokenmill

pytestmark = pytest.mark.slow


@pytest.fixture
def example(pytestconfig, tmp_path, monkeypatch):
    """Runs the code under a heading of docs/loading.md, in a folder that has the sample."""
    page = (pytestconfig.rootpath / "docs/loading.md").read_text(encoding="utf-8")
    (tmp_path / "data").symlink_to(pytestconfig.rootpath / "data")
    monkeypatch.chdir(tmp_path)

    def run(heading, **names):
        exec(re.search(f"# {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
        return names

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more only wait for each other, on a model this small
    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("like", ["gpt2", "bert"])
def test_the_loader_and_the_stock_route_equal_the_tokenizers_own_padding(example, like):
    with open("data/sample.jsonl", encoding="utf-8") as file:
        texts = [row["text"] for row in map(json.loads, file) if row["source"] == "en"][:32]
    tokenmill.tokenize(texts, tokenmill.train(texts, like=like, vocab_size=400, out="out"), "out")
    stock = example("Without the loader", datasets=datasets, torch=torch, transformers=transformers)
    expected = stock["tokenizer"](texts, padding=True, return_token_type_ids=False, return_tensors="pt")
    for batches in (stock["batches"], tokenmill.data_loader("out", batch_size=32, objective="none", shuffle=False)):
        (batch,) = batches
        torch.testing.assert_close(dict(batch), dict(expected))


def test_int32_ids_join_a_dataset_that_map_tokenized(tmp_path):
    texts = ["the mill turns", "the river runs"]
    tokenizer = tokenmill.train(iter(texts), vocab_size=260)
    tokenmill.tokenize(iter(texts), tokenizer, tmp_path, dtype="int32")
    ours = datasets.load_from_disk(tmp_path / "dataset")["train"]
    theirs = datasets.Dataset.from_dict({"text": texts}).map(lambda row: tokenizer(row["text"]), remove_columns="text")
    joined = datasets.concatenate_datasets([ours, theirs.select_columns("input_ids")])
    assert joined["input_ids"][:] == tokenizer(texts * 2)["input_ids"]
