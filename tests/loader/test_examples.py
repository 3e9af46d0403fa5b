"""Fine-tuning examples and users' own Datasets: padding, cutting and packing whole."""

import pickle
from collections import Counter
from itertools import chain, islice

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from tests.loader.samples import BOS, EOS, LIKE_BERT, PAD, log_normal, numbered, numbers, tiny_model, write_dataset
from tokenmill import TokenmillError, TokenmillWarning, data_loader
from tokenmill.corpus.formats.class_labels import with_classes
from tokenmill.trainers.loader.whole_packing import assign_rows

NO = -100


def answers(examples):
    """Labels for the second half of each example."""
    return [[NO] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in examples]


@pytest.fixture(params=["tokenmill", "Dataset"])
def chats(request, tmp_path):
    def write(examples, labels):
        if request.param == "Dataset":
            return datasets.Dataset.from_dict({"input_ids": examples, "labels": labels})
        return write_dataset(
            tmp_path, examples, columns={"labels": pa.array(labels, pa.list_(pa.int32()))}, kind="chat"
        )

    return write


def word_tokenizer(single, pair, types=True):
    vocab = {"</s>": EOS, "<s>": BOS, "<pad>": PAD, "<mask>": 3, "?": 4} | {str(n): n for n in range(5, 200)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [("<s>", BOS), ("</s>", EOS)])
    names = ["input_ids", "attention_mask", *["token_type_ids"] * types]
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **roles)


def like_bert():
    return word_tokenizer("<s> $A </s>", "<s> $A </s> $B:1 </s>:1")


def texts(count, seed):
    random = np.random.RandomState(seed)
    return [" ".join(map(str, random.randint(5, 200, random.randint(1, 14)))) for _ in range(count)]


def only_batch(dataset, **options):
    (batch,) = data_loader(dataset, batch_size=99, shuffle=False, **options)
    return {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}


def test_labels_are_padded_and_an_example_is_cut_or_left_out_but_never_split(chats):
    examples = [[5, 6, 7], [8, 9, 10, 11, 12, 13], [14, 15, 16, 17, 18], [19, 20], [21, 22]]
    dataset = chats(examples, [[NO, 6, 7], [NO, NO, NO, 11, 12, 13], [NO, NO, NO, NO, 18], [19, NO], [NO, 22]])
    with pytest.warns(TokenmillWarning, match="2 for having more than 4 tokens .* and 1 for having nothing to learn"):
        assert only_batch(dataset, max_length=4)["labels"] == [[NO, 6, 7], [NO, 22, NO]]
        assert data_loader(dataset, batch_size=2, max_length=4).counts == (5, 2, 3, 2, 0)
    with pytest.warns(TokenmillWarning, match="2 for having nothing to learn within max_length"):
        assert only_batch(dataset, max_length=4, truncate=True) == {
            "input_ids": [[5, 6, 7, 0], [8, 9, 10, 11], [21, 22, 0, 0]],
            "attention_mask": [[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 0, 0]],
            "labels": [[NO, 6, 7, NO], [NO, NO, NO, 11], [NO, 22, NO, NO]],
        }
        assert data_loader(dataset, batch_size=2, max_length=4, truncate=True).counts == (5, 3, 2, 2, 2)


@pytest.mark.parametrize("max_length", [8, 11, 64])
@pytest.mark.parametrize(
    ("single", "pair", "types"),
    [
        ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", True),
        ("<s> $A </s>", "<s> $A </s> </s> $B </s>", False),
        ("$A </s>", "$A </s> $B </s>", False),
        ("$A", "$A $B:1", True),
        ("<s> $A", "<s> $A <s>:1 $B:1", True),
    ],
)
def test_a_pair_is_cut_and_padded_as_by_its_tokenizer(tmp_path, single, pair, types, max_length):
    tokenizer, firsts, seconds, labels = word_tokenizer(single, pair, types), texts(40, 0), texts(40, 1), [0, 1] * 20
    encoded = tokenizer(firsts, seconds, return_token_type_ids=True)
    markers = {"prefix_ids": [BOS] * ("<s>" in single), "suffix_ids": [EOS] * ("</s>" in single), "pad_id": PAD}
    columns = {"token_type_ids": pa.array(encoded["token_type_ids"], pa.list_(pa.int8())), "label": labels}
    dataset = write_dataset(tmp_path, encoded["input_ids"], columns=columns, kind="pair", **markers)
    expected = tokenizer(
        firsts, seconds, return_token_type_ids=True, padding=True, truncation=True, max_length=max_length
    )
    expected = dict(expected) | {"label": labels, "labels": labels}
    assert only_batch(dataset, max_length=max_length, truncate=True) == expected
    mapped = datasets.Dataset.from_dict({**tokenizer(firsts, seconds), "label": labels})
    batch = only_batch(mapped, max_length=max_length, truncate=True, tokenizer=tokenizer)
    assert batch == {name: values for name, values in expected.items() if types or name != "token_type_ids"}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [6, 64])
