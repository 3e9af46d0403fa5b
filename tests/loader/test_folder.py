"""The dataset folder as others use it, and the library without its extras."""

import subprocess
import sys
from itertools import chain

import datasets
import pytest
import tokenizers
import torch
import transformers

import tokenmill
from tests.loader.samples import PAD, numbered, numbers, write_dataset
from tokenmill import TokenmillError, data_loader


def test_the_stock_route_gives_the_same_batch(tmp_path):
    dataset = write_dataset(tmp_path, numbered(9), pad_id=PAD)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "<pad>": PAD}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    rows = datasets.load_from_disk(dataset)["train"].with_format("torch")
    stock = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    for theirs, ours in zip(stock, data_loader(dataset, batch_size=4, objective="none", shuffle=False), strict=True):
        torch.testing.assert_close(dict(theirs), ours)


def test_files_that_map_leaves_behind_are_not_read(tmp_path):
    dataset = write_dataset(tmp_path, numbered(9))
    datasets.load_from_disk(dataset).map(lambda row: {"length": len(row["input_ids"])})
    assert list(dataset.glob("train/cache-*.arrow"))
    assert sorted(chain.from_iterable(map(numbers, data_loader(dataset, batch_size=4)))) == list(range(9))


def test_the_output_folder_stands_for_its_dataset(tmp_path):
    write_dataset(tmp_path, numbered(9))
    assert len(data_loader(str(tmp_path), batch_size=4)) == 3
    with pytest.raises(TokenmillError, match="not a tokenmill dataset"):
        data_loader(tmp_path / "nowhere", batch_size=4)


@pytest.mark.parametrize("kept_bytes", [None, 0, 300, -8])
@pytest.mark.parametrize("pattern", ["train/00000-*.arrow", "train/state.json"])
def test_a_missing_or_cut_file_is_named(tmp_path, pattern, kept_bytes):
    dataset = write_dataset(tmp_path, numbered(9))
    (file,) = dataset.glob(pattern)
    file.unlink() if kept_bytes is None else file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(TokenmillError, match=r"dataset/train.* tokenize` again"):
        data_loader(dataset, batch_size=4)


def test_a_data_module_without_a_validation_split_has_no_validation(tmp_path):
    assert tokenmill.DataModule(write_dataset(tmp_path, numbered(9)), batch_size=4).val_dataloader() == []


def test_the_mixin_must_come_first():
    with pytest.raises(TokenmillError, match="mixin first"):
        type("Late", (transformers.Trainer, tokenmill.TrainerMixin), {})


WITHOUT_EXTRAS = """
import sys
sys.modules.update(torch=None, lightning=None)
import tokenmill
from tokenmill import *

print(export(sys.argv[1], sys.argv[2], format="megatron")[0].name)
for use in ("data_loader(sys.argv[1], batch_size=1)", "tokenmill.DataModule", "tokenmill.TrainerMixin"):
    try:
        eval(use)
    except TokenmillError as error:
        print(error)
"""


def test_without_the_extras_the_rest_works_and_the_loader_says_what_to_install(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, write_dataset(tmp_path, numbered(9)), tmp_path / "export"]
    exported, *messages = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert exported == "train.bin"
    assert [message.split("`")[1] for message in messages] == [
        f"pip install {n}" for n in ("torch", "lightning", "torch")
    ]
