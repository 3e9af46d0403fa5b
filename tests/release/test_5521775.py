"""What commit 5521775 stored still opens. Never write stored_5521775.zip again with later code."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import s3fs
import tiktoken
import torch
from tiktoken.load import load_tiktoken_bpe
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import tokenmill
from tests.release.make_stored_5521775 import ADDRESS, JOB, LOADERS, SHOWN, shown, sources
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tokenmill.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("stored_5521775.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def rows(folder):
    return {split: part.to_list() for split, part in datasets.load_from_disk(f"{folder}/dataset").items()}


@pytest.mark.parametrize("name", SHOWN)
def test_a_trace_gives_the_same_rows(expected, name):
    now, then = (
        [json.loads(line) for line in text.splitlines()] for text in (shown(SHOWN[name]), expected["shown"][name])
    )
    assert [{key: row[key] for key in old} for row, old in zip(now, then, strict=True)] == then


def test_reports_open(expected, capsys):
    for folder in ("out", "cleaned", "chats", "pruned"):
        assert main(["report", folder, "--no-open"]) == 0
    assert "bytes per token" in capsys.readouterr().out


def test_a_rerun_replaces_the_output_with_the_same_rows(expected):
    before, tokenizer = rows("out"), Path("out/tokenizer/tokenizer.json").read_bytes()
    tokenmill.run(sources(), "out", **JOB)
    assert (rows("out"), Path("out/tokenizer/tokenizer.json").read_bytes()) == (before, tokenizer)


def test_an_upload_opens_and_is_replaced(expected, s3):  # noqa: F811
    s3fs.S3FileSystem(skip_instance_cache=True).put("uploaded/", f"{ADDRESS}/", recursive=True)
    options = LOADERS["mixed"][1]
    batches = [batch["input_ids"].tolist() for batch in tokenmill.data_loader(f"{ADDRESS}/dataset", **options)]
    assert batches == expected["loaders"]["mixed"]["epoch before"]
    tokenmill.run("a.jsonl", ADDRESS, vocab_size=400)
    s3fs.S3FileSystem(skip_instance_cache=True).get(ADDRESS, "again", recursive=True)
    assert {split: len(part) for split, part in rows("again").items()} == {"train": 30}
    assert not list(Path("again/dataset").glob("validation/*.arrow"))


def test_an_id_map_adapts_a_model(expected):
    old, new = (AutoTokenizer.from_pretrained(f"{folder}/tokenizer").get_vocab() for folder in ("out", "pruned"))
    config = GPT2Config(vocab_size=len(old), n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    before = model.get_input_embeddings().weight.clone()
    after = tokenmill.adapt_model(model, "pruned").get_input_embeddings().weight
    assert torch.equal(after[list(new.values())], before[[old[token] for token in new]])


def test_tiktoken_settings_give_the_ids_of_their_tokenizer(expected, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    saved = json.loads(Path("tiktoken/tokenizer.tiktoken.json").read_text())
    ranks = load_tiktoken_bpe("tiktoken/tokenizer.tiktoken", saved["sha256"])
    encoding = tiktoken.Encoding(
        "", pat_str=saved["pat_str"], mergeable_ranks=ranks, special_tokens=saved["special_tokens"]
    )
    text = Path("a.jsonl").read_text()
    assert encoding.encode(text) == AutoTokenizer.from_pretrained("out/tokenizer")(text)["input_ids"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_resumes_from_a_stored_state(expected, name):
    stored, (folder, options) = expected["loaders"][name], LOADERS[name]
    loader = tokenmill.data_loader(f"{folder}/dataset", **options)
    loader.load_state_dict(stored["state"])
    assert [batch["input_ids"].tolist() for batch in loader] == stored["rest"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_keeps_its_order(expected, name):
    stored, (folder, options) = expected["loaders"][name], LOADERS[name]
    loader = tokenmill.data_loader(f"{folder}/dataset", **{"add_eos": False} | options)
    epochs = [[batch["input_ids"].tolist() for batch in loader] for _ in range(2)]
    assert epochs == [stored["epoch before"], stored["first"] + stored["rest"]]
