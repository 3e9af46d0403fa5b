"""Writing an output loses nothing: no source, no edit, and no dataset's tokenizer."""

# ruff: noqa: F811
import json
import os
import shutil
import time
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
import transformers

import tokenmill
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import create
from tests.sources.web import local_only  # noqa: F401
from tokenmill import TokenmillError
from tokenmill.output.publishing.destinations import check_out, publish, read_output

TEXTS = [f"the kettle number {number} is on the stove" for number in range(50)]
ZEBRAS = ["zebras graze quietly by warm lakes at dusk"] * 50
LARGE = bytes(2_000_000)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["folder", "bucket"])
def out(request, tmp_path):
    """An output's place, and a function that writes a user's file there."""
    if request.param == "folder":
        return "out", lambda name, content: create("out", {name: content})
    store = request.getfixturevalue("s3")
    return f"s3://corpus/{tmp_path.name}", lambda name, content: store.put(f"{tmp_path.name}/{name}", content)


def texts(result):
    return pq.read_table(result.files)["text"].to_pylist()


@pytest.mark.parametrize("first", ["run", "tokenize"])
def test_a_dataset_keeps_its_tokenizer_when_another_is_trained_beside_it(first):
    given = {"vocab_size": 300} if first == "run" else {"tokenizer": tokenmill.train(iter(TEXTS), vocab_size=300)}
    getattr(tokenmill, first)(iter(TEXTS), out="out", **given)
    with pytest.warns(tokenmill.TokenmillWarning, match="now in out/dataset/tokenizer"):
        new = tokenmill.train(iter(ZEBRAS), vocab_size=280, out="out")
    own = Path("out/dataset", json.loads(Path("out/dataset/tokenmill.json").read_text())["tokenizer_folder"])
    ids = datasets.load_from_disk("out/dataset")["train"][0]["input_ids"]
    assert transformers.AutoTokenizer.from_pretrained(own).decode(ids, skip_special_tokens=True) == TEXTS[0]
    assert transformers.AutoTokenizer.from_pretrained("out/tokenizer").get_vocab() == new.get_vocab()
    tokenmill.run(iter(TEXTS), "out", vocab_size=300)
    assert not Path("out/dataset/tokenizer").exists()


def test_a_dataset_that_has_lost_its_tokenizer_gets_no_other():
    tokenmill.run(iter(TEXTS), "out", vocab_size=300)
    shutil.rmtree("out/tokenizer")
    with pytest.raises(TokenmillError, match="made with a tokenizer that is no longer in out/tokenizer"):
        tokenmill.train(iter(ZEBRAS), vocab_size=280, out="out")
    tokenmill.train(iter(TEXTS), vocab_size=300, out="out")


@pytest.mark.parametrize("source", ["shards", "shards/*.parquet", "shards/part-00000.parquet", "link.parquet"])
def test_select_never_replaces_its_source(source):
    result = tokenmill.select(iter(["short", "a longer document"]), "shards")
    os.symlink("shards/part-00000.parquet", "link.parquet")
    with pytest.raises(TokenmillError, match="and would replace it in shards"):
        tokenmill.select(source, "shards", min_characters=10)
    with pytest.raises(TokenmillError, match="and would replace it in shards"):
        tokenmill.select(iter(TEXTS), "shards", decontaminate=source)
    assert len(texts(result)) == 2


def test_extending_never_replaces_its_base():
    tokenmill.train(iter(TEXTS), vocab_size=280, out="out")
    with pytest.raises(TokenmillError, match="reads out/tokenizer/tokenizer.json, and would replace it"):
        tokenmill.extend(source=iter(ZEBRAS), tokenizer="out/tokenizer", new_tokens=5, out="out")


def test_selected_rows_beside_their_source():
    create("data", {"raw.jsonl": b'{"text": "kept", "consent": true}\n{"text": "withdrawn", "consent": false}\n'})
    for _ in range(2):
        assert texts(tokenmill.select("data", "data", where="consent")) == ["kept"]
    assert texts(tokenmill.select("data", "next")) == ["kept"]
    create("data", {"later.txt": b"new"})
    with pytest.raises(TokenmillError, match="holds the rows that select wrote, and also data/later.txt"):
        tokenmill.select("data", "next")


def test_a_folder_of_selections_is_a_source():
    for name in "ab":
        tokenmill.select(iter([name]), f"clean/{name}")
    create("clean", {"c.txt": b"c"})
    assert texts(tokenmill.select("clean", "out")) == ["a", "b", "c"]


@pytest.mark.parametrize("content", [b"ours", LARGE], ids=["small", "large"])
def test_an_edited_file_is_neither_replaced_nor_removed(out, content):
    place, write = out
    publish(place, {"dataset": {"index": b"1", "a": content}, "report": {"report.json": b"1"}})
    time.sleep(0.02)
    write("a", content)  # saved again, as it was
    check_out(place, ["index"])
    write("a", edited := content[:-1] + b"!")
    for attempt in (lambda: check_out(place, ["index"]), lambda: publish(place, {"dataset": {"index": b"2"}})):
        with pytest.raises(TokenmillError, match="/a has been changed since tokenmill wrote it"):
            attempt()
    publish(place, {"report": {"report.json": b"2"}})
    assert read_output(place, "a") == edited


def test_a_manifest_without_hashes_tells_an_edit_from_a_copy():
    create("out", {"a": b"ours", ".tokenmill/manifest.json": b'{"format_version": 1, "files": {"a": "dataset"}}'})
    written = Path("out/.tokenmill/manifest.json").stat().st_mtime
    os.utime("out/a", (written + 0.01, written + 0.01))
    check_out("out", ["a"])
    os.utime("out/a", (written + 5, written + 5))
    with pytest.raises(TokenmillError, match="has been changed"):
        check_out("out", ["a"])


@pytest.mark.parametrize("name", ["special_tokens_map.json", "additional_chat_templates/tools.jinja"])
def test_a_file_that_would_load_with_the_tokenizer_is_refused(out, name):
    place, write = out
    write("tokenizer/notes.txt", b"mine")
    check_out(place, ["tokenizer/tokenizer.json"])
    write(f"tokenizer/{name}", b"{}")
    with pytest.raises(TokenmillError, match=f"{name} exists.* It would be loaded with the new tokenizer"):
        tokenmill.train(iter(TEXTS), vocab_size=280, out=place)
