# ruff: noqa: F811
import hashlib
import json
from contextlib import nullcontext
from pathlib import Path

import datasets
import fsspec
import pyarrow as pa
import pytest
import xxhash
from huggingface_hub import DatasetCard

import tokenmill
from tests.publishing.outputs import flat, is_never_a_mix, output
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import create, parquet_bytes
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.core.places.bucket_store import BucketStore
from tokenmill.core.places.hub_store import HubStore
from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.destinations import check_out, local_copy, located, publish, published

TEXTS = [f"document number {number}" for number in range(200)]


class Killed(BaseException):
    pass


@pytest.fixture
def memory(tmp_path):
    yield f"memory://{tmp_path.name}/out"
    fsspec.filesystem("memory").store.clear()


def stored(address):
    filesystem, root = fsspec.url_to_fs(address, use_listings_cache=False)
    return {path[len(root) + 1 :]: filesystem.cat_file(path) for path in filesystem.find(root) if "/." not in path}


def on_hub(hub, repository="lab/tokens"):
    return {name: data for name, data in hub.latest(repository).items() if name[0] != "." and name != "README.md"}


def on_disk(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("before", "after"), [(0, 2), (3, 2), (2, 3)], ids=["first", "fewer shards", "more shards"])
def test_a_kill_at_any_request_leaves_no_mix_and_the_rerun_sends_only_the_rest(memory, monkeypatch, before, after):
    old, new = output(1, before), output(2, after)
    requests, allowed = [], [None]

    def counted(request):
        def unless_killed(store, name, *content):
            if len(requests) == allowed[0]:
                raise Killed
            requests.append((name, *content))
            request(store, name, *content)

        return unless_killed

    for name in ("_put", "_remove"):
        monkeypatch.setattr(BucketStore, name, counted(getattr(BucketStore, name)))
    for moment in range(100):
        address, allowed[0] = f"{memory}{moment}", None
        publish(address, old if before else {})
        requests.clear()
        allowed[0] = moment
        try:
            publish(address, new)
            break
        except Killed:
            assert is_never_a_mix(stored(address), old, new)
        allowed[0] = None
        publish(address, new)
        assert stored(address) == flat(new) and published(address).keys() == flat(new).keys()
        shards = [request for request in requests if request[0].endswith((".arrow", "0001.parquet")) and request[1:]]
        assert len(shards) == len(set(shards))
    assert 12 < moment < 99


def test_an_upload_with_a_journal_of_format_1_is_taken_up(memory):
    uploads = {"a": [xxhash.xxh3_128_hexdigest(b"1"), "1"]}
    journal = {"format_version": 1, "files": {"a": "dataset"}, "uploads": uploads}
    fsspec.filesystem("memory").pipe(
        {f"{memory}/a": b"1", f"{memory}/.tokenmill/upload.json": json.dumps(journal).encode()}
    )
    publish(memory, {"dataset": {"b": b"2"}})
    assert stored(memory) == {"b": b"2"} and published(memory) == {"b": "dataset"}


