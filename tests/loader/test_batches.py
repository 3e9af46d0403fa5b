"""What a batch holds."""

import warnings
from collections import Counter
from itertools import chain

import pyarrow as pa
import pytest
import torch

from tests.loader.samples import BOS, EOS, LIKE_BERT, MASK, PAD, UNK, numbered, numbers, tiny_model, write_dataset
from tokenmill import TokenmillError, TokenmillWarning, data_loader


def rows_of(batches):
    pairs = chain.from_iterable(zip(b["input_ids"], b["attention_mask"], strict=True) for b in batches)
    return [ids[mask.bool()].tolist() for ids, mask in pairs]


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
@pytest.mark.parametrize("multiple", [None, 8])
def test_a_batch_is_padded_to_its_own_longest_row(tmp_path, dtype, multiple):
    documents = numbered(70)
    dataset = write_dataset(tmp_path, documents, dtype=dtype, pad_id=PAD)
    batches = list(data_loader(dataset, batch_size=8, pad_to_multiple_of=multiple))
    assert sorted(rows_of(batches)) == documents
    assert [len(batch["input_ids"]) for batch in batches] == [8] * 8 + [6]
    for batch in batches:
        assert {name: tensor.dtype for name, tensor in batch.items()} == dict.fromkeys(
            ["input_ids", "attention_mask", "labels"], torch.int64
        )
        ids, real = batch["input_ids"], batch["attention_mask"].bool()
        assert 0 <= ids.shape[1] - real.sum(1).max() < (multiple or 1) and ids.shape[1] % (multiple or 1) == 0
        assert (ids[~real] == PAD).all() and torch.equal(batch["labels"], ids.masked_fill(~real, -100))


@pytest.mark.parametrize("info", [{"pad_id": EOS}, {}])
def test_a_real_eos_keeps_its_label_when_eos_pads(tmp_path, info):
    dataset = write_dataset(tmp_path, [[7, EOS, 8, 9], [7]], **info)
    (batch,) = data_loader(dataset, batch_size=2, add_eos=True, shuffle=False)
    assert batch["input_ids"].tolist() == [[7, EOS, 8, 9, EOS], [7, EOS, EOS, EOS, EOS]]
    assert batch["labels"].tolist() == [[7, EOS, 8, 9, EOS], [7, EOS, -100, -100, -100]]


def test_eos_is_not_added_twice(tmp_path):
    dataset = write_dataset(tmp_path, [[7, 8, EOS]], suffix_ids=[EOS])
    assert rows_of(data_loader(dataset, batch_size=1, add_eos=True)) == [[7, 8, EOS]]


@pytest.mark.parametrize(
    ("options", "rows", "left_out", "cut"),
    [
        ({}, [[5, 6, 7], [8, 9, 10], [12, 13, 14], [15, 16]], 1, 0),
        ({"add_eos": True}, [[5, 6, 7], [8, 9, 10], [11, EOS], [12, 13, 14], [15, 16, EOS]], 1, 0),
        ({"objective": "none"}, [[5, 6, 7], [8, 9, 10], [11], [12, 13, 14], [15, 16]], 0, 0),
        ({"objective": None, "add_eos": True, "truncate": True}, [[5, 6, EOS], [12, 13, EOS], [15, 16, EOS]], 0, 6),
        ({"truncate": True}, [[5, 6, 7], [12, 13, 14], [15, 16]], 0, 4),
    ],
)
def test_long_documents_are_split_or_cut_and_counted(tmp_path, options, rows, left_out, cut):
    dataset = write_dataset(tmp_path, [list(range(5, 12)), [12, 13, 14], [15, 16]])
    loader = data_loader(dataset, batch_size=2, max_length=3, shuffle=False, **options)
    assert rows_of(loader) == rows
    assert (loader.counts.rows, loader.counts.rows_left_out, loader.counts.tokens_cut) == (len(rows), left_out, cut)


def test_an_encoder_gets_its_markers_around_every_piece(tmp_path):
    dataset = write_dataset(tmp_path, [[BOS, 5, 6, 7, EOS], [BOS, EOS]], **LIKE_BERT)
    options = {"batch_size": 3, "max_length": 4, "objective": "none", "shuffle": False}
    assert rows_of(data_loader(dataset, **options)) == [[BOS, 5, 6, EOS], [BOS, 7, EOS], [BOS, EOS]]
    assert rows_of(data_loader(dataset, truncate=True, **options)) == [[BOS, 5, 6, EOS], [BOS, EOS]]


def test_documents_over_the_models_length_get_a_warning_and_train_once_split(tmp_path):
    dataset = write_dataset(tmp_path, numbered(9, median=90, most=300), model_max_length=64)
    with pytest.warns(TokenmillWarning, match="max_length=64") as caught:
        data_loader(dataset, batch_size=4)
    assert caught[0].filename == __file__
    model = tiny_model()
    with warnings.catch_warnings(action="error", category=TokenmillWarning):
        assert all(model(**batch).loss.isfinite() for batch in data_loader(dataset, batch_size=4, max_length=64))


def test_rows_with_nothing_to_predict_are_left_out_and_counted(tmp_path):
    loader = data_loader(write_dataset(tmp_path, [[9]] * 20 + [[]] + numbered(8) + [[9]]), batch_size=4)
    model = tiny_model()
    assert [model(**batch).loss.isfinite() for batch in loader] == [True, True]
    assert (loader.counts.documents, loader.counts.rows, loader.counts.rows_left_out) == (30, 8, 22)


