import json
import runpy
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import datasets
import pytest
from transformers import AutoTokenizer

import tokenmill
from tests.texts import SAMPLE
from tokenmill import Source, keywords
from tokenmill.flows.job_files import read_job
from tokenmill.job import Job, make_job
from tokenmill.job_kinds import KINDS
from tokenmill.settings import SourceDefaults

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
NOT_SETTINGS = {"progress", "hub_token", "length", "new_special_tokens"}
COMMANDS_ONLY = {"sources", "dask", "ray", "slurm", "cluster"}


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web.txt").write_text("aaaa aaaa\n" * 90)
    (tmp_path / "wiki.csv").write_text("title,body\n" + "x,bbbb bbbb\n" * 10)


@pytest.mark.parametrize("flow", ["run", "select", "train", "extend", "prune", "tokenize"])
def test_a_signature_shows_every_setting_that_has_an_effect(flow):
    function = getattr(tokenmill, flow)
    named = set(function.__annotations__)
    [typed] = typing.get_args(function.__annotations__["options"])
    assert set(typed.__annotations__) - NOT_SETTINGS <= set(Job.model_fields)
    assert set(Job.marked(KINDS[flow].uses)) - COMMANDS_ONLY <= named | set(typed.__annotations__)


def test_the_keywords_are_those_of_the_fields():
    writer = runpy.run_path(str(Path(__file__).parents[1] / "docs/write_keywords.py"))
    assert writer["MODULE"].read_text("utf-8") == writer["keywords"](), "run: make reference"


def test_a_source_shows_its_settings():
    assert set(keywords.SourceOptions.__annotations__) == set(SourceDefaults.model_fields)


@pytest.mark.parametrize(
    ("key", "hint"), [("colum", "column"), ("vocabsize", "vocab_size"), ("length", None), ("size", None)]
)
def test_only_a_near_miss_is_suggested(key, hint):
    with pytest.raises(tokenmill.TokenmillError) as refusal:
        make_job({key: 1})
    assert f'Did you mean "{hint}"' in str(refusal.value) if hint else "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize(
    "setting",
    [
        {"min_frequency": 10**30},
        {"max_token_length": 10**30},
        {"memory": "9" * 400},
        {"special_tokens": ["\udcff"]},
        {"out": "a\0"},
    ],
)
def test_absurd_values_are_refused(setting):
    with pytest.raises(tokenmill.TokenmillError, match=f"{next(iter(setting))} cannot be"):
        make_job(setting)


