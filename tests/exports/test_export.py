"""Exports, read back by their published layouts, and by megatron-core and datatrove."""

import argparse
import errno
import io
import struct

import numpy as np
import pytest
from tokenizers import Tokenizer, models

import tokenmill
from tests.loader.samples import BOS, EOS, numbered, write_dataset
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.cli import export as command
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.exports import token_files, writer

FORMATS = ["megatron", "nanotron", "llm.c"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(writer, "_BLOCK_DOCUMENTS", 7)
    monkeypatch.setattr(writer, "_BLOCK_TOKENS", 40)


def megatron_index(content):
    magic, version, type_code, sequences, boundaries = struct.unpack_from("<9sQBQQ", content)
    assert (magic, version, boundaries) == (b"MMIDIDX\0\0", 1, sequences + 1)
    rest = np.frombuffer(content, "<i8", offset=34 + 4 * sequences).tolist()
    assert rest[sequences:] == list(range(boundaries))
    return {8: "<u2", 4: "<i4"}[type_code], np.frombuffer(content, "<i4", sequences, 34).tolist(), rest[:sequences]


def read_megatron(out, split):
    dtype, lengths, offsets = megatron_index((out / f"{split}.idx").read_bytes())
    content = (out / f"{split}.bin").read_bytes()
    assert len(content) == sum(lengths) * np.dtype(dtype).itemsize
    return dtype, [np.frombuffer(content, dtype, *span).tolist() for span in zip(lengths, offsets, strict=True)]


def read_nanotron(out, split):
    head, count, _ = (out / split / "tokens.ds.metadata").read_text().split("\n")
    dtype = f"<u{head.split('|')[1]}"
    tokens, ends = np.fromfile(out / split / "tokens.ds", dtype), np.fromfile(out / split / "tokens.ds.index", "<u8")
    assert int(count) == len(tokens) == ends[-1]
    return dtype, [ids.tolist() for ids in np.split(tokens, ends[:-1].astype(int))]


def read_llmc(out, split):
    tokens = []
    for file in sorted(out.glob(f"{split}_*.bin")):
        magic, version, count, *zeros = np.fromfile(file, "<i4", 256).tolist()
        dtype = {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version]
        tokens.append(np.fromfile(file, dtype, offset=1024))
        assert count == len(tokens[-1]) and not any(zeros)
    tokens = np.concatenate(tokens)
    assert tokens[0] == EOS
    return dtype, [ids[1:].tolist() for ids in np.split(tokens, np.flatnonzero(tokens == EOS)[1:])]


READERS = dict(zip(FORMATS, [read_megatron, read_nanotron, read_llmc], strict=True))


def visible(out):
    return {file: file.read_bytes() for file in out.rglob("*") if file.is_file() and ".tokenmill" not in file.parts}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("vocab_size", "stored", "written"),
    [
        (65_499, "int64", ["<u2", "<u2", "<u2"]),
        (65_500, "uint16", ["<i4", "<u2", "<u2"]),
        (65_536, "uint16", ["<i4", "<u2", "<u2"]),
        (65_537, "int32", ["<i4", "<u4", "<u4"]),
    ],
)
def test_documents_read_back_in_the_formats_own_width(tmp_path, format, vocab_size, stored, written):
    train, validation = [*numbered(30), [], [vocab_size - 1]], numbered(3, seed=1)
    dataset = write_dataset(tmp_path, train, validation, dtype=stored, vocab_size=vocab_size)
    files = tokenmill.export(dataset, tmp_path / "export", format=format, add_eos=format == "llm.c")
    assert set(files) == set(visible(tmp_path / "export"))
    for split, documents in [("train", train), ("validation", validation)]:
        assert READERS[format](tmp_path / "export", split) == (written[FORMATS.index(format)], documents)


@pytest.mark.parametrize("format", FORMATS)
def test_a_seed_shuffles_the_training_documents(tmp_path, format):
    documents, orders = numbered(30), []
    dataset = write_dataset(tmp_path, documents, documents)
    for seed in (1, 1, 2):
        tokenmill.export(dataset, tmp_path / "export", format=format, seed=seed, add_eos=format == "llm.c")
        orders.append(READERS[format](tmp_path / "export", "train")[1])
        assert sorted(orders[-1]) == READERS[format](tmp_path / "export", "validation")[1] == documents
    assert documents != orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("format", FORMATS[:2])
@pytest.mark.parametrize("suffix", [[], [EOS]])
def test_each_document_ends_with_exactly_one_eos(tmp_path, format, suffix):
    dataset = write_dataset(tmp_path, [[7, 8, *suffix], [9, *suffix]], suffix_ids=suffix)
    tokenmill.export(dataset, tmp_path / "export", format=format)
    assert READERS[format](tmp_path / "export", "train")[1] == [[7, 8, EOS], [9, EOS]]


