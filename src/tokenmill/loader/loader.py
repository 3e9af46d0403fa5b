"""`data_loader`. This module imports without PyTorch."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill.loader.extras import require
from tokenmill.loader.options import Options

if TYPE_CHECKING:
    from tokenmill.loader.iterable import Loader


def data_loader(
    dataset_dir: str | os.PathLike[str],
    *,
    split: str = "train",
    batch_size: int | None = None,
    max_tokens: int | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    pad_to_multiple_of: int | None = None,
    pack: bool = False,
    objective: str | None = "causal",
    mask_probability: float = 0.15,
    add_eos: bool = False,
    columns: Sequence[str] | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> "Loader":
    """Batches of a tokenized dataset, ready for `model(**batch)`. Each pass is an epoch, in a new order.

        loader = tokenmill.data_loader("out/dataset", batch_size=32, max_length=1024)
        for batch in loader:
            model(**batch).loss.backward()

    The loader shares the rows among the ranks by itself: add no `DistributedSampler` and no `DataLoader`.

    Args:
        dataset_dir: The folder OUT/dataset.
        split: "train" or "validation".
        batch_size: Rows in a batch, on each rank. Give this or `max_tokens`.
        max_tokens: The most tokens in a batch, padding included, on each rank.
        max_length: The most tokens in a row. A longer document is split into several rows.
        truncate: Cut a longer document instead, and count what is lost in `loader.counts`.
        pad_to_multiple_of: Round a batch's width up to a multiple of this.
        pack: Fill rows of `max_length` with documents end to end, kept apart by `position_ids`.
        objective: "causal", "masked", or "none" for no labels but a kept column's.
        mask_probability: The share of tokens that the masked objective predicts.
        add_eos: End each document with EOS, unless the dataset does already.
        columns: The kept columns to pass through. Default: all.
        shuffle: Default: only the train split. Unshuffled rows come in the dataset's order.
        seed: The seed of the order and the masks. It must be the same on all ranks.
        rank: This process's place among `world_size`. Default: that of `torch.distributed`, when iterated.
        world_size: How many processes share the rows.
    """
    require("torch", "tokenmill.data_loader")
    from tokenmill.dataset.documents import find_dataset
    from tokenmill.loader.iterable import Loader
    from tokenmill.loader.ranks import given_place

    options = Options(
        batch_size=batch_size,
        max_tokens=max_tokens,
        max_length=max_length,
        truncate=bool(truncate),
        pad_to_multiple_of=1 if pad_to_multiple_of is None else pad_to_multiple_of,
        pack=bool(pack),
        objective="none" if objective is None else objective,
        mask_probability=mask_probability,
        add_eos=bool(add_eos),
        columns=[columns] if isinstance(columns, str) else columns,
        shuffle=split == "train" if shuffle is None else bool(shuffle),
        seed=seed,
    )
    return Loader(find_dataset(dataset_dir), split, options, given_place(rank, world_size))
