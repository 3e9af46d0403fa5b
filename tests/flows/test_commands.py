"""The stage commands from end to end, against a real server."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import load_from_disk
from transformers import AutoTokenizer

import tokenmill
from tests.flows.support import (
    SAMPLE,
    VICTIMS,
    results,
    states,
    task_count,
    work_done,
    write_corpus,
)
from tests.sources.web import refusing_url, web  # noqa: F401

SMALL = ("--vocab-size", 400)
TEXTS = [" ".join(json.loads(line)["text"].split())[:300].strip() for line in SAMPLE.read_bytes().splitlines()[::12]]


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", range(2), documents=8)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_demo(command, server, out):
    done = command("run")
    run = server.run_of(done)
    assert (run["name"], run["state_name"]) == ("run sample.jsonl, 8,192 tokens like gpt2", "Completed")
    assert len(AutoTokenizer.from_pretrained(out / "tokenizer")) == 8192
    assert sum(load_from_disk(out / "dataset").num_rows.values()) == len(SAMPLE.read_bytes().splitlines())

    report = json.loads((out / "report.json").read_bytes())
    names = [stage["name"] for stage in report["stages"]]
    assert names == ["download", "select", "split", "count", "merge", "train", "tokenize", "evaluate", "publish"]
    assert all(stage["cpu_seconds"] > 0 and stage["peak_memory_bytes"] > 0 for stage in report["stages"])
    assert f"The slowest stage was {report['slowest_stage']}" in done.stdout

    artifacts = {artifact["key"]: artifact["data"] for artifact in server.of_run("artifacts", run)}
    assert artifacts.keys() - {"progress"} == {"tokenmill-stages", "tokenmill-timeline", "tokenmill-advice"}
    assert artifacts.get("progress", 100) == 100
    as_text = re.sub(r"\\(.)|[*|]", lambda found: found[1] or " ", artifacts["tokenmill-stages"])
    rows = [line.split() for line in as_text.splitlines()]
    shown = [line.split() for line in done.stdout.splitlines() if line.partition(" ")[0] in names]
    assert shown == [[name, *(cell for row in rows if row[:1] == [name] for cell in row[1:])] for name in names]
    logged = {log["task_run_id"] for log in server.of_run("logs", run) if "went to reading" in log["message"]}
    assert logged == {task["id"] for task in server.finished_tasks(run, task_count(out))}


def test_each_command_reads_every_kind_of_source_as_its_function_does(command, web, tmp_path):  # noqa: F811
    parts = [TEXTS[start::5] for start in range(5)]
    (tmp_path / "folder").mkdir()
    pq.write_table(pa.table({"text": parts[0]}), tmp_path / "folder" / "a.parquet")
    (tmp_path / "b.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in parts[1]))
    with open(tmp_path / "c.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ["text", *parts[2]])
    (tmp_path / "d.txt").write_text("\n".join(parts[3]), "utf-8")
    url = web.add("/e.txt", "\n".join(parts[4]).encode())
    sources = [*(str(tmp_path / name) for name in ("folder", "b.jsonl", "c.csv", "*.txt")), url]
    texts = [text for part in parts for text in part]

    for words in (
        ["select", "--out", "shards"],
        ["train", *SMALL],
        ["tokenize", "--tokenizer", "out/tokenizer"],
        ["extend", "--tokenizer", "out/tokenizer", "--new-tokens", 50, "--out", "extended"],
    ):
        done = command(*words, *sources)
        assert done.returncode == 0, done.stderr
    shards = sorted((tmp_path / "shards").glob("*.parquet"))
    assert [text for path in shards for text in pq.read_table(path)["text"].to_pylist()] == texts
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert list(load_from_disk(tmp_path / "out/dataset")["train"]["input_ids"]) == tokenizer(texts)["input_ids"]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "extended/tokenizer")) == 450

    tokenmill.run(sources, out=tmp_path / "called", vocab_size=400, workspace=tmp_path / "another")
    names_the_tokenizer = {"dataset/tokenmill.json": b""}
    assert results(tmp_path / "called") | names_the_tokenizer == results(tmp_path / "out") | names_the_tokenizer


def test_only_what_changed_is_redone_and_the_rest_shows_as_cached(command, server, corpus, out):
    def redone(*options):
        run = server.run_of(command("run", corpus, *options))
        seen = states(server.finished_tasks(run, task_count(out)))
        assert {state for _, state in seen} <= {"Completed", "Cached"}
        completed = {stage: count for (stage, state), count in seen.items() if state == "Completed"}
        assert completed == work_done(out)
        return {stage: count for stage, count in completed.items() if stage != "evaluate"}

    assert redone(*SMALL) == {"select": 2, "count": 2, "merge": 1, "train": 1, "tokenize": 2}
    first = results(out)
    (corpus / "0.jsonl").touch()
    assert redone(*SMALL) == {}
    assert redone("--vocab-size", 350) == {"train": 1, "tokenize": 2}

    assert redone(*SMALL) == {}
    (out / "tokenizer/tokenizer.json").unlink()
    with open(min(out.glob("dataset/train/*.arrow")), "r+b") as shard:  # it is the workspace's file too
        shard.truncate(100)
    assert redone(*SMALL) == {"tokenize": 1}
    assert results(out) == first

    write_corpus(corpus, [1], documents=7)
    write_corpus(corpus, [2], documents=7)
    assert redone(*SMALL) == {"select": 2, "count": 2, "merge": 1, "train": 1, "tokenize": 3}


def test_flows_and_functions_share_their_work(command, server, corpus, out):
    tokenmill.tokenize(corpus, tokenmill.train(corpus, vocab_size=400), out)
    tasks = server.finished_tasks(server.run_of(command("run", corpus, *SMALL)), task_count(out))
    assert {state for stage, state in states(tasks) if stage != "evaluate"} == {"Cached"}

    assert command("run", corpus, "--vocab-size", 350).returncode == 0
    assert work_done(out)
    tokenmill.run(corpus, out=out, vocab_size=350)
    assert work_done(out) == {}


def test_two_runs_at_once_share_the_work(server, forked, corpus, tmp_path):
    outs = [tmp_path / "one", tmp_path / "two"]
    both = forked.call(f"{VICTIMS}:commands_at_once", *(["run", corpus, "--vocab-size=400", "--out", o] for o in outs))
    assert both.returncode == 0, both.stderr
    assert results(outs[0]) == results(outs[1]) != {}
    assert sum(sum(work_done(out).values()) for out in outs) == task_count(outs[0])


@pytest.mark.hub
@pytest.mark.system
def test_every_warning_is_on_the_terminal_in_the_report_and_in_the_log(command, server, page, tmp_path):
    """They come from the job file, from loading the tokenizer, and from a function of the user's."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    (tmp_path / "job.yaml").write_text("tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct\nvocab_size: 400")
    (tmp_path / "mine.py").write_text("import warnings\nwarnings.warn('old', FutureWarning)\nsame = lambda text: text")
    (tmp_path / "a.txt").write_text("some text")
    report = page.context.browser.new_page()
    for words, expected in {
        "run chats.jsonl --chat messages --config job.yaml": ["so `run` trains none", "AutoTokenizer splits text"],
        "select a.txt --transform mine.py:same --out shards": ["Python gave a FutureWarning: old", "runs again"],
    }.items():
        done = command(*words.split())
        shown = [line.removeprefix("Warning: ") for line in done.stderr.splitlines() if line.startswith("Warning: ")]
        assert [sum(part in line for line in shown) for part in expected] == [1, 1], done.stderr
        page.goto(f"{server.url}/v2/runs/flow-run/{server.run_of(done)['id']}")
        for line in shown:
            page.get_by_role("log").get_by_text(line).first.wait_for()
        report.goto((tmp_path / ("shards" if "shards" in words else "out") / "report.html").as_uri())
        reported = report.locator(".callout li").all_text_contents()
        assert [text[:20] for text in reported] == [line[:20] for line in shown]


