# ruff: noqa: F811
"""An output tells which version, settings and files made it."""

import hashlib
import json

import pytest
from xxhash import xxh3_128_hexdigest

import tokenmill
from tests.selection.selecting import jsonl, write
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import parquet_bytes, wide_table
from tests.sources.web import digest, local_only, web  # noqa: F401
from tokenmill.corpus.sources import fingerprints

ROWS = jsonl([{"text": "the kettle is on", "member": "ann"}, {"text": "the gate is shut", "member": "bob"}]).encode()


def record_of(source, out, **settings):
    tokenmill.select(source, out, **settings)
    return json.loads((out / ".provenance/shards/inputs.json").read_text())


def test_each_of_many_files_has_its_hash_and_a_cached_run_reads_none_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLE_NS", 0)
    files = [write(tmp_path / f"corpus/{number % 2}/{number:02}.txt", f"text {number}\n") for number in range(40)]
    first = record_of(tmp_path / "corpus", tmp_path / "out", min_characters=2)
    assert (first["tokenmill_version"], first["command"]) == (tokenmill.__version__, "select")
    assert first["settings"] == {"min_characters": 2}
    assert first["sources"][0]["files"] == [
        {
            "name": f"{path.parent.name}/{path.name}",
            "bytes": path.stat().st_size,
            "split": "train",
            "hash": f"xxh3:{xxh3_128_hexdigest(path.read_bytes())}",
        }
        for path in sorted(files)
    ]
    monkeypatch.setattr(fingerprints, "_hash_small", lambda files: pytest.fail("the hashes are remembered"))
    assert record_of(tmp_path / "corpus", tmp_path / "other", min_characters=2, workers=1) == first


def test_a_large_file_has_the_hash_that_the_manual_describes(tmp_path):
    content = (b"x" * 999 + b"\n") * 17_000
    (tmp_path / "a.txt").write_bytes(content)
    segments = [xxh3_128_hexdigest(content[at : at + 16_000_000]) for at in range(0, len(content), 16_000_000)]
    [file] = record_of(tmp_path / "a.txt", tmp_path / "out")["sources"][0]["files"]
    assert file["hash"] == f"xxh3-segments:{xxh3_128_hexdigest(json.dumps([segments]).encode())}"


def test_remote_files_have_their_etags(tmp_path, web, s3, hub):
    wide = parquet_bytes(wide_table())
    s3.put("recorded/a.jsonl", ROWS)
    commit = hub.push("lab/texts", {"train.jsonl": ROWS})
    sources = [web.add("/a.jsonl", ROWS) + "?token=qzxv", web.add("/b.parquet", wide), "s3://corpus/recorded/"]
    record = record_of([*sources, "lab/texts"], tmp_path / "out", column="text")
    plain, excerpt, in_bucket, on_hub = (source["files"][0] for source in record["sources"])
    assert (plain["etag"], plain["hash"]) == (digest(ROWS), f"xxh3:{xxh3_128_hexdigest(ROWS)}")
    assert excerpt == {"name": "b.parquet", "bytes": len(wide), "split": "train", "etag": digest(wide)}
    assert in_bucket["etag"] == hashlib.md5(ROWS).hexdigest()
    assert on_hub["etag"] and record["hub_commits"] == {"lab/texts": commit}
    assert "qzxv" not in json.dumps(record)


def test_a_sources_own_settings_and_the_other_files_are_recorded_within_the_rules(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(ROWS)
    quiz = write(tmp_path / "quiz.txt", "one two three four five six seven eight nine\n")
    source = tokenmill.Source(tmp_path / "a.jsonl", name="own", where="member = 'ann'", min_characters=3)
    record = record_of(source, tmp_path / "out", decontaminate=quiz)
    assert record["settings"] == {"decontaminate": ["quiz.txt"]}
    assert record["sources"][0]["settings"] == {"where": "(not shared)", "min_characters": 3}
    assert [(file["name"], file["hash"]) for file in record["other_files"]] == [
        ("quiz.txt", f"xxh3:{xxh3_128_hexdigest(quiz.read_bytes())}")
    ]
