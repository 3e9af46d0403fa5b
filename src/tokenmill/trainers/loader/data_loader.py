"""`data_loader`. This module imports without PyTorch."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.trainers.loader.iterable import Loader


def data_loader(
    dataset: Any,
    *,
    split: str = "train",
    batch_size: int | None = None,
    max_tokens: int | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    pad_to_multiple_of: int | None = None,
    pack: bool | Literal["whole"] = False,
    objective: str | None = "auto",
    mask_probability: float | None = None,
    add_eos: bool | None = None,
    columns: Sequence[str] | None = None,
    mix: Mapping[str, float] | str | bool | None = None,
    epoch_tokens: int | str | None = None,
    phases: Sequence[Mapping[str, Any]] | None = None,
    tokenizer: Any = None,
    model: Any = None,
    shuffle: bool | None = None,
    seed: int = 0,
    prefetch: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> "Loader":
    """Batches of a tokenized dataset, ready for `model(**batch)`. Each pass is an epoch, in a new order.

        loader = tokenmill.data_loader("out/dataset", batch_size=32, max_length=1024)
        for batch in loader:
            model(**batch).loss.backward()

    The loader shares the rows among the ranks by itself: add no `DistributedSampler` and no `DataLoader`.

    Args:
        dataset: The folder OUT/dataset or its address, a tokenized Dataset or DatasetDict, or its saved folder.
        split: "train", "validation", or another split that the dataset has.
        batch_size: Rows in a batch, on each rank. Give this or `max_tokens`.
        max_tokens: The most tokens in a batch, padding included, on each rank.
        max_length: The most tokens in a row. A longer document is split, and a longer example is left out.
        truncate: Cut a longer document or example instead, and count what is lost in `loader.counts`.
        pad_to_multiple_of: Round a batch's width up to a multiple of this.
        pack: Fill rows of `max_length` with documents end to end; the batch tells their boundaries. With "whole",
            no document goes on in another row. Examples are always packed whole.
        objective: "causal", "masked", or "none" for no labels but a kept column's. "auto" is causal for documents
            and chats, and gives pairs, targets and labelled texts their own labels.
        mask_probability: The share of tokens that the masked objective predicts. Default: 0.15.
        add_eos: End each document with EOS, unless the dataset does already. Default: if documents are packed, and
            the tokenizer has an EOS.
        columns: The kept columns to pass through. Default: all.
        mix: Each source's share of the tokens, like {"web": 0.6, "code": 0.4}. Default: for the train split, the
            shares of the job. False takes each document once.
        epoch_tokens: The tokens in an epoch, over all ranks. Default: as many as the split has.
        phases: Mixes that follow each other in a pass, like [{"tokens": "90B", "mix": {...}}, {"tokens": "10B",
            "mix": {...}}]. It takes the place of `mix` and `epoch_tokens`.
        model: The model that gets the batches. Packing is refused if its documents would see each other, and the
            ranks that share one copy of it get the same batch.
        tokenizer: A transformers tokenizer or its name, for the pad, EOS and mask tokens of a Dataset.
        shuffle: Default: only the train split. Unshuffled rows come in the dataset's order.
        seed: The seed of the order and the masks. It must be the same on all ranks.
        prefetch: How many batches a thread makes ahead. With a GPU, they lie in pinned memory.
        rank: This process's place among `world_size`. Default: that of `torch.distributed`, when iterated.
        world_size: How many processes share the rows.
    """
    require("torch", "tokenmill.data_loader")
    from tokenmill.tokens.dataset.foreign import tokenizer_info
    from tokenmill.tokens.dataset.mixing import choose_mix
    from tokenmill.trainers.loader.iterable import Loader
    from tokenmill.trainers.loader.leaks import check_model, inner_model
    from tokenmill.trainers.loader.opening import Split
    from tokenmill.trainers.loader.options import Options
    from tokenmill.trainers.loader.ranks import given_place, sharing_of

    options = Options(
        batch_size=batch_size,
        max_tokens=max_tokens,
        max_length=max_length,
        truncate=bool(truncate),
        pad_to_multiple_of=1 if pad_to_multiple_of is None else pad_to_multiple_of,
        pack=pack if isinstance(pack, str) else bool(pack),
        objective="none" if objective is None else objective,
        mask_probability=Options.mask_probability if mask_probability is None else mask_probability,
        add_eos=None if add_eos is None else bool(add_eos),
        columns=[columns] if isinstance(columns, str) else columns,
        shuffle=split == "train" if shuffle is None else bool(shuffle),
        seed=seed,
        prefetch=prefetch,
        held_out=split != "train",
    )
    if mask_probability is not None and objective != "masked":
        raise TokenmillError('mask_probability applies to objective="masked" only. Add that, or leave it out.')
    place, info = given_place(rank, world_size), None if tokenizer is None else tokenizer_info(tokenizer)
    source = Split(dataset, split, info)
    documents = source.open(options)
    drawn = choose_mix(documents, mix, epoch_tokens, phases, by_default=not options.held_out)
    if seed and shuffle is False and not (drawn or pack or objective == "masked"):
        raise TokenmillError("With shuffle=False, nothing here is random, so seed has no effect. Leave one out.")
    loader = Loader(source, documents, options, drawn, place)
    if model is not None:
        loader.sharing = sharing_of(inner_model(model))
        if pack:
            check_model(model)
    return loader


def require(package: str, feature: str) -> None:
    """PyTorch and Lightning are optional."""
    if find_spec(package) is None:
        raise TokenmillError(
            f"{feature} needs the package {package}, which is not installed. Run `pip install {package}`, "
            f"or install tokenmill with its [{package}] extra."
        )
