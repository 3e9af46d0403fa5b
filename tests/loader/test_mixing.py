"""Drawing sources by their shares of the tokens, in batches and in exports."""

import json
import pickle
from collections import Counter
from importlib import import_module
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from tests.loader.samples import log_normal, numbered, sequences, write_dataset, write_sources
from tokenmill import TokenmillError, TokenmillWarning, data_loader
from tokenmill.tokens.dataset.mixing import Mix, Phase
from tokenmill.trainers.loader.document_rows import Counts
from tokenmill.trainers.loader.drawing import Draws, balanced
from tokenmill.trainers.loader.epochs import PaddedEpochs
from tokenmill.trainers.loader.options import Options
from tokenmill.trainers.loader.schedule import places_of_items, take_turns

# Code is long and has a heavy tail, web is more than an epoch needs, and wiki is short of its share.
LENGTHS = {"web": log_normal(3000, 30), "code": log_normal(300, 80, 1.3, seed=1), "wiki": log_normal(400, 12, 0.6)}
SHARES = {"web": 0.6, "code": 0.3, "wiki": 0.1}
EVERY = np.concatenate(list(LENGTHS.values()))
SOURCE_OF = np.repeat(range(3), [len(own) for own in LENGTHS.values()])
MODES = {
    "rows": {"batch_size": 12, "max_length": 256},
    "rows, uncut": {"batch_size": 12},
    "tokens": {"max_tokens": 768, "max_length": 128},
    "packed": {"batch_size": 12, "max_length": 48, "pack": True},
    "whole": {"batch_size": 6, "max_length": 96, "pack": "whole"},
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("mix"), LENGTHS, SHARES, validation=numbered(9))


