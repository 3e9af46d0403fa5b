import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pyarrow as pa
import pytest

from tests.selection.selecting import parquet, select, texts, write
from tokenmill import TokenmillError
from tokenmill.corpus.formats import archives

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
FILES = {
    "a.txt": b"one\ntwo\n",
    "b.csv": b"id,text\n1,one\n2,two\n",
    "c.tsv": b"id\ttext\n1\tone\n2\ttwo\n",
    "d.jsonl": b'{"text": "one"}\n{"text": "two"}\n',
    "e.json": b'[{"text": "one"}, {"text": "two"}]',
    "f.parquet": parquet(io.BytesIO(), {"text": ["one", "two"]}).getvalue(),
}
NOISE = random.Random(0).randbytes(20_000).hex("\n", 20).encode()


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


PACKERS = {
    "zip": zipped,
    "tar": tarred,
    "tgz": lambda members: gzip.compress(tarred(members)),
    "tar.zst": lambda members: COMPRESSORS["zst"](tarred(members)),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_format_in_every_compression(tmp_path, suffix):
    paths = [write(tmp_path / f"{name}.{suffix}", COMPRESSORS[suffix](data)) for name, data in FILES.items()]
    assert texts(*paths) == ["one", "two"] * len(FILES)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_joined_streams_are_all_read(tmp_path, suffix):
    content = b"".join(map(COMPRESSORS[suffix], [b"one\nt", b"wo\n"]))
    assert texts(write(tmp_path / f"a.txt.{suffix}", content)) == ["one", "two"]


@pytest.mark.parametrize("in_memory", [16, 1 << 20], ids=["through files", "in memory"])
@pytest.mark.parametrize("suffix", PACKERS)
def test_every_format_in_every_archive(tmp_path, monkeypatch, suffix, in_memory):
    monkeypatch.setattr(archives, "_IN_MEMORY_BYTES", in_memory)
    members = FILES | {"g/h.txt.gz": gzip.compress(FILES["a.txt"]), "i.zip": zipped({"a.txt": FILES["a.txt"]})}
    assert texts(write(tmp_path / f"a.{suffix}", PACKERS[suffix](members))) == ["one", "two"] * len(members)


def test_a_zip_is_shared_out_by_members(tmp_path):
    path = write(tmp_path / "a.zip", zipped({f"{number}.txt": f"file {number}" for number in (3, 0, 2, 1)}))
    selected = select(path, shard_size=100)
    assert selected.texts() == [f"file {number}" for number in range(4)]
    assert len(selected.redone) == 4


@pytest.mark.parametrize("suffix", ["zip", "tar"])
def test_members_that_are_not_data_are_left_out(tmp_path, suffix):
    members = {"README.txt": b"about", "__MACOSX/._a.txt": b"\0", ".hidden.txt": b"x", "a.txt": b"one", "b.png": b"x"}
    members |= {"license.csv": b"text\ntwo", "notice.jsonl": b'{"text": "three"}', "z.md": b"four"}
    selected = select(write(tmp_path / f"a.{suffix}", PACKERS[suffix](members)))
    assert selected.texts() == ["one", "two", "three", "four"]


@pytest.mark.parametrize("suffix", ["zip", "tgz"])
def test_a_malformed_row_is_named_with_its_member(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", PACKERS[suffix]({"a.txt": b"x\ny\n", "b/c.jsonl": FILES["d.jsonl"] + b"{"}))
    with pytest.raises(TokenmillError, match=f"a.{suffix}/b/c.jsonl, line 3"):
        select(path)
    assert [(row["file"], row["line"]) for row in select(path, on_error="skip").skipped] == [(f"{path}/b/c.jsonl", 3)]


@pytest.mark.parametrize("share", [0.01, 0.5, 0.7])
@pytest.mark.parametrize("suffix", [*COMPRESSORS, *PACKERS])
def test_a_cut_file_is_named_even_when_skipping(tmp_path, suffix, share):
    content = COMPRESSORS[suffix](NOISE) if suffix in COMPRESSORS else PACKERS[suffix]({"a.txt": NOISE})
    path = write(tmp_path / f"a.txt.{suffix}", content[: int(len(content) * share)])
    with pytest.raises(TokenmillError, match=f"a.txt.{suffix}.* is cut short or damaged"):
        select(path, on_error="skip")


def test_a_tar_cut_between_members_is_named(tmp_path):
    with pytest.raises(TokenmillError, match="a.tar is cut short"):
        select(write(tmp_path / "a.tar", tarred({"a.txt": b"one", "b.txt": b"two"})[:1024]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", gzip.compress(b"{}"), "it is gzip data.*Add .gz"),
        ("a.jsonl.gz", FILES["d.jsonl"], "it is not gzip data"),
        ("a.txt.gz", bz2.compress(b"x"), "it is bzip2 data"),
        ("a.csv", FILES["f.parquet"], "it is a Parquet file"),
        ("a.csv", zipped({"sheet.xml": b""}), "save a spreadsheet as CSV"),
        ("a.parquet", FILES["b.csv"], "it is not a Parquet file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", b"<!DOCTYPE html><p>Log in", "it is a web page"),
        ("a.txt", b"%PDF-1.7", "it is a PDF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_its_name_says(tmp_path, name, content, message):
    with pytest.raises(TokenmillError, match=f"{name} is not what its name says: .*{message}"):
        select(write(tmp_path / name, content))


def test_archives_nest_up_to_a_limit(tmp_path):
    content = zipped({"c.tar": tarred({"d.zip": zipped({"e.txt": b"deep"})})})
    assert texts(write(tmp_path / "b.zip", content)) == ["deep"]
    with pytest.raises(TokenmillError, match="inside 3 archives, the limit"):
        select(write(tmp_path / "a.zip", zipped({"b.zip": content})))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_zeros_between_streams_are_passed_over(tmp_path, suffix):
    content = b"".join(COMPRESSORS[suffix](line) + bytes(8) for line in (b"one\n", b"two\n"))
    assert texts(write(tmp_path / f"a.txt.{suffix}", content)) == ["one", "two"]


@pytest.mark.parametrize("offset", [0, 5, 20])
@pytest.mark.parametrize("suffix", ["bz2", "xz"])
def test_damage_in_a_later_stream_does_not_end_the_file(tmp_path, suffix, offset):
    stream = COMPRESSORS[suffix](NOISE[:999])
    content = bytearray(stream * 3)
    content[len(stream) + offset] ^= 1
    with pytest.raises(TokenmillError, match="is cut short or damaged"):
        select(write(tmp_path / f"a.txt.{suffix}", bytes(content)), on_error="skip")


def test_zstd_with_a_long_window(tmp_path):
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])  # as `zstd --long=31` writes it on a pipe
    frame = header + (len(FILES["a.txt"]) << 3 | 1).to_bytes(3, "little") + FILES["a.txt"]
    assert texts(write(tmp_path / "a.txt.zst", frame)) == ["one", "two"]


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
def test_the_side_files_of_a_webdataset_are_columns(tmp_path, suffix):
    members = {}
    for number, text in enumerate(["a cat\non a mat", "a dog"]):
        side = b'{\n "caption": "not a document",\n "width": %d\n}' % number
        members |= {f"s/{number}.jpg": b"\xff", f"s/{number}.json": side, f"s/{number}.txt": text.encode()}
    path = write(tmp_path / f"a.{suffix}", PACKERS[suffix](members))
    assert select(path, keep="json.width").table().to_pydict() == {
        "text": ["a cat\non a mat", "a dog"],
        "json.width": [0, 1],
    }
    assert texts(path, column="json.caption", where="__key__ = 's/1'") == ["not a document"]


def test_a_column_may_first_appear_late_in_an_archive(tmp_path):
    members = {f"{number:03}.txt": b"plain" for number in range(210)} | {"z.jsonl": b'{"body": "late", "id": 1}'}
    path = write(tmp_path / "a.tar", tarred(members))
    assert texts(path, column="body")[-2:] == ["plain", "late"]
    assert select(path, keep="id").table().to_pylist()[-2:] == [
        {"text": "plain", "id": None},
        {"text": "late", "id": 1},
    ]