def test_a_job_on_s3_is_retried_and_its_rerun_sends_only_the_report(s3, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    failures = [503, 500]
    server.refuse = lambda method, path: method == "PUT" and path.endswith("0.parquet") and failures and failures.pop()
    tokenmill.select(iter(TEXTS), "s3://corpus/selected", validation=0.2)
    assert not failures and not list(tmp_path.iterdir())
    assert [path for method, path in server.requests if method == "PUT"][-1].endswith("/.tokenmill/manifest.json")
    server.requests.clear()
    tokenmill.select(iter(TEXTS), "s3://corpus/selected", validation=0.2)
    sent = {path.rpartition("/")[2] for method, path in server.requests if method == "PUT" and "/." not in path}
    assert sent <= {"report.json", "report.html"}
    tokenmill.select("s3://corpus/selected", "again")
    again = {name: data for name, data in on_disk(tmp_path / "again").items() if "part-" in name}
    assert len(again) == 2 and again.items() <= stored("s3://corpus/selected").items()


def test_a_file_that_someone_has_replaced_is_sent_again_only_once_it_is_gone(s3):
    publish("s3://corpus/edited", output(1))
    s3.put("edited/part-00000.parquet", b"TEXTS")
    with pytest.raises(TokenmillError, match="not those that its manifest lists"):
        local_copy("s3://corpus/edited")
    with pytest.raises(TokenmillError, match="has been changed since"):
        publish("s3://corpus/edited", output(1))
    s3.delete_object(Bucket="corpus", Key="edited/part-00000.parquet")
    publish("s3://corpus/edited", output(1))
    assert stored("s3://corpus/edited") == flat(output(1))


def test_a_local_copy_is_kept_and_follows_the_address(s3, server):
    publish("s3://corpus/kept", output(1))
    first = local_copy("s3://corpus/kept/dataset/")
    assert {f"dataset/{name}": data for name, data in on_disk(first).items()} == output(1)["dataset"]
    server.requests.clear()
    assert local_copy("s3://corpus/kept/dataset") == first
    assert not [path for _, path in server.requests if path.endswith(".arrow")]
    publish("s3://corpus/kept", output(2))
    assert on_disk(local_copy("s3://corpus/kept", parts=["tokenizer"])) == output(2)["tokenizer"]
    assert (first / "tokenmill.json").read_bytes() == b"1"  # whoever trains on the old copy keeps it
    s3.put("theirs/train/state.json", b"{}")
    assert on_disk(local_copy("s3://corpus/theirs")) == {"train/state.json": b"{}"}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://no-bucket/out", "Cannot write to s3://no-bucket/out: there is no such bucket"),
        ("s3://corpus/locked", "Cannot write to s3://corpus/locked.*credentials"),
        ("s3://corpus/theirs", "s3://corpus/theirs/report.json exists, and tokenmill did not write it"),
        ("s3://", "names no bucket"),
        ("s4://corpus/out", "s4://, which is not known"),
        ("https://127.0.0.1/out", "which is a web address"),
        ("hf://lab/tokens", "Write hf://datasets/OWNER/NAME"),
        (Path("s3://corpus/out"), "s3://corpus/out was given with one slash"),
    ],
    ids=range(8),
)
def test_an_address_that_cannot_be_written_is_refused_before_any_work(s3, server, tmp_path, monkeypatch, out, message):
    monkeypatch.chdir(tmp_path)
    s3.put("theirs/report.json", b"mine")
    server.refuse = lambda method, path: method == "PUT" and "/locked/" in path and 403
    with pytest.raises(TokenmillError, match=message):
        tokenmill.select(texts := iter(TEXTS), out)
    assert next(texts) == TEXTS[0] and not list(tmp_path.iterdir())
    assert "no-bucket" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]


def test_a_file_url_is_a_folder(tmp_path):
    publish((tmp_path / "my out").as_uri(), output(1))
    assert located((tmp_path / "my out").as_uri(), "report.json").read_bytes() == b"1"


def test_a_run_on_the_hub_loads_as_a_data_set_and_in_the_loader(hub):
    tokenizer = tokenmill.run(iter(TEXTS), "hf://datasets/lab/tokens", vocab_size=280, validation=0.2)
    assert "lab/tokens" in hub.private and len(hub.commits) == 2
    loaded = datasets.load_dataset("lab/tokens", revision=hub.branches["lab/tokens", "main"])
    rows = [*loaded["train"]["input_ids"], *loaded["validation"]["input_ids"]]
    assert sorted(rows) == sorted(tokenizer(TEXTS)["input_ids"])
    batches = tokenmill.data_loader("hf://datasets/lab/tokens", batch_size=1)
    assert sorted(batch["input_ids"][0].tolist() for batch in batches) == sorted(loaded["train"]["input_ids"])


def test_the_hub_changes_in_one_commit_which_is_retried_and_sends_each_shard_once(hub):
    check_out("hf://datasets/lab/tokens")
    publish("hf://datasets/lab/tokens", output(1, 3))
    hub.requests.clear()
    hub.faults["/api/datasets/lab/tokens/commit/main"] = [(500, {})] * 9
    with pytest.raises(TokenmillError, match="Cannot write to lab/tokens after 8 attempts"):
        publish("hf://datasets/lab/tokens", output(2))
    assert on_hub(hub) == flat(output(1, 3))
    publish("hf://datasets/lab/tokens", output(2))
    assert on_hub(hub) == flat(output(2)) and len(hub.commits) == 3
    sent = sorted(request.path for request in hub.requests if request.path.startswith("/blobs/"))
    assert sent == sorted(f"/blobs/{hashlib.sha256(content).hexdigest()}" for content in (b"ids2", b"texts2"))


