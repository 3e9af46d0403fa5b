"""A job that only tokenizes goes from a source's bytes to ids in one step. It must leave what shards leave."""

import json

import datasets
import pyarrow as pa
import pytest

import tokenmill
from tests.chats import chat_tokenizer
from tests.selection.selecting import jsonl, write
from tests.texts import sample_texts
from tokenmill.cli.main import main
from tokenmill.core.places import manifests
from tokenmill.tokens.encoding import one_pass
from tokenmill.tokens.encoding.id_cache import IdCache

pytestmark = pytest.mark.filterwarnings("ignore:.*(surrogate|malformed)")


def packed(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(path) as file:
        file.write(content.encode())


@pytest.fixture
def corpus(tmp_path):
    rows = [{"text": text, "id": number} for number, text in enumerate(sample_texts()[:90])]
    odd = jsonl([{"text": None}, {"text": ""}, {"text": "x"}, {"text": "half \ud83d a pair"}]) + "{broken\n"
    packed(tmp_path / "corpus/train-0.jsonl.zst", odd + jsonl(rows[:60]))
    packed(tmp_path / "corpus/train-1.jsonl.gz", jsonl(rows[60:80]))
    write(tmp_path / "corpus/test.csv", "text\nA row of another split.\n")
    return tmp_path / "corpus"


def tokenize(source, out, **options):
    tokenmill.tokenize(source, chat_tokenizer(), out, **{"on_error": "skip", "shard_size": "40kB"} | options)
    return {stage["name"]: stage for stage in json.loads((out / "report.json").read_text())["stages"]}


def worked(stages):
    return {name for name in ("select", "tokenize") if stages[name]["cached"] < stages[name]["tasks"]}


def ids_of(out):
    return {name: list(split["input_ids"]) for name, split in datasets.load_from_disk(out / "dataset").items()}


def test_one_pass_leaves_what_shards_leave(corpus, tmp_path, monkeypatch, capsys):
    def everything(name):
        out, workspace = tmp_path / name, tmp_path / f"{name} workspace"
        monkeypatch.setenv("TOKENMILL_WORKSPACE", str(workspace))
        stages = tokenize(corpus, out, min_characters=2, add_eos=True)
        for options in (["--row", "70"], ["--dropped", "too_short"], ["--dropped", "malformed"]):
            assert main(["show", str(out), *options]) == 0
        facts = [stages[name]["facts"] for name in ("select", "tokenize")]
        skipped = sorted(path.read_text() for path in workspace.rglob("skipped.jsonl"))
        quoted = json.loads((out / "report.json").read_text())["provenance"]["sources"]
        files = sorted(str(path.relative_to(out)) for path in (out / "dataset").rglob("*"))
        text = sum(path.stat().st_size for path in workspace.rglob("*.parquet"))
        return [ids_of(out), facts, skipped, quoted, files, capsys.readouterr().out], worked(stages), text

    direct, stages, stored_text = everything("direct")
    monkeypatch.setattr(one_pass, "can_pass", lambda selection: False)
    through_shards, both_stages, all_text = everything("through shards")
    assert direct == through_shards
    assert (stages, both_stages) == ({"tokenize"}, {"select", "tokenize"}) and stored_text < all_text / 2
    tokenizer = chat_tokenizer()
    texts = ["half \ufffd a pair", *sample_texts()[:80]]
    assert direct[0]["train"] == [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]


def test_a_new_file_costs_that_file_whatever_else_has_run(corpus, tmp_path):
    out = tmp_path / "out"
    first = tokenize(corpus, out)["tokenize"]["tasks"]
    tokenmill.select(corpus, tmp_path / "shards", on_error="skip", shard_size="40kB")
    assert not worked(tokenize(corpus, out))
    write(corpus / "train-00.jsonl", jsonl([{"text": "A late document."}]))
    stage = tokenize(corpus, out)["tokenize"]
    assert (stage["tasks"], stage["cached"]) == (first + 1, first)


def test_publishing_reads_no_ids_again(corpus, tmp_path, monkeypatch):
    hashed, hash_file = [], manifests.hash_file
    monkeypatch.setattr(manifests, "hash_file", lambda path: hashed.append(path.suffix) or hash_file(path))
    tokenize(corpus, tmp_path / "out")
    assert ".arrow" not in hashed


def test_shards_that_are_stored_are_used(corpus, tmp_path):
    tokenmill.select(corpus, tmp_path / "shards", on_error="skip", shard_size="40kB")
    stages = tokenize(corpus, tmp_path / "out")
    assert stages["select"]["cached"] == stages["select"]["tasks"] >= 3


@pytest.mark.parametrize(
    "options", [{"keep": "id"}, {"where": "id > 3"}, {"transform": str.upper, "code_version": "1"}]
)
def test_what_is_dear_to_select_is_stored(tmp_path, options):
    source = write(tmp_path / "a.jsonl", jsonl({"text": "Some text.", "id": number} for number in range(9)))
    assert worked(tokenize(source, tmp_path / "out", **options)) == {"select", "tokenize"}


@pytest.mark.parametrize(("workers", "stages"), [(1, {"tokenize"}), (2, {"select", "tokenize"})])
def test_one_packed_file_is_shared_out_as_shards(corpus, tmp_path, monkeypatch, workers, stages):
    monkeypatch.setattr(one_pass, "LEAST_SHARD_BYTES", 1)
    assert worked(tokenize(corpus / "train-1.jsonl.gz", tmp_path / "out", workers=workers)) == stages


def test_a_step_that_fails_its_check_is_redone_by_tokenizers(corpus, tmp_path, monkeypatch, workspace):
    tokenize(corpus, tmp_path / "right", workspace=tmp_path / "other")
    store = IdCache.store
    monkeypatch.setattr(IdCache, "store", lambda cache, numbers, ids, offsets: store(cache, numbers, ids + 1, offsets))
    with pytest.warns(tokenmill.TokenmillWarning, match="differ on a sample"):
        stages = tokenize(corpus, tmp_path / "out")
    assert ids_of(tmp_path / "out") == ids_of(tmp_path / "right")
    assert stages["tokenize"]["facts"]["redone_shards"] >= 3
    assert {len(path.read_text().splitlines()) for path in workspace.rglob("skipped.jsonl")} == {1}


def test_a_source_without_documents_is_refused(tmp_path):
    source = write(tmp_path / "a.jsonl", jsonl([{"text": "a"}]))
    with pytest.raises(tokenmill.TokenmillError, match="The corpus is empty.*min-characters"):
        tokenize(source, tmp_path / "out", min_characters=5)
