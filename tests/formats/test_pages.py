import bz2
import gzip
import os
import shutil
import sys
import zlib
from functools import partial

import brotli
import psutil
import pyarrow.parquet as pq
import pytest
from resiliparse.extract.html2text import extract_plain_text

import tokenmill
from tests.selection.selecting import select, texts, write
from tokenmill import TokenmillError
from tokenmill.corpus.formats.extraction import MAX_PAGE_BYTES

DATE = "2024-05-01T10:00:00Z"
TEXT = "Otters hold hands while they sleep, so that none drifts away."
CZECH = "Příliš žluťoučký kůň úpěl ďábelské ódy."


def page(text=TEXT, head=""):
    return f"<html><head>{head}</head><body><nav><a href='/'>Home</a></nav><main><p>{text}</p></main></body></html>"


def record(kind, block, content_type="application/http; msgtype=response", url="https://a.example/", more=""):
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: {DATE}\r\n{more}"
        f"Content-Type: {content_type}\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def response(body, *headers, status=200, **options):
    lines = [f"HTTP/1.1 {status} Status", *(headers or ["Content-Type: text/html"]), "", ""]
    return record("response", "\r\n".join(lines).encode() + (body.encode() if type(body) is str else body), **options)


def chunked(body):
    parts = [body[start : start + 40] for start in range(0, len(body), 40)]
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


PACKINGS = {
    "a.warc": b"".join,
    "a.warc.gz": lambda records: b"".join(map(gzip.compress, records)),
    "whole.warc.gz": lambda records: gzip.compress(b"".join(records)),
    "a.warc.bz2": lambda records: bz2.compress(b"".join(records)),
    "no_suffix": b"".join,
}


@pytest.mark.parametrize("name", PACKINGS)
def test_a_page_is_a_row_with_its_text_address_and_date(tmp_path, name):
    records = [response(page(f"{TEXT} {n}"), url=f"<https://a.example/{n}>") for n in range(3)]
    path = write(tmp_path / name, PACKINGS[name](records))
    rows = select(path, keep="url,date", where="url NOT LIKE '%/1'").table().to_pylist()
    assert rows == [{"text": f"{TEXT} {n}", "url": f"https://a.example/{n}", "date": DATE} for n in (0, 2)]


def test_a_wet_file_gives_its_texts_as_they_are(tmp_path):
    records = [
        record("warcinfo", b"x: y", "application/warc-fields"),
        record("conversion", b"a <b>\nc\n", "text/plain"),
    ]
    path = write(tmp_path / "a.warc.wet.gz", PACKINGS["a.warc.gz"](records))
    assert select(path, keep="url").table().to_pylist() == [{"text": "a <b>\nc\n", "url": "https://a.example/"}]
    assert texts(path.rename(tmp_path / "a.gz"), format="wet") == ["a <b>\nc\n"]


def test_an_html_file_is_a_page_unless_it_is_read_as_text(tmp_path):
    path = write(tmp_path / "a.htm", page())
    assert select(path, keep="url").table().to_pylist() == [{"text": TEXT, "url": None}]
    assert texts(path, format="text") == [page()]
    assert texts(write(path, page(CZECH).encode("cp852")), encoding="cp852") == [CZECH]


def test_records_without_text_are_counted_and_can_be_shown(tmp_path):
    records = [
        record("request", b"GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request"),
        record("response", b"a.example. 60 IN A 127.0.0.1", "text/dns"),
        response(b"\x89PNG", "Content-Type: image/png"),
        response(b"%PDF-1.7"),
        response(page(), more="WARC-Identified-Payload-Type: application/rss+xml\r\n"),
        response(page("Not found"), status=404),
        response(page(), "X-Long: " + "a" * 100_000),
        response("<script>start()</script>", url="https://a.example/app"),
        response(page("a " * MAX_PAGE_BYTES)),
        response(gzip.compress(b" " * 2 * MAX_PAGE_BYTES), "Content-Type: text/html", "Content-Encoding: gzip"),
        response("<div>" * 100_000),
        response(page()),
        response(page(), "Server: says no type"),
        record("resource", page().encode(), "text/html"),
    ]
    result = tokenmill.select(write(tmp_path / "a.warc", b"".join(records)), tmp_path / "out")
    assert pq.read_table(result.files[0])["text"].to_pylist() == [TEXT] * 3
    assert result.dropped == {"not_a_page": 7, "no_text": 1, "page_too_large": 3}


