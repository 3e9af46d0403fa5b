"""Commands under a proxy, without telemetry, and with odd command lines."""

import json
import os
import sys

import psutil
import pytest

from tests.flows.support import task_count, write_corpus
from tests.sources.web import refusing_url


@pytest.mark.parametrize("scheme", ["socks5", "socks", "socks4"])
def test_a_proxy_is_not_asked_for_a_server_on_this_machine(server, forked, tmp_path, scheme):
    write_corpus(tmp_path / "corpus", [0])
    with refusing_url() as url:
        env = dict.fromkeys(["ALL_PROXY", "all_proxy", "HTTP_PROXY"], url.replace("http", scheme))
        run = server.run_of(forked.command("select", "corpus", cwd=tmp_path, env=env))
    assert run["state_name"] == "Completed" and server.finished_tasks(run, task_count(tmp_path / "out"))
    assert server.of_run("logs", run)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_text_reaches_the_server(command, server, tmp_path):
    (tmp_path / (name := os.fsdecode(b"caf\xe9.txt"))).write_text("some text")
    assert server.run_of(command("select", name))["parameters"]["job"]["sources"] == ["caf?.txt"]


def test_the_server_sends_no_telemetry(server):
    assert "PREFECT_SERVER_ANALYTICS_ENABLED" not in server.env
    for process in psutil.Process(server.pid).children():
        assert process.environ()["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"


@pytest.mark.slow
def test_a_shells_glob_of_9000_files(command, server, tmp_path):
    (folder := tmp_path / "a-folder-with-a-long-name-as-a-crawl-has-it").mkdir()
    paths = [folder / f"part-{number:05}.txt" for number in range(9000)]
    for number, path in enumerate(paths):
        path.write_text(f"document {number}")
    run = server.run_of(command("select", *paths))
    assert run["name"] == "select part-00000.txt and 8,999 more"
    assert run["parameters"]["job"]["sources"][-1] == "… and 8,900 more"
    stages = json.loads((tmp_path / "out/report.json").read_bytes())["stages"]
    assert [stage["facts"]["rows"]["kept"] for stage in stages if stage["name"] == "select"] == [9000]
