# ruff: noqa: F811
import logging
import pickle

import fsspec
import pyarrow.parquet as pq
import pytest
import s3fs

from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.places import contents, everything_said, fetch, parquet_bytes, wide_table
from tests.sources.web import local_only  # noqa: F401
from tokenmill.core.places import bucket_store
from tokenmill.core.workspace.run import Run, execute_on_threads
from tokenmill.errors import TokenmillError


def test_objects_prefixes_and_globs(run, s3):
    for key in ("news/b.txt", "news/a[1].txt", "news/old/c.txt", "news/.tmp/d.txt", "news/logo.png", "newsletter.txt"):
        s3.put(key, key.encode())
    files = fetch(run, "s3://corpus/news")
    assert contents(files) == [b"news/a[1].txt", b"news/b.txt", b"news/old/c.txt"]
    assert files[2].name == "s3://corpus/news/old/c.txt"
    assert "s3://corpus/news: logo.png" in run.log.warnings[0]
    assert [file.name for file in fetch(run, "s3://corpus/news/*/c.tx?")] == ["s3://corpus/news/old/c.txt"]
    assert contents(fetch(run, "s3://corpus/news/a[1].txt")) == [b"news/a[1].txt"]


def test_objects_are_cached_by_etag(run, s3):
    s3.put("daily/1.txt", b"monday")
    s3.put("daily/2.txt", b"tuesday")
    fetch(run, "s3://corpus/daily/")
    s3.put("daily/2.txt", b"TUESDAY")
    assert contents(fetch(run, "s3://corpus/daily/")) == [b"monday", b"TUESDAY"]
    assert [record.cached for record in run.log.stages["download"].records[-2:]] == [True, False]


def test_only_the_selected_columns_are_sent_also_to_another_process(run, s3, server):
    def executor(workspace, steps, *rest):
        execute_on_threads(workspace, pickle.loads(pickle.dumps(steps)), *rest)

    s3.put("wide.parquet", content := parquet_bytes(wide_table()))
    server.sent = 0
    [file] = fetch(Run(run.workspace, run.budget, executor), "s3://corpus/wide.parquet")
    assert pq.read_table(file.path).equals(wide_table().select(["text"]))
    assert 60_000 < server.sent < 0.07 * len(content)


def test_a_failed_block_is_retried_and_a_replaced_object_noticed(run, s3, monkeypatch):
    s3.put("blocks.txt", b"0123456789")
    monkeypatch.setattr(bucket_store, "_BLOCK_BYTES", 4)
    cat_file, starts = s3fs.S3FileSystem._cat_file, []

    async def troubled(self, path, start, end):
        starts.append(start)
        if len(starts) == 2:
            s3.put("blocks.txt", b"abcdefghij")
            raise ConnectionResetError
        return await cat_file(self, path, start=start, end=end)

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", troubled)
    with pytest.raises(TokenmillError, match="changed while"):
        fetch(run, "s3://corpus/blocks.txt")
    assert starts == [0, 4, 4, 8]
    assert contents(fetch(run, "s3://corpus/blocks.txt")) == [b"abcdefghij"]


def test_credentials_and_signed_urls_stay_out_of_the_logs(run, s3, caplog, monkeypatch):
    s3.put("signed.txt", b"signed")
    url = s3.generate_presigned_url("get_object", {"Bucket": "corpus", "Key": "signed.txt"})
    monkeypatch.setenv("AWS_SESSION_TOKEN", "opensesame")
    for name in ("botocore", "aiobotocore"):
        logging.getLogger(name).setLevel(logging.NOTSET)
    caplog.set_level(logging.DEBUG)
    caplog.handler.addFilter(lambda record: record.name != "werkzeug")  # the server's own log
    files = fetch(run, [url, "s3://corpus/signed.txt"])
    assert contents(files) == [b"signed"] * 2
    said = everything_said(run, caplog, files)
    assert "Signature=" not in said and "opensesame" not in said


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://corpus/missing.txt", "nothing at s3://corpus/missing.txt"),
        ("s3://no-bucket/a/*.txt", "nothing at s3://no-bucket"),
        ("s3://key:opensesame@corpus/a.txt", "^s3://corpus/a.txt cannot take credentials"),
        ("s4://corpus/a.txt", "s4://, which is not known"),
    ],
)
def test_mistakes_are_explained(run, s3, url, message):
    with pytest.raises(TokenmillError, match=message):
        fetch(run, url)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("az", "azure"), ("abfs", "azure")])
def test_a_missing_client_names_its_extra(run, monkeypatch, scheme, extra):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(TokenmillError, match=rf"pip install '\.\[{extra}\]'"):
        fetch(run, f"{scheme}://corpus/a.txt")


def test_the_columns_to_fetch_are_chosen_for_the_whole_source(run, s3):
    table = wide_table()
    s3.put("uneven/lang=en/a.parquet", parquet_bytes(table.drop_columns("id")))
    s3.put("uneven/lang=pa/b.parquet", parquet_bytes(table.rename_columns({"text": "Text"})))
    files = fetch(run, "s3://corpus/uneven", column="text", keep="id", where="lang = 'en'")
    assert [pq.read_schema(file.path).names for file in files] == [["text"], ["id", "Text"]]


@pytest.mark.parametrize(
    "error",
    [
        OSError("Forbidden: a.jsonl\nThe caller lacks storage.objects.get."),  # as gcsfs raises it
        type("HttpResponseError", (Exception,), {"status_code": 403})("The caller lacks a role."),  # and Azure's client
    ],
)
def test_a_refusal_is_not_retried(run, monkeypatch, error):
    def refuse(filesystem, path, **options):
        asked.append(path)
        raise error

    asked = []
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.info", refuse)
    with pytest.raises(TokenmillError, match="The caller lacks .* Check the store's credentials"):
        fetch(run, "memory://corpus/a.jsonl")
    assert len(asked) == 1