@pytest.mark.hub
def test_a_functions_report_has_the_warnings_from_before_its_stages(corpus, out):
    with pytest.warns(tokenmill.TokenmillWarning, match="AutoTokenizer splits text") as given:
        tokenmill.tokenize(corpus, "HuggingFaceTB/SmolLM2-135M-Instruct", out)
    assert len(given) == len(json.loads((out / "report.json").read_bytes())["warnings"]) == 1
    assert given[0].filename == __file__


def test_a_signed_url_never_reaches_the_server(command, server, web, out):  # noqa: F811
    url = web.add("/a.txt", b"some text")
    web.faults["/a.txt"] = [None, (403, {})]
    for status in (1, 0):
        done = command("select", f"{url}?signature=hunter22")
        assert done.returncode == status
        run = server.last_run()
        seen = [done.stdout, done.stderr, run, *(server.of_run(k, run) for k in ("logs", "artifacts", "task_runs"))]
        assert "a.txt" in run["name"] and "hunter22" not in str(seen)
    assert web.requests[-1].query == "signature=hunter22"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "missing.jsonl"], "no file or folder missing.jsonl"),
        (["run", "corpus", "--column", "body"], 'no column "body"'),
        (["run", "empty.txt"], "empty"),
        (["run", "broken.jsonl"], "broken.jsonl, line 2"),
        (["train", "corpus", "--vocab-size", 50], "The least is --vocab-size 257"),
        (["train", "corpus", "--vocab-size", "many"], "vocab_size cannot be 'many'"),
        (["train", "corpus", "--memory", "100MB"], "The least is --memory"),
        (["train", "corpus", "--out", "empty.txt/out"], "Cannot write to empty.txt/out"),
        (["train", "corpus", "--workspace", "empty.txt"], "Choose another --workspace"),
        (["train", "corpus", "--out", "theirs"], "tokenmill did not write it"),
        (["train"], "There is no source"),
        (["tokenize", "corpus"], "with --tokenizer"),
        (["extend", "corpus", "--tokenizer", "gpt2"], "--new-tokens"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_output(command, corpus, out, tmp_path, words, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n{"text": "fine"}\n')
    (theirs := tmp_path / "theirs/tokenizer/tokenizer.json").parent.mkdir(parents=True)
    theirs.write_text("mine")
    done = command(*words)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Traceback" not in done.stderr and done.stderr.count("Error") == 1
    assert done.stderr.splitlines()[-1].startswith("Error: ") and message in done.stderr.splitlines()[-1]
    assert not out.exists() and theirs.read_text() == "mine"


@pytest.mark.parametrize("option", ["PREFECT_API_URL", "--dask"])
def test_a_server_that_is_down_gets_one_message(server, forked, corpus, tmp_path, option):
    with refusing_url() as url:
        address = url.removeprefix("http://")
        words, env = [option, f"tcp://{address}"], {}
        if option == "PREFECT_API_URL":
            words, env = [], {option: f"http://{address}/api", "PREFECT_CLIENT_MAX_RETRIES": "0"}
        done = forked.command("select", corpus, *words, cwd=tmp_path, env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert address in done.stderr.splitlines()[-1] and "answer" in done.stderr.splitlines()[-1]


def test_the_password_is_found_for_our_server_and_asked_for_for_another(server, forked, corpus, tmp_path):
    env = {"PREFECT_API_URL": f"{server.url}/api"}
    assert server.run_of(forked.command("select", corpus, cwd=tmp_path, env=env))["state_name"] == "Completed"
    done = forked.command("select", corpus, cwd=tmp_path, env=env | {"PREFECT_HOME": str(tmp_path / "home")})
    assert done.returncode == 1 and "Set PREFECT_API_AUTH_STRING" in done.stderr


def test_the_users_server_has_the_whole_run_when_the_command_ends(server, forked, corpus, out, tmp_path):
    """To a command with another home, our server is as foreign as any. That home cannot be made."""
    (temporary := tmp_path / "temporary").mkdir()
    env = server.settings | {"PREFECT_HOME": str(corpus / "0.jsonl/home"), "TMPDIR": str(temporary)}
    done = forked.call(f"{VICTIMS}:command_without_prefect_loaded", "train", corpus, *SMALL, cwd=tmp_path, env=env)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    run = server.last_run()
    assert (run["name"], run["state_name"]) == ("train corpus, 400 tokens like gpt2", "Completed")
    assert states(server.of_run("task_runs", run)).total() == task_count(out) + 2
    assert len(server.of_run("artifacts", run)) >= 3 and not list(temporary.glob("tokenmill-*"))


def test_no_prefect_tells_no_server_and_gives_the_same_output(command, server, forked, corpus, out, tmp_path):
    assert command("run", corpus, *SMALL, "--workspace", "other", "--out", "expected").returncode == 0
    before, words = server.flow_runs(), ["run", corpus, *SMALL, "--no-prefect"]
    with refusing_url() as url:
        for env in ({}, {"PREFECT_API_URL": f"{url}/api", "PREFECT_HOME": str(tmp_path / "home")}):
            done = forked.call(f"{VICTIMS}:command_without_prefect_loaded", *words, cwd=tmp_path, env=env)
            assert done.returncode == 0 and "Prefect" not in done.stdout + done.stderr
    assert results(out) == results(tmp_path / "expected")
    assert server.flow_runs() == before and not (tmp_path / "home").exists()


def test_a_server_that_fails_gets_one_message(forked, web, corpus, tmp_path):  # noqa: F811
    web.add("/api/hello", b"{}")
    web.faults["/api/flows/"] = [(500, {})]
    env = {"PREFECT_API_URL": f"{web.url}/api", "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false"}
    done = forked.command("select", corpus, cwd=tmp_path, env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr and not (tmp_path / "out").exists()
    assert "Error: The Prefect server answered with status 500" in done.stderr


def test_a_flow_of_the_users_can_call_ours(server, forked, corpus, out):
    done = forked.call(f"{VICTIMS}:select_in_a_flow", {"sources": [corpus], "out": out})
    assert done.returncode == 0, done.stderr
    run = server.last_run()
    assert run["name"] == "select corpus" and run["parent_task_run_id"]
    assert len(list(out.glob("*.parquet"))) == 2


def test_pruning_everything_harms_no_output(command, corpus, out):
    assert command("run", corpus, *SMALL).returncode == 0
    before = results(out)
    rows = [line.split()[:2] for line in command("cache").stdout.splitlines()]
    # Each file has a step of select for its columns, and one for its documents.
    assert all(row in rows for row in (["select", "4"], ["count", "2"], ["merge", "1"], ["tokenize", "2"]))
    assert command("cache", "prune", "--all").stdout.endswith("is empty.\n")
    assert results(out) == before


def test_shards_that_share_a_task_are_cached_one_by_one(server, forked, out, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for number in range(8):  # of equal size
        (corpus / f"{number}.jsonl").write_text(json.dumps({"text": f"shard {number} ".ljust(987, ".")}) + "\n")
    words = ["select", corpus, "--workers", 1, "--out", out]

    def tasks_of_a_run(count):
        run = server.run_of(forked.call(f"{VICTIMS}:command_with_bundles", *words, cwd=tmp_path))
        tasks = server.finished_tasks(run, count)
        return {task["name"].replace("…/corpus/", "").partition(" · ")[0]: task["state_name"] for task in tasks}

    names = ["select 0.jsonl and 3 others", "select 4.jsonl and 1 other", "select 6.jsonl and 1 other"]
    assert tasks_of_a_run(3) == dict.fromkeys(names, "Completed")
    (corpus / "1.jsonl").write_text((corpus / "1.jsonl").read_text().replace("shard", "SHARD"))
    cached = ["select 0.jsonl and 2 others", "select 4.jsonl and 1 other", "select 6.jsonl", "select 7.jsonl"]
    assert tasks_of_a_run(5) == dict.fromkeys(cached, "Cached") | {"select 1.jsonl": "Completed"}
    assert (work_done(out), task_count(out)) == ({"select": 1}, 8)
    texts = [text for path in sorted(out.glob("*.parquet")) for text in pq.read_table(path)["text"].to_pylist()]
    assert [text[:7] for text in texts] == ["shard 0", "SHARD 1", *(f"shard {number}" for number in range(2, 8))]
