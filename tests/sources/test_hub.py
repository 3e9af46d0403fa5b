# ruff: noqa: F811
import logging
import random
import shutil
import threading
from contextlib import nullcontext
from dataclasses import replace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants

import tokenmill
from tests.sources.mock_hub import Hub, hub  # noqa: F401
from tests.sources.places import contents, everything_said, fetch, parquet_bytes, wide_table
from tests.sources.web import digest, local_only, refusing_url, web  # noqa: F401
from tests.versions import older
from tokenmill.core.places.hub_client import HubRepository, hub_file
from tokenmill.core.workspace.steps import Cancelled, ProgressCallback
from tokenmill.corpus.sources.transfer import fetch_step
from tokenmill.errors import TokenmillError

CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train-*}
  - {split: test, path: en/test-*}
- config_name: pa
  data_files: pa/*.jsonl
---
"""
FILES = {
    "README.md": CARD,
    "en/train-0.jsonl": b'{"text": "one"}\n',
    "en/train-1.jsonl": b'{"text": "two"}\n',
    "en/test-0.jsonl": b'{"text": "held out"}\n',
    "pa/all of it.jsonl": '{"text": "ਪੰਜਾਬੀ"}\n'.encode(),
}
TRAIN = [FILES["en/train-0.jsonl"], FILES["en/train-1.jsonl"]]


@pytest.fixture(autouse=True)
def news(hub):
    hub.first_commit = hub.push("lab/news", FILES)


def test_the_files_are_those_that_load_dataset_reads(run, hub):
    loaded = datasets.load_dataset("lab/news", "en", split="train", revision=hub.first_commit)
    assert [file.split for file in fetch(run, "lab/news", hub_config="en")] == ["train", "train", "test"]
    files = fetch(run, "lab/news", hub_config="en", hub_split="train")
    assert contents(files) == [b'{"text": "%s"}\n' % text.encode() for text in loaded["text"]] == TRAIN
    assert files[0].name == "hf://datasets/lab/news/en/train-0.jsonl"
    assert contents(fetch(run, "lab/news", hub_config="en", hub_split="test")) == [FILES["en/test-0.jsonl"]]
    assert contents(fetch(run, f"{hub.url}/datasets/lab/news", hub_config="pa")) == [FILES["pa/all of it.jsonl"]]


def test_a_folder_of_the_same_name_never_stands_in_for_an_address(run, tmp_path):
    (tmp_path / "lab/news").mkdir(parents=True)
    (tmp_path / "lab/news/train.jsonl").write_text('{"text": "mine"}\n')
    with pytest.raises(TokenmillError, match="upgrade datasets to") if older("datasets", "4.8.5") else nullcontext():
        assert contents(fetch(run, "hf://datasets/lab/news", hub_config="en", hub_split="train")) == TRAIN


def test_a_new_commit_costs_its_new_files_and_an_old_one_no_request(run, hub):
    fetch(run, "lab/news", hub_config="en")
    hub.requests.clear()
    fetch(run, "lab/news", hub_config="en")
    assert len(hub.requests) == 1
    hub.push("lab/news", FILES | {"en/train-2.jsonl": b'{"text": "three"}\n'})
    assert len(fetch(run, "lab/news", hub_config="en", hub_split="train")) == 3
    assert [record.cached for record in run.log.stages["download"].records[-3:]] == [True, True, False]
    hub.requests.clear()
    assert contents(fetch(run, "lab/news", hub_config="en", hub_revision=hub.first_commit))[:2] == TRAIN
    assert not hub.requests


def test_files_folders_and_globs_at_a_revision(run, hub):
    hub.push("lab/news", {"default/train/0.txt": b"converted"}, branch="refs/convert/parquet")
    assert contents(fetch(run, "hf://datasets/lab/news/en/train-*")) == TRAIN
    assert contents(fetch(run, f"{hub.url}/datasets/lab/news/blob/main/en%2Ftrain-1.jsonl")) == TRAIN[1:]
    assert contents(fetch(run, "hf://datasets/lab/news@refs/convert/parquet/default/train")) == [b"converted"]
    assert contents(fetch(run, f"{hub.url}/datasets/lab/news/resolve/main/en/train-1.jsonl?download=true")) == TRAIN[1:]


def test_a_private_wide_data_set(run, hub, web, caplog):
    caplog.set_level(logging.DEBUG)
    content = parquet_bytes(wide_table())
    hub.push("lab/wide", {"data/train-00000-of-00001.parquet": content})
    hub.tokens["lab/wide"] = "hf_opensesame"
    with pytest.raises(TokenmillError, match="is private.*HF_TOKEN"):
        fetch(run, "lab/wide")
    files = fetch(run, "lab/wide", hub_token="hf_opensesame")
    assert pq.read_table(files[0].path).equals(wide_table().select(["text"]))
    assert sum(web.sent.values()) < 0.07 * len(content)
    assert not any("Authorization" in request.headers for request in web.requests)
    said = everything_said(run, caplog, files)
    assert "opensesame" not in said and Hub.SIGNATURE not in said


def test_a_function_takes_the_token_and_reports_the_commit(hub, tmp_path):
    hub.tokens["lab/news"] = "hf_opensesame"
    tokenmill.select("lab/news", "out", hub_config="en", hub_split="train", hub_token="hf_opensesame")
    texts = [
        text for path in sorted(tmp_path.glob("out/*.parquet")) for text in pq.read_table(path)["text"].to_pylist()
    ]
    assert texts == ["one", "two"]
    reports = [(tmp_path / "out" / name).read_text("utf-8") for name in ("report.json", "report.html")]
    assert hub.first_commit in reports[0] and "opensesame" not in "".join(reports)


def test_a_gated_data_set_with_the_token_from_the_environment(run, hub, monkeypatch):
    hub.tokens["lab/news"] = "hf_opensesame"
    hub.gated.add("lab/news")
    with pytest.raises(TokenmillError, match="gated"):
        fetch(run, "lab/news", hub_config="en")
    monkeypatch.setenv("HF_TOKEN", "hf_opensesame")
    assert contents(fetch(run, "lab/news", hub_config="en"))[:2] == TRAIN


def test_a_busy_hub_is_asked_again(run, hub):
    hub.faults["/api/datasets/lab/news/revision/main"] = [(429, {"RateLimit": '"api";r=0;t=1'}), (502, {})]
    assert contents(fetch(run, "hf://datasets/lab/news/en/train-*")) == TRAIN
    times = [request.time for request in hub.requests if request.path.endswith("revision/main")]
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("lab/news", {}, "several configs. Choose one with --hub-config: en, pa"),
        ("lab/news", {"hub_config": "fr"}, 'no config "fr".*en, pa'),
        ("lab/news", {"hub_config": "en", "hub_split": "dev"}, 'no split "dev". Its splits: train, test'),
        ("lab/news", {"hub_revision": "v9"}, '^lab/news has no revision "v9"'),
        ("hf://datasets/lab/news/fr/*.jsonl", {}, "nothing at fr/"),
        ("lab/script", {}, "built by a script"),
        ("data/corpus", {}, "^There is no file or folder data/corpus.*not on the Hub"),
    ],
)
def test_mistakes_are_explained(run, hub, source, settings, message):
    hub.push("lab/script", {"script.py": b"raise SystemExit"})
    with pytest.raises(TokenmillError, match=message):
        fetch(run, source, **settings)


def test_a_mistyped_path_is_named_when_offline(run, hub, monkeypatch, tmp_path):
    with refusing_url() as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        with pytest.raises(TokenmillError, match="^There is no file or folder data/corpus.*out of reach"):
            fetch(run, "data/corpus")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(TokenmillError, match="^There is no file or folder data/corpus.*HF_HUB_OFFLINE"):
            fetch(run, "data/corpus")


def test_a_path_in_an_existing_folder_goes_to_no_server(run, hub, tmp_path):
    (tmp_path / "data/corpus2").mkdir(parents=True)
    with pytest.raises(TokenmillError, match="Did you mean data/corpus2"):
        fetch(run, "data/corpus")
    assert not hub.requests


def resolver_calls(hub):
    return [request for request in hub.requests if "/resolve/" in request.path and "parquet" in request.path]


@pytest.mark.parametrize("other_bytes", [10, 2000], ids=["mostly text", "text between images"])
def test_many_small_row_groups_cost_a_few_requests(run, hub, other_bytes):
    draw = random.Random(0)
    table = pa.table({"text": [draw.randbytes(99).hex() for _ in range(400)]})
    table = table.append_column("image", [[draw.randbytes(other_bytes) for _ in range(400)]])
    files = {f"data/train-{n}.parquet": parquet_bytes(table.slice(n), row_group_size=2) for n in range(3)}
    hub.push("lab/web", files)
    assert contents(fetch(run, "lab/web")) == list(files.values())
    assert len(resolver_calls(hub)) == 3 + 2  # one for each file, and two for one footer


def test_a_mirror_without_ranges_sends_the_file_whole(run, hub, web):
    web.ranges = False
    hub.push("lab/wide", {"train.parquet": (content := parquet_bytes(wide_table()))})
    assert contents(fetch(run, "lab/wide")) == [content]


def test_a_failed_download_is_tried_again(run, hub, web):
    hub.push("lab/web", {"train.parquet": (content := parquet_bytes(pa.table({"text": ["one"]})))})
    web.faults[f"/{digest(content)}"] = [None, None, (500, {}), (503, {})]
    assert contents(fetch(run, "lab/web")) == [content]
    assert not web.faults[f"/{digest(content)}"]


def test_a_stopped_run_does_not_wait_for_a_download(run, hub):
    released, progress = threading.Event(), ProgressCallback()
    hub.on_request = lambda handler: progress.stop.set() or released.wait(30)
    file = hub_file(HubRepository("lab/news", hub.first_commit), "en/train-0.jsonl", len(TRAIN[0]), "blob")
    with pytest.raises(Cancelled):
        run.workspace.complete(replace(fetch_step(run, file, None), stage="download"), progress)
    released.set()


@pytest.mark.parametrize("route", ["/datasets/lab/news/resolve/{}/news.py", "/api/datasets/lab/news/tree/{}"])
def test_the_users_own_copy_does_not_stand_in_for_a_failed_request(run, hub, route):
    datasets.load_dataset("lab/news", "en", revision=hub.first_commit)
    HfFileSystem.clear_instance_cache()
    shutil.rmtree(constants.HF_HUB_CACHE)
    failures = 3 if older("datasets", "5") else 8  # it now tries a few times itself
    faults = hub.faults[route.format(hub.first_commit)] = [(500, {})] * failures
    assert contents(fetch(run, "lab/news", hub_config="en", hub_split="train")) == TRAIN
    assert len(faults) < failures


def carded(options):
    return f"---\nconfigs:\n- config_name: default\n  data_files: train.*\n  {options}\n---\n".encode()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("train.csv", "text\nпривет мир\n".encode("cp1251"), "encoding: cp1251"),
        ("train.csv", b"id\ttext\n1\tone, two\n", 'sep: "\\t"'),
        ("train.txt", b"one\ntwo\n\nthree", "sample_by: paragraph"),
        ("train.parquet", None, 'filters: [[n, ">", 1]]'),
        ("train.parquet", None, "filters: [[[n, '==', 1]], [[kind, in, [\"it's\"]], [n, '<', 3]]]"),
        ("train.parquet", None, "filters: [[kind, not in, [a]]]"),
    ],
    ids=range(6),
)
def test_a_cards_options_give_the_rows_that_load_dataset_gives(hub, tmp_path, name, content, options):
    rows = pa.table({"text": list("wxyz"), "n": [1, 2, 3, 4], "kind": ["a", "it's", "it's", None]})
    commit = hub.push("lab/card", {"README.md": carded(options), name: content or parquet_bytes(rows)})
    tokenmill.select("lab/card", "out")
    expected = datasets.load_dataset("lab/card", split="train", revision=commit)["text"]
    assert pq.read_table(sorted(tmp_path.glob("out/*.parquet")))["text"].to_pylist() == list(expected)


def test_an_option_that_cannot_be_applied_is_refused(run, hub):
    hub.push("lab/card", {"README.md": carded("skiprows: 1"), "train.csv": b"note\ntext\none\n"})
    with pytest.raises(TokenmillError, match="The card of lab/card sets skiprows=1"):
        fetch(run, "lab/card")


@pytest.mark.parametrize("path", ["en/train-0.jsonl", "wide.parquet"])
def test_a_gated_file_says_to_accept_the_terms(run, hub, path):
    hub.push("lab/news", FILES | {"wide.parquet": parquet_bytes(wide_table())})
    hub.tokens["lab/news"] = "hf_opensesame"
    hub.gated.add("lab/news")
    with pytest.raises(TokenmillError, match="is gated. Accept its terms"):
        fetch(run, f"hf://datasets/lab/news/{path}")


def test_a_bucket_on_the_hub_is_a_source(run, hub):
    files = hub.buckets["lab/store"] = {"en/a.txt": b"one", "en/old/b.txt": b"two", "other.txt": b"three"}
    assert contents(fetch(run, "hf://buckets/lab/store/en")) == [b"one", b"two"]
    files["en/a.txt"] = b"ONE"
    assert contents(fetch(run, ["hf://buckets/lab/store/*/a.txt", "hf://buckets/lab/store/other.txt"])) == [
        b"ONE",
        b"three",
    ]
    with pytest.raises(TokenmillError, match="nothing at hf://buckets/lab/gone"):
        fetch(run, "hf://buckets/lab/gone")