def test_a_target_is_padded_to_its_own_longest(tmp_path, side, max_length):
    tokenizer, sources, targets = word_tokenizer("$A </s>", "$A </s> $B </s>", False), texts(9, 0), texts(9, 1)
    tokenizer.padding_side = side
    whole, cut = (tokenizer(sources, text_target=targets, truncation=True, max_length=n) for n in (99, max_length))
    width = max(map(len, cut["labels"]))
    expected = dict(tokenizer.pad({"input_ids": cut["input_ids"]}))
    expected["labels"] = [ids + [NO] * (width - len(ids)) for ids in cut["labels"]]
    info = {"kind": "target", "suffix_ids": [EOS], "pad_id": PAD, "padding_side": side}
    dataset = write_dataset(tmp_path, whole["input_ids"], columns={"labels": whole["labels"]}, **info)
    assert only_batch(dataset, max_length=max_length, truncate=True) == expected
    padded = dict(tokenizer(sources, padding="max_length", max_length=16))
    padded["labels"] = [ids + [NO] * (16 - len(ids)) for ids in whole["labels"]]
    for columns in (dict(whole), padded):
        mapped = datasets.Dataset.from_dict(columns)
        assert only_batch(mapped, max_length=max_length, truncate=True, tokenizer=tokenizer) == expected


def test_a_per_token_column_is_split_and_padded_with_its_row(tmp_path):
    columns = {
        "weights": [[0.0, 0.5, 1.0, 1.5, 2.0], [3.0, 3.5, 4.0]],
        "words": [[None, 0, 0, 1, None], [None, 0, None]],
        "labels": pa.array([[9, 1, 2, 3, 9], [9, 4, 9]], pa.list_(pa.uint8())),
        "topics": [[1], [2, 3]],
    }
    dataset = write_dataset(tmp_path, [[BOS, 5, 6, 7, EOS], [BOS, 8, EOS]], columns=columns, **LIKE_BERT)
    batch = only_batch(dataset, max_length=4, objective="none")
    assert batch["input_ids"] == [[BOS, 5, 6, EOS], [BOS, 7, EOS, PAD], [BOS, 8, EOS, PAD]]
    assert batch["weights"] == [[0, 0.5, 1, 2], [0, 1.5, 2, 0], [3, 3.5, 4, 0]]
    assert batch["words"] == [[None, 0, 0, None], [None, 1, None], [None, 0, None]]
    assert batch["labels"] == [[9, 1, 2, 9], [9, 3, 9, NO], [9, 4, 9, NO]]
    assert batch["topics"] == [[1], [1], [2, 3]]


def test_a_class_label_reaches_datasets_and_the_model(tmp_path):
    rows = pa.table({"input_ids": [[5, 6], [7]], "label": [1, -1]})
    rows = rows.cast(with_classes(rows.schema, {"label": ["no", "yes"]}))
    dataset = datasets.Dataset(rows)
    assert dataset.features["label"] == datasets.ClassLabel(names=["no", "yes"])
    loader = data_loader(dataset, batch_size=2, shuffle=False)
    (batch,) = loader
    assert (loader.label_names, batch["labels"].tolist()) == (["no", "yes"], [1, NO])
    assert tiny_model("classifier")(**batch).loss.isfinite()
    with pytest.warns(TokenmillWarning, match="batches have no labels.*class_encode_column"):
        data_loader(datasets.Dataset.from_dict({"input_ids": [[5, 6]], "label": ["yes"]}), batch_size=1)


def rows_of(batches):
    """The examples in each packed row, by their `numbered` number. Padding is id 0."""
    pairs = chain.from_iterable(zip(b["input_ids"], b["position_ids"], strict=True) for b in batches)
    return [tuple((ids[(positions == 0) & (ids != 0)] - 5).tolist()) for ids, positions in pairs]


@pytest.mark.parametrize("world_size", [1, 3])
def test_packing_whole_takes_each_example_once_in_new_company(chats, world_size):
    examples = numbered(900, median=30, most=256)
    dataset, epochs = chats(examples, answers(examples)), []
    options = {"batch_size": 4, "max_length": 256, "pack": "whole", "world_size": world_size}
    loaders = [data_loader(dataset, rank=rank, **options) for rank in range(world_size)]
    for _ in range(3):
        batches = [list(loader) for loader in loaders]
        assert {len(own) for own in batches} == {len(loaders[0])}
        epochs.append(rows_of(chain(*batches)))
        assert sorted(chain(*epochs[-1])) == list(range(900)) and all(epochs[-1])
        assert sum(map(len, examples)) > 0.99 * 256 * len(epochs[-1])
    assert len(set(map(frozenset, epochs[0])) & set(map(frozenset, epochs[1]))) < len(epochs[0]) / 4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("pack", [True, "whole"])
