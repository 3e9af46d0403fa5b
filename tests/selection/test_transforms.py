"""A transform runs on each text, and its results are reused only under a code_version."""

import json
import pickle
import re
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.provenance.showing import places, shown
from tests.selection.selecting import jsonl, parquet, write
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.flows.plan import make_plan
from tokenmill.job import make_job

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")


def test_a_transform_changes_and_drops_texts(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"text": ["one", "drop", None, "blank", "x", "é"]})
    results = {"one": "One!", "drop": None, "blank": "", "x": "y", "é": "éé"}
    result = tokenmill.select(path, tmp_path / "out", transform=results.__getitem__, min_characters=2, progress=False)
    assert places(shown(tmp_path / "out")) == [("a.parquet", 0, "One!"), ("a.parquet", 5, "éé")]
    assert result.dropped == {"transform": 1, "null": 1, "empty": 1, "too_short": 1}
    assert places(shown(tmp_path / "out", "--dropped", "transform")) == [("a.parquet", 1, "drop")]


def selected(source, **settings):
    """The texts, and whether a step read the source."""
    result = tokenmill.select(source, "out", progress=False, **settings)
    [stage] = [
        stage for stage in json.loads(Path("out/report.json").read_text())["stages"] if stage["name"] == "select"
    ]
    kept = [text for file in result.files for text in pq.read_table(file)["text"].to_pylist()]
    return kept, stage["tasks"] > stage["cached"]


FILES = {
    "a.txt": "one\n",
    "clean.py": "from rules import marks\ndef fix(text):\n    return marks.mark(text) + open('end').read() + '1'\n",
    "rules/marks.py": "LETTER = open('letter').read()\ndef mark(text):\n    return text + LETTER\n",
    "letter": "a",
    "end": ".",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        write(tmp_path / name, content)


def test_a_rerun_follows_whatever_a_transform_reads():
    with pytest.warns(TokenmillWarning, match="clean.py:fix runs again in every run.*code_version"):
        assert selected("a.txt", transform="clean.py:fix") == (["onea.1"], True)
    for name, old, new, text in [
        ("clean.py", "'1'", "'2'", "onea.2"),
        ("letter", "a", "b", "oneb.2"),
        ("rules/marks.py", "text +", "'' +  ", "b.2"),
        ("end", ".", "!", "b!2"),
    ]:
        write(Path(name), FILES[name].replace(old, new))
        assert selected("a.txt", transform="clean.py:fix")[0] == [text]


@pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
def test_a_code_version_reuses_results_until_it_or_the_file_changes():
    again = partial(selected, "a.txt", transform="clean.py:fix")
    assert [again(code_version="1"), again(code_version=1)] == [(["onea.1"], True), (["onea.1"], False)]
    write(Path("end"), "!")
    assert again(code_version="2") == (["onea!1"], True)
    write(Path("clean.py"), FILES["clean.py"].replace("'1'", "'2'"))
    assert again(code_version="2") == (["onea!2"], True)


def test_namesakes_under_one_code_version_keep_their_own_results():
    sources = [tokenmill.Source("a.txt", transform=partial(re.sub, letter, "_")) for letter in "on"]
    assert selected(sources, code_version="1")[0] == ["_ne", "o_e"]
    assert selected("a.txt", code_version="1", transform=lambda text: text.upper())[0] == ["ONE"]
    assert selected("a.txt", code_version="1", transform=lambda text: text.title())[0] == ["One"]


def test_later_stages_stay_cached_and_no_copies_pile_up(workspace):
    sizes = []
    for _ in range(4):
        tokenmill.run("a.txt", "out", vocab_size=260, transform=str.upper, progress=False)
        sizes.append(len(list(workspace.glob("*/*/record.json"))))
        time.sleep(0.05)  # a run spares what was used in the same tick of the clock as its start
    stages = json.loads(Path("out/report.json").read_text())["stages"]
    redone = {stage["name"] for stage in stages if stage["tasks"] > stage["cached"]}
    assert "select" in redone and not redone & {"count", "train", "tokenize"}
    assert len(set(sizes)) == 1


def test_a_file_runs_once_however_many_sources_name_it():
    write(Path("clean.py"), "open('loads', 'a').write('x')\nfix = str.upper\nother = str.title\n")
    sources = [tokenmill.Source("a.txt", transform=f"clean.py:{name}") for name in ("fix", "other", "fix")]
    assert selected(sources)[0] == ["ONE", "One", "ONE"]
    assert Path("loads").read_text() == "x"


def test_a_transform_from_a_file_travels_without_the_file():
    write(Path("clean.py"), "open('loads', 'a').write('x')\ndef fix(text):\n    return text * 2\n")
    plan = make_plan("select", make_job({"sources": "a.txt", "transform": "clean.py:fix"}))
    sent = pickle.dumps(plan.sources[0].transform)
    Path("clean.py").unlink()
    assert [pickle.loads(sent).function()("a") for _ in range(3)] == ["aa"] * 3
    assert Path("loads").read_text() == "xx"  # once here, and once as a worker


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_an_exception_names_the_file_and_the_row(tmp_path, suffix):
    values = ["bad" if row == 170 else f"{row}" for row in range(200)]
    path = tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        parquet(path, {"text": values}, row_group_size=20)
    else:
        write(path, jsonl({"text": text} for text in values) if suffix == "jsonl" else "\n".join(["text", *values]))
    code = write(tmp_path / "clean.py", "def fix(text):\n    return hex(int(text))\n")
    with pytest.raises(TokenmillError, match=rf"a\.{suffix}, row 170 .*ValueError: .*'bad' \(clean\.py, line 2\)"):
        selected(path, transform=f"{code}:fix", shard_size=300)


def test_failing_rows_can_be_skipped(tmp_path):
    path = write(tmp_path / "a.txt", "1\nx\n")
    with pytest.warns(TokenmillWarning, match="(?s)failed on some rows.*ValueError"):
        result = tokenmill.select(path, "out", transform=lambda text: hex(int(text)), on_error="skip")
    assert (places(shown("out")), result.dropped) == ([("a.txt", 0, "0x1")], {"transform_error": 1})


@pytest.mark.parametrize(("result", "cause"), [(5, "returned int"), (b"x", "returned bytes"), ("\ud800", "surrogate")])
def test_a_result_that_is_no_text_is_refused(tmp_path, result, cause):
    with pytest.raises(TokenmillError, match=f"row 0 .*{cause}"):
        selected(write(tmp_path / "a.txt", "one\n"), transform=lambda text: result)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("clean.py", "does not name a function"),
        ("missing.py:fix", "Cannot read"),
        ("clean.py:fox", 'no function "fox". Its functions: fix'),
        ("clean.py:number", "not a function"),
        ("broken.py:fix", "SyntaxError"),
        ("no_such_module:fix", "Cannot import"),
    ],
)
def test_a_transform_that_cannot_be_loaded_is_refused(tmp_path, monkeypatch, setting, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "clean.py", "number = 1\ndef fix(text):\n    return text\n")
    write(tmp_path / "broken.py", "def fix(:\n")
    with pytest.raises(TokenmillError, match=cause):
        selected("clean.py", transform=setting)
