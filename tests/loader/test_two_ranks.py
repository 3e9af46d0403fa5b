"""What each framework trained on, on two real processes."""

import json
import math
import subprocess
import sys
from itertools import chain

import pytest

from tests.loader.samples import numbered, write_dataset

pytestmark = pytest.mark.slow

TRAIN_ROWS, VALIDATION_ROWS, EPOCHS = 33, 13, 3  # neither divides by the ranks or the batch


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    write_dataset(folder, numbered(TRAIN_ROWS), numbered(VALIDATION_ROWS, seed=1))
    command = [sys.executable, "-m", "tests.loader.two_ranks", folder]
    launch = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert launch.returncode == 0, launch.stderr[-6000:]
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def by_epoch(ranks, framework, split):
    """Each epoch's rows, in the order of the steps."""
    steps = [ours + theirs for ours, theirs in zip(*(rank[framework][split] for rank in ranks), strict=True)]
    length = len(steps) // EPOCHS
    return [list(chain(*steps[start : start + length])) for start in range(0, len(steps), length)]


@pytest.mark.parametrize(
    "framework", ["ddp", "lightning", "lightning, made early", "data module", "accelerate", "trainer"]
)
def test_each_epoch_covers_the_data_once_in_a_new_order(ranks, framework):
    epochs = by_epoch(ranks, framework, "train")
    assert [sorted(rows) for rows in epochs] == [list(range(TRAIN_ROWS))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS
    assert ranks[0][framework]["weights"] == ranks[1][framework]["weights"]


@pytest.mark.parametrize("framework", ["lightning", "data module", "trainer"])
def test_a_resumed_run_sees_the_rest_and_ends_with_the_same_weights(ranks, framework):
    for whole in (rank[framework] for rank in ranks):
        assert len(whole["resumed"]) >= 3
        for checkpoint, resumed in whole["resumed"].items():
            assert resumed["train"] == whole["train"][int(checkpoint.split("-")[1]) :], checkpoint
            assert resumed["weights"] == pytest.approx(whole["weights"], rel=1e-7), checkpoint


def test_trainer_refuses_a_checkpoint_of_another_order(ranks):
    assert all("seed was 0 when its state was saved, and is 1 now" in rank["trainer"]["refusal"] for rank in ranks)


def test_lightning_validates_each_row_once_in_order(ranks):
    assert by_epoch(ranks, "data module", "validation") == [list(range(VALIDATION_ROWS))] * EPOCHS


def test_trainer_predicts_each_row_once_in_order(ranks):
    for result in chain(*(rank["predictions"] for rank in ranks)):
        assert result["predicted"] == list(range(VALIDATION_ROWS))
        assert result["loss"] == pytest.approx(math.log(2048), abs=0.1)  # an untrained model


def test_a_schedule_that_accelerate_would_end_early_is_refused(ranks):
    right, odd, even = ranks[0]["rates"]
    assert right == [pytest.approx([1 - step / 15 for step in range(15)]), None]
    assert odd[0] == [1] and "multiply its steps by accelerator.num_processes" in odd[1]
    assert even[0][5:] == [0] and min(even[0][:5]) > 0 and "it is over after 5 updates" in even[1]


def test_the_halves_of_one_model_get_the_same_batches(ranks):
    ours, theirs = (rank["tensor parallel"] for rank in ranks)
    assert ours == theirs and ours["model="] == ours["trainer"] and ours["gathered"] == [0, 1, 2]
    assert sorted(chain(*ours["trainer"])) == list(range(TRAIN_ROWS))