@pytest.mark.parametrize(("prefix", "suffix"), [([], [EOS]), ([EOS], []), ([EOS], [EOS]), ([BOS], [EOS])])
def test_llmc_has_one_eos_before_each_document(tmp_path, prefix, suffix):
    documents = [[*prefix, *ids, *suffix] for ids in ([7, 8], [9])]
    dataset = write_dataset(tmp_path, documents, prefix_ids=prefix, suffix_ids=suffix)
    tokenmill.export(dataset, tmp_path / "export", format="llm.c")
    assert read_llmc(tmp_path / "export", "train")[1] == [[id for id in ids if id != EOS] for ids in documents]


def test_a_new_export_replaces_all_files_of_the_last(tmp_path):
    documents, out = numbered(30), tmp_path / "export"
    dataset = write_dataset(tmp_path, documents, [])
    for size in (25, 200):
        files = tokenmill.export(dataset, out, format="llm.c", file_tokens=size)
        assert max(file.stat().st_size for file in files) <= 1024 + 2 * size and set(files) == set(visible(out))
        assert read_llmc(out, "train")[1] == documents


def test_llmc_gets_no_small_last_file(tmp_path):
    files = tokenmill.export(write_dataset(tmp_path, [[7] * 200]), tmp_path / "export", format="llm.c", file_tokens=100)
    assert [np.fromfile(file, "<i4", 3)[2] for file in files] == [67, 67, 67]


@pytest.mark.parametrize(
    ("recorded", "saved", "expected"),
    [
        ("tokenizer-9", {"out/tokenizer": 9}, "out/tokenizer"),
        ("mine", {"mine": 9, "out/tokenizer": 9}, "mine"),
        ("mine/tokenizer.json", {"mine": 9}, "mine"),
        ("org/model", {"out/tokenizer": 8}, None),
    ],
)
@pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
def test_nanotron_is_given_a_tokenizer_that_it_can_load(tmp_path, monkeypatch, recorded, saved, expected):
    monkeypatch.chdir(tmp_path)
    for folder, size in saved.items():
        (tmp_path / folder).mkdir(parents=True)
        Tokenizer(models.WordLevel({str(n): n for n in range(size)}, "0")).save(f"{folder}/tokenizer.json")
    dataset = write_dataset(tmp_path / "out", [[7, 8]], tokenizer=recorded, vocab_size=9)
    metadata = tokenmill.export(dataset, "export", format="nanotron")[-1]
    assert metadata.read_text().split("|")[0] == (str((tmp_path / expected).resolve()) if expected else recorded)


@pytest.mark.parametrize("recorded", ["the tokenizer", "/moved/away", "gone/tokenizer.json"])
def test_a_tokenizer_that_nanotron_may_not_find_gets_a_warning(tmp_path, recorded):
    with pytest.warns(TokenmillWarning, match="--tokenizer-name"):
        tokenmill.export(write_dataset(tmp_path, [[7, 8]], tokenizer=recorded), tmp_path / "export", format="nanotron")


@pytest.mark.parametrize("vocab_size", [2048, 70_000])
@pytest.mark.slow
def test_megatrons_own_reader_and_writer_agree(tmp_path, vocab_size):
    from megatron.core.datasets import indexed_dataset as megatron

    documents = [*numbered(30), [vocab_size - 1]]
    dataset = write_dataset(tmp_path, documents, dtype="int32", vocab_size=vocab_size)
    files = tokenmill.export(dataset, tmp_path / "export", format="megatron", add_eos=False)
    reader = megatron.IndexedDataset(str(tmp_path / "export/train"))  # its arrays are valid only while it lives
    assert [reader[number].tolist() for number in range(len(reader))] == documents
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "own.bin"), megatron.DType.optimal_dtype(vocab_size))
    for ids in documents:
        builder.add_document(ids, [len(ids)])
    builder.finalize(str(tmp_path / "own.idx"))
    assert all(file.read_bytes() == (tmp_path / f"own{file.suffix}").read_bytes() for file in files)


