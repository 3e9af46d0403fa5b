# ruff: noqa: F811
import base64
import gzip
import logging
import pickle
import random
import threading
import time
import traceback
from email.utils import formatdate

import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.sources.places import contents, everything_said, fetch, parquet_bytes, wide_table
from tests.sources.web import local_only, refusing_url, web  # noqa: F401
from tokenmill.cli import running
from tokenmill.cli.main import main
from tokenmill.core.places.secrets import hide_secrets
from tokenmill.core.workspace.run import Listener, Run, execute_on_threads
from tokenmill.errors import TokenmillError

TEXT = random.Random(0).randbytes(100_000).hex().encode()
PROBE = 64
OUTAGE = [(503, {})] * 8


def test_a_file_is_fetched_once_until_its_etag_changes(run, web):
    url = web.add("/a.txt", TEXT)
    [first] = fetch(run, url)
    assert (first.path.read_bytes(), first.name, first.size, first.path.suffix) == (TEXT, url, len(TEXT), ".txt")
    assert fetch(run, url) == [first]
    assert web.sent["/a.txt"] == len(TEXT) + 2 * PROBE
    web.add("/a.txt", TEXT[::-1])
    assert contents(fetch(run, url)) == [TEXT[::-1]]


def test_files_come_in_parallel_in_order_and_with_progress(run, web, tmp_path):
    class Progress(Listener):
        sizes = []

        def advanced(self, size):
            self.sizes.append(size)

    both_asked = threading.Barrier(2, timeout=20)
    web.on_request = lambda handler: both_asked.wait()
    (tmp_path / "local.txt").write_bytes(b"local")
    sources = [web.add("/b.txt", TEXT), tmp_path / "local.txt", web.add("/a.txt", b"short")]
    files = fetch(Run(run.workspace, run.budget, listener=Progress()), sources)
    assert contents(files) == [TEXT, b"local", b"short"]
    assert [file.source for file in files] == [0, 1, 2]
    assert sum(Progress.sizes) == len(TEXT) + 5


def test_a_broken_connection_resumes_for_as_long_as_it_gains(run, web):
    web.faults["/a.txt"] = [(500, {}), None, *[10_000] * 15]
    assert contents(fetch(run, web.add("/a.txt", TEXT))) == [TEXT]
    assert web.sent["/a.txt"] == len(TEXT) + PROBE


def test_the_next_run_resumes(run, web):
    web.faults["/a.txt"] = [None, 150_000, *OUTAGE]
    with pytest.raises(TokenmillError, match="a.txt after 8 attempts: the server answered 503"):
        fetch(run, url := web.add("/a.txt", TEXT))
    assert contents(fetch(run, url)) == [TEXT]
    assert web.sent["/a.txt"] == len(TEXT) + 2 * PROBE
    assert not list((run.workspace.root / "partial").iterdir())


def test_two_versions_are_never_spliced(run, web):
    web.faults["/a.txt"] = [None, 1000]
    web.on_request = lambda handler: len(web.requests) == 3 and web.add("/a.txt", TEXT[::-1])
    with pytest.raises(TokenmillError, match="changed while"):
        fetch(run, url := web.add("/a.txt", TEXT))
    assert contents(fetch(run, url)) == [TEXT[::-1]]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(run, web, as_date):
    web.faults["/a.txt"] = [(429, {"Retry-After": formatdate(time.time() + 3, usegmt=True) if as_date else 1})]
    assert contents(fetch(run, web.add("/a.txt", TEXT))) == [TEXT]
    assert web.requests[1].time - web.requests[0].time >= 0.5


def test_a_very_long_wait_is_left_to_the_user(run, web):
    web.faults["/a.txt"] = [(429, {"Retry-After": 7200})]
    with pytest.raises(TokenmillError, match="asks to wait 120 minutes"):
        fetch(run, web.add("/a.txt", TEXT))


def test_a_short_body_is_noticed_without_a_content_length(run, web):
    web.headers["Content-Length"] = None
    web.faults["/a.txt"] = [None, 500, *[0] * 8]
    with pytest.raises(TokenmillError, match="stopped after 500 of 200,000 bytes"):
        fetch(run, web.add("/a.txt", TEXT))


@pytest.mark.parametrize("etags", [True, False])
def test_a_server_without_ranges(run, web, etags):
    web.ranges, web.etags = False, etags
    web.faults["/a.parquet"] = [None, 70_000]
    content = parquet_bytes(wide_table())
    assert contents(fetch(run, web.add("/a.parquet", content))) == [content]


def test_without_a_version_the_file_is_fetched_again_and_kept_once(run, web):
    web.etags = False
    first = fetch(run, url := web.add("/a.txt", TEXT))
    assert fetch(run, url) == first
    assert len(list((run.workspace.root / "download").iterdir())) == 1
    web.add("/a.txt", TEXT[::-1])
    assert contents(fetch(run, url)) == [TEXT[::-1]]


@pytest.mark.parametrize(
    ("path", "headers", "content", "suffixes"),
    [
        ("/get", {"Content-Disposition": 'attachment; filename="../../rows.csv"'}, TEXT, [".csv"]),
        ("/get", {"Content-Type": "application/x-ndjson; charset=utf-8"}, TEXT, [".jsonl"]),
        ("/a.txt", {"Content-Encoding": "gzip"}, gzip.compress(TEXT), [".txt", ".gz"]),
        ("/a.txt.gz", {"Content-Encoding": "gzip"}, gzip.compress(TEXT), [".txt", ".gz"]),
        ("/record.json", {}, b"[]", [".json"]),
        ("/empty.txt", {}, b"", [".txt"]),
        ("/not.parquet", {}, TEXT, [".parquet"]),
    ],
    ids=range(7),
)
def test_the_copy_is_named_for_its_format(run, web, path, headers, content, suffixes):
    web.headers = headers
    [file] = fetch(run, web.add(path, content))
    assert (file.path.suffixes, file.path.read_bytes()) == (suffixes, content)
    assert file.path.is_relative_to(run.workspace.root)