def test_logits_and_loss_equal_those_of_the_separate_examples(chats, family, pack):
    examples, model = numbered(13, most=40), tiny_model(family)
    labels = answers(examples)
    (batch,) = data_loader(chats(examples, labels), batch_size=99, max_length=48, pack=pack)
    packed, losses = model(**batch), 0
    for row, held in enumerate(rows_of([batch])):
        start = 0
        for number in held:
            alone = model(torch.tensor([examples[number]]), labels=torch.tensor([labels[number]]))
            torch.testing.assert_close(packed.logits[row, start : start + len(examples[number])], alone.logits[0])
            start += len(examples[number])
            losses += alone.loss * sum(label != NO for label in labels[number])
    torch.testing.assert_close(packed.loss, losses / sum(label != NO for label in chain(*labels)))


def test_packed_examples_resume_on_another_number_of_ranks(chats):
    examples = numbered(300)
    dataset, options = chats(examples, answers(examples)), {"max_length": 64, "pack": "whole"}
    first = data_loader(dataset, batch_size=6, **options)
    first.set_epoch(11)
    seen = rows_of(islice(first, 4))
    for rank in range(3):
        loader = data_loader(dataset, batch_size=2, rank=rank, world_size=3, **options)
        loader.load_state_dict(first.state_dict())
        seen += rows_of(loader)
    assert sorted(chain(*seen)) == list(range(300))


def test_documents_packed_whole_are_split_only_where_longer_than_a_row(tmp_path):
    documents = numbered(50, least=4, most=30) + [[7] * 40]
    batches = list(data_loader(write_dataset(tmp_path, documents), batch_size=4, max_length=32, pack="whole"))
    ids, labels = (torch.cat([batch[name] for batch in batches]).ravel() for name in ("input_ids", "labels"))
    assert Counter(ids[ids != 0].tolist()) == Counter(chain(*documents))
    assert (labels != NO).sum() == sum(map(len, documents)) + 51 - 52  # each has an EOS; no first token is learned


@pytest.mark.kernel
@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), max_size=120))
def test_rows_hold_their_sequences_and_no_later_one_would_have_fitted(lengths):
    lengths = np.array(lengths, np.int32)
    rows = assign_rows(lengths, 50)
    filled = np.bincount(rows, lengths)
    assert ((filled > 0) & (filled <= 50)).all()
    assert all(lengths[rows > row].min(initial=99) > 50 - filled[row] for row in range(len(filled)))


@pytest.mark.parametrize(("median", "sigma"), [(100, 0.6), (400, 0.3), (400, 1), (1100, 0.45)])
def test_chats_of_usual_lengths_waste_under_one_percent(median, sigma):
    lengths = log_normal(5000, median, sigma, most=4096).astype(np.int32)
    assert lengths.sum() > 0.99 * 4096 * (assign_rows(lengths, 4096).max() + 1)


def test_a_mapped_dataset_is_read_in_place_in_its_selected_order(tmp_path):
    tokenizer = like_bert()
    datasets.Dataset.from_dict({"text": texts(60, 0), "label": [0, 1, 2] * 20}).save_to_disk(tmp_path / "raw")
    mapped = datasets.load_from_disk(tmp_path / "raw").map(
        lambda rows: tokenizer(rows["text"]), batched=True, batch_size=7
    )
    chosen = datasets.concatenate_datasets([mapped.select(range(30, 50)), mapped]).shuffle(0).select(range(3, 70))
    allocated = pa.total_allocated_bytes()
    loader = data_loader(chosen, batch_size=8, shuffle=False, tokenizer=tokenizer)
    assert pa.total_allocated_bytes() == allocated
    stock = transformers.DataCollatorWithPadding(tokenizer)
    for start, batch in zip(range(0, 67, 8), pickle.loads(pickle.dumps(loader)), strict=True):
        rows = chosen[start : start + 8]
        assert batch.pop("text") == rows.pop("text") and batch.pop("label").tolist() == rows["label"]
        torch.testing.assert_close(batch, dict(stock(rows)))


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_that_a_dataset_stores_is_left_out(side):
    tokenizer, lines = like_bert(), texts(20, 0)
    plain, padded = (dict(tokenizer(lines, padding=pad, padding_side=side)) for pad in (False, True))
    for columns in (plain, padded):
        columns["labels"] = [[NO if token in (BOS, PAD) else token for token in ids] for ids in columns["input_ids"]]
    padded = datasets.Dataset.from_dict(padded)
    fixed = padded.cast_column("input_ids", datasets.List(datasets.Value("int16"), len(padded[0]["input_ids"])))
    expected = only_batch(datasets.Dataset.from_dict(plain).select(range(2, 20)), max_length=9, truncate=True)
    for dataset in (padded, fixed):
        assert only_batch(dataset.select(range(2, 20)), max_length=9, truncate=True) == expected


