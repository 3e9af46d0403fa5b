"""A mix that changes during a run: by `phases`, or by loading a state under another one."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import tokenmill
from tests.loader.samples import log_normal, sequences, write_sources
from tokenmill import TokenmillError, TokenmillWarning, data_loader
from tokenmill.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*is repeated")

LENGTHS = {
    "web": log_normal(2500, 24, most=90),
    "code": log_normal(300, 50, most=90, seed=1),
    "wiki": log_normal(350, 12, 0.6, most=90),
}
EVERY = np.concatenate(list(LENGTHS.values()))
SOURCE_OF = np.repeat(range(3), [len(own) for own in LENGTHS.values()])
JOB = {"web": 0.7, "code": 0.2, "wiki": 0.1}
ANNEAL = {"web": 0.2, "code": 0.5, "wiki": 0.3}
PHASES = [
    {"tokens": "60k", "mix": {"web": 0.9, "code": 0.1}},
    {"tokens": 50_000, "mix": ANNEAL},
    {"tokens": 40_000},
]
MODES = {
    "rows": {"batch_size": 6},
    "tokens": {"max_tokens": 540},
    "packed": {"batch_size": 6, "max_length": 32, "pack": True},
    "whole": {"batch_size": 6, "max_length": 90, "pack": "whole"},
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("phases"), LENGTHS, JOB, eos_id=None, pad_id=len(EVERY))


def on_ranks(dataset, mode, world_size=1, state=None, **options):
    sizes = {name: value // world_size for name, value in MODES[mode].items() if name in ("batch_size", "max_tokens")}
    options = MODES[mode] | sizes | options
    loaders = [data_loader(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def tokens_of(*batches):
    ids = np.concatenate([batch["input_ids"].numpy().ravel() for batch in batches])
    return np.sort(ids[ids < len(EVERY)])


def steps(loaders, most=None):
    """The document of each token of each step, over all ranks."""
    return [tokens_of(*step) for step in zip(*(islice(loader, most) for loader in loaders), strict=True)]


def shares(tokens):
    return np.bincount(SOURCE_OF[tokens], minlength=3) / len(tokens)


def assert_no_early_repeat(taken):
    """After every step, no document has begun a pass before all of its source have ended the one before."""
    seen = np.zeros(len(EVERY), int)
    for number, step in enumerate(taken):
        seen += np.bincount(step, minlength=len(EVERY))
        firsts = np.flatnonzero(np.diff(SOURCE_OF, prepend=-1))
        lead = np.maximum.reduceat(-(-seen // EVERY), firsts) - np.minimum.reduceat(seen // EVERY, firsts)
        assert lead.max() <= 1, number


def assert_equal(taken, expected):
    assert [step.tolist() for step in taken] == [step.tolist() for step in expected]


@pytest.mark.parametrize("mode", MODES)
def test_each_phase_has_its_shares_and_no_row_repeats_early(dataset, mode):
    size = {"batch_size": 1} if mode == "whole" else {}  # a step may hold the rows of two phases
    loaders, taken = on_ranks(dataset, mode, 1 if size else 2, phases=PHASES, **size), []
    for _ in range(3):
        epoch = steps(loaders)
        ends = np.cumsum(list(map(len, epoch)))
        assert len(epoch) == len(loaders[0]) and ends[-1] == pytest.approx(150_000, rel=0.003)
        cuts = [np.abs(ends - end).argmin() + 1 for end in (60_000, 110_000)]
        phases = np.split(np.concatenate(epoch), ends[np.array(cuts) - 1])
        for tokens, mix in zip(phases, ([0.9, 0.1, 0], ANNEAL.values(), JOB.values()), strict=True):
            assert shares(tokens) == pytest.approx(list(mix), abs=0.005)
        taken += epoch
    assert_no_early_repeat(taken)
    assert [part.share for part in loaders[0].mix] == pytest.approx(np.array([92, 39, 19]) / 150)


@pytest.mark.parametrize("mode", MODES)
def test_phases_resume_exactly_also_on_other_ranks(dataset, mode):
    whole, first = (on_ranks(dataset, mode, 2, phases=PHASES) for _ in range(2))
    expected, taken = steps(whole), steps(first, 100)
    assert_equal(steps(on_ranks(dataset, mode, 2, first[0].state_dict(), phases=PHASES)), expected[100:])
    second = on_ranks(dataset, mode, 3, first[0].state_dict(), phases=PHASES)
    taken += steps(second, 90)
    taken += steps(on_ranks(dataset, mode, 1, second[0].state_dict(), phases=PHASES))
    assert np.array_equal(np.sort(np.concatenate(taken)), np.sort(np.concatenate(expected)))
    assert_no_early_repeat(taken)
    assert shares(np.concatenate(taken)[:59_000])[2] == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "earlier",
    [{"mix": {"web": 0.9, "code": 0.07, "wiki": 0.03}, "epoch_tokens": "70k"}, {"mix": False}, {"phases": PHASES}],
)
def test_a_state_loads_under_another_mix(dataset, mode, earlier):
    first = on_ranks(dataset, mode, 2, **earlier)
    taken = steps(first, 70)
    second = on_ranks(dataset, mode, 3, first[0].state_dict(), mix=ANNEAL)
    for expected in (len(second[0]) - 70, len(second[0])):
        epoch = steps(second)
        assert len(epoch) == expected
        assert shares(np.concatenate(epoch)) == pytest.approx(list(ANNEAL.values()), abs=0.005)
        taken += epoch
    assert_no_early_repeat(taken)
    assert second[0].epoch == 2


@pytest.mark.parametrize("mode", MODES)
def test_a_run_of_many_changes_resumes_exactly_and_recalls_its_steps(dataset, mode):
    mixes = [{"phases": PHASES}, {"mix": ANNEAL}, {"mix": False}, {"epoch_tokens": 9000}, {"phases": PHASES[1:]}]
    state, taken = None, []
    for mix, count in zip(mixes, (40, 30, 20, 0, 25), strict=True):
        loaders = on_ranks(dataset, mode, 1, state, **mix)
        taken += steps(loaders, count)
        state = loaders[0].state_dict()
    assert_equal([tokens_of(loaders[0].batch(step)) for step in (89, 69, 3)], [taken[89], taken[69], taken[3]])
    assert_equal([tokens_of(loaders[0].batch(24, epoch=1))], taken[-1:])  # the short epoch was over at once
    again, other = on_ranks(dataset, mode, 1, state, **mix), on_ranks(dataset, mode, 2, state, **mix)
    copy = pickle.loads(pickle.dumps(again[0]))
    rest = steps(again)
    assert_equal(steps([copy]), rest)
    assert np.array_equal(np.sort(np.concatenate(steps(other))), np.sort(np.concatenate(rest)))
    assert_no_early_repeat(taken + rest + steps(again))
    with pytest.raises(TokenmillError, match="on from loader.epoch"):
        again[0].set_epoch(0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("left", [0, 1, 3])
def test_a_change_at_the_end_of_an_epoch_of_a_plain_mix_loses_no_row(dataset, mode, left):
    first = on_ranks(dataset, mode)
    taken = steps(first) + steps(first, len(first[0]) - left)
    second = on_ranks(dataset, mode, 1, first[0].state_dict(), mix=JOB | {"web": 0.71})
    taken += steps(second) + steps(second)
    assert_no_early_repeat([np.concatenate(taken[:-100]), *taken[-100:]])


def test_phases_that_are_added_to_a_run_begin_where_they_would_have(dataset):
    first = on_ranks(dataset, "packed")
    taken = steps(first, 100)
    phases = [{"tokens": 192 * 150}, {"tokens": 192 * 20, "mix": "wiki=1"}]
    taken += steps(on_ranks(dataset, "packed", 1, first[0].state_dict(), phases=phases))
    assert [shares(step)[2] == 1 for step in taken] == [False] * 150 + [True] * 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": []}, "one or more"),
        ({"phases": PHASES[0]}, "must be a list"),
        ({"phases": [{"mix": JOB}]}, "Phase 1 cannot be"),
        ({"phases": [{"tokens": 9, "shares": JOB}]}, "Phase 1 cannot be"),
        ({"phases": [PHASES[0], {"tokens": "10%"}]}, "In phase 2: tokens cannot be"),
        ({"phases": [{"tokens": 9, "mix": {"webb": 1}}]}, "In phase 1: .* no source"),
        ({"phases": [{"tokens": 1e20}]}, "the phases' tokens"),
        ({"phases": PHASES, "mix": JOB}, "Leave out mix"),
        ({"phases": PHASES, "epoch_tokens": 9}, "Leave out mix and epoch_tokens"),
    ],
)
def test_bad_phases_are_refused(dataset, tmp_path, options, message):
    for mode in ("rows", "packed"):
        with pytest.raises(TokenmillError, match=message):
            on_ranks(dataset, mode, **options)
    with pytest.raises(TokenmillError, match=message):
        tokenmill.export(dataset, tmp_path, format="megatron", add_eos=False, **options)


def test_an_export_holds_the_loaders_documents_phase_after_phase(tmp_path):
    dataset = write_sources(tmp_path, LENGTHS, JOB, eos_id=len(EVERY))
    with pytest.warns(TokenmillWarning, match="train on phase1, then phase2, then phase3"):
        tokenmill.export(dataset, tmp_path / "export", format="megatron", phases=PHASES)
    whole, *parts = (
        np.fromfile(tmp_path / f"export/{name}.bin", "<u2") for name in ("train", "phase1", "phase2", "phase3")
    )
    assert np.array_equal(whole, np.concatenate(parts))
    assert list(map(len, parts)) == pytest.approx([60_000, 50_000, 40_000], rel=0.003)
    batches = data_loader(dataset, batch_size=7, phases=PHASES, add_eos=True)
    assert np.array_equal(np.sort(whole), np.sort(np.concatenate([ids for b in batches for ids in sequences(b)])))
    options = ["--phase", "60k:web=0.9,code=0.1", "--phase", "50k:web=2,code=5,wiki=3", "--phase", "40k"]
    assert main(["export", str(dataset), "--format", "megatron", "--out", str(tmp_path / "again"), *options]) == 0
    assert np.array_equal(np.fromfile(tmp_path / "again/train.bin", "<u2"), whole)