@pytest.mark.parametrize(("vocab_size", "token_size"), [(2048, 2), (70_000, 4)])
def test_datatroves_own_reader_finds_the_tokens_and_the_documents(tmp_path, vocab_size, token_size):
    from datatrove.utils import dataset as datatrove

    documents = [*numbered(30), [vocab_size - 1]]
    dataset = write_dataset(tmp_path, documents, dtype="int32", vocab_size=vocab_size)
    tokenmill.export(dataset, tmp_path / "export", format="nanotron", add_eos=False)
    tokens = [token for ids in documents for token in ids]
    samples = datatrove.DatatroveFolderDataset(
        str(tmp_path / "export/train"), len(tokens) - 1, token_size=token_size, return_positions=True
    )
    assert len(samples) == 1 and samples[0]["input_ids"].tolist() == tokens
    assert samples[0]["positions"].tolist() == [position for ids in documents for position in range(len(ids))]


def test_offsets_past_two_to_the_31_are_right(tmp_path):
    """The indexes follow from the lengths alone, so the tokens need not exist."""
    documents = Documents(write_dataset(tmp_path, numbered(20), vocab_size=70_000), "train")
    documents.lengths[:] = size = 2**30 + 3
    indexes = []
    for layout in (token_files.Megatron, token_files.Nanotron):
        indexes.append(io.BytesIO())
        layout(documents, writer.Target("", True, 1, "")).write_index(indexes[-1])
    assert megatron_index(indexes[0].getvalue()) == ("<i4", [size + 1] * 20, [4 * n * (size + 1) for n in range(20)])
    assert np.frombuffer(indexes[1].getvalue(), "<u8").tolist() == [n * (size + 1) for n in range(1, 21)]
    assert len(token_files.LlmC(documents, writer.Target("", False, 2**31 - 1, "")).names()) == 11


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    dataset, out = write_dataset(tmp_path, numbered(5)), tmp_path / "export"
    out.mkdir()
    (out / "train.idx").write_bytes(b"mine")
    with pytest.raises(TokenmillError, match="train.idx exists, and tokenmill did not write it"):
        tokenmill.export(dataset, out, format="megatron")
    assert visible(out) == {out / "train.idx": b"mine"}


def test_a_full_disk_leaves_the_earlier_export_whole(tmp_path, monkeypatch):
    dataset, out = write_dataset(tmp_path, numbered(30)), tmp_path / "export"
    tokenmill.export(dataset, out, format="megatron")
    earlier = visible(out)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(token_files.Megatron, "write_index", full_disk)
    with pytest.raises(TokenmillError, match="is full"):
        tokenmill.export(dataset, out, format="megatron", shuffle=True)
    assert visible(out) == earlier and len(list(out.rglob("*.bin"))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "npy"}, 'no format "npy"'),
        ({"format": "llm.c"}, "no EOS"),
        ({"format": "megatron", "add_eos": True}, "no EOS"),
        ({"format": "nanotron"}, "no end between the documents.*add_eos=False"),
        ({"format": "llm.c", "add_eos": False}, "cannot be left out"),
        ({"format": "megatron", "seed": 0, "shuffle": False}, "which is turned off"),
        ({"format": "gguf", "seed": 0}, "seed applies to a dataset"),
        ({"format": "megatron", "file_tokens": 5}, "llm.c format only"),
        ({"format": "llm.c", "file_tokens": 2**31}, "at most 2,147,483,647"),
        ({"format": "llm.c", "file_tokens": 0}, "file_tokens cannot be 0"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.export(write_dataset(tmp_path, numbered(5), eos_id=None), tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("kind", ["chat", "labelled", "target"])
def test_an_export_that_would_lose_labels_is_refused(tmp_path, kind):
    with pytest.raises(TokenmillError, match="no place for their labels"):
        tokenmill.export(write_dataset(tmp_path, numbered(5), kind=kind), tmp_path / "export", format="megatron")


def test_other_markers_do_where_a_tokenizer_has_no_eos(tmp_path):
    dataset = write_dataset(tmp_path, [[BOS, 7, 2]], eos_id=None, prefix_ids=[BOS], suffix_ids=[2])
    tokenmill.export(dataset, tmp_path / "export", format="megatron")
    assert READERS["megatron"](tmp_path / "export", "train")[1] == [[BOS, 7, 2]]


def test_the_command_lists_what_it_wrote(tmp_path, capsys):
    dataset, out = write_dataset(tmp_path, [[n] * 100 for n in range(5, 17)]), tmp_path / "export"
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    options = ["--format", "nanotron", "--seed", "3", "--add-eos", "--tokenizer-name", "org/model"]
    command.main(parser.parse_args([str(dataset), "--out", str(out), *options]))
    assert f"2.4 kB  {out}/train/tokens.ds\n" in capsys.readouterr().out
    assert (out / "train/tokens.ds.metadata").read_text() == "org/model|2\n1212\n1.212 kT"
    documents = read_nanotron(out, "train")[1]
    assert documents != sorted(documents) == [[n] * 100 + [EOS] for n in range(5, 17)]
