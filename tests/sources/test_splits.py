"""Files that are named as splits, and cards: held-out rows never reach train, wherever the files lie."""

# ruff: noqa: F811
import json
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.formats.test_archives import PACKERS
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import create, fetch
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill import Source, TokenmillError

LAYOUTS = [
    ["train.jsonl", "test.jsonl"],
    ["training.jsonl", "dev.jsonl", "eval.jsonl"],
    ["en.train.0.jsonl", "en.train.1.jsonl", "en.valid.jsonl", "my_test_set.jsonl"],
    ["train/a.jsonl", "train/test_1.jsonl", "test/deep/train_1.jsonl"],
    ["en/train_v2/a.jsonl", "en/val-2020/a.jsonl", "pa/train1/a.jsonl"],
    ["data/train-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl", "data/dev-00000-of-00001.jsonl"],
    ["latest.jsonl", "contest/a.jsonl", "tests/b.jsonl", "trainer.jsonl"],
]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*names):
    """Each file has one row, with its name."""
    return {name: json.dumps({"text": name}).encode() + b"\n" for name in names}


def card(*configs):
    return {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}


def selected(source, **settings):
    tokenmill.select(source, "out", **settings)
    found = {}
    for path in sorted(Path("out").rglob("part-*.parquet")):
        found.setdefault(path.parent.name.replace("out", "train"), []).extend(pq.read_table(path)["text"].to_pylist())
    return found


def loaded(folder, *config):
    return {split: list(rows["text"]) for split, rows in datasets.load_dataset(folder, *config, cache_dir="c").items()}


def splits(run, source, **settings):
    return {file.relative or file.name: file.split for file in fetch(run, source, **settings)}


@pytest.mark.parametrize("names", LAYOUTS, ids=range(len(LAYOUTS)))
def test_names_give_the_splits_of_datasets(names):
    expected = {split: sorted(texts) for split, texts in loaded(create("set", rows(*names))).items()}
    create(".", {"set.zip": PACKERS["zip"]({f"training_set/{name}": row for name, row in rows(*names).items()})})
    assert selected("set") == selected("set/**/*.jsonl") == selected("set.zip") == expected


@pytest.mark.parametrize("place", ["tgz", "nested", "bucket", "archive in a bucket", "archive on the hub"])
def test_splits_are_found_anywhere(request, place):
    files, expected = rows("train.jsonl", "test.jsonl"), {"train": ["train.jsonl"], "test": ["test.jsonl"]}
    packed = {"all.tgz": PACKERS["tgz"](files)}
    if "bucket" in place:
        for name, content in (files if place == "bucket" else packed).items():
            request.getfixturevalue("s3").put(f"{place}/{name}", content)
        source = f"s3://corpus/{place}"
    elif "hub" in place:
        request.getfixturevalue("hub").push(source := "lab/set", {"all.zip": PACKERS["zip"](files)})
    else:
        source = create("set", packed if place == "tgz" else {"outer.zip": PACKERS["zip"](packed)})
    assert selected(source) == expected
    assert selected(source, hub_split="test") == {"train": ["test.jsonl"]}
    assert sorted(selected(source, hub_split="all")["train"]) == sorted(files)


def test_what_a_shell_makes_of_a_glob_keeps_its_splits(run):
    create("set", rows("test.jsonl", "train.jsonl"))
    assert [file.split for file in fetch(run, ["set/test.jsonl", "set/train.jsonl"])] == ["test", "train"]
    assert [file.split for file in fetch(run, ["set/test.jsonl", "set/train.jsonl"], hub_split="all")] == ["train"] * 2
    assert splits(run, "set/test.jsonl") == {"set/test.jsonl": "train"}
    assert splits(run, "set/test*") == {"test.jsonl": "train"}


def test_files_that_name_no_split(run):
    create("set", rows("corpus.jsonl", "test.jsonl"))
    assert splits(run, "set") == {"corpus.jsonl": "train", "test.jsonl": "test"}
    create("set", rows("train.jsonl", "prepare.py"))
    with pytest.raises(TokenmillError, match="set/corpus.jsonl is named as none of them"):
        fetch(run, "set")  # it may hold the test rows too
    assert splits(run, "set/{train,test}*") == {"train.jsonl": "train", "test.jsonl": "test"}
    assert splits(run, "set", hub_split="train") == {"train.jsonl": "train"}


def test_partitions_are_splits_unless_they_are_read_as_a_column():
    create("set", rows("split=train/a.jsonl", "split=test/a.jsonl"))
    assert selected("set") == {"train": ["split=train/a.jsonl"], "test": ["split=test/a.jsonl"]}
    assert selected("set", where="split = 'test'") == {"train": ["split=test/a.jsonl"]}


