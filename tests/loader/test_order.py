"""Which rows come when, on which rank, and after a resume."""

import json
import pickle
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.loader.samples import numbered, numbers, write_dataset
from tokenmill import TokenmillError, data_loader
from tokenmill.trainers.loader.cutting import EpochPlan, longest_first
from tokenmill.trainers.loader.options import Options

ROWS = 203
SIZES = [{"batch_size": 8}, {"max_tokens": 240}]
MODES = [*SIZES, {"batch_size": 8, "objective": "masked"}, {"batch_size": 4, "max_length": 32, "pack": True}]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("out"), numbered(ROWS), numbered(25, seed=1), mask_id=3)


def epoch(loader):
    return [numbers(batch) for batch in loader]


def contents(batches):
    return [(batch["input_ids"].tolist(), batch["labels"].tolist()) for batch in batches]


def on_ranks(dataset, world_size, **options):
    return [data_loader(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


@settings(max_examples=300)
@given(
    lengths=st.lists(st.integers(1, 40), max_size=90),
    size=st.fixed_dictionaries({"batch_size": st.integers(1, 5)})
    | st.fixed_dictionaries({"max_tokens": st.integers(40, 200), "pad_to_multiple_of": st.sampled_from([1, 8])}),
    world_size=st.integers(1, 5),
    shuffle=st.booleans(),
    first=st.integers(0, 9),
)
def test_every_plan_covers_its_rows_within_the_limits(lengths, size, world_size, shuffle, first):
    lengths, options = np.array(lengths, np.uint8), Options(shuffle=shuffle, **size)
    plan = EpochPlan(lengths, options, world_size)
    steps = [step.tolist() for step in plan.steps(epoch=1)]
    rows = list(chain(*steps))
    assert len(steps) == len(plan) == len(list(plan.steps(epoch=2)))
    assert [step.tolist() for step in plan.steps(1, first)] == steps[first:]
    assert len(set(rows)) == len(rows)
    if not shuffle:
        assert rows == list(range(len(lengths)))
    elif len(rows) < len(lengths):
        assert len(lengths) - len(rows) < world_size and all(len(step) == world_size for step in steps)
    for step in steps:
        assert len(step) >= world_size or (not shuffle and step is steps[-1])
        on_a_rank, multiple = -(-len(step) // world_size), options.pad_to_multiple_of
        if options.batch_size:
            assert on_a_rank <= options.batch_size
        else:
            assert on_a_rank * -(-int(lengths[step].max()) // multiple) * multiple <= options.max_tokens


@pytest.mark.parametrize("size", [{"batch_size": 32}, {"max_tokens": 8192}])
@pytest.mark.parametrize("count", [3_200, 40_000])
def test_grouping_leaves_little_padding_and_no_trend(size, count):
    lengths = np.clip(np.random.RandomState(0).lognormal(np.log(200), 1, count), 2, 1024).astype(np.uint16)
    plan = EpochPlan(lengths, Options(**size), 1)
    steps = list(plan.steps(0))
    widths = np.array([lengths[step].max() for step in steps], int)
    assert sorted(np.concatenate(steps)) == list(range(count))
    assert 1 - lengths.sum() / (widths * list(map(len, steps))).sum() < 0.03
    assert abs(np.corrcoef(widths, np.arange(len(steps)))[0, 1]) < 0.3
    assert np.array_equal(np.concatenate(list(plan.steps(0, len(steps) - 70))), np.concatenate(steps[-70:]))
    assert len(set(map(frozenset, steps)) & set(map(frozenset, plan.steps(1)))) < len(steps) / 2


def test_sorting_by_blocks_equals_one_stable_sort(monkeypatch):
    monkeypatch.setattr("tokenmill.trainers.loader.cutting._BLOCK", 16)
    lengths = np.random.RandomState(0).randint(1, 30, 203).astype(np.uint8)
    rows, _ = longest_first(lengths, Options(max_tokens=64), 1)
    assert rows.tolist() == sorted(range(203), key=lambda row: -int(lengths[row]))


def test_the_order_is_the_one_that_saved_states_refer_to():
    """It must never change."""
    lengths = np.array([9, 3, 7, 2, 8, 4, 6, 5, 3], np.uint8)
    assert [step.tolist() for step in EpochPlan(lengths, Options(batch_size=2), 1).steps(0)] == [
        [8, 5],
        [3, 1],
        [4, 0],
        [7, 2],
        [6],
    ]
    assert [step.tolist() for step in EpochPlan(lengths, Options(max_tokens=18), 1).steps(0)] == [
        [1, 5, 7],
        [4, 0],
        [3, 8],
        [6, 2],
    ]


@pytest.mark.parametrize("size", SIZES)
def test_the_order_depends_on_lengths_seed_and_epoch_alone(dataset, tmp_path, size):
    loader = data_loader(dataset, **size)
    first, second = epoch(loader), epoch(loader)
    assert first != second != epoch(data_loader(dataset, seed=1, **size)) != first
    other_ids = write_dataset(tmp_path, [[ids[0]] * len(ids) for ids in numbered(ROWS)], dtype="int64")
    other = data_loader(other_ids, **size)
    other.sampler.set_epoch(1)
    assert epoch(other) == second
    loader.set_epoch(0)
    assert epoch(loader) == first


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_ranks_get_disjoint_similar_batches_in_equal_steps(dataset, size, world_size):
    loaders = on_ranks(dataset, world_size, **size)
    ranks = [list(loader) for loader in loaders]
    assert {len(batches) for batches in ranks} == {len(loader) for loader in loaders} == {len(ranks[0])}
    assert sorted(chain.from_iterable(map(numbers, chain(*ranks)))) == list(range(ROWS))
    assert all(np.ptp([len(batch["input_ids"]) for batch in step]) <= 1 for step in zip(*ranks, strict=True))
    assert all(batch["input_ids"].numel() <= size.get("max_tokens", 999) for batch in chain(*ranks))
    tokens = [sum(batch["attention_mask"].sum() for batch in batches) for batches in ranks]
    assert max(tokens) < 1.25 * min(tokens)


def test_with_one_row_a_rank_those_left_over_differ_by_epoch(dataset):
    loaders = on_ranks(dataset, 4, batch_size=1)
    missing = [set(range(ROWS)).difference(*chain(*map(epoch, loaders))) for _ in range(2)]
    assert len(missing[0]) == len(missing[1]) == ROWS % 4 and missing[0] != missing[1]


@pytest.mark.parametrize("size", [*SIZES, {"batch_size": 2}])
@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_validation_scores_each_row_once_in_order(dataset, size, world_size):
    loaders = on_ranks(dataset, world_size, split="validation", **size)
    ranks = [epoch(loader) for loader in loaders]
    assert [row for step in range(25) for batches in ranks for row in chain(*batches[step : step + 1])] == [*range(25)]
    assert ranks == [epoch(loader) for loader in loaders]
    assert list(map(len, ranks)) == list(map(len, loaders))
    assert len(set(map(len, ranks))) == 1


def test_with_one_row_a_rank_validation_gives_the_first_ranks_a_step_more(dataset):
    loaders = on_ranks(dataset, 4, split="validation", batch_size=1)
    assert [epoch(loader) for loader in loaders] == [[[row] for row in range(rank, 25, 4)] for rank in range(4)]
    assert list(map(len, loaders)) == [7, 6, 6, 6]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_a_resumed_loader_goes_on_exactly(dataset, mode, calls_set_epoch):
    loader, batches = data_loader(dataset, **mode), []
    states = [loader.state_dict()]
    for _ in range(3):
        for batch in loader:
            batches.append(batch)
            states.append(loader.state_dict())
    for taken in (0, 3, len(loader) - 1, len(loader), len(loader) + 2):
        resumed, rest = data_loader(dataset, **mode), []
        resumed.load_state_dict(json.loads(json.dumps(states[taken])))
        assert resumed.epoch == taken // len(loader) and resumed.state_dict() == states[taken]
        for number in range(states[taken]["epoch"] if calls_set_epoch else resumed.epoch, 3):
            if calls_set_epoch:
                resumed.set_epoch(number)
            rest += resumed
        assert contents(rest) == contents(batches[taken:])


def test_lightning_may_move_on_from_a_finished_epoch_without_a_pass(dataset):
    """As it does from a checkpoint saved after the epoch's validation."""
    loader, resumed = data_loader(dataset, batch_size=8), data_loader(dataset, batch_size=8)
    epoch(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(0)
    resumed.sampler.set_epoch(1)
    assert epoch(resumed) == epoch(loader)


@pytest.mark.parametrize(("name", "total"), [("batch_size", 12), ("max_tokens", 720)])
@pytest.mark.parametrize("world_sizes", [(2, 4, 1), (1, 3, 2), (6, 1, 4), (1, 1, 6)])
@pytest.mark.parametrize("shuffle", [True, False])
def test_another_number_of_ranks_loses_and_repeats_no_row(dataset, name, total, world_sizes, shuffle):
    seen, state = [], None
    for world_size, steps in zip(world_sizes, (2, 1, None), strict=True):
        loaders = on_ranks(dataset, world_size, shuffle=shuffle, **{name: total // world_size})
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        batches = [list(islice(loader, steps)) for loader in loaders]
        assert all(batch["input_ids"].numel() <= 720 // world_size for batch in chain(*batches))
        seen += chain.from_iterable(map(numbers, chain(*batches)))
        state = json.loads(json.dumps(loaders[0].state_dict()))
    assert sorted(seen) == list(range(ROWS))
    assert loaders[0].epoch == 1 and len(epoch(loaders[0])) == len(loaders[0])


@pytest.mark.parametrize("taken", [3, 16])
def test_only_rows_too_few_to_feed_every_rank_are_left_out(dataset, taken):
    (earlier,), later = on_ranks(dataset, 1, batch_size=12), on_ranks(dataset, 12, batch_size=1)
    seen = list(chain(*epoch(islice(earlier, taken))))
    for loader in later:
        loader.load_state_dict(earlier.state_dict())
        seen += chain(*epoch(loader))
    assert len(set(seen)) == len(seen) == ROWS - ROWS % 12


@pytest.mark.parametrize(("before", "after", "taken"), [(1, 5, 3), (1, 5, 9), (5, 2, 3), (5, 2, 10)])
def test_with_batch_size_another_number_of_ranks_takes_the_same_steps(dataset, before, after, taken):
    """Five ranks cannot share the last three rows, so their last two steps differ."""
    earlier, later = (on_ranks(dataset, size, batch_size=20 // size) for size in (before, after))
    passes = [iter(loader) for loader in earlier]
    assert all(len(list(islice(batches, taken))) == taken for batches in passes)
    for loader in later:
        loader.load_state_dict(earlier[0].state_dict())
    expected, got = ([set(chain(*step)) for step in zip(*map(epoch, r), strict=True)] for r in (passes, later))
    assert got[:-2] == expected[:-2]
    assert set().union(*got) == set().union(*expected)


@pytest.mark.parametrize(
    ("change", "name"),
    [({"seed": 1}, "seed"), ({"batch_size": 4}, "global batch"), ({"max_length": 16}, "max_length"), ({}, "dataset")],
)
def test_a_state_of_other_rows_is_refused(dataset, tmp_path, change, name):
    other = dataset if change else write_dataset(tmp_path, numbered(ROWS, seed=2))
    with pytest.raises(TokenmillError, match=f"{name} was .* when its state was saved"):
        data_loader(other, **({"batch_size": 8} | change)).load_state_dict(
            data_loader(dataset, batch_size=8).state_dict()
        )


@pytest.mark.parametrize("state", [{}, None, {"format_version": 99}])
def test_what_is_no_state_is_refused(dataset, state):
    with pytest.raises(TokenmillError, match="Cannot resume"):
        data_loader(dataset, batch_size=8).load_state_dict(state)


def test_the_rank_is_read_when_iterated(dataset, monkeypatch):
    loader = data_loader(dataset, batch_size=8)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert epoch(loader) == epoch(data_loader(dataset, batch_size=8, rank=1, world_size=2))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_each_batch_once_and_reshuffle(dataset, persistent):
    loader, reference = data_loader(dataset, batch_size=64), data_loader(dataset, batch_size=64)
    wrapped = DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=persistent)
    for number in (0, 1, 5):
        loader.set_epoch(number)
        reference.set_epoch(number)
        assert epoch(wrapped) == epoch(reference)


@pytest.mark.parametrize("taken", [1, 4, 6, 7])
def test_batches_that_workers_prefetched_are_not_skipped_on_resume(dataset, taken):
    from torchdata import stateful_dataloader as stateful

    def wrapped():
        loader = data_loader(dataset, batch_size=32)
        loader.set_epoch(1)
        return stateful.StatefulDataLoader(loader, batch_size=None, num_workers=2)

    first, resumed = wrapped(), wrapped()
    before = epoch(islice(first, taken))
    resumed.load_state_dict(first.state_dict())
    assert before + epoch(resumed) == epoch(wrapped())


@pytest.mark.parametrize("first_epoch", [None, 3])
def test_workers_refuse_to_give_an_epoch_again_unasked(dataset, first_epoch):
    loader = data_loader(dataset, batch_size=64)
    wrapped = DataLoader(loader, batch_size=None, num_workers=2)
    if first_epoch:
        loader.set_epoch(first_epoch)
    first = epoch(wrapped)
    with pytest.raises(TokenmillError, match="set_epoch"):
        epoch(wrapped)
    loader.set_epoch(first_epoch or 0)
    assert epoch(wrapped) == first


def test_persistent_workers_advance_and_validation_repeats(dataset):
    loader, validation = (data_loader(dataset, split=split, batch_size=64) for split in ("train", "validation"))
    wrapped = DataLoader(data_loader(dataset, batch_size=64), batch_size=None, num_workers=2, persistent_workers=True)
    assert [epoch(wrapped), epoch(wrapped)] == [epoch(loader), epoch(loader)]
    wrapped = DataLoader(validation, batch_size=None, num_workers=1)
    assert epoch(wrapped) == epoch(wrapped) == [list(range(25))]


@pytest.mark.parametrize("mode", MODES)
def test_prefetching_changes_neither_the_batches_nor_the_state(dataset, mode):
    ahead, plain = data_loader(dataset, prefetch=3, **mode), data_loader(dataset, **mode)
    for _ in range(2):
        for ours, expected in zip(ahead, plain, strict=True):
            assert contents([ours]) == contents([expected]) and ahead.state_dict() == plain.state_dict()
            ahead.batch(0, epoch=7)


def test_prefetched_tensors_are_pinned_where_there_is_a_gpu(dataset, monkeypatch):
    pinned = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: -1)
    monkeypatch.setattr("torch.Tensor.pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    batch = list(data_loader(dataset, prefetch=2, **MODES[-1]))[0]
    assert {name for name, value in batch.items() if not any(value is tensor for tensor in pinned)} == {
        "max_length_q",
        "max_length_k",
        "use_cache",
    }


@pytest.mark.parametrize("mode", [*MODES, {"batch_size": 2, "max_length": 64, "pack": "whole"}])
def test_any_batch_comes_by_its_step_and_the_position_stays(dataset, mode):
    loader, reference = (data_loader(dataset, rank=1, world_size=2, **mode) for _ in range(2))
    epochs = [contents(reference), contents(reference)]
    for step, batch in enumerate(loader):
        assert contents([batch, loader.batch(len(loader) - 1 - step, epoch=1)]) == [
            epochs[0][step],
            epochs[1][-1 - step],
        ]
    assert contents(map(loader.batch, range(len(loader)))) == epochs[0] and contents(loader) == epochs[1]
    with pytest.raises(TokenmillError, match=f"no step {len(loader)}"):
        loader.batch(len(loader))


def test_after_a_change_of_ranks_steps_keep_their_numbers(dataset):
    earlier, later = data_loader(dataset, max_tokens=480), data_loader(dataset, max_tokens=240, rank=0, world_size=2)
    epoch(islice(earlier, 3))
    later.load_state_dict(earlier.state_dict())
    assert contents([later.batch(3), later.batch(4)]) == contents(islice(later, 2))
    with pytest.raises(TokenmillError, match="world_size=1"):
        later.batch(2)


def test_a_pickled_loader_carries_its_position_and_no_tokens(tmp_path):
    loader = data_loader(write_dataset(tmp_path, numbered(ROWS)), batch_size=8)
    loader.set_epoch(4)
    pickled = pickle.dumps(loader)
    assert len(pickled) < 3000 and epoch(pickle.loads(pickled)) == epoch(loader)
    write_dataset(tmp_path, numbered(9))
    with pytest.raises(TokenmillError, match="has changed"):
        pickle.loads(pickled)
