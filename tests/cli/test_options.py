"""All that the commands do before they need Prefect."""

import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill
from tokenmill.cli import running
from tokenmill.cli.main import COMMANDS, main
from tokenmill.errors import TokenmillError
from tokenmill.flows.job_files import deployable_job, read_job
from tokenmill.flows.plan import make_plan
from tokenmill.job import Job

DEPLOYMENTS = Path(__file__).parents[2] / "deployments"


@pytest.fixture
def job_of(monkeypatch):
    """The job that a command line hands to its flow."""

    def parse(*words):
        jobs = []
        monkeypatch.setattr(running, "run_flow", lambda name, job, with_prefect: jobs.append(job))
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


def test_a_job_file_is_not_taken_for_a_corpus(capsys):
    assert main(["run", str(DEPLOYMENTS / "sample.yaml")]) == 1
    assert "Give it with --config" in capsys.readouterr().err


def test_all_conditions_apply(job_of, tmp_path):
    (tmp_path / "job.yaml").write_text("where: a\nsources: [{path: a.txt, where: [b, c]}]")
    job = job_of("select", "--config", tmp_path / "job.yaml", "--where", "d", "--where", "e")
    assert job.resolved_sources()[0].where == ["a", "d", "e", "b", "c"]


@pytest.mark.parametrize("command", ["select", "train", "extend", "prune", "tokenize", "run"])
def test_one_job_file_serves_every_command(job_of, tmp_path, command):
    (tmp_path / "a.txt").write_text("one two\n")
    tokenmill.train(tmp_path / "a.txt", vocab_size=262, out=tmp_path / "old", progress=False)
    (tmp_path / "job.yaml").write_text(
        "sources: [{path: a.txt, share: 1, sample: 0.5, on_error: stop}]\non_error: skip\nseed: 3\nout: new\n"
        "like: llama3\nvocab_size: 258\ntokenizer: old/tokenizer\nadd_eos: true\n"
        + "new_tokens: 5"
        * (command == "extend")
    )
    job = job_of(command, "--config", tmp_path / "job.yaml", *["--vocab-size", 999] * (command == "train"))
    assert make_plan(command, job).sources[0].sample == (0.5 if command in ("train", "extend", "prune") else 1)


def test_superwords_keep_the_jobs_seed_beside_those_of_the_sources(job_of, tmp_path):
    (tmp_path / "job.yaml").write_text("sources: [{path: a.txt, validation: 0.1, seed: 1}]\nsuperwords: 0.2\nseed: 7")
    assert job_of("train", "--config", tmp_path / "job.yaml").seed == 7


def test_a_templates_variables_keep_their_types(tmp_path):
    text = "hub_config: no\nchat_template_kwargs: {enable_thinking: false, budget: 5, word: 'false', more: [1.5]}"
    (tmp_path / "job.yaml").write_text(text)
    variables = {"enable_thinking": False, "budget": 5, "word": "false", "more": [1.5]}
    assert read_job(tmp_path / "job.yaml") == {"sources": [], "hub_config": "no", "chat_template_kwargs": variables}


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
        ("sources: a.txt\nsources: b.txt", "line 2, sets sources twice"),
        ("sources:\n  - path: a.txt\n    where: a\n    where: b", "line 4, sets where twice"),
        ("max_length: 128", "give max_length to data_loader.*use max_characters"),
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
        (["tokenize", "a", "--max-length", "128"], "use max_characters"),
        (["train", "a", "--keep", "x", "--keep=y"], "--keep is given twice"),
        (["train", "a", "--deduplicate", "--no-deduplicate"], "are both given"),
        (["train", "--config", "a.yaml", "--config", "b.yaml"], "--config is given twice"),
        (["ui", "--port", "99999"], "invalid port"),
    ],
)
def test_a_mistyped_word_gets_one_line(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