def test_an_error_holds_no_terminal_escape(tmp_path):
    (source := tmp_path / "a\x1b[35m.jsonl").write_text('{"text": "fine"}\nnot JSON\n')
    with pytest.raises(tokenmill.TokenmillError, match=r"a\\x1b\[35m"):
        tokenmill.select(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tokenmill.select("a.txt", "out", sample=0.1), "setting sample has no effect on select"),
        (lambda: tokenmill.select(Source("a.txt", sample=0.1), "out"), "source's setting sample has no effect"),
        (lambda: tokenmill.select(Source("a.txt", share=1), "out"), "source's setting share has no effect"),
        (lambda: tokenmill.select("a.txt", "out", seed=42), "seed has no effect without validation"),
        (lambda: tokenmill.select("a.txt", "out", code_version="1"), "code_version has no effect without a transform"),
        (lambda: tokenmill.select(Source("a.txt", column="a"), "out", column="b"), "every source has its own"),
        (lambda: tokenmill.train("a.txt", add_eos=True), "add_eos has no effect on train"),
        (lambda: tokenmill.train("a.txt", new_tokens=5), "new_tokens"),
        (lambda: tokenmill.tokenize("a.txt", "gpt2", "out", vocab_size=700), "vocab_size has no effect on tokenize"),
        (lambda: tokenmill.tokenize("a.txt", "gpt2", "out", max_length=128), "give max_length to data_loader"),
        (lambda: tokenmill.run("a.txt", tokenizer="gpt2", like="bert"), "like has no effect on a run that is given"),
        (lambda: tokenmill.run("a.txt", tokenizer="gpt2", like=object()), "like has no effect"),
    ],
)
def test_a_keyword_without_effect_is_refused(tmp_path, monkeypatch, call, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tokenmill.TokenmillError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_the_conditions_of_the_job_and_of_a_source_both_apply(tmp_path):
    (tmp_path / "a.csv").write_text("text,consent,n\nkept,true,1\nwithdrawn,false,1\nother,true,2\nthird,false,3\n")
    source = Source(tmp_path / "a.csv", where="n = 1 or n = 3 -- odd")
    result = tokenmill.select(source, tmp_path / "out", where=["consent", "text <> ''"], progress=False)
    assert (result.documents, result.dropped) == (1, {"where": 3})


def test_sources_inherit_what_they_do_not_set_also_through_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "min_characters: 5\nwhere: x > 1\nsources:\n"
        "  - {path: web/, share: 3, min_characters: 0}\n"
        "  - {path: 'https://u:secret@127.0.0.1/wiki.csv.gz?key=1', share: 1}\n"
        "  - {path: held.jsonl, split: validation, name: held out}\n"
    )
    sources = make_job(read_job(tmp_path / "job.yaml")).resolved_sources()
    assert [(s.name, s.split, s.share, s.min_characters, s.where) for s in sources] == [
        ("web", "train", 0.75, 0, ["x > 1"]),
        ("wiki", "train", 0.25, 5, ["x > 1"]),
        ("held out", "validation", None, 5, ["x > 1"]),
    ]
    assert sources[0].path == str(tmp_path / "web")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": [{"path": "web", "share": -1}]}, "Source web: share cannot be -1"),
        ({"sources": [{"path": "web", "share": 1}, "wiki"]}, "Source wiki has no share"),
        ({"sources": [{"path": "a", "name": "x"}, {"path": "b", "name": "x"}]}, "Two sources are named x"),
        ({"sources": [{"path": "web", "colum": "x"}]}, 'Source web: .*Did you mean "column"'),
        ({"sources": [{"name": "web"}]}, "web has no path"),
        ({"sources": ["a", "b"], "shares": "1"}, "--shares has 1 for the sources a, b"),
        ({"sources": ["a", "b"], "shares": "0,0"}, "Every source has the share 0"),
        ({"sources": ["a", "b"], "shares": "1,1", "weights": "1,2"}, "Both shares and weights"),
    ],
)
def test_bad_sources_are_refused_by_name(settings, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        make_job(settings).resolved_sources()


def test_a_source_that_is_left_empty_is_refused_by_name(texts):
    with pytest.raises(tokenmill.TokenmillError, match="Source wiki is empty.*too_short"):
        tokenmill.select(["web.txt", Source("wiki.csv", column="body", min_characters=50)], "out")


@pytest.mark.parametrize(("shares", "token"), [(None, "aa"), ([0.6, 0.4], "aa"), ([0.4, 0.6], "bb")])
def test_a_share_is_a_share_of_the_bytes_when_training(texts, shares, token):
    tokenizer = tokenmill.train(["web.txt", Source("wiki.csv", column="body")], vocab_size=258, shares=shares)
    assert tokenizer.convert_ids_to_tokens(257) == token


def test_the_arguments_of_train_new_from_iterator_work(texts):
    tokenizer = tokenmill.train(iter(["aaaa"]), vocab_size=260, length=1, new_special_tokens=["<|tool|>"])
    assert "<|tool|>" in tokenizer.all_special_tokens and len(tokenizer) == 260


def test_select_and_tokenize_return_paths_and_counts_and_the_output_can_be_moved(texts, tmp_path):
    selected = tokenmill.select("web.txt", "shards", deduplicate=True)
    assert (selected.rows, selected.documents, selected.dropped) == (90, 1, {"duplicate": 89})
    assert [path.name for path in selected.files if path.exists()] == ["part-00000.parquet"]
    tokenmill.train("web.txt", vocab_size=260, out="trained")
    result = tokenmill.tokenize("web.txt", tmp_path / "trained/tokenizer", "out")
    assert (result.documents, result.tokens, str(result.tokenizer)) == (90, 180, "out/tokenizer")
    shutil.rmtree("trained")
    shutil.move("out", "moved")
    assert str(tmp_path) not in (tmp_path / "moved/dataset/tokenmill.json").read_text()
    assert len(AutoTokenizer.from_pretrained("moved/tokenizer")) == 260


def test_tokenizing_never_replaces_a_tokenizer_that_was_trained_there(texts, tmp_path):
    tokenmill.train("web.txt", vocab_size=260, out="out")
    assert str(tokenmill.tokenize("web.txt", "out/tokenizer", "out").tokenizer) == "out/tokenizer"
    with pytest.warns(tokenmill.TokenmillWarning, match="holds another tokenizer"):
        result = tokenmill.tokenize("web.txt", tokenmill.train("web.txt", vocab_size=258), "out")
    assert [len(AutoTokenizer.from_pretrained(path)) for path in ("out/tokenizer", result.tokenizer)] == [260, 258]


def test_the_functions_import_no_prefect_or_pandas_and_export_stays_a_function(tmp_path):
    program = (
        f"import sys, tokenmill, tokenmill.trainers.exports.datasets;"
        f"tokenmill.run({str(SAMPLE)!r}, {str(tmp_path)!r}, vocab_size=300);"
        "assert callable(tokenmill.export) and not {'prefect', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    stages = [stage["name"] for stage in json.loads((tmp_path / "report.json").read_text())["stages"]]
    assert stages == ["download", "select", "count", "merge", "train", "tokenize", "evaluate", "publish"]


def test_a_setting_that_is_a_python_object_is_reported_by_its_name(texts, tmp_path):
    benchmark = datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": ["word " * 13]}))
    tokenmill.select("web.txt", "out", decontaminate=benchmark)
    assert json.loads((tmp_path / "out/report.json").read_text())["settings"]["decontaminate"] == ["DatasetDict"]
