from itertools import chain, islice

import pytest
import torch

from tests.loader.samples import EOS, numbered, tiny_model, write_dataset
from tokenmill import data_loader


def pieces_of(batch):
    """Each run of positions, with its place in the batch."""
    for row, positions in enumerate(batch["position_ids"]):
        starts = [*(positions == 0).nonzero().flatten().tolist(), len(positions)]
        yield from ((row, slice(start, stop)) for start, stop in zip(starts, starts[1:], strict=False))


def stream_of(ranks):
    return [token for batch in chain(*zip(*ranks, strict=True)) for token in batch["input_ids"].flatten().tolist()]


def on_ranks(dataset, world_size, **options):
    shared = {"pack": True, "max_length": 16, "batch_size": 4 // world_size, "world_size": world_size} | options
    return [data_loader(dataset, rank=rank, **shared) for rank in range(world_size)]


@pytest.mark.parametrize("world_size", [1, 2])
def test_only_the_last_partial_step_is_lost(tmp_path, world_size):
    documents = numbered(60, least=1)
    loaders = on_ranks(write_dataset(tmp_path, documents), world_size)
    total, streams = sum(len(ids) + 1 for ids in documents), [stream_of(loaders) for _ in range(2)]
    assert streams[0] != streams[1]
    for stream in streams:
        assert len(stream) == total - total % 64 == len(loaders[0]) * 64
        unseen = {ids[0]: [*ids, EOS] for ids in documents}
        while stream:
            document = unseen.pop(stream[0])
            assert stream[: len(document)] == document[: len(stream)]
            stream = stream[len(document) :]


def test_validation_pads_its_last_row_and_loses_nothing(tmp_path):
    dataset = write_dataset(tmp_path, [[5, 6]], [[5, 6], [], [7, 8, 9, 10, 11], [12], [13, 14]])
    first, last = data_loader(dataset, split="validation", pack=True, max_length=4, max_tokens=9, add_eos=False)
    assert {name: value.tolist() if torch.is_tensor(value) else value for name, value in first.items()} == {
        "input_ids": [[5, 6, 7, 8], [9, 10, 11, 12]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 2, 0]],
        "labels": [[-100, 6, -100, 8], [-100, 10, 11, -100]],
        "seq_idx": [[0, 0, 1, 1], [2, 2, 2, 3]],
        "cu_seq_lens_q": [0, 2, 4, 7, *[8] * 12],
        "cu_seq_lens_k": [0, 2, 4, 7, *[8] * 12],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    assert (last["labels"].tolist(), last["position_ids"].tolist()) == ([[-100, 14, -100, -100]], [[0, 1, 0, 1]])


def test_a_last_row_with_nothing_to_predict_is_left_out(tmp_path):
    dataset = write_dataset(tmp_path, [[5, 6, 7, 8, 9], [10]])
    loader = data_loader(dataset, pack=True, max_length=4, batch_size=1, shuffle=False, add_eos=False)
    assert stream_of([loader]) == [5, 6, 7, 8] and loader.counts.rows_left_out == 1


def test_truncate_cuts_documents_before_packing(tmp_path):
    dataset = write_dataset(tmp_path, [[5, 6, 7, 8, 9], [10, 11]])
    loader = data_loader(dataset, pack=True, max_length=3, batch_size=1, shuffle=False, truncate=True, add_eos=True)
    assert stream_of([loader]) == [5, 6, 7, 10, 11, EOS] and loader.counts.tokens_cut == 3


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_logits_and_loss_equal_those_of_the_separate_documents(tmp_path, family):
    dataset, model = write_dataset(tmp_path, numbered(9, least=1)), tiny_model(family).eval()
    for batch in data_loader(dataset, pack=True, max_length=32, batch_size=2, shuffle=False, add_eos=False):
        packed, losses = model(**batch), []
        for place in pieces_of(batch):
            ids = batch["input_ids"][place]
            alone = model(input_ids=ids[None]).logits[0]
            torch.testing.assert_close(packed.logits[place], alone, atol=1e-5, rtol=0)
            if ids[0] != EOS:  # padding
                losses += torch.nn.functional.cross_entropy(alone[:-1], ids[1:], reduction="none")
        torch.testing.assert_close(packed.loss, torch.stack(losses).mean())


@pytest.mark.parametrize(("shuffle", "taken"), [(True, 3), (False, 3), (False, 4)])
def test_another_number_of_ranks_goes_on_with_the_same_tokens(tmp_path, shuffle, taken):
    dataset = write_dataset(tmp_path, numbered(17, least=15, most=15))  # a last step of one row, for two ranks
    earlier, later = on_ranks(dataset, 2, shuffle=shuffle), on_ranks(dataset, 1, shuffle=shuffle)
    before = stream_of([list(islice(loader, taken)) for loader in earlier])
    later[0].load_state_dict(earlier[0].state_dict())
    assert before + stream_of(later) == stream_of(on_ranks(dataset, 1, shuffle=shuffle))
