"""Which files and rows a step held."""

import shutil

import datasets
import pytest

import tokenmill
from tests.chats import write_rows
from tests.loader.samples import numbered, numbers, sequences
from tokenmill import TokenmillError, data_loader

TEXTS = {name: [f"{name} {row} " + "turns " * (row % 9) for row in range(40)] for name in ("mill", "river")}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    for name, texts in TEXTS.items():
        write_rows(folder / f"{name}.jsonl", [{"text": text, "id": row} for row, text in enumerate(texts)])
    files = [folder / f"{name}.jsonl" for name in TEXTS]
    tokenizer = tokenmill.run(files, folder / "out", vocab_size=280, where="id % 5 > 0", validation=0.1, add_eos=True)
    return folder / "out", tokenizer


@pytest.mark.parametrize(
    "mode",
    [
        {"batch_size": 3, "max_length": 8},
        {"max_tokens": 64, "split": "validation"},
        {"batch_size": 2, "max_length": 16, "pack": True, "mix": "mill=0.3,river=0.7"},
        {"batch_size": 2, "max_length": 32, "pack": "whole", "phases": [{"tokens": 400, "mix": "river=1"}] * 2},
    ],
)
def test_each_sequence_of_a_batch_is_a_part_of_the_row_that_is_named(out, mode):
    loader = data_loader(out[0], rank=1, world_size=2, **mode)
    for epoch in range(2):
        for step, batch in enumerate(loader):
            origins, parts = loader.origins(step, epoch), [ids for ids in sequences(batch) if ids.any()]
            assert len(origins) - len(parts) in range(3)  # a row may start with a lone EOS, which looks like padding
            texts = iter(TEXTS[origin["source"]][origin["row"]] for origin in origins)
            assert all(any(out[1].decode(ids[ids > 0]) in text for text in texts) for ids in parts)
            assert all(origin["file"].endswith(origin["source"] + ".jsonl") for origin in origins)


def test_a_dataset_names_its_own_rows_and_a_folder_without_a_trace_says_so(out, tmp_path):
    loader = data_loader(datasets.Dataset.from_dict({"input_ids": numbered(9)}), batch_size=4)
    assert loader.origins(1) == [{"source": None, "file": None, "row": row} for row in numbers(loader.batch(1))]
    with pytest.raises(TokenmillError, match="origins of its rows are unknown"):
        data_loader(shutil.copytree(out[0] / "dataset", tmp_path / "dataset"), batch_size=4).origins(0)