def test_http_codings_are_undone(tmp_path):
    body = page().encode()
    sent = [
        (chunked(body), "Transfer-Encoding: chunked"),
        (chunked(body + b" " * 20)[:-12], "Transfer-Encoding: chunked"),
        (chunked(gzip.compress(body)), "Transfer-Encoding: chunked\r\nContent-Encoding: x-gzip"),
        (zlib.compress(body), "Content-Encoding: deflate"),
        (brotli.compress(body), "Content-Encoding: br"),
        (body, "Transfer-Encoding: chunked\r\nContent-Encoding: gzip"),
        (body, "Content-Encoding: UTF-8"),
    ]
    records = [response(content, "Content-Type: text/html", header) for content, header in sent]
    assert texts(write(tmp_path / "a.warc", b"".join(records))) == [TEXT] * len(sent)


def test_a_page_is_decoded_as_it_or_its_server_says(tmp_path):
    meta = page(CZECH, '<meta charset="windows-1250">').encode("cp1250")
    sent = [
        (page(CZECH).encode("iso8859-2"), '; charset="ISO-8859-2"'),
        (meta, ""),
        (meta, "; charset=utf-8"),
        (meta, "; charset=nonsense"),
        (page(CZECH).encode(), "; charset=iso-8859-1"),
        (page(CZECH).encode("utf-16"), "; charset=iso-8859-1"),
        ((page(CZECH) + "<!-- ž").encode()[:-1], "; charset=utf-8"),
    ]
    records = [response(body, f"Content-Type: text/html{charset}") for body, charset in sent]
    assert texts(write(tmp_path / "a.warc", b"".join(records))) == [CZECH] * len(sent)


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_a_cut_file_stops_the_run(tmp_path, name):
    first, content = (PACKINGS[name]([response(page(TEXT * 20)), response(page())][:count]) for count in (1, 2))
    for end in range(len(first) + 1, len(content) - 4, 23):
        with pytest.raises(TokenmillError, match=f"{name} is cut short or damaged"):
            select(write(tmp_path / name, content[:end]), on_error="skip")


def test_all_workers_extract_one_file_and_leave_no_process(tmp_path):
    pages = [page(f"{n} {TEXT}</p><p>" * 200) for n in range(400)]
    path = write(tmp_path / "a.warc", b"".join(map(response, pages)))
    before = set(psutil.Process().children())
    child_seconds = psutil.Process().cpu_times().children_user
    result = tokenmill.select(path, tmp_path / "out", workers=2)
    assert pq.read_table(result.files)["text"].to_pylist() == [
        extract_plain_text(html, main_content=True) for html in pages
    ]
    assert psutil.Process().cpu_times().children_user > child_seconds
    assert set(psutil.Process().children()) <= before


def test_a_process_that_dies_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.corpus.formats.web_pages.partial", lambda *_: partial(os._exit, 7))
    with pytest.raises(TokenmillError, match="extracted pages of .*a.warc ended with status 7"):
        select(write(tmp_path / "a.warc", response(page(TEXT * 20_000))), workers=2)


def test_pages_are_extracted_where_no_process_can_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    html = page(TEXT * 20_000)
    result = tokenmill.select(write(tmp_path / "a.warc", response(html)), tmp_path / "out", workers=2)
    assert pq.read_table(result.files)["text"].to_pylist() == [extract_plain_text(html, main_content=True)]


def test_a_missing_extra_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    with pytest.raises(TokenmillError, match=r"a.html needs .*\.\[crawl\]"):
        select(write(tmp_path / "a.html", page()))
    with pytest.raises(TokenmillError, match=r"needs .*\.\[crawl\]"):  # before it is looked for
        tokenmill.select(tmp_path / "later/*.warc.gz", tmp_path / "out")
