"""The functions from end to end, against `train_new_from_iterator` and `tokenizer(text)`."""

import json
import shutil

import datasets
import pytest
from transformers import AutoTokenizer

import tokenmill
from tests.texts import SAMPLE, sample_texts
from tokenmill.tokenizer.loading import load_base, to_transformers
from tokenmill.tokenizer.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")


def redone(out):
    stages = json.loads((out / "report.json").read_text())["stages"]
    return {stage["name"]: stage["tasks"] - stage["cached"] for stage in stages if stage["tasks"] > stage["cached"]}


def model_of(tokenizer):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    return model["vocab"], model["merges"]


@pytest.mark.parametrize("like", ["gpt2", "llama3", "o200k", "multilingual"])
def test_vocabulary_and_merges_are_those_of_train_new_from_iterator(like):
    old = to_transformers(load_base(like))
    expected = old.train_new_from_iterator(sample_texts(), 5000, show_progress=False)
    assert model_of(tokenmill.train(SAMPLE, like=old, vocab_size=5000)) == model_of(expected)


@pytest.mark.parametrize("like", PRESETS)
def test_each_preset_gives_outputs_that_open_and_agree_for_any_means(like, tmp_path):
    means = [{"workers": 1}, {"workers": 2, "shard_size": "150KB", "memory": "1100MB"}]
    for number, given in enumerate(means):
        tokenmill.run(
            SAMPLE, tmp_path / str(number), like=like, vocab_size=4000, workspace=tmp_path / f"w{number}", **given
        )
    first, second = (tmp_path / str(number) / "tokenizer" / "tokenizer.json" for number in range(2))
    assert first.read_bytes() == second.read_bytes()
    expected = AutoTokenizer.from_pretrained(first.parent)(sample_texts())["input_ids"]
    for number in "01":
        assert list(datasets.load_from_disk(tmp_path / number / "dataset")["train"]["input_ids"]) == expected
        facts = json.loads((tmp_path / number / "report.json").read_text())["stages"][-3]["facts"]
        assert (facts["tier"], facts["redone_shards"]) == (1, 0)


def test_only_what_changed_is_redone(tmp_path):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    corpus.mkdir()
    shutil.copy(SAMPLE, corpus / "a.jsonl")
    extra = tmp_path / "extra.txt"
    extra.write_text("One more document.\n")

    def run(size=1000):
        tokenmill.run([corpus, extra], out, vocab_size=size)
        return redone(out)

    assert run() == {"select": 2, "count": 2, "merge": 1, "train": 1, "tokenize": 2, "evaluate": 1}
    assert run() == {}
    assert run(1100) == {"train": 1, "tokenize": 2, "evaluate": 1}
    extra.write_text("Another document.\n")
    assert (again := run()) and (again["select"], again["count"], again["merge"]) == (1, 1, 1)
    shard = max((out / "dataset" / "train").glob("*.arrow"), key=lambda path: path.stat().st_size)
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    assert run() == {"tokenize": 1}
    assert shard.read_bytes() == whole


def test_training_without_out_writes_nothing_beside_the_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(tokenmill.train(SAMPLE, vocab_size=500)) == 500
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colum": "text"}, 'Did you mean "column"'),
        ({"new_tokens": 5}, "tokenmill.extend"),
        ({"dask": "tcp://127.0.0.1:1"}, "use a command"),
        ({"memory": "100MB"}, "The least is --memory"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        tokenmill.train(SAMPLE, **options)
