"""The dataset folder: Arrow streams that `datasets.load_from_disk` opens, and what a loader needs beside them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError

DATASET_FORMAT = 2  # 1 is written where it serves: it is the same, but has no preference pairs
INFO_NAME = "tokenmill.json"

# What a row is. Every kind but "documents" is an example; "labelled" is one text with a label.
RowKind = Literal["documents", "chat", "completion", "preference", "pair", "target", "labelled"]
PREFERENCE_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")  # in place of input_ids
NO_LOSS = -100  # the label that PyTorch's cross-entropy skips


class SourceInfo(BaseModel):
    """One source's run of documents in a split."""

    name: str
    rows: int
    tokens: int
    share: float | None = None  # of the tokens, in the default mix


class TokenInfo(BaseModel):
    """What a loader or an export needs to know beside the ids."""

    format_version: int = 1
    tokenizer: str  # its name, for people
    vocab_size: int  # the highest id, plus one
    special_ids: list[int] = []
    prefix_ids: list[int] = []  # the markers that every document starts with
    suffix_ids: list[int] = []  # and ends with
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    mask_id: int | None = None
    padding_side: str = "right"
    model_max_length: int | None = None
    tokenizer_folder: str | None = None  # relative to the dataset's
    sources: dict[str, list[SourceInfo]] = {}  # of each split, in the order of its documents
    kind: RowKind = "documents"
    label_names: list[str] | None = None  # the classes of the column `label`, by number


def dataset_files(splits: Mapping[str, Sequence[tuple[Path, str]]], info: TokenInfo) -> dict[str, Path | bytes]:
    """The files of a dataset folder, from each split's token shards and their hashes. Indexes come last."""
    shards: dict[str, Path | bytes] = {}
    indexes: dict[str, Path | bytes] = {INFO_NAME: info.model_dump_json(indent=1).encode()}
    for split, files in splits.items():
        names = [f"{position:05}-{digest}.arrow" for position, (_, digest) in enumerate(files)]
        shards |= {f"{split}/{name}": path for name, (path, _) in zip(names, files, strict=True)}
        state: dict[str, object] = {
            "_data_files": [{"filename": name} for name in names],
            # `Dataset.map` finds its cached results by this, so it must change with the content.
            "_fingerprint": make_key(names)[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": split,
        }
        indexes[f"{split}/dataset_info.json"] = b"{}"  # the features come from the Arrow schema
        indexes[f"{split}/state.json"] = json.dumps(state, indent=1).encode()
    indexes["dataset_dict.json"] = json.dumps({"splits": list(splits)}).encode()
    return shards | indexes


def read_info(dataset_dir: Path) -> TokenInfo:
    try:
        info = TokenInfo.model_validate_json((dataset_dir / INFO_NAME).read_bytes())
    except (OSError, ValidationError):
        raise TokenmillError(
            f"{dataset_dir} is not a tokenmill dataset: it has no readable {INFO_NAME}. "
            "Give the folder OUT/dataset that `tokenmill run` or `tokenmill tokenize` wrote."
        ) from None
    if info.format_version > DATASET_FORMAT:
        raise TokenmillError(f"{dataset_dir} was written by a later tokenmill. Upgrade to read it.")
    return info


def split_files(dataset_dir: Path, split: str) -> list[Path]:
    """A split's Arrow streams, in order. `Dataset.map` leaves other files beside them."""
    splits = json.loads((dataset_dir / "dataset_dict.json").read_bytes())["splits"]
    if split not in splits:
        raise TokenmillError(f'{dataset_dir} has no split "{split}". Its splits: {", ".join(splits)}.')
    state = json.loads((dataset_dir / split / "state.json").read_bytes())
    return [dataset_dir / split / file["filename"] for file in state["_data_files"]]


def ids_type(dtype: str) -> pa.DataType:
    """The type of the `input_ids` column. `concatenate_datasets` joins only a plain list to what `map` makes."""
    return (pa.large_list if dtype == "uint16" else pa.list_)(pa.type_for_alias(dtype))