def test_max_tokens_splits_a_document_that_would_not_fit(tmp_path):
    dataset = write_dataset(tmp_path, [list(range(5, 25))])
    loader = data_loader(dataset, max_tokens=10, pad_to_multiple_of=4, shuffle=False)
    assert rows_of(loader) == [list(range(5, 13)), list(range(13, 21)), list(range(21, 25))]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_masked_objective_follows_berts_recipe(tmp_path, side):
    documents = [[BOS, *ids, UNK, EOS] for ids in numbered(400, median=100, most=200)]
    dataset = write_dataset(tmp_path, documents, padding_side=side, **LIKE_BERT)
    batches, fates = list(data_loader(dataset, batch_size=16, objective="masked")), Counter()
    for batch in batches:
        ids, labels = batch["input_ids"], batch["labels"]
        chosen = labels != -100
        assert (labels[chosen] > UNK).all() and (ids[chosen] >= MASK).all() and chosen.any(1).all()
        assert batch["attention_mask"][:, -1 if side == "left" else 0].all()
        fates.update(chosen=chosen.sum().item(), masked=(ids == MASK).sum().item(), same=(ids == labels).sum().item())
        batch["input_ids"] = torch.where(chosen, labels, ids)
    assert sorted(rows_of(batches)) == documents
    assert fates["chosen"] / sum(len(ids) - 3 for ids in documents) == pytest.approx(0.15, abs=0.01)
    assert (fates["masked"] / fates["chosen"], fates["same"] / fates["chosen"]) == pytest.approx((0.8, 0.1), abs=0.02)


def test_masks_change_by_epoch_in_training_only(tmp_path):
    documents = [[BOS, *range(5, 60), EOS]]
    dataset = write_dataset(tmp_path, documents, documents, **LIKE_BERT)
    for split, same in [("train", False), ("validation", True)]:
        loader = data_loader(dataset, split=split, batch_size=1, objective="masked")
        (first,), (second,) = list(loader), list(loader)
        assert torch.equal(first["labels"], second["labels"]) == same


def test_the_shortest_masked_rows_have_a_loss(tmp_path):
    dataset = write_dataset(tmp_path, [[BOS, EOS], [BOS, UNK, EOS], [BOS, 9, EOS]], **LIKE_BERT)
    model = tiny_model("bert")
    assert [model(**batch).loss.isfinite() for batch in data_loader(dataset, batch_size=1, objective="masked")] == [
        1,
        1,
    ]


def test_kept_columns_follow_their_rows(tmp_path):
    columns = {
        "label": pa.array([n % 2 for n in range(20)], pa.int8()),
        "score": [n / 2 for n in range(20)],
        "id": [f"doc-{n}" for n in range(20)],
        "year": [None, *range(1, 20)],
    }
    dataset, classifier = write_dataset(tmp_path, numbered(20), columns=columns), tiny_model("classifier")
    for batch in data_loader(dataset, batch_size=6, objective="none"):
        rows = numbers(batch)
        assert batch["label"].tolist() == batch["labels"].tolist() == [n % 2 for n in rows]
        assert (batch["label"].dtype, batch["score"].dtype) == (torch.int64, torch.float32)
        assert batch["score"].tolist() == [n / 2 for n in rows]
        assert (batch["id"], batch["year"]) == ([f"doc-{n}" for n in rows], [n or None for n in rows])
        assert classifier(**batch).loss.isfinite()
    assert tiny_model()(**next(iter(data_loader(dataset, batch_size=6)))).loss.isfinite()
    (batch,) = data_loader(dataset, batch_size=99, objective="none", columns="id", max_length=30, shuffle=False)
    assert list(batch) == ["input_ids", "attention_mask", "id"]
    assert batch["id"] == [f"doc-{n}" for n, ids in enumerate(numbered(20)) for _ in range(0, len(ids), 30)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "either batch_size"),
        ({"max_tokens": 64}, "either batch_size"),
        ({"batch_size": 0}, "batch_size cannot be 0"),
        ({"batch_size": "8"}, "batch_size cannot be '8'"),
        ({"batch_size": None, "max_tokens": 8, "max_length": 16}, "does not fit"),
        ({"batch_size": None, "max_tokens": 4, "pad_to_multiple_of": 8}, "less than pad_to_multiple_of"),
        ({"max_length": 12, "pad_to_multiple_of": 8}, "would pass max_length"),
        ({"max_length": 1}, "nothing to predict"),
        ({"pack": True}, "needs max_length"),
        ({"truncate": True}, "needs max_length"),
        ({"pack": True, "max_length": 8, "objective": "masked"}, "see each other"),
        ({"pack": True, "max_length": 8, "columns": ["labels"]}, "no columns"),
        ({"pack": True, "max_length": 9999}, "gives no row"),
        ({"objective": "mlm"}, "no objective 'mlm'"),
        ({"objective": "masked"}, "needs a mask token"),
        ({"mask_probability": 15}, "mask_probability cannot be 15"),
        ({"add_eos": True}, "no EOS"),
        ({"mask_probability": 0.15}, "applies to objective=.masked. only"),
        ({"seed": 1, "shuffle": False}, "seed has no effect"),
        ({"prefetch": -1}, "prefetch cannot be"),
        ({"columns": ["lable"]}, 'no column "lable". Its kept columns: labels'),
        ({"columns": None}, "would replace"),
        ({"split": "test"}, 'no split "test"'),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"rank": 0, "world_size": 8}, "too few for one step"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    dataset = write_dataset(tmp_path, numbered(5), columns={"labels": range(5)}, eos_id=None)
    with pytest.raises(TokenmillError, match=message):
        next(iter(data_loader(dataset, **({"batch_size": 2, "columns": []} | options))))