def on_ranks(dataset, world_size, mode, **options):
    """With the same global batch for any number of ranks."""
    sizes = {name: value // world_size for name, value in MODES[mode].items() if name in ("batch_size", "max_tokens")}
    options = MODES[mode] | sizes | {"add_eos": False} | options
    return [data_loader(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def steps(loaders, most=None):
    """The document of each token of each step, over all ranks."""
    batches = zip(*(islice(loader, most) for loader in loaders), strict=True)
    return [np.concatenate([ids for batch in step for ids in sequences(batch)]) for step in batches]


def shares(documents):
    return np.bincount(SOURCE_OF[documents], minlength=3) / len(documents)


@pytest.mark.parametrize("mode", MODES)
def test_every_epoch_and_every_stretch_has_the_shares(dataset, mode):
    loaders, seen = on_ranks(dataset, 2, mode), np.zeros(len(EVERY))
    for _ in range(3):
        epoch = steps(loaders)
        tokens = np.concatenate(epoch)
        assert len(epoch) == len(loaders[0]) == len(loaders[1]) > 250
        assert shares(tokens) == pytest.approx(list(SHARES.values()), abs=0.002)
        assert len(tokens) == pytest.approx(EVERY.sum(), rel=0.005)
        totals = np.cumsum([np.bincount(SOURCE_OF[step], minlength=3) for step in epoch], axis=0)
        stretches = totals[100:] - totals[:-100]
        errors = stretches / stretches.sum(axis=1, keepdims=True) - list(SHARES.values())
        assert np.abs(errors).max() < (0.14 if mode == "rows, uncut" else 0.04)
        seen += np.bincount(tokens, minlength=len(EVERY))
        for source in range(3):  # all of it before any of it again; a last part of one token is left out
            own = source == SOURCE_OF
            assert np.floor(seen[own] / EVERY[own]).max() - np.ceil(seen[own] / EVERY[own]).min() <= 1
            assert np.ptp(np.round(seen[own] / EVERY[own])) <= 1


def test_a_row_and_its_repeat_seldom_share_a_batch_and_padding_stays_low(dataset):
    batches = list(data_loader(dataset, batch_size=12, max_length=256, truncate=True))
    repeats = sum(len(batch["input_ids"]) - len(batch["input_ids"][:, 0].unique()) for batch in batches)
    assert repeats < 5
    assert sum(int(b["attention_mask"].sum()) for b in batches) > 0.92 * sum(b["input_ids"].numel() for b in batches)


@pytest.mark.parametrize("mode", ["rows", "tokens", "packed", "whole"])
@pytest.mark.parametrize("world_sizes", [(2, 2), (2, 3, 1)])
def test_resuming_in_a_later_epoch_loses_and_repeats_nothing(dataset, mode, world_sizes):
    options = {"epoch_tokens": 40_000}
    whole = on_ranks(dataset, world_sizes[0], mode, **options)
    expected = [steps(whole) for _ in range(3)]
    state, taken = None, []
    for number, world_size in enumerate(world_sizes):
        loaders = on_ranks(dataset, world_size, mode, **options)
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(1)
        taken += steps(loaders, 17 if number < len(world_sizes) - 1 else None)
        state = json.loads(json.dumps(loaders[0].state_dict()))
    assert Counter(np.concatenate(taken)) == Counter(np.concatenate(expected[1]))
    if mode != "tokens" or len(set(world_sizes)) == 1:
        assert [sorted(step) for step in taken[:-2]] == [sorted(step) for step in expected[1][:-2]]
    assert Counter(np.concatenate(steps(loaders))) == Counter(np.concatenate(expected[2]))


@pytest.mark.parametrize("mode", MODES)
def test_the_order_is_a_pure_function(dataset, mode):
    def first_steps(loader, epoch):
        loader.set_epoch(epoch)
        return [step.tolist() for step in steps([loader], 5)]

    (loader,), (other_seed,) = on_ranks(dataset, 1, mode), on_ranks(dataset, 1, mode, seed=1)
    far, near = first_steps(loader, 10**6), first_steps(loader, 0)
    copy = pickle.loads(pickle.dumps(loader))
    assert first_steps(copy, 0) == near != first_steps(other_seed, 0)
    assert first_steps(copy, 10**6) == far != near


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("mode", ["rows", "tokens", "packed", "whole"])
@pytest.mark.parametrize(
    ("mix", "expected"), [({"web": 1, "code": 3, "wiki": 0}, [0.25, 0.75, 0]), ("wiki=100%", [0, 0, 1])]
)
def test_another_mix_and_length_need_no_new_dataset(dataset, mode, mix, expected, shuffle):
    tokens = np.concatenate(steps(on_ranks(dataset, 1, mode, mix=mix, epoch_tokens="20k", shuffle=shuffle)))
    assert shares(tokens) == pytest.approx(expected, abs=0.005)
    assert len(tokens) == pytest.approx(20_000, rel=0.02)


def test_without_a_mix_each_document_comes_once(dataset):
    assert sorted(np.concatenate(steps(on_ranks(dataset, 1, "rows, uncut", mix=False)))) == list(
        np.arange(len(EVERY)).repeat(EVERY)
    )
    module = tokenmill.DataModule(dataset, batch_size=4, mix={"web": 1}, epoch_tokens=999)
    assert [part.share for part in module.train_dataloader().mix] == [1, 0, 0]
    assert module.val_dataloader().counts.rows == 9


def test_epoch_tokens_alone_walks_through_a_dataset_without_sources(tmp_path):
    documents = numbered(600)
    loader = data_loader(write_dataset(tmp_path, documents), batch_size=8, epoch_tokens=sum(map(len, documents)) // 3)
    assert sorted(int(ids[0]) for _ in range(3) for batch in loader for ids in batch["input_ids"]) == list(
        range(5, 605)
    )


def test_many_repeats_and_too_short_an_epoch_get_warnings(dataset):
    with pytest.warns(TokenmillWarning, match=r'"wiki" is repeated 1\d\.\d times'):
        loader = data_loader(dataset, batch_size=4, mix={"web": 0.5, "wiki": 0.5})
    assert loader.mix[2].epochs == pytest.approx(EVERY.sum() / 2 / LENGTHS["wiki"].sum())
    with pytest.warns(TokenmillWarning, match="instead of .* Raise epoch_tokens"):
        data_loader(dataset, batch_size=4, epoch_tokens=300)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": {"webb": 1}}, '"webb", which is no source .* web, code, wiki'),
        ({"mix": {"web": 1.5, "code": -0.5}}, '"code" in mix cannot be -0.5'),
        ({"mix": {"web": float("nan")}}, '"web" in mix cannot be nan'),
        ({"mix": {"web": "much"}}, "cannot be 'much'"),
        ({"mix": {"web": 0.6, "code": 0.3}}, 'no share to "wiki"'),
        ({"mix": dict.fromkeys(SHARES, 0)}, "Every share"),
        ({"mix": [0.6, 0.3, 0.1]}, "cannot be a list"),
        ({"mix": "web=0.5,web=0.5"}, '"web" twice'),
        ({"mix": "web:1"}, "Write it like"),
        ({"epoch_tokens": 0}, "epoch_tokens cannot be 0"),
        ({"epoch_tokens": "lots"}, "like 500000 or 2B"),
        ({"epoch_tokens": 1e15}, "Lower epoch_tokens"),
    ],
)
def test_a_bad_mix_is_refused_before_any_work(dataset, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        data_loader(dataset, batch_size=4, **options)
    with pytest.raises(TokenmillError, match=message):
        tokenmill.export(dataset, tmp_path / "export", format="megatron", **options)
    assert not (tmp_path / "export").exists()


def test_a_source_with_a_share_and_no_rows_is_named(tmp_path):
    dataset = write_sources(tmp_path, {"web": [9] * 50, "words": [1] * 50}, {"web": 0.5, "words": 0.5})
    with pytest.raises(TokenmillError, match='"words" has a share of 50.0%, but no row'):
        data_loader(dataset, batch_size=4)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("epoch_tokens", [None, 30_000])
def test_an_export_holds_whole_documents_in_the_shares(dataset, tmp_path, monkeypatch, shuffle, epoch_tokens):
    monkeypatch.setattr(import_module("tokenmill.trainers.exports.datasets"), "_DRAWN_AT_ONCE", 1000)
    options = {"shuffle": shuffle, "epoch_tokens": epoch_tokens, "add_eos": False}
    files = tokenmill.export(dataset, tmp_path, format="nanotron", tokenizer_name="org/tiny", **options)
    tokens, ends = np.fromfile(files[0], "<u2"), np.fromfile(files[1], "<u8").astype(int)
    documents = tokens[ends - 1]
    assert np.array_equal(tokens, documents.repeat(EVERY[documents]))
    assert len(tokens) == pytest.approx(epoch_tokens or EVERY.sum(), rel=0.005)
    assert shares(tokens) == pytest.approx(list(SHARES.values()), abs=0.003)
    assert shares(tokens[: len(tokens) // 2]) == pytest.approx(list(SHARES.values()), abs=0.05)
    counts = np.bincount(documents, minlength=len(EVERY))
    assert all(np.ptp(counts[source == SOURCE_OF]) <= 1 for source in range(3))
    drawn = [ids[0] for batch in data_loader(dataset, batch_size=12, **options) for ids in sequences(batch)]
    assert sorted(documents) == sorted(drawn)
    assert len(np.fromfile(files[4], "<u8")) == 9  # the validation split is whole


@settings(derandomize=True)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5).filter(any), st.data())
def test_a_slice_of_the_turns_equals_that_of_one_sort(counts, data):
    items = sorted(((item + 0.5) / count, source, item) for source, count in enumerate(counts) for item in range(count))
    start = data.draw(st.integers(0, len(items)))
    stop = data.draw(st.integers(start, len(items)))
    ranges, order = take_turns(counts, start, stop)
    joined = [(source, item) for source, span in enumerate(ranges) for item in range(*span)]
    assert [joined[place] for place in order] == [item[1:] for item in items[start:stop]]
    for source in np.flatnonzero(counts):
        places = places_of_items(np.array(counts), source, np.arange(counts[source]))
        assert places.tolist() == [place for place, item in enumerate(items) if item[1] == source]


@settings(derandomize=True)
@given(st.lists(st.integers(1, 5000), min_size=1, max_size=200))
def test_a_balanced_order_strays_by_one_row_at_most(lengths):
    lengths = np.array(lengths)
    order = balanced(lengths)
    assert sorted(order) == list(range(len(lengths)))
    assert np.abs(np.cumsum(lengths[order] - lengths.mean())).max() <= np.ptp(lengths) + 1e-6


class RowsOfLengths:
    def __init__(self, lengths):
        self.lengths, self.longest, self.counts = lengths, 40, Counts(0, 0, 0, 0, 0)


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    sources=st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=40), min_size=1, max_size=3),
    size=st.fixed_dictionaries({"batch_size": st.integers(1, 4)})
    | st.fixed_dictionaries({"max_tokens": st.integers(40, 200)}),
    world_size=st.integers(1, 5),
    epoch_tokens=st.integers(1, 6000),
    shuffle=st.booleans(),
    first=st.integers(0, 30),
)
def test_every_mixed_plan_holds_its_draw_within_the_limits(sources, size, world_size, epoch_tokens, shuffle, first):
    lengths, options = np.array(list(chain(*sources)), np.uint8), Options(shuffle=shuffle, **size)
    mix = Mix(list("abc")[: len(sources)], [Phase([1 / len(sources)] * len(sources), epoch_tokens)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.trainers.loader.drawing._BALANCED_ROWS", 16)
        draws = Draws(mix, lengths, np.cumsum([0, *map(len, sources)]), options)
    epochs = PaddedEpochs(RowsOfLengths(lengths), draws, None, options)
    for epoch in (0, 3):
        plan = epochs._plan(world_size, epoch, ())
        taken = [step.tolist() for step in plan.steps(epoch)]
        assert len(taken) == len(epochs.bounds(world_size)) - 1
        assert [step.tolist() for step in plan.steps(epoch, first)] == taken[first:]
        drawn = Counter(draws.epoch(epoch)[0 : draws.rows].tolist())
        assert Counter(chain(*taken)) <= drawn and drawn.total() - sum(map(len, taken)) < world_size
        for step in taken:
            on_a_rank = -(-len(step) // world_size)
            assert len(step) >= world_size
            assert on_a_rank <= (options.batch_size or options.max_tokens // int(lengths[step].max()))
