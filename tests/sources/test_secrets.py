# ruff: noqa: F811
import logging
import os
import subprocess
import sys

import pytest

import tokenmill
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.cli import running
from tokenmill.cli.main import main
from tokenmill.core.places.secrets import hide_secrets, scrub, unhide
from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.destinations import published


@pytest.mark.parametrize(
    "url",
    [
        "https://me:sesame@example.com/a.txt",
        "https://sesame@example.com/a.txt",
        "https://me:se@sesame@example.com/a.txt",
        "https://me:sesame/x@example.com/a.txt",
        "https://example.com/a.txt?download=true&anything=sesame",
        "https://example.com/a.txt?sesame",
        "https://me:${PASSWORD}@example.com/a.txt?sig=sesame",
        "az://example.com/a.txt?sv=1&sig=sesame",
    ],
)
def test_secrets_are_hidden_and_come_back(url):
    safe = hide_secrets(url)
    assert "sesame" not in safe + scrub(f"failed for '{url}' twice") and "example.com/a.txt" in safe
    assert hide_secrets(safe) == hide_secrets(url) == safe != hide_secrets(url + "2")
    assert unhide(safe) == url


@pytest.mark.parametrize(
    "source",
    [
        "me@home/what?.txt",
        "https://example.com:8080/@me/a.txt?download=true",
        "https://me:${PASSWORD}@example.com/a.txt?sig=${SIGNATURE}",
        "https://example.com/a.txt?${QUERY}",
        "s3://bucket/part-??.txt",
        "abfs://container@account.dfs.core.windows.net/a.txt",
        "hf://datasets/lab/news@v1/en",
    ],
)
def test_harmless_sources_stay_as_they_are(source):
    assert hide_secrets(source) == source


def test_hiding_needs_only_light_imports():
    script = "import sys, tokenmill.core.places.addresses; print({'pyarrow', 'httpx2', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("caller", ["function", "command"])
def test_a_job_leaves_the_environment_and_the_loggers_as_they_were(web, s3, tmp_path, monkeypatch, caplog, caller):
    def loggers():
        names = ("httpx2", "httpcore2.http11", "huggingface_hub.utils._http", "botocore", "aiobotocore")
        return [(logger.level, [*logger.filters]) for logger in map(logging.getLogger, names)]

    caplog.set_level(logging.DEBUG)
    url = web.add("/a.txt", b"the kettle is on").replace("//", "//me:hunter22@") + "?sig=sesame42"
    out, before = f"s3://corpus/{caller}", loggers()
    if caller == "command":
        monkeypatch.setattr(running, "run_flow", lambda name, job, with_prefect: tokenmill.select(job.sources, out))
        assert main(["select", url]) == 0
    else:
        tokenmill.select(url, out)
    assert "part-00000.parquet" in published(out) and web.requests[-1].query == "sig=sesame42"
    assert "HTTP Request" in caplog.text and "sesame42" not in caplog.text
    assert not [record for record in caplog.records if record.name == "botocore.auth"]
    assert "sesame42" not in str(os.environ) and loggers() == before


def test_an_unrelated_process_is_told_to_use_a_reference():
    with pytest.raises(TokenmillError, match=r"write \$\{NAME\}"):
        unhide("https://example.com/a.txt?hidden=0123456789ab")
