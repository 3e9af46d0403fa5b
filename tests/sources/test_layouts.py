"""Folders with a meaning are read alike on a disk, in an object store and on the Hub."""

# ruff: noqa: F811
import json
import ntpath
import os
from types import SimpleNamespace

import datasets
import deltalake
import pyarrow as pa
import pytest

from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import fetch, parquet_bytes
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill import Source
from tokenmill.corpus.sources import folders
from tokenmill.errors import TokenmillError

ROWS = parquet_bytes(pa.table({"text": ["a"]}))
PLACES = pytest.mark.parametrize("folder", ["disk", "s3", "hub"], indirect=True)


@pytest.fixture
def folder(request, run, tmp_path):
    """Writes files into a new folder, and gives the split of each that is read."""
    kind = getattr(request, "param", "disk")
    store = None if kind == "disk" else request.getfixturevalue(kind)
    top = {"disk": tmp_path.as_posix(), "s3": "s3://corpus", "hub": "hf://datasets/lab/set"}[kind]

    def read(files, pattern="", split="train", **settings):
        files = {f"{tmp_path.name}/{name}": content for name, content in files.items()}
        if kind == "hub":
            store.push("lab/set", files)
        for name, content in files.items() if kind != "hub" else ():
            if store:
                store.put(name, content)
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(content)
        root = f"{top}/{tmp_path.name}/"
        return {f.name.removeprefix(root): f.split for f in fetch(run, Source(root + pattern, split=split), **settings)}

    return read


def rows(*names):
    return dict.fromkeys(names, ROWS)


def commits(*actions, first=0):
    lines = ("\n".join(map(json.dumps, commit)).encode() for commit in actions)
    return {f"_delta_log/{version:020}.json": commit for version, commit in enumerate(lines, first)}


def add(path, **details):
    return {"add": {"path": path, **details}}


@PLACES
def test_a_saved_data_set(folder, tmp_path):
    data = datasets.Dataset.from_dict({"text": ["a"]})
    datasets.DatasetDict(test=data, train=data).save_to_disk(saved := tmp_path / "saved")
    files = {path.relative_to(saved).as_posix(): path.read_bytes() for path in saved.rglob("*.*")}
    files["train/cache-1.arrow"] = b"left by map"
    train, test = "train/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow"
    assert list(folder(files).items()) == [(train, "train"), (test, "test")]
    assert folder(files, hub_split="test") == folder(files, "test") == {test: "train"}
    assert folder(files, split="test") == {test: "test"}
    assert folder(files, "train/*.arrow") == {train: "train"}


@PLACES
def test_a_selected_folder_keeps_its_splits(folder, run):
    shards = ["part-00000.parquet", "validation/part-00000.parquet"]
    manifest = {"files": dict.fromkeys(shards, "shards") | {"report.json": "report"}}
    files = rows(*shards) | {"report.json": b"{}", ".tokenmill/manifest.json": json.dumps(manifest).encode()}
    assert folder(files) == dict(zip(shards, ["train", "validation"], strict=True))
    assert not run.log.warnings


@PLACES
def test_a_delta_table_gives_its_latest_version(folder):
    log = commits([add("a.parquet"), add("k=x%20y/b.parquet")], [{"remove": {"path": "a.parquet"}}, add("c.parquet")])
    files = log | rows("a.parquet", "k=x y/b.parquet", "c.parquet", "never committed.parquet", "_change_data/d.parquet")
    assert list(folder(files)) == list(folder(files, "**/*.parquet")) == ["c.parquet", "k=x y/b.parquet"]
    assert list(folder(files, "*.parquet")) == ["c.parquet"]