def test_trls_masks_become_labels():
    columns = {"input_ids": [[5, 6, 7], [8, 9]], "completion_mask": [[0, 1, 1], [0, 1]]}
    assert only_batch(datasets.Dataset.from_dict(columns))["labels"] == [[NO, 6, 7], [NO, 9, NO]]
    both = datasets.Dataset.from_dict(columns | {"assistant_masks": [[True, False, True], [True, True]]})
    assert sorted(only_batch(both, pack="whole", max_length=3)["labels"]) == [[NO, NO, 7], [NO, 9, NO]]


def test_saved_folders_and_dataset_dicts_work_in_the_loader_and_the_data_module(tmp_path):
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"input_ids": numbered(n)}) for name, n in (("train", 30), ("validation", 7))}
    )
    splits.save_to_disk(tmp_path / "dict")
    first = data_loader(splits["train"], batch_size=4)
    next(iter(first))
    expected = [numbers(batch) for batch in data_loader(splits["train"], batch_size=4)][1:]
    for dataset, held_out in ((splits, 2), (tmp_path / "dict", 2), (tmp_path / "dict/train", 0), (splits["train"], 0)):
        module = tokenmill.DataModule(dataset=dataset, batch_size=4)
        loader = module.train_dataloader()
        loader.load_state_dict(first.state_dict())
        assert [numbers(batch) for batch in loader] == expected
        assert len(module.val_dataloader()) == held_out


def test_a_selection_of_our_own_dataset_keeps_its_tokenizer(tmp_path):
    dataset = datasets.load_from_disk(write_dataset(tmp_path, [[5, 6, 7], [8], [9, 10]], pad_id=PAD))["train"]
    assert only_batch(dataset.select([2, 0]))["input_ids"] == [[9, 10, PAD], [5, 6, 7]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": ["a"]}, {}, 'no column "input_ids". Its columns: text'),
        ({"input_ids": [[[5, 6]]]}, {}, "return_tensors"),
        ({"input_ids": [[5, 6], None]}, {}, "has nulls"),
        ({"input_ids": [[5, 6, 7]], "attention_mask": [[1, 0, 1]]}, {}, "zeros between"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, {}, "not as long"),
        ({"input_ids": [[5, 6]]}, {"objective": "masked"}, "Pass tokenizer="),
        ({"input_ids": [[5, 6]]}, {"add_eos": True}, "Pass tokenizer="),
        ({"input_ids": [[5, 6]]}, {"tokenizer": 7}, "cannot be a int"),
        ({"input_ids": [[5, 6]]}, {"pack": "best", "max_length": 8}, "pack cannot be 'best'"),
        ({"input_ids": [[5, 6]]}, {"mix": {"web": 1}}, "records no sources"),
        ({"input_ids": [[5, 6]], "label": [1]}, {"pack": "whole", "max_length": 8}, "cannot be packed"),
        ({"input_ids": [[5, 6]], "labels": [[NO, NO]]}, {}, "nothing to learn. No row is left"),
    ],
)
def test_a_dataset_that_cannot_be_loaded_is_refused_with_the_cause(columns, options, message):
    with pytest.raises(TokenmillError, match=message):
        data_loader(datasets.Dataset.from_dict(columns), batch_size=1, **options)


def test_packing_adds_no_second_eos_to_a_dataset_that_has_an_empty_text():
    rows = datasets.Dataset.from_dict({"input_ids": [[7, 8, EOS], [EOS], [9, EOS]]})
    options = {"batch_size": 1, "max_length": 6, "pack": True, "shuffle": False}
    (batch,) = data_loader(rows, tokenizer=word_tokenizer("$A </s>", "$A $B"), **options)
    assert batch["input_ids"].tolist() == [[7, 8, EOS, EOS, 9, EOS]]


def test_a_transform_that_would_be_passed_over_is_refused():
    with pytest.raises(TokenmillError, match="transform would not be applied"):
        data_loader(datasets.Dataset.from_dict({"input_ids": [[7, 8]]}).with_transform(dict), batch_size=1)
