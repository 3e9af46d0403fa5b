"""A transform runs on each text, and its step is redone exactly when its code changes."""

import os
import pickle
import re
import subprocess
import sys
import threading
from functools import partial

import pytest

import tokenmill
from tests.provenance.showing import places, shown
from tests.selection.selecting import jsonl, parquet, select, texts, write
from tokenmill import TokenmillError
from tokenmill.selection.transforms import code_key, load_transform


def test_a_transform_changes_and_drops_texts(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"text": ["one", "drop", None, "blank", "x", "é"]})
    results = {"one": "One!", "drop": None, "blank": "", "x": "y", "é": "éé"}
    result = tokenmill.select(path, tmp_path / "out", transform=results.__getitem__, min_characters=2, progress=False)
    assert places(shown(tmp_path / "out")) == [("a.parquet", 0, "One!"), ("a.parquet", 5, "éé")]
    assert result.dropped == {"transform": 1, "null": 1, "empty": 1, "too_short": 1}
    assert places(shown(tmp_path / "out", "--dropped", "transform")) == [("a.parquet", 1, "drop")]


def test_an_edit_to_the_file_or_what_it_uses_redoes_the_step(tmp_path):
    path = write(tmp_path / "a.txt", "one\n")
    code = "import pathlib, marks\nend = pathlib.Path(__file__).with_name('end').read_text()\n"
    code += "def fix(text):\n    return marks.mark(text) + end + '1'\n"
    files = {"clean.py": code, "marks.py": "def mark(text):\n    return text + 'a'\n", "end": "."}
    for name, content in files.items():
        write(tmp_path / name, content)
    selecting = partial(select, path, transform=f"{tmp_path}/clean.py:fix")
    assert selecting().texts() == ["onea.1"]
    assert not selecting().redone
    for name, old, new, text in [
        ("clean.py", "'1'", "'2'", "onea.2"),
        ("marks.py", "'a'", "'b'", "oneb.2"),
        ("end", ".", "!", "oneb!2"),
    ]:
        write(tmp_path / name, files[name].replace(old, new))
        assert selecting().texts() == [text]


NOTEBOOK = """
import functools, re, threading
WORDS = {"a", "b", "c", "d"}
PATTERN = re.compile("x+")
class Fixer:
    lock = threading.Lock()
    def __init__(self):
        self.lock, self.mark = threading.Lock(), "mark"
    def apply(self, text):
        return text.strip() + self.mark
FIXER = Fixer()
@functools.cache
def helper(text, end="end"):
    return helper(text[1:]) if text else end
def make(suffix):
    return lambda t: helper(FIXER.apply(PATTERN.sub("", t))) + suffix if t in WORDS else [w.lower() for w in t]
fix = make("closure")
"""


def key_of(code):
    namespace = {"__name__": "__main__"}
    exec(code, namespace)
    return code_key(namespace["fix"])


@pytest.mark.parametrize("edit", ['"d"', "x+", '"mark"', "strip", '"end"', "[1:]", "closure", "lower"])
def test_the_key_of_a_function_follows_all_that_it_refers_to(edit):
    changed = {"strip": "title", "[1:]": "[2:]", "lower": "upper"}.get(edit, edit[:1] + "z" + edit[1:])
    assert key_of(NOTEBOOK) == key_of("\n\n" + NOTEBOOK) != key_of(NOTEBOOK.replace(edit, changed))


def test_the_key_is_the_same_in_every_process():
    code = f"{NOTEBOOK}\nfrom tokenmill.selection.transforms import code_key\nprint(code_key(fix))"
    runs = [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert runs[0] == runs[1]


def test_partials_methods_and_objects_have_their_own_keys():
    lock = threading.Lock()
    functions = [str.upper, str.lower, partial(re.sub, "a", ""), partial(re.sub, "b", ""), "a".join, "b".join]
    assert len({*map(code_key, functions), code_key(lambda text: lock and text)}) == 7


def test_a_transform_from_a_file_travels_without_the_file(tmp_path, monkeypatch):
    path = write(tmp_path / "clean.py", "def fix(text):\n    return text * 2\n")
    sent = pickle.dumps(load_transform(f"{path}:fix"))
    path.unlink()
    monkeypatch.setattr("tokenmill.selection.transforms._modules", {})
    assert pickle.loads(sent).function()("a") == "aa"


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
        texts(path, transform=f"{code}:fix", shard_size=300)


def test_failing_rows_can_be_skipped(tmp_path):
    selected = select(write(tmp_path / "a.txt", "1\nx\n"), transform=lambda text: hex(int(text)), on_error="skip")
    assert (selected.texts(), selected.facts["rows"]["dropped"]) == (["0x1"], {"transform_error": 1})
    assert "ValueError" in selected.warnings


@pytest.mark.parametrize(("result", "cause"), [(5, "returned int"), (b"x", "returned bytes"), ("\ud800", "surrogate")])
def test_a_result_that_is_no_text_is_refused(tmp_path, result, cause):
    with pytest.raises(TokenmillError, match=f"row 0 .*{cause}"):
        texts(write(tmp_path / "a.txt", "one\n"), transform=lambda text: result)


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
        load_transform(setting)
