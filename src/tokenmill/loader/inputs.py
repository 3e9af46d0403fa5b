"""From what the user passed as the dataset to one split's documents."""

import os
from pathlib import Path
from typing import Any

from tokenmill.dataset.documents import Documents, find_dataset, split_names
from tokenmill.dataset.foreign import ForeignDocuments
from tokenmill.dataset.layout import INFO_NAME, TokenInfo
from tokenmill.errors import TokenmillError
from tokenmill.loader.options import Options
from tokenmill.publishing.destinations import local_copy


def resolve_dataset(dataset: Any) -> Any:
    """The Path of a tokenmill dataset on this machine, or else a Dataset or a DatasetDict."""
    if isinstance(dataset, str | os.PathLike):
        path = local_copy(dataset, parts=("dataset",))
        saved = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
        return _load_saved(path) if saved and not (path / INFO_NAME).exists() else find_dataset(path)
    import datasets

    if isinstance(dataset, datasets.IterableDataset | datasets.IterableDatasetDict):
        raise TokenmillError(
            "The loader plans each epoch from all rows' lengths, so it cannot take a streamed data set. "
            "Load it without streaming=True."
        )
    if not isinstance(dataset, datasets.Dataset | datasets.DatasetDict):
        raise TokenmillError(
            f"The dataset cannot be a {type(dataset).__name__}. "
            "Give the folder OUT/dataset, a tokenized datasets.Dataset, or a folder that its save_to_disk wrote."
        )
    return dataset


def splits_of(dataset: Any) -> list[str]:
    """Of a resolved dataset. A single Dataset stands for the train split."""
    return (
        split_names(dataset) if isinstance(dataset, Path) else list(dataset) if isinstance(dataset, dict) else ["train"]
    )


def open_split(dataset: Any, split: str, tokenizer: TokenInfo | None, options: Options) -> Documents:
    """Of a resolved dataset."""
    if isinstance(dataset, Path):
        documents = Documents(dataset, split)
        if tokenizer:
            padding = {"pad_id": tokenizer.pad_id, "padding_side": tokenizer.padding_side}
            documents.info = documents.info.model_copy(update=padding)
        return documents
    if isinstance(dataset, dict) and split not in dataset:
        raise TokenmillError(f'The DatasetDict has no split "{split}". Its splits: {", ".join(map(str, dataset))}.')
    rows, name = (dataset[split], f'the split "{split}"') if isinstance(dataset, dict) else (dataset, "the Dataset")
    documents = ForeignDocuments(rows, name, tokenizer)
    if not documents.info.tokenizer and (options.add_eos or options.objective == "masked"):
        needed = "add_eos" if options.add_eos else "The masked objective"
        raise TokenmillError(f"{needed} needs the tokenizer's special tokens, and {name} has none. Pass tokenizer=.")
    if documents.info.kind == "labelled" and options.objective in ("causal", "masked"):
        documents.info.kind = "documents"  # the label is a leftover of a data set that serves as plain text here
    return documents


def _load_saved(path: Path) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(path.absolute()), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise TokenmillError(
            f"Cannot open the data set in {path}: {error}. Save it again with save_to_disk."
        ) from error
