# ruff: noqa: F811
import logging

import datasets
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants

import tokenmill
from tests.sources.places import contents, everything_said, fetch, parquet_bytes, wide_table
from tests.sources.web import Hub, local_only, refusing_url, serving, web  # noqa: F401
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
def hub(web, monkeypatch, tmp_path):
    with serving(Hub(storage=web)) as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for module, values in {
            constants: {
                "ENDPOINT": server.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(tmp_path / "hub"),
                "HF_TOKEN_PATH": str(tmp_path / "token"),
                "HF_HUB_OFFLINE": False,
            },
            datasets.config: {
                "HF_ENDPOINT": server.url,
                "HF_DATASETS_CACHE": tmp_path / "datasets",
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "HF_HUB_OFFLINE": False,
            },
        }.items():
            for name, value in values.items():
                monkeypatch.setattr(module, name, value)
        HfFileSystem.clear_instance_cache()
        server.first_commit = server.push("lab/news", FILES)
        yield server
        HfFileSystem.clear_instance_cache()


def test_the_files_are_those_that_load_dataset_reads(run, hub):
    loaded = datasets.load_dataset("lab/news", "en", split="train", revision=hub.first_commit)
    assert [file.split for file in fetch(run, "lab/news", hub_config="en")] == ["train", "train", "test"]
    files = fetch(run, "lab/news", hub_config="en", hub_split="train")
    assert contents(files) == [b'{"text": "%s"}\n' % text.encode() for text in loaded["text"]] == TRAIN
    assert files[0].name == "hf://datasets/lab/news/en/train-0.jsonl"
    assert contents(fetch(run, "lab/news", hub_config="en", hub_split="test")) == [FILES["en/test-0.jsonl"]]
    assert contents(fetch(run, f"{hub.url}/datasets/lab/news", hub_config="pa")) == [FILES["pa/all of it.jsonl"]]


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
