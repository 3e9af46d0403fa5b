import os

import datasets
import pytest

from tests.sources.places import fetch
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.store import Workspace
from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.destinations import publish


@pytest.fixture(autouse=True)
def create(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)

    return files


def names(run, source, **settings):
    return [file.name for file in fetch(run, source, **settings)]


def splits(run, source, **settings):
    return {file.name: file.split for file in fetch(run, source, **settings)}


def test_a_folder_is_sorted_and_says_what_it_passed_over(run, create):
    create("c/b.txt", "c/a/z.CSV", "c/a.jsonl.gz", "c/.hidden.txt", "c/.git/x.txt", "c/logo.png", "c/README.md")
    assert names(run, "c") == ["c/a/z.CSV", "c/a.jsonl.gz", "c/b.txt"]
    assert run.log.warnings == ["Left out 1 file with no text in c: logo.png"]
    assert run.log.stages["download"].facts["left_out"] == {"git": 1, "hidden": 1, "paperwork": 1, "binary": 1}
    assert names(run, "c/**") == names(run, "c/*") == names(run, "c")
    assert names(run, ["c/b.txt", "c/.hidden.txt", "c/**/*.CSV"]) == ["c/b.txt", "c/.hidden.txt", "c/a/z.CSV"]


def test_every_file_that_may_hold_data_is_read(run, create):
    files = ["c/a.md", "c/b.txt", "c/notice.jsonl", "c/part-0", "c/posts.jsonl.1", "c/sheet.xlsx"]
    create(*files, "c/README.md")
    assert names(run, "c") == files
    assert names(run, "c/*.md") == ["c/README.md", "c/a.md"]
    assert names(run, "c/{a,part}*") == ["c/a.md", "c/part-0"]
    create("c/b.txt.bak")
    with pytest.raises(TokenmillError, match="c/b.txt.bak is named like a backup"):
        fetch(run, "c")


def test_what_exists_is_literal(run, create, tmp_path):
    create("a[1].jsonl", "a1.jsonl", "set[1]/x.txt", "set1/x.txt", "${HOME}.txt")
    assert names(run, ["a[1].jsonl", "a[0-9].jsonl", "${HOME}.txt"]) == ["a[1].jsonl", "a1.jsonl", "${HOME}.txt"]
    assert names(run, "set[1]/*.txt") == ["set[1]/x.txt"]
    assert fetch(run, (tmp_path / "a[1].jsonl").as_uri())[0].path == tmp_path / "a[1].jsonl"


def test_links_are_followed_but_not_in_a_loop(run, create):
    create("c/a.txt", "elsewhere/b.txt")
    os.symlink("../elsewhere", "c/linked")
    os.symlink(".", "c/loop")
    assert names(run, "c") == ["c/a.txt", "c/linked/b.txt"]
    os.symlink("gone.txt", "c/broken.txt")
    with pytest.raises(TokenmillError, match="c/broken.txt"):
        fetch(run, "c")


@pytest.mark.parametrize("out", ["c", "c/out"])
@pytest.mark.parametrize("source", ["c", "c/**", "c/**/*.*"])
def test_outputs_and_workspaces_inside_a_source_are_not_read(run, create, tmp_path, out, source):
    create("c/a.txt", "c/out/mine.txt", "c/cache/select/key/record.json", "c/older/select/key/record.json")
    Workspace.open(tmp_path / "c/older")
    dataset = ["dataset_dict.json", "train/state.json", "train/dataset_info.json", "train/0.arrow"]
    parts = {"dataset": {f"dataset/{name}": b"{}" for name in dataset}, "report": {"report.json": b"{}"}}
    publish(tmp_path / out, parts | ({"shards": {"0.parquet": b"", "validation/0.parquet": b""}} if out != "c" else {}))
    run = Run(Workspace.open(tmp_path / "c/cache"), run.budget)
    assert names(run, source, out=out) == ["c/a.txt", "c/out/mine.txt"]
    assert not run.log.warnings


def test_the_output_of_select_is_a_source(run, tmp_path):
    shards = dict.fromkeys(["1.parquet", "0.parquet", "validation/0.parquet", "skipped.jsonl"], b"")
    publish(tmp_path / "out", {"shards": shards, "report": {"report.json": b"{}", "report.html": b""}})
    held_out = {"out/validation/0.parquet": "validation"}
    for source in ("out", "out/*", "out/**/*.parquet"):
        assert splits(run, source) == {"out/0.parquet": "train", "out/1.parquet": "train"} | held_out
    assert names(run, "out/*.parquet") == names(run, "out", hub_split="train") == ["out/0.parquet", "out/1.parquet"]
    assert names(run, "out/validation") == names(run, "out/validation/*") == ["out/validation/0.parquet"]
    assert not run.log.warnings


def test_a_saved_data_set_gives_the_files_that_it_lists_with_their_splits(run, create):
    rows = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    create("saved/train/cache-123.arrow")
    train = {f"saved/train/data-0000{index}-of-00002.arrow": "train" for index in range(2)}
    assert splits(run, "saved") == splits(run, "saved/*") == train | {"saved/test/data-00000-of-00001.arrow": "test"}
    assert not run.log.warnings
    assert names(run, "saved", hub_split="test") == names(run, "saved/test") == ["saved/test/data-00000-of-00001.arrow"]
    with pytest.raises(TokenmillError, match='no split "dev". Its splits: train, test'):
        fetch(run, "saved", hub_split="dev")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("c/corpsu.txt", "There is no file or folder c/corpsu.txt. Did you mean c/corpus.txt?"),
        ("nowhere/corpus.jsonl", "There is no file or folder nowhere/corpus.jsonl"),
        ("c/*.csv", "No file matches c/"),
        ("pictures", "pictures has no file that holds data, only such as pictures/a.png"),
        ("empty", "empty has no files"),
        ("pipe", "pipe or a device"),
        ("", "empty string"),
        ("A text.\n" * 100, "If that is a text"),
        ("${NOT_SET_ANYWHERE}/a.txt", "needs the environment variable NOT_SET_ANYWHERE"),
    ],
    ids=range(9),
)
def test_mistakes_are_explained(run, create, source, message):
    create("c/corpus.txt", "pictures/a.png")
    os.mkdir("empty")
    os.mkfifo("pipe")
    with pytest.raises(TokenmillError, match=message):
        fetch(run, source)


def test_mistyped_names_beside_one_that_exists_are_no_texts(run, create):
    create("my notes/a.txt")
    with pytest.raises(TokenmillError, match="There is no file or folder old notes"):
        fetch(run, ["my notes", "old notes", "new notes"])
