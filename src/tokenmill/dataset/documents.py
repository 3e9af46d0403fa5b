"""One split of a dataset, memory-mapped. Only the documents' lengths are held in memory."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.dataset.layout import INFO_NAME, TokenInfo, read_info, split_files
from tokenmill.errors import TokenmillError
from tokenmill.workspace.keys import make_key

_REMEDY = "Run `tokenmill tokenize` again to rebuild the dataset."
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


def find_dataset(folder: str | os.PathLike[str]) -> Path:
    """OUT/dataset, given either that or OUT."""
    if not isinstance(folder, str | os.PathLike):
        raise TokenmillError(f"Give the path of the folder OUT/dataset, not a {type(folder).__name__}.")
    path = Path(folder).expanduser()
    if not (path / INFO_NAME).exists() and (path / "dataset" / INFO_NAME).exists():
        path = path / "dataset"
    read_info(path)
    return path.absolute()


def split_names(dataset_dir: Path) -> list[str]:
    try:
        return json.loads((dataset_dir / "dataset_dict.json").read_bytes())["splits"]
    except (OSError, ValueError, KeyError):
        raise TokenmillError(f"{dataset_dir / 'dataset_dict.json'} is missing or damaged. {_REMEDY}") from None


def eos_to_add(info: TokenInfo) -> list[int]:
    """The ids that make each document end with one EOS: none, if the dataset has it already."""
    if info.eos_id is None:
        raise TokenmillError(
            f"The tokenizer {info.tokenizer} has no EOS token to put between documents. Tokenize with one that has."
        )
    return [] if info.suffix_ids[-1:] == [info.eos_id] else [info.eos_id]


class Documents:
    def __init__(self, dataset_dir: Path, split: str) -> None:
        self.folder = dataset_dir / split
        self.info = read_info(dataset_dir)
        try:
            files = split_files(dataset_dir, split)
        except (OSError, ValueError, KeyError):
            raise TokenmillError(f"The list of files of {self.folder} is missing or damaged. {_REMEDY}") from None
        self.fingerprint = make_key([file.name for file in files])[:16]  # the names are content hashes
        self._chunks = [chunk for file in files for chunk in _mapped_chunks(file) if chunk.num_rows]
        columns = [chunk.column("input_ids") for chunk in self._chunks]
        # A memoryview is sliced and indexed several times faster than an array.
        self._ids = [column.values.to_numpy().data for column in columns]
        self._offsets = [column.offsets.to_numpy().data for column in columns]
        self.dtype = np.dtype(self._ids[0].format if columns else np.int64)
        self._firsts = np.cumsum([0, *map(len, columns)])
        self.lengths = np.empty(self._firsts[-1], np.uint32)
        for first, offsets in zip(self._firsts, self._offsets, strict=False):
            self.lengths[first : first + len(offsets) - 1] = np.diff(offsets)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def kept_columns(self) -> dict[str, pa.DataType]:
        schema = self._chunks[0].schema if self._chunks else []
        return {field.name: field.type for field in schema if field.name != "input_ids"}

    def has_nulls(self, column: str) -> bool:
        return any(chunk.column(column).null_count for chunk in self._chunks)

    def slices(self, documents: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[memoryview]:
        """Views of the ids from `starts` to `stops` of each of `documents`."""
        ids, offsets = self._ids, self._offsets
        spans = zip(*self._locate(documents), starts.tolist(), stops.tolist(), strict=True)
        return [
            ids[chunk][(origin := offsets[chunk][row]) + start : origin + stop] for chunk, row, start, stop in spans
        ]

    def values(self, column: str, documents: np.ndarray) -> list[Any]:
        return [self._chunks[chunk][column][row].as_py() for chunk, row in zip(*self._locate(documents), strict=True)]

    def _locate(self, documents: np.ndarray) -> tuple[list[int], list[int]]:
        chunks = self._firsts.searchsorted(documents, "right") - 1
        return chunks.tolist(), (documents - self._firsts[chunks]).tolist()


def _mapped_chunks(path: Path) -> Iterator[pa.RecordBatch]:
    try:
        with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
            content = file.read_buffer()
        # A stream that is cut between two chunks would otherwise read as a shorter one.
        if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
            raise pa.ArrowInvalid("no end of stream")
        yield from pa.ipc.open_stream(content)
    except (OSError, pa.ArrowInvalid) as error:
        raise TokenmillError(f"{path} is missing, unreadable or cut short. {_REMEDY}") from error