def test_wrong_addresses_are_explained(run, web):
    with pytest.raises(TokenmillError, match="gone.txt: the server answered 404 Not Found. Check the address"):
        fetch(run, f"{web.url}/gone.txt")
    assert len(web.requests) == 1
    web.headers["Content-Type"] = "text/html"
    with pytest.raises(TokenmillError, match="is a web page"):
        fetch(run, web.add("/a.txt", b"<!DOCTYPE html><p>Sign in"))
    with refusing_url() as url, pytest.raises(TokenmillError, match="after 4 attempts.*refused"):
        fetch(run, f"{url}/a.txt")


@pytest.mark.parametrize(
    ("settings", "columns"),
    [
        ({}, ["text"]),
        ({"column": "text", "keep": "id"}, ["id", "text"]),
        ({"column": "text", "where": "id > 5"}, ["id", "text"]),
        ({"column": "passages[].body"}, ["passages"]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "compression": "zstd", "write_page_index": True}])
def test_only_the_selected_columns_of_parquet_are_sent(run, web, settings, columns, options):
    table = wide_table()
    content = parquet_bytes(table, **options)
    [file] = fetch(run, web.add("/wide.parquet", content), **settings)
    assert pq.read_table(file.path).equals(table.select(columns))
    assert web.sent["/wide.parquet"] < 0.07 * len(content)


def test_columns_resume_and_outlast_a_new_condition(run, web):
    url = web.add("/wide.parquet", parquet_bytes(wide_table()))
    web.faults["/wide.parquet"] = [None] * 4 + [5000, *OUTAGE]
    with pytest.raises(TokenmillError):
        fetch(run, url)
    [file] = fetch(run, url)
    assert pq.read_table(file.path).equals(wide_table().select(["text"]))
    assert run.log.stages["download"].records[-1].facts["resumed_bytes"] > 25_000
    sent = web.sent["/wide.parquet"]
    assert fetch(run, url, where="length(text) > 3") == [file]
    assert web.sent["/wide.parquet"] == sent + PROBE


def test_a_wrong_column_is_refused_before_any_data_is_sent(run, web):
    with pytest.raises(TokenmillError, match="wide.parquet.*txet"):
        fetch(run, web.add("/wide.parquet", parquet_bytes(wide_table())), column="txet")
    assert web.sent["/wide.parquet"] < 20_000  # the footer


def test_a_new_signature_keeps_the_cache_and_another_query_does_not(run, web):
    url = web.add("/a.txt", TEXT)
    first, again, other = (fetch(run, f"{url}?id={id}&X-Amz-Signature={n}")[0] for n, id in enumerate("aab"))
    assert first.path == again.path != other.path


@pytest.mark.parametrize("form", ["plain", "hidden", "references"])
def test_secrets_reach_the_server_and_nothing_else(run, web, caplog, monkeypatch, form):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("PASSWORD", "hunter@two")
    monkeypatch.setenv("SIGNATURE", "sesame42")
    user, query = ("me:${PASSWORD}", "${SIGNATURE}") if form == "references" else ("me:hunter%40two", "sesame42")
    url = web.add("/a.txt", TEXT).replace("//", f"//{user}@") + f"?sig={query}"
    url = hide_secrets(url) if form == "hidden" else url
    said = []

    def executor(workspace, steps, *rest):
        said.extend(map(repr, steps))
        execute_on_threads(workspace, pickle.loads(pickle.dumps(steps)), *rest)

    run = Run(run.workspace, run.budget, executor)
    for faults in ([(403, {})], [None, *OUTAGE]):
        web.faults["/a.txt"] = faults
        with pytest.raises(TokenmillError) as failure:
            fetch(run, url)
        said += traceback.format_exception(failure.value)
    said.append(everything_said(run, caplog, fetch(run, url)))
    assert web.requests[-1].query == "sig=sesame42"
    assert web.requests[-1].headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter@two").decode()
    assert "HTTP Request" in said[-1]
    assert not [line for line in said if "hunter" in line or "sesame" in line]


def test_a_command_hands_prefect_no_secret_and_its_job_writes_none(web, workspace, tmp_path, monkeypatch):
    url = web.add("/a.parquet", parquet_bytes(wide_table())).replace("//", "//me:hunter22@") + "?sig=sesame42"
    jobs = []
    monkeypatch.setattr(running, "run_flow", lambda name, job, with_prefect: jobs.append(job))
    assert main(["select", url]) == 0
    tokenmill.select(jobs[0].sources, tmp_path, where="id < 5")
    [shard] = tmp_path.glob("*.parquet")
    assert pq.read_table(shard)["text"].to_pylist() == wide_table()["text"].to_pylist()[:5]
    assert web.requests[-1].query == "sig=sesame42"
    stored = {path: path.read_bytes() for path in [*tmp_path.rglob("*"), *workspace.rglob("*")] if path.is_file()}
    stored["parameters"] = jobs[0].model_dump_json().encode()
    assert not [place for place, content in stored.items() if b"hunter22" in content or b"sesame" in content]
