"""What the Prefect UI shows of a run: its name, its tasks and their edges, and its logs."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.flows.support import eventually, task_count, write_corpus
from tokenmill.flows.chain import STAGES
from tokenmill.flows.run_names import run_name, run_tags
from tokenmill.job import make_job
from tokenmill.runners.executor import EDGES_PER_BATCH

pytestmark = pytest.mark.slow


def graph_of(server, run, last_stage):
    """Each task's name, without its time, and those of its upstream tasks. The UI draws the same answer."""

    def nodes():
        found = dict(server.client.get(f"/flow_runs/{run['id']}/graph-v2").raise_for_status().json()["nodes"])
        ended = {node["label"].split()[0] for node in found.values() if node["state_type"] == "COMPLETED"}
        return last_stage in ended and all(node["end_time"] for node in found.values()) and found

    found = eventually(nodes)
    names = {id_: node["label"].partition(" · ")[0] for id_, node in found.items()}
    return {names[id_]: {names[parent["id"]] for parent in node["parents"]} for id_, node in found.items()}


def stages_of(names):
    return {name.split()[0] for name in names}


def test_edges_follow_the_data_and_each_task_shows_its_time(command, server, tmp_path):
    write_corpus(tmp_path / "corpus", range(2), documents=8)
    run = server.run_of(command("run", "corpus", "--vocab-size", 400))
    graph = graph_of(server, run, "evaluate")
    assert stages_of(graph) <= set(STAGES)
    assert [name for name, upstream in graph.items() if not upstream] == ["download (nothing to do)"]
    for file in ("corpus/0.jsonl", "corpus/1.jsonl"):
        assert graph[f"count {file}"] == {f"select {file}"}
        assert graph[f"tokenize {file}"] == {f"select {file}", "train BPE, 400 tokens"}
    assert stages_of(graph["train BPE, 400 tokens"]) == {"merge"}
    assert {"count corpus/0.jsonl", "count corpus/1.jsonl"} in [graph[name] for name in graph if name[:5] == "merge"]

    tasks = server.finished_tasks(run, task_count(tmp_path / "out"))
    assert all(re.search(r" · [\d.]+ m?s$", task["name"]) and task["total_run_time"] > 0 for task in tasks)
    [train] = [task["id"] for task in tasks if task["name"].startswith("train")]
    logs = server.of_run("logs", run)
    [own] = [log["message"] for log in logs if log["task_run_id"] == train and "Finished" not in log["message"]]
    assert re.match(r"Learned 400 tokens from [\d,]+ words in ", own) and "bytes" not in own
    [stage_line] = [log["message"] for log in logs if log["message"].startswith("train: ")]
    assert stage_line.startswith("train: 400 tokens in ")

    other = server.run_of(command("run", "corpus", "--vocab-size", 350, "--min-characters", 5))
    assert (run["name"], other["name"]) == tuple(f"run corpus, {size} tokens like gpt2" for size in (400, 350))
    assert set(other["tags"]) == {"tokenmill", "vocab_size=350", "min_characters=5"}
    assert graph_of(server, other, "evaluate").keys() >= {"select corpus/0.jsonl", "train BPE, 350 tokens"}


def test_parquet_that_is_used_as_it_is_leaves_no_gap(command, server, tmp_path):
    pq.write_table(pa.table({"text": ["some words to learn from"] * 5}), tmp_path / "a.parquet")
    graph = graph_of(server, server.run_of(command("train", "a.parquet", "--vocab-size", 260)), "evaluate")
    assert stages_of(name for name, upstream in graph.items() if not upstream) == {"download"}
    assert stages_of(graph["count a.parquet"]) == {"select"}


def test_many_shards_make_few_tasks_and_edges(command, server, tmp_path):
    write_corpus(tmp_path / "corpus", range(11), documents=60)
    run = server.run_of(command("run", "corpus", "--vocab-size", 300, "--shard-size", "8kB", "--workers", 2))
    graph = graph_of(server, run, "evaluate")
    assert len(graph) < task_count(tmp_path / "out") / 3
    assert sum(map(len, graph.values())) <= EDGES_PER_BATCH * len(STAGES)
    assert stages_of(name for name, upstream in graph.items() if not upstream) == {"download"}


@pytest.mark.parametrize(
    ("flow", "settings", "name"),
    [
        ("select", {"sources": ["a/", "b/*.txt"]}, "select a and b/*.txt"),
        (
            "train",
            {"sources": list("abc"), "vocab_size": "1k,2k"},
            "train a and 2 more, 1,024 and 2,048 tokens like gpt2",
        ),
        (
            "run",
            {"sources": "http://u:pw@host/a.txt?key=pw", "tokenizer": "/x/out/tokenizer"},
            "run a.txt with out/tokenizer",
        ),
        ("extend", {"sources": [{"path": "a"}], "tokenizer": "gpt2", "new_tokens": 9}, "extend a, gpt2 plus 9 tokens"),
    ],
)
def test_a_runs_name_says_what_it_makes(flow, settings, name):
    assert run_name(flow, make_job(settings)) == name


def test_tags_hold_what_shapes_the_result_and_no_secret():
    job = make_job({"sources": "a", "deduplicate": True, "workers": 3, "out": "s3://key:secret@bucket/x"})
    assert run_tags("run", job) == ["tokenmill", "deduplicate", "out=x"]
