"""From what the user passed as the dataset to one split's documents."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.destinations import local_copy
from tokenmill.tokens.dataset.foreign import ForeignDocuments
from tokenmill.tokens.dataset.layout import INFO_NAME, TokenInfo, split_files
from tokenmill.tokens.dataset.stored_split import Documents, find_dataset, fingerprint, split_names
from tokenmill.trainers.loader.options import Options

if TYPE_CHECKING:
    from tokenmill.output.provenance.lookup import SplitOrigins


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


class Split:
    """One split of what the user passed, which any process can open."""

    def __init__(self, dataset: Any, name: str, tokenizer: TokenInfo | None) -> None:
        self._dataset, self._name, self._tokenizer = resolve_dataset(dataset), name, tokenizer
        self._origins: SplitOrigins | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_origins": None}

    def open(self, options: Options) -> Documents:
        dataset, split, tokenizer = self._dataset, self._name, self._tokenizer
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
            raise TokenmillError(
                f"{needed} needs the tokenizer's special tokens, and {name} has none. Pass tokenizer=."
            )
        if documents.info.kind == "labelled" and options.objective in ("causal", "masked"):
            documents.info.kind = "documents"  # the label is a leftover of a data set that serves as plain text here
        return documents

    def origins(self, documents: Documents, rows: np.ndarray) -> list[dict[str, Any]]:
        """A Dataset records no sources or files, so its own rows stand in."""
        if not isinstance(self._dataset, Path):
            return [{"source": None, "file": None, "row": row} for row in rows.tolist()]
        if self._origins is None:
            from tokenmill.output.provenance.lookup import SplitOrigins

            if fingerprint(split_files(self._dataset, self._name)) != documents.fingerprint:
                raise TokenmillError(f"{documents.name} was replaced, and with it the record of its rows' origins.")
            self._origins = SplitOrigins(self._dataset, self._name, len(documents))
        return [origin._asdict() for origin in self._origins.of(rows)]


def _load_saved(path: Path) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(path.absolute()), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise TokenmillError(
            f"Cannot open the data set in {path}: {error}. Save it again with save_to_disk."
        ) from error
