"""Repositories give whole files, and data beside a few scripts stays data."""

import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.formats.test_archives import PACKERS
from tests.sources.places import create, fetch
from tests.stages import perform, plan_of
from tokenmill import TokenmillError

TEXTS = {
    "mill/README.md": "# Mill\n\nIt grinds.",
    "mill/package.json": '{"name": "mill"}',
    "mill/src/train.py": "def train():\n    pass",
    "mill/test/test_train.py": "def test():\n    pass",
    "mill/tests/data/test.csv": "a,b\n1,2",
    "wheel/CMakeLists.txt": "project(wheel)\nadd_library(wheel)",
    "wheel/eval.h": "int eval();\nint dev();",
}
OTHERS = {
    "mill/.git/config": b"[core]",
    "mill/.git/objects/ab": b"x\0",
    "mill/logo.png": b"\x89PNG\r\n\x1a\n\0\0",
    "mill/tests/cut.zip": b"PK\3\4",
    "wheel/wheel": b"\x7fELF\0\0",
}
FILES = {name: text.encode() for name, text in TEXTS.items()} | OTHERS


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def documents(result):
    return {row["file"]: row["text"] for row in pq.read_table(result.files).to_pylist()}


@pytest.mark.parametrize("source", ["repos", "repos.tgz"])
def test_repositories_give_whole_files_and_count_the_others(source):
    create("repos", FILES)
    create(".", {"repos.tgz": PACKERS["tgz"](FILES)})
    result = tokenmill.select(source, "out", keep="file")
    assert documents(result) == TEXTS
    assert result.dropped == {"binary": 3, "git": 1}


def test_a_glob_with_braces_and_a_condition_on_the_path():
    create("repos", FILES)
    result = tokenmill.select("repos/**/*.{py,h}", "out", keep="file", where="file not like '%/test/%'")
    assert documents(result) == {name: TEXTS[name] for name in ("mill/src/train.py", "wheel/eval.h")}


def test_folders_that_divide_all_the_programs_are_splits(run):
    create("code", dict.fromkeys(["README.md", "train/a/test/x.py", "test/b/train.py"], b"pass"))
    splits = {file.relative: file.split for file in fetch(run, "code")}
    assert splits == {"train/a/test/x.py": "train", "test/b/train.py": "test"}


def test_a_data_set_with_its_scripts_is_no_repository(run):
    names = [".git/config", "setup.py", "load.py", "score.py", "data/train.jsonl", "data/test.jsonl"]
    splits = {file.relative: file.split for file in fetch(run, create("set", dict.fromkeys(names, b"{}")))}
    assert splits == {"data/train.jsonl": "train", "data/test.jsonl": "test"}
    assert "Left out 3 files of programs" in run.log.warnings[0]


@pytest.mark.parametrize(
    ("names", "document"),
    [
        ([".git/HEAD", "set.py", "data/a.jsonl"], None),
        (["a.json", "config.json", "set.yaml", "get.sh"], None),
        (["a.txt", "b.py", "c.h"], None),
        (["src/a.py", "test/test_a.py", "test/input.txt"], "file"),
        ([".git/HEAD", "a.py", "a.csv", "notes.txt"], "file"),
        ([".git/HEAD", "a.md", "test/b.md", "notes.txt"], "file"),
    ],
    ids=range(6),
)
def test_small_folders_are_told_apart(run, names, document):
    fetched = perform(run, plan_of(run, create("set", dict.fromkeys(names, b"{}"))), "download").stages[0].fetched
    assert fetched.sources[0].document == document and {file.split for file in fetched.files} == {"train"}


def test_a_large_table_among_programs_is_never_one_document(run):
    create("set", {"corpus.jsonl": b'{"text": "a"}\n' * 100_000, ".git/config": b"", "a.py": b"a", "b.py": b"b"})
    assert tokenmill.select("set", "out").documents == 100_002
    create("set", {f"{number}.py": b"pass" for number in range(30)})
    with pytest.raises(TokenmillError, match="most of its bytes are in data files, such as corpus.jsonl"):
        fetch(run, "set")
