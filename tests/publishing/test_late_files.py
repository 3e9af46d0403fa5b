# ruff: noqa: F811
"""At an address, a file that arrives late costs the upload of its own shards, and the rows keep their order."""

import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.core.places.manifests import Claim, content_hash
from tokenmill.output.publishing.shard_names import renamed_to_stay

LATE = ["a", "e", "z"]  # before, among and after the first files


def add(corpus, *names):
    """Gives all the texts of the corpus. Each file has a dropped row, so the trace has files for it too."""
    corpus.mkdir(exist_ok=True)
    for name in names:
        texts = [f"{name} says {number}" for number in range(3)]
        rows = [*texts[: ord(name) % 3], "", *texts[ord(name) % 3 :]]
        (corpus / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))
    return [f"{path.stem} says {number}" for path in sorted(corpus.iterdir()) for number in range(3)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenmill.train(iter(["a says 0"]), vocab_size=258, workspace=tmp_path_factory.mktemp("tokenizer"))


def uploads(server):
    sent = [path for method, path in server.requests if method == "PUT" and "/.tokenmill/" not in path]
    server.requests.clear()
    return [path for path in sent if not path.endswith((".json", ".html", "part-unfinished.parquet"))]


def test_tokens_in_a_bucket(s3, server, tmp_path, tokenizer):
    out = "s3://corpus/late-tokens"
    add(tmp_path / "corpus", "b", "d", "f")
    tokenmill.tokenize(tmp_path / "corpus", tokenizer, out)
    for name in LATE:
        texts = add(tmp_path / "corpus", name)
        server.requests.clear()
        tokenmill.tokenize(tmp_path / "corpus", tokenizer, out)
        sent = uploads(server)
        assert sum(path.endswith(".arrow") for path in sent) == 1 and len(sent) <= 3
    expected = tokenizer(texts)["input_ids"]
    assert list(datasets.load_from_disk(f"{out}/dataset")["train"]["input_ids"]) == expected
    loader = tokenmill.data_loader(out, batch_size=1, shuffle=False)
    assert [batch["input_ids"][0].tolist() for batch in loader] == expected
    assert loader.origins(0)[0]["file"].endswith("/a.jsonl")


def test_documents_in_a_bucket(s3, server, tmp_path):
    out = "s3://corpus/late-documents"
    add(tmp_path / "corpus", "b", "d", "f")
    tokenmill.select(tmp_path / "corpus", out)
    for name in LATE:
        texts = add(tmp_path / "corpus", name)
        server.requests.clear()
        selected = tokenmill.select(tmp_path / "corpus", out)
        assert sum(path.endswith(".parquet") for path in uploads(server)) == 1
    keys = [item["Key"] for item in s3.list_objects(Bucket="corpus", Prefix="late-documents/part")["Contents"]]
    assert selected.files == [f"s3://corpus/{key}" for key in keys]
    again = tokenmill.select(out, tmp_path / "again")
    assert list(datasets.Dataset.from_parquet([*map(str, again.files)])["text"]) == texts


@pytest.mark.parametrize("flow", ["select", "tokenize"])
def test_the_hub_keeps_the_other_shards_and_datasets_reads_them_in_order(hub, tmp_path, tokenizer, flow):
    def publish():
        getattr(tokenmill, flow)(tmp_path / "corpus", *[tokenizer] * (flow == "tokenize"), "hf://datasets/lab/late")
        return {name: data for name, data in hub.latest("lab/late").items() if name.endswith((".arrow", ".parquet"))}

    add(tmp_path / "corpus", "b", "d", "f")
    before = publish()
    texts = add(tmp_path / "corpus", *LATE)
    assert before.items() < publish().items()
    loaded = datasets.load_dataset("lab/late", revision=hub.branches["lab/late", "main"])["train"]
    assert loaded.to_dict() == ({"text": texts} if flow == "select" else {"input_ids": tokenizer(texts)["input_ids"]})


def named(contents, there):
    files = {f"part-{position:05}.parquet": content for position, content in enumerate(contents)}
    claims = {name: Claim("shards", content_hash(content)) for name, content in there.items()}
    files = renamed_to_stay({"shards": files}, claims)["shards"]
    assert [files[name] for name in sorted(files)] == contents
    return files


@given(st.lists(st.lists(st.sampled_from([b"a", b"b", b"c", b"d", b"e"]), min_size=1), max_size=8))
def test_names_sort_as_the_shards_do_after_any_changes(versions):
    there = {}
    for contents in versions:
        there = named(contents, there)


@pytest.mark.parametrize("place", [lambda count: 0, lambda count: 1, lambda count: count - 1, lambda count: count])
def test_names_stay_and_stay_short_when_a_file_arrives_at_one_place_every_night(place):
    contents = [b"first", b"last"]
    there = named(contents, {})
    for night in range(100):
        contents.insert(place(len(contents)), b"%d" % night)
        before, there = there, named(contents, there)
        assert before.items() < there.items()
    assert max(map(len, there)) <= len("part-00000_50000.parquet")
