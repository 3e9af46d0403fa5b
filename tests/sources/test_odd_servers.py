"""Servers that bend the rules of HTTP. The copy is the file, or there is none."""

# ruff: noqa: F811
import gzip
import itertools
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.sources.places import contents, fetch, parquet_bytes, wide_table
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.errors import TokenmillError

LINES = [f"line {number}" for number in range(2000)]
TEXT = "\n".join(LINES).encode()


@pytest.mark.parametrize("says_range", [True, False])
@pytest.mark.parametrize("content", [TEXT, TEXT[:64], parquet_bytes(wide_table().select(["text"]))], ids=range(3))
def test_a_range_that_is_sent_with_status_200(run, web, says_range, content):
    def as_200(handler):
        reply = handler.reply
        hidden = {} if says_range else {"Content-Range": None}
        handler.reply = lambda status, body, headers, cut: reply(200, body, headers | hidden, cut)

    web.on_request = as_200
    path = "/a.parquet" if content.startswith(b"PAR1") else "/a.txt"
    web.faults[path] = [None, None, 40]
    assert contents(fetch(run, web.add(path, content))) == [content]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("version", [{"ETag": None}, {"ETag": '"fixed"'}, {}], ids=["none", "fixed", "true"])
def test_a_file_that_grows_after_the_probe_comes_whole(run, web, ranges, version):
    web.ranges, web.headers = ranges, version
    web.on_request = lambda handler: len(web.requests) == 2 and web.add("/a.txt", TEXT * 2)
    assert contents(fetch(run, web.add("/a.txt", TEXT))) == [TEXT * 2]


@pytest.mark.parametrize("tags", [itertools.count, lambda: itertools.cycle("ab"), lambda: itertools.cycle("aab")])
@pytest.mark.parametrize("path", ["/a.txt", "/a.parquet"])
def test_an_etag_that_differs_between_requests(run, web, tags, path):
    tags = tags()
    web.on_request = lambda handler: web.headers.update(ETag=f'"{next(tags)}"')
    web.faults[path] = [None, 5]
    url = web.add(path, content := TEXT if path == "/a.txt" else parquet_bytes(pa.table({"text": LINES})))
    assert contents(fetch(run, url)) == contents(fetch(run, url)) == [content]


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("path", "coding", "body"),
    [
        ("/a.txt", "GZIP", gzip.compress(TEXT)),
        ("/a.txt", "x-gzip", gzip.compress(TEXT)),
        ("/a.txt", "gzip, identity", gzip.compress(TEXT)),
        ("/a.txt", "aws-chunked,gzip", gzip.compress(TEXT)),
        ("/a.txt", "deflate", zlib.compress(TEXT)),
        ("/a.txt", "zstd", zstd(TEXT)),
        ("/a.txt", "deflate, X-Gzip", gzip.compress(zlib.compress(TEXT))),
        ("/a.txt.zst", "gzip", gzip.compress(zstd(TEXT))),
        ("/a.txt", "UTF-8", TEXT),
    ],
    ids=range(9),
)
def test_any_content_encoding_gives_the_documents(web, tmp_path, path, coding, body):
    web.headers["Content-Encoding"] = coding
    tokenmill.select(web.add(path, body), tmp_path)
    assert pq.read_table(sorted(tmp_path.glob("*.parquet")))["text"].to_pylist() == LINES


def test_a_server_that_compresses_only_whole_files(run, web):
    def compress(handler):
        whole = "Range" not in handler.headers
        web.headers = {"ETag": '"same"', "Content-Encoding": "gzip" if whole else None}
        web.add("/a.txt", gzip.compress(TEXT) if whole else TEXT)

    web.on_request = compress
    assert contents(fetch(run, web.add("/a.txt", TEXT))) == [TEXT]


def test_an_encoding_that_cannot_be_decoded_is_named(run, web):
    web.headers["Content-Encoding"] = "compress"
    with pytest.raises(TokenmillError, match="Content-Encoding compress"):
        fetch(run, web.add("/a.txt", TEXT))


def test_ranges_of_many_small_row_groups_are_joined(run, web):
    table = wide_table()
    [file] = fetch(run, web.add("/wide.parquet", parquet_bytes(table, row_group_size=6)))
    assert pq.read_table(file.path).equals(table.select(["text"]))
    assert len(web.requests) == 1 + 2 + 64  # the probe, the footer, and as many ranges as cost nothing
