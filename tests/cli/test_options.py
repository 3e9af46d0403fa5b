"""All that the commands do before they need Prefect."""

import subprocess
import sys
from pathlib import Path

import pytest

from tokenmill.cli import running
from tokenmill.cli.main import COMMANDS, main
from tokenmill.errors import TokenmillError
from tokenmill.flows.job_files import deployable_job, read_job
from tokenmill.job import Job

DEPLOYMENTS = Path(__file__).parents[2] / "deployments"


@pytest.fixture
def job_of(monkeypatch):
    """The job that a command line hands to its flow."""

    def parse(*words):
        jobs = []
        monkeypatch.setattr(running, "run_flow", lambda name, job: jobs.append(job))
        assert main([str(word) for word in words]) == 0
        return jobs[0]

    return parse


def test_help_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from tokenmill.cli.main import main
for words in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
heavy = {{"prefect", "numba", "numpy", "pyarrow", "duckdb", "tokenizers", "transformers", "torch"}} & set(sys.modules)
assert not heavy, heavy
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(f"usage: tokenmill {name} " in result.stdout for name in COMMANDS)


def test_run_has_an_option_for_every_setting(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    text = capsys.readouterr().out
    assert [name for name in Job.model_fields if f"--{name.replace('_', '-')}" not in text] == ["sources", "cluster"]


def test_options_and_sources_may_come_in_any_order(job_of):
    job = job_of("run", "a", "--vocab-size", "1k,2k", "b", "--column", "x", "--column", "y", "--no-add-special-tokens")
    assert job == Job(sources=["a", "b"], vocab_size=[1024, 2048], column=["x", "y"], add_special_tokens=False)


def test_options_override_the_file_and_each_has_its_own_folder(job_of, tmp_path):
    (tmp_path / "job.yaml").write_text("sources: a.txt\nvocab_size: 2k\ndeduplicate: true\nout: results\nseed: 7")
    job = job_of("train", "--config", tmp_path / "job.yaml", "--no-deduplicate", "--seed", "0", "--workspace", "here")
    expected = {"sources": [str(tmp_path / "a.txt")], "out": str(tmp_path / "results"), "workspace": "here"}
    assert job == Job(vocab_size=[2048], **expected)


def test_only_paths_start_at_the_job_file(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "mine").mkdir()
    kept, paths = ["owner/name", "https://127.0.0.1/a.txt", "${CORPUS}"], ["data/x", "new/a.csv", "new/*", "corpus"]
    (tmp_path / "job.yaml").write_text(f"sources: {kept + paths}\nlike: gpt2\ntokenizer: mine")
    settings = read_job(tmp_path / "job.yaml")
    assert settings["sources"] == kept + [str(tmp_path / path) for path in paths]
    assert (settings["like"], settings["tokenizer"]) == ("gpt2", str(tmp_path / "mine"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_value_means_what_its_setting_needs(tmp_path, encoding):
    text = "hub_config: no\r\nhub_revision: 0123456\r\ncolumn: año\r\nadd_eos: yes\r\nweights: [1, 2.5]\r\nseed:\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    expected = Job(hub_config="no", hub_revision="0123456", column=["año"], add_eos=True, weights=[1, 2.5])
    assert Job(**read_job(tmp_path / "job.yaml")) == expected
    (tmp_path / "job.yaml").write_bytes(text.encode("cp1252"))
    with pytest.raises(TokenmillError, match="job.yaml is not UTF-8"):
        read_job(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vocabsize: 32k", 'no setting "vocabsize". Did you mean "vocab_size"'),
        ("vocab-size: 32k", 'Did you mean "vocab_size"'),
        ("memory: lots", "memory cannot be 'lots'"),
        ("like: gpt2\nsources: *.txt", "line 2 is not YAML"),
        ("sources: a.txt\nsources: b.txt", "sets sources twice"),
        ("- a list", "holds no settings"),
        ("", "holds no settings"),
        ("like: gpt2", "has no sources"),
        ("sources: https://me:hunter22@127.0.0.1/a.txt", r"write \$\{NAME\}"),
    ],
)
def test_a_wrong_job_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(TokenmillError, match=f"job.yaml.*{message}") as refusal:
        deployable_job(tmp_path / "job.yaml")
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize("name", ["sample", "biomedical", "punjabi", "nightly"])
def test_the_example_jobs_are_valid(name):
    assert deployable_job(DEPLOYMENTS / f"{name}.yaml")["out"] == str(DEPLOYMENTS.parent / "out" / name)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "the nearest is train"),
        (["train", "a", "--vocabsize=5"], "the nearest is --vocab-size"),
        (["ui", "--port", "99999"], "invalid port"),
    ],
)
def test_a_mistyped_word_gets_one_line(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
