"""A run is killed, or its disk fills up. The earlier output stays whole, and the next run goes on from there."""

import json
import random
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest

from tests.flows.support import VICTIMS, results, work_done, write_corpus

pytestmark = pytest.mark.slow

OPTIONS = {"vocab_size": 400, "workers": 2}
STAGES = ("select", "count", "merge", "train", "tokenize")
PLACES = (*(f"partial/{stage}-" for stage in STAGES), "/out/")


@pytest.fixture(scope="module")
def known(forked, tmp_path_factory):
    """An earlier output, and an undisturbed run that replaces it."""
    folder = tmp_path_factory.mktemp("known")
    corpus = write_corpus(folder / "corpus", range(3), documents=6)
    earlier = OPTIONS | {"vocab_size": 300, "workspace": folder / "earlier-workspace"}
    assert forked.call(f"{VICTIMS}:run", corpus, folder / "earlier", earlier).returncode == 0
    out = shutil.copytree(folder / "earlier", folder / "out")
    listed = forked.call(f"{VICTIMS}:run_and_list_changes", corpus, out, OPTIONS | {"workspace": folder / "workspace"})
    return SimpleNamespace(corpus=corpus, earlier=folder / "earlier", out=out, changes=json.loads(listed.stdout))


@pytest.fixture
def out(known, tmp_path):
    return shutil.copytree(known.earlier, tmp_path / "out")


def finished_steps(workspace):
    """Without the looks at a file's columns and the notes of `publish`, which are no tasks of the run."""
    paths = (path for path in workspace.glob("*/*/record.json") if path.parts[-3] not in ("partial", "publish"))
    records = {path: path.read_bytes() for path in paths}
    return {path: record for path, record in records.items() if "planner" not in json.loads(record)["timing"]["worker"]}


def assert_rerun_mends(forked, known, out, workspace):
    kept = finished_steps(workspace)
    rerun = forked.call(f"{VICTIMS}:run", known.corpus, out, OPTIONS | {"workspace": workspace})
    assert rerun.returncode == 0, rerun.stderr
    assert results(out) == results(known.out)
    assert kept.items() <= finished_steps(workspace).items()  # a record holds its times, so none was made again
    assert sum(work_done(out).values()) == len(finished_steps(workspace)) - len(kept)


@pytest.mark.parametrize("seed", range(20))
def test_a_killed_run(forked, known, out, workspace, seed):
    place = PLACES[seed % len(PLACES)]
    number = random.Random(seed).randrange(sum(place in path for path in known.changes))
    killed = forked.call(f"{VICTIMS}:run_until_killed", known.corpus, out, OPTIONS, place, number)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    left, earlier, new = results(out), results(known.earlier), results(known.out)
    if place == "/out/":  # killed while publishing: each part is the old one or the new one
        for part in ("tokenizer/", "dataset/train/"):
            versions = [{item for item in files.items() if item[0].startswith(part)} for files in (earlier, new)]
            assert any(version <= left.items() for version in versions)
    else:
        assert left == earlier
    assert_rerun_mends(forked, known, out, workspace)


@pytest.fixture
def small_disk(tmp_path):
    """A function that gives a folder a real disk of some size, or None where that cannot be mounted."""
    folder = tmp_path / "disk"
    folder.mkdir()

    def mount(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True)

    if not shutil.which("mount") or mount("size=1m").returncode:
        yield folder, None
        return
    yield folder, lambda size: mount(f"remount,size={size}").check_returncode()
    subprocess.run(["umount", folder], check=True)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6, 0.9])
def test_a_full_workspace(forked, known, out, small_disk, share):
    workspace, resize = small_disk
    sizes = [path.stat().st_size for path in (known.out.parent / "workspace").rglob("*") if path.is_file()]
    arguments = (known.corpus, out, OPTIONS | {"workspace": workspace})
    if resize:
        resize(int(sum(sizes) * share))
        failed = forked.call(f"{VICTIMS}:run", *arguments)
        resize("64m")
    else:
        failed = forked.call(f"{VICTIMS}:run_with_small_files", *arguments, int(max(sizes) * share))
    assert failed.returncode == 1, failed.stderr
    is_refused = resize and share < 0.5 and failed.stderr.startswith("This job needs about")
    assert is_refused or failed.stderr.startswith(f"The disk that holds {workspace} is full")
    assert results(out) == results(known.earlier)
    assert_rerun_mends(forked, known, out, workspace)


def test_a_full_output_disk(forked, known, small_disk, workspace):
    disk, resize = small_disk
    out = shutil.copytree(known.earlier, disk / "out")
    shutil.copytree(known.out.parent / "workspace", workspace, dirs_exist_ok=True)
    if resize:
        resize(shutil.disk_usage(disk).used + 20_000)
        failed = forked.call(f"{VICTIMS}:run", known.corpus, out, OPTIONS)
        resize("64m")
    else:
        failed = forked.call(f"{VICTIMS}:run_with_small_files", known.corpus, out, OPTIONS, 1000)
    assert failed.stderr.startswith(f"The disk that holds {out} is full")
    assert results(out) == results(known.earlier)
    assert_rerun_mends(forked, known, out, workspace)