@PLACES
def test_a_partition_of_a_delta_table_gives_the_files_that_deltalake_reads(folder, tmp_path):
    def write(*texts, **options):
        rows = pa.table({"text": texts, "lang": ["en", "pa"] * (len(texts) // 2), "year": [2020] * len(texts)})
        deltalake.write_deltalake(path, rows, partition_by=["lang", "year"], **options)
        return deltalake.DeltaTable(path)

    path = tmp_path / "written"
    write("stays", "stays too", "withdrawn", "also withdrawn").delete("text = 'withdrawn'")
    write("later", "and later", mode="append").create_checkpoint()
    (table := deltalake.DeltaTable(path)).delete("text in ('later', 'also withdrawn')")
    (path / f"_delta_log/{0:020}.json").unlink()  # as cleaning the log does
    files = {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}
    live = sorted(uri.partition("/written/")[2] for uri in table.file_uris())
    english = [name for name in live if name.startswith("lang=en/")]
    assert list(folder(files)) == live and len(english) == 1 < sum("lang=en/" in name for name in files)
    for part in ("lang=en", "lang=en/year=2020/", "lang=en/*/*.parquet", "lang=e*/**/*.parquet"):
        assert list(folder(files, part)) == english
    assert list(folder(files, english[0])) == english
    with pytest.raises(TokenmillError, match="not in the latest version"):
        folder(files, next(name for name in files if name.startswith("lang=en/") and name not in live))


@pytest.mark.parametrize("part", ["", "/lang=en"])
def test_a_delta_table_with_column_mapping_is_refused(run, tmp_path, part):
    rows, mapped = pa.table({"text": ["a"], "lang": ["en"]}), {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path / "t", rows, partition_by=["lang"], configuration=mapped)
    (tmp_path / "t/lang=en").mkdir(exist_ok=True)
    (tmp_path / "t/lang=en/a.parquet").write_bytes(ROWS)
    with pytest.raises(TokenmillError, match="Delta table with column mapping"):
        fetch(run, f"{tmp_path}/t{part}")


def test_a_delta_table_starts_from_its_checkpoint(folder):
    actions = {"add": [{"path": "a.parquet"}, {"path": "b.parquet"}, None], "remove": [None, None, {"path": "z"}]}
    checkpoint = {f"_delta_log/{9:020}.checkpoint.parquet": parquet_bytes(pa.table(actions))}
    half = {f"_delta_log/{10:020}.checkpoint.0000000001.0000000002.parquet": b"being written"}
    log = checkpoint | half | commits([add("old.parquet")], [{"remove": {"path": "a.parquet"}}], first=9)
    assert list(folder(log | rows("a.parquet", "b.parquet", "old.parquet"))) == ["b.parquet"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (commits([add("a.parquet", deletionVector={"storageType": "u"})]), "Delta table with deletion vectors"),
        (commits([{"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}]), "column mapping"),
        (commits([{"protocol": {"readerFeatures": ["catalogManaged"]}}]), "the feature catalogManaged"),
        (commits([add("a.parquet")], first=3), "lacks some commits"),
        (commits([add("s3://elsewhere/a.parquet")]), "outside its folder"),
        (commits([add("gone.parquet")]), "gone.parquet is missing"),
        (commits([["not an action"]]), "a damaged log"),
        ({"metadata/v3.metadata.json": b"{}"}, "is an Iceberg table"),
        ({"t/metadata/00001-0a1b-2c.metadata.json": b"{}"}, "/t is an Iceberg table"),
        ({".hoodie/hoodie.properties": b""}, "is a Hudi table"),
    ],
)
def test_a_table_that_cannot_be_read_right_is_refused_by_name(folder, files, message):
    with pytest.raises(TokenmillError, match=message):
        folder(files | rows("a.parquet"))


@PLACES
def test_what_spark_has_not_finished_is_passed_over(folder, run):
    files = rows("part-0.parquet", "_temporary/0/part-1.parquet", "_posts/a.parquet")
    assert list(folder(files)) == list(folder(files, "**/*.parquet")) == ["_posts/a.parquet", "part-0.parquet"]
    assert all("has not finished" in warning for warning in run.log.warnings) and run.log.warnings


def test_the_card_of_a_downloaded_data_set_says_what_a_config_and_a_split_are(folder):
    en = {
        "config_name": "en",
        "data_files": [{"split": "train", "path": "en/a*"}, {"split": "held", "path": ["en/b*"]}],
    }
    card = f"---\n{json.dumps({'configs': [en, {'config_name': 'pa', 'data_dir': 'pa'}]})}\n---\n".encode()
    files = rows("en/a.txt", "en/b.txt", "pa/train.txt", "pa/test.txt") | {"README.md": card}
    assert folder(files, hub_config="en") == {"en/a.txt": "train", "en/b.txt": "held"}
    assert list(folder(files, hub_config="en", hub_split="held")) == ["en/b.txt"]
    assert list(folder(files, hub_config="pa", hub_split="test")) == ["pa/test.txt"]


def test_windows_paths_get_the_slash_that_the_rest_expects(tmp_path, monkeypatch):
    """The system's calls are those of this machine, behind Windows' way of spelling paths."""

    def spelled(function):
        return lambda path: function(os.fspath(path).replace("\\", "/"))

    (tmp_path / "c/_temporary").mkdir(parents=True)
    for name in ("a.txt", "readme.txt", "_temporary/b.txt"):
        (tmp_path / "c" / name).write_text("text")
    checks = {name: spelled(getattr(os.path, name)) for name in ("lexists", "isfile", "isdir", "realpath")}
    windows = vars(os) | {"sep": "\\", "path": SimpleNamespace(join=ntpath.join, **checks)}
    monkeypatch.setattr(folders, "os", SimpleNamespace(**windows))
    monkeypatch.chdir(tmp_path)
    assert (listing := folders.local_listing(".\\c")).root == "./c/"
    assert listing.paths == ["_temporary/b.txt", "a.txt", "readme.txt"]