def test_an_output_too_large_for_one_commit_is_blocked_until_it_is_whole(hub, monkeypatch):
    check_out("hf://datasets/lab/tokens")
    publish("hf://datasets/lab/tokens", old := output(1))
    monkeypatch.setattr(HubStore, "atomic_changes", 2)
    publish("hf://datasets/lab/tokens", new := output(2))
    assert on_hub(hub) == flat(new) and ".tokenmill/upload.json" not in hub.latest("lab/tokens")
    for files in list(hub.commits.values())[1:]:
        shards = {name for name in files if name.endswith(".arrow")}
        assert is_never_a_mix(files, old, new)
        assert "dataset/train/unfinished.arrow" in shards or shards <= flat(old).keys() or shards <= flat(new).keys()


def test_the_users_card_is_kept_and_their_data_is_not_hidden(hub):
    theirs = {"config_name": "default", "data_files": "data/*"}
    hub.push("lab/tokens", {"README.md": f"---\nlicense: mit\nconfigs: [{theirs}]\n---\nMy words.\n".encode()})
    with pytest.raises(TokenmillError, match="holds a data set that tokenmill did not write"):
        check_out("hf://datasets/lab/tokens")
    publish("hf://datasets/lab/tokens/v1", output(1))
    card = DatasetCard(hub.latest("lab/tokens")["README.md"].decode())
    assert (card.data.license, card.text.strip(), card.data["configs"][0]) == ("mit", "My words.", theirs)
    assert [config["config_name"] for config in card.data["configs"]] == ["default", "v1", "v1-documents"]
    assert on_disk(local_copy("hf://datasets/lab/tokens/v1/tokenizer"))["tokenizer.json"] == b"1"


@pytest.mark.parametrize(
    ("configs", "atomic_changes"),
    [(None, 90), (None, 2), ([{"config_name": "en"}], 90), ([{"config_name": "en", "data_files": "**/*.parquet"}], 90)],
    ids=["no configs", "in turns", "a config by names", "a wide glob"],
)
def test_writing_to_a_folder_leaves_the_data_set_as_it_was(hub, monkeypatch, configs, atomic_changes):
    def loaded(commit, *config):
        splits = datasets.load_dataset(create(commit, hub.commits["lab/ferns", commit]), *config)
        return {split: list(rows["text"]) for split, rows in splits.items()}

    names = ["data/train-0.parquet", "data/train-1.parquet", "data/test [old].parquet"]
    files = {name: parquet_bytes(pa.table({"text": [name]})) for name in names}
    before = loaded(
        hub.push("lab/ferns", files | {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()})
    )
    monkeypatch.setattr(HubStore, "atomic_changes", atomic_changes)
    publish("hf://datasets/lab/ferns/tokens", {"dataset": output(1)["dataset"]})
    publish(
        "hf://datasets/lab/ferns/clean", {"shards": {"part-00000.parquet": parquet_bytes(pa.table({"text": ["new"]}))}}
    )
    commits = [commit for _, commit in hub.commits]
    assert loaded(commits[min(4, len(commits) - 2)]) == loaded(commits[-1]) == before
    assert loaded(commits[-1], "clean") == {"train": ["new"]}
    with pytest.raises(TokenmillError, match="holds a data set that tokenmill did not write"):
        publish("hf://datasets/lab/ferns", output(1))


@pytest.mark.parametrize(("status", "attempts"), [(409, 2), (403, 1)])
def test_a_busy_hub_is_asked_again_and_a_refusing_one_is_not(hub, status, attempts):
    check_out("hf://datasets/lab/tokens")
    hub.faults[route := "/api/datasets/lab/tokens/commit/main"] = [(status, {})]
    with pytest.raises(TokenmillError, match="403") if status == 403 else nullcontext():
        publish("hf://datasets/lab/tokens", output(1))
    assert sum(request.path == route for request in hub.requests) == attempts


@pytest.mark.parametrize("exists", [True, False])
def test_a_repository_that_cannot_be_written_is_refused(hub, exists):
    hub.read_only.add("lab/tokens")
    if exists:
        hub.push("lab/tokens", {"README.md": b""})
    with pytest.raises(TokenmillError, match="Cannot write to hf://datasets/lab/tokens.*403.*HF_TOKEN"):
        check_out("hf://datasets/lab/tokens")