def test_among_many_texts_a_title_is_no_split(run):
    names = ["test_pilot.txt", "train wreck.txt", "dev/notes.txt", *(f"{number}.txt" for number in range(30))]
    assert splits(run, create("texts", rows(*names))) == dict.fromkeys(names, "train")
    create("texts", rows("test/a.txt", "shard_val.jsonl"))
    held_out = {name: split for name, split in splits(run, "texts").items() if split != "train"}
    assert held_out == {"shard_val.jsonl": "validation", "test/a.txt": "test"}


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["train.csv", "test.csv"], {"hub_split": "dev"}, 'no split "dev". Its splits: test, train'),
        (["train.csv", "test.csv"], {"split": "validation"}, 'no split "validation"'),
        (["train.csv"], {"split": "validation"}, 'no split "validation"'),
        (["test.csv"], {}, 'no split "train". Its splits: test'),
        (["a.csv"], {"hub_split": "test"}, 'no split "test", since nothing in it is named so'),
        (["a.csv"], {"hub_config": "en"}, 'no config "en", since it has no card'),
        (["a.csv"], {"hub_revision": "v1"}, "it is no data set on the Hub"),
    ],
)
def test_what_a_source_does_not_have_is_refused(run, names, settings, message):
    with pytest.raises(TokenmillError, match=message):
        fetch(run, Source(create("set", rows(*names)), **settings))


def test_a_setting_of_the_job_needs_one_source_that_it_fits(run):
    create(".", rows("set/train.csv", "set/test.csv", "a.csv"))
    assert splits(run, ["set", "a.csv"], hub_split="test") == {"test.csv": "train", "a.csv": "train"}
    with pytest.raises(TokenmillError, match='has no split "test"'):
        fetch(run, [iter(["a text"]), "a.csv"], hub_split="test")


def test_a_file_is_never_both_trained_on_and_held_out(run):
    create("set", rows("a.csv", "b.csv"))
    with pytest.raises(TokenmillError, match='set/b.csv would be both in "train" and in "validation"'):
        fetch(run, ["set", Source("set/b.csv", split="validation")])
    assert len(fetch(run, [Source("set", where="id > 9"), Source("set", where="id <= 9", split="validation")])) == 4


def test_a_card_is_followed_as_datasets_follows_it():
    held = [{"split": "train", "path": "data/big*"}, {"split": "test", "path": ["data/exam.jsonl"]}]
    configs = card(
        {"config_name": "open", "default": True, "data_files": held}, {"config_name": "pa", "data_dir": "pa"}
    )
    files = rows("data/big.jsonl", "data/exam.jsonl", "pa/train.jsonl", "pa/dev.jsonl", "unlisted.jsonl") | configs
    create(".", {"set.tar": PACKERS["tar"]({f"set-main/{name}": content for name, content in files.items()})})
    expected = loaded(create("downloads/set", files))
    for source in ("downloads/set", "downloads", "downloads/set/data", "downloads/set/data/*.jsonl", "set.tar"):
        assert selected(source) == expected
    assert selected("set.tar", hub_config="pa") == loaded("downloads/set", "pa")
    with pytest.raises(TokenmillError, match='no config "opne". Choose one with --hub-config: open, pa'):
        selected("downloads/set", hub_config="opne")


def test_several_configs_without_a_default_are_refused(run):
    files = rows("a.csv", "b.csv") | card(*({"config_name": name, "data_files": f"{name}.csv"} for name in "ab"))
    with pytest.raises(TokenmillError, match="set has several configs"):
        fetch(run, create("set", files))


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({"column_names": ["text"]}, b"warm kettle\nshut gate\n"),
        ({"sep": "^", "names": ["id", "text"], "header": None}, b"1^warm, kettle\n2^shut, gate\n"),
        ({"encoding": "cp1250", "sep": ",", "language": "cs"}, "text\npříliš\n".encode("cp1250")),
    ],
    ids=range(3),
)
def test_a_cards_options_apply_on_a_disk(options, content):
    create("set", {"rows.csv": content} | card({"config_name": "default", "data_files": "rows.csv"} | options))
    assert selected("set") == selected("set/rows.csv") == loaded("set")


def test_an_option_that_cannot_be_applied_is_refused(run):
    create("set", rows("a.csv") | card({"config_name": "default", "data_files": "a.csv", "nrows": 5}))
    with pytest.raises(TokenmillError, match="sets nrows=5, which tokenmill cannot apply"):
        fetch(run, "set")


def test_a_saved_data_set_in_an_archive():
    parts = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "held")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    create(".", {"saved.zip": PACKERS["zip"]({str(path): path.read_bytes() for path in Path("saved").rglob("*.*")})})
    assert selected("saved.zip") == {"held": ["held"], "train": ["train"]}
