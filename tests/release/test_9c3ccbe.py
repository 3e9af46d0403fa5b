"""What worked in release 0.1.0 (commit 9c3ccbe) still works, and what it stored still opens.

stored_9c3ccbe.zip and interface.json were written by that release. Never write them again with later code.
"""

import inspect
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

import tokenmill
from tests.release.make_stored_9c3ccbe import JOB, LOADERS, digests
from tokenmill.cli.main import main
from tokenmill.flows.job_files import deployed_job, read_job
from tokenmill.job import Job

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
HERE = Path(__file__).parent
INTERFACE = json.loads((HERE / "interface.json").read_text())
SOURCES = ["a.jsonl", "b.parquet"]


def upgraded(text):
    """After the steps of CHANGELOG.md."""
    return re.sub(r"(min|max)([-_])length", r"\1\2characters", text).replace("dataset_dir", "dataset")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "stored_9c3ccbe.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def rows(folder):
    return {split: part.to_list() for split, part in datasets.load_from_disk(f"{folder}/dataset").items()}


def redone(out):
    stages = json.loads(Path(out, "report.json").read_text())["stages"]
    return {stage["name"] for stage in stages if stage["tasks"] > stage["cached"]}


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_functions_take_their_arguments_by_position_and_by_name(name):
    signature, released = inspect.signature(getattr(tokenmill, name)), INTERFACE["functions"][name]
    keywords = dict.fromkeys(released["keywords"])
    positional = [upgraded(name) for name in released["positional"]]
    signature.bind(*positional, **keywords)
    signature.bind(**dict.fromkeys(positional), **keywords)


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_commands_keep_their_options(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    assert set(upgraded(INTERFACE["commands"][command]).split()) <= set(
        capsys.readouterr().out.replace(",", " ").split()
    )


def test_every_setting_is_still_known():
    assert set(map(upgraded, INTERFACE["settings"])) <= set(Job.model_fields)


def test_job_files_and_entry_points_still_work(expected):
    from tokenmill.flows import pipeline

    for file in Path("deployments").iterdir():
        file.write_text(upgraded(file.read_text()))
    assert read_job("deployments/punjabi.yaml")["vocab_size"] == [16384, 32768, 65536]
    for deployment in yaml.safe_load(Path("deployments/prefect.yaml").read_text())["deployments"]:
        [given] = deployment["build"][0].values()
        assert deployment["entrypoint"] == "tokenmill.flows.pipeline.run"
        job = deployed_job(Path("deployments", given["path"]).absolute(), {})  # as after the changelog's upgrade step
        assert pipeline.run.validate_parameters({"job": job.model_dump(exclude_unset=True)})["job"].sources
    for name in ("run", "select", "train", "extend", "tokenize"):
        assert getattr(pipeline, name).name == f"tokenmill-{name}"


def test_tokenizers_and_ids_are_the_same(expected, tmp_path):
    assert digests(tmp_path / "again") == expected["digests"]


def test_steps_that_may_be_stale_are_redone_and_the_output_is_replaced(expected):
    before, tokenizer = rows("out"), Path("out/tokenizer/tokenizer.json").read_bytes()
    tokenmill.run(SOURCES, "out", **JOB)
    assert redone("out") >= {"select", "count", "train", "tokenize"}
    assert (rows("out"), Path("out/tokenizer/tokenizer.json").read_bytes()) == (before, tokenizer)


def test_the_workspace_is_listed_and_pruned(expected, capsys):
    assert main(["cache", "--workspace", "workspace"]) == 0
    assert {"select", "count", "merge", "train", "tokenize"} <= set(capsys.readouterr().out.split())
    assert main(["cache", "--workspace", "workspace", "--all"]) == 0
    assert not list(Path("workspace").rglob("record.json"))


def test_reports_open(expected, capsys):
    for folder in ("out", "extended", "selected"):
        assert main(["report", folder, "--no-open"]) == 0
    assert "bytes per token on held-out text" in capsys.readouterr().out


def test_outputs_serve_as_tokenizers_sources_and_datasets(expected):
    assert len(AutoTokenizer.from_pretrained("extended/tokenizer")) == 620
    assert tokenmill.tokenize("selected", "extended/tokenizer", "new").documents == 30
    tokenmill.export(dataset="out/dataset", out="exported", format="megatron")
    stored = np.fromfile(next(Path("exported").glob("train*.bin")), np.uint16)
    assert stored[stored != 0].tolist() == [number for row in rows("out")["train"] for number in row["input_ids"]]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_keeps_its_order_and_resumes_from_a_stored_state(expected, name):
    stored = expected["loaders"][name]
    loader = tokenmill.data_loader(dataset="out/dataset", add_eos=False, **LOADERS[name])
    assert [batch["input_ids"].tolist() for batch in loader] == stored["first"] + stored["rest"]
    loader = tokenmill.data_loader("out/dataset", **LOADERS[name])
    loader.load_state_dict(stored["state"])
    assert [batch["input_ids"].tolist() for batch in loader] == stored["rest"]
