import os
import subprocess
import sys
import threading
import time

import pytest

from tests.workspace.steps import doing, write, writing
from tokenmill.cli.main import main
from tokenmill.core.workspace.cleanup import list_entries, prune
from tokenmill.core.workspace.leases import running_since
from tokenmill.flows.chain import STAGES
from tokenmill.output.publishing.destinations import publish

DAY = 86400
OLD, MIDDLE, NEW = writing(b"o" * 10_000, "select"), writing(b"m" * 10_000), writing(b"n" * 10_000, "tokenize")


def last_used(space, step, days):
    os.utime(space.root / step.stage / step.key / "record.json", (time.time() - days * DAY,) * 2)


def stored(space):
    return [entry.path.name for entry in list_entries(space, STAGES)]


@pytest.fixture
def space(run):
    for step, days in ((OLD, 40), (MIDDLE, 10), (NEW, 1)):
        run.workspace.complete(step)
        last_used(run.workspace, step, days)
    return run.workspace


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["prune", "--older-than", "30d"], [MIDDLE, NEW]),
        (["--max-size", "15kB"], [NEW]),
        (["--older-than", "5w", "--max-size", "1GB"], [MIDDLE, NEW]),
        (["prune", "--all"], []),
        (["prune", "--all", "--dry-run"], [OLD, MIDDLE, NEW]),
        ([], [OLD, MIDDLE, NEW]),
    ],
)
def test_the_least_recently_used_go_first(space, options, kept):
    assert main(["cache", *options]) == 0
    assert stored(space) == [step.key for step in kept]
    assert all(space.load(step) for step in kept)


def test_the_list_gives_each_stage_and_what_outputs_share(space, tmp_path, capsys):
    publish(tmp_path, {"dataset": {"ids": space.load(NEW).path("data")}})
    main(["cache"])
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    assert list(rows)[2:] == ["select", "count", "tokenize", "total"]
    assert rows["total"][0] == "3" and 30 < float(rows["total"][1]) < 33
    assert (rows["count"][3:5], rows["tokenize"][3:5]) == (["0", "B"], ["10.0", "kB"])


@pytest.mark.parametrize("options", [["prune"], ["--older-than", "30"], ["--max-size", "big"], ["list", "--all"]])
def test_a_missing_or_wrong_limit_prunes_nothing(space, options, capsys):
    assert main(["cache", *options]) == 1
    assert capsys.readouterr().err.startswith("Error: ") and len(stored(space)) == 3


def test_outputs_and_a_users_files_are_left_alone(space, tmp_path):
    publish(tmp_path, {"dataset": {"ids": space.load(NEW).path("data")}})
    theirs = [space.root / name for name in ("train/data.txt", f"train/{'0' * 32}/data.txt", "partial/notes.txt")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    prune(space, STAGES, max_size=0)
    assert stored(space) == [] and all(path.exists() for path in theirs)
    assert (tmp_path / "ids").read_bytes() == b"n" * 10_000


def test_what_a_running_job_has_used_is_spared_until_it_ends(space, run):
    with run, run.stage("select"):
        run.execute([OLD])
        assert [entry.path.name for entry in prune(space, STAGES, max_size=0).in_use] == stored(space) == [OLD.key]
    prune(space, STAGES, max_size=0)
    assert stored(space) == []


def test_a_step_that_is_being_built_is_spared_even_without_a_lease(space):
    def work(task):
        facts = write(b"x", task)
        prune(space, STAGES, max_size=0)
        return facts

    assert space.complete(doing(work)).path("data").read_bytes() == b"x"


def test_what_a_killed_job_left_is_pruned(space):
    script = (
        "import os, pathlib, sys; from tokenmill.core.workspace.leases import lease\n"
        "with lease(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, space.root])
    assert list((space.root / "leases").iterdir())
    (space.root / "partial" / f"count-{'1' * 32}").mkdir()
    (space.root / "partial" / f"download-{'2' * 32}.resume").write_bytes(b"half")
    assert running_since(space.root) == []
    assert len(prune(space, STAGES, max_size=0).removed) == 5
    assert not [path for path in space.root.rglob("*") if path.is_file()]


def test_runs_never_lose_a_step_to_constant_pruning(space, run):
    ended, removed = threading.Event(), []

    def keep_pruning():
        while not ended.is_set():
            removed.extend(prune(space, STAGES, max_size=0).removed)

    pruner = threading.Thread(target=keep_pruning)
    pruner.start()
    try:
        for _ in range(20):
            with run, run.stage("count"):
                records = run.execute([writing(bytes([size]) * size) for size in range(1, 6)])
                assert [len(record.path("data").read_bytes()) for record in records] == [1, 2, 3, 4, 5]
            time.sleep(0.025)
    finally:
        ended.set()
        pruner.join()
    assert len(removed) > 3
