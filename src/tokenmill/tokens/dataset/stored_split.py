"""One split of a dataset, memory-mapped. Only the documents' lengths are held in memory."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.layout import (
    INFO_NAME,
    NO_LOSS,
    PREFERENCE_COLUMNS,
    SourceInfo,
    TokenInfo,
    read_info,
    split_files,
)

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


def fingerprint(files: Sequence[Path]) -> str:
    return make_key([file.name for file in files])[:16]  # the names are content hashes


def eos_to_add(info: TokenInfo) -> list[int]:
    """The ids that make each document end with one EOS: none, if the dataset has it already."""
    if info.eos_id is None:
        raise TokenmillError(
            f"The tokenizer {info.tokenizer} has no EOS token to put between documents. Tokenize with one that has."
        )
    return [] if info.suffix_ids[-1:] == [info.eos_id] else [info.eos_id]


def id_columns(names: Sequence[str]) -> Sequence[str]:
    """Those of a table's columns that hold its tokens."""
    return PREFERENCE_COLUMNS if "input_ids" not in names and set(PREFERENCE_COLUMNS) <= set(names) else ("input_ids",)


def is_list(column: pa.DataType) -> bool:
    return pa.types.is_list(column) or pa.types.is_large_list(column) or pa.types.is_fixed_size_list(column)


def list_offsets(lists: pa.Array) -> np.ndarray:
    """Where each list starts in `lists.values`, and where the last one ends."""
    if pa.types.is_fixed_size_list(lists.type):
        return (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    return lists.offsets.to_numpy()


class NumberLists:
    """A column with a list of numbers in each row, as views of its Arrow buffers, chunk by chunk."""

    def __init__(self, chunks: Sequence[pa.Array]) -> None:
        # A memoryview is sliced and indexed several times faster than an array. Only booleans have to be copied.
        self.values = [chunk.values.to_numpy(zero_copy_only=False).data for chunk in chunks]
        self.offsets = [list_offsets(chunk).data for chunk in chunks]
        self.dtype = np.dtype(self.values[0].format if chunks else np.int64)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each chunk's numbers end to end, and the offsets of its rows in them."""
        for values, offsets in zip(self.values, self.offsets, strict=True):
            yield np.asarray(values[offsets[0] : offsets[-1]]), np.asarray(offsets) - offsets[0]


class Documents:
    """The documents, or examples, of one split."""

    loss_masks: Sequence[str] = ()  # columns that say, for each token, whether it is learned

    def __init__(self, dataset_dir: Path, split: str) -> None:
        self.folder = dataset_dir / split
        self.name, self.info = str(self.folder), read_info(dataset_dir)
        try:
            files = split_files(dataset_dir, split)
        except (OSError, ValueError, KeyError):
            raise TokenmillError(f"The list of files of {self.folder} is missing or damaged. {_REMEDY}") from None
        self.fingerprint = fingerprint(files)
        self.sources: Sequence[SourceInfo] = self.info.sources.get(split, [])
        self._take_chunks([chunk for file in files for chunk in _mapped_chunks(file)])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def kept_columns(self) -> dict[str, pa.DataType]:
        schema = self._chunks[0].schema if self._chunks else []
        # The mask of chats and completions is all ones, and is there for other programs.
        own = [*self.id_columns, *["attention_mask"] * (self.info.kind in ("chat", "completion"))]
        return {field.name: field.type for field in schema if field.name not in own}

    @property
    def source_bounds(self) -> np.ndarray:
        """The first document of each source, and the end of the last."""
        return np.cumsum([0, *(source.rows for source in self.sources)]) if self.sources else np.array([0, len(self)])

    def has_nulls(self, column: str) -> bool:
        return any(chunk.column(column).null_count for chunk in self._chunks)

    def has_number_lists(self, column: str) -> bool:
        """Whether each row of `column` is a list of numbers, none of which is null."""
        kind = self._chunks[0].schema.field(column).type
        numbers = (pa.types.is_integer, pa.types.is_float32, pa.types.is_float64, pa.types.is_boolean)
        if not is_list(kind) or not any(test(kind.value_type) for test in numbers) or self.has_nulls(column):
            return False
        return not any(chunk.column(column).values.null_count for chunk in self._chunks)

    def is_per_token(self, column: str) -> bool:
        """Whether each row of `column` is a list that is as long as the row's ids."""
        if not is_list(self._chunks[0].schema.field(column).type) or self.has_nulls(column):
            return False
        pairs = zip(self._chunks, self.lists(self.id_columns[0]).offsets, strict=True)
        return all(np.array_equal(np.diff(list_offsets(chunk.column(column))), np.diff(ids)) for chunk, ids in pairs)

    def lists(self, column: str) -> NumberLists:
        if column not in self._lists:
            self._lists[column] = NumberLists([chunk.column(column) for chunk in self._chunks])
        return self._lists[column]

    def list_lengths(self, column: str) -> np.ndarray:
        lengths = np.empty(self._firsts[-1], np.uint32)
        for first, offsets in zip(self._firsts, self.lists(column).offsets, strict=False):
            lengths[first : first + len(offsets) - 1] = np.diff(offsets)
        return lengths

    def slices(
        self, documents: np.ndarray, starts: np.ndarray, stops: np.ndarray, column: str = "input_ids"
    ) -> list[memoryview]:
        """Views of the numbers from `starts` to `stops` of each of `documents`."""
        lists = self.lists(column)
        values, offsets = lists.values, lists.offsets
        spans = zip(*self._locate(documents), starts.tolist(), stops.tolist(), strict=True)
        return [
            values[chunk][(origin := offsets[chunk][row]) + start : origin + stop] for chunk, row, start, stop in spans
        ]

    def values(self, column: str, documents: np.ndarray) -> list[Any]:
        return [self._chunks[chunk][column][row].as_py() for chunk, row in zip(*self._locate(documents), strict=True)]

    def margins(self, documents: np.ndarray) -> np.ndarray:
        """How many stored pad tokens come before each of `documents`. tokenmill stores none."""
        return np.zeros(len(documents), np.int64)

    def first_learned(self, skip: int) -> np.ndarray:
        """For each row, the place of the first token from `skip` on that has a label; the row's length if none has."""
        columns = self.loss_masks or ["labels"]
        places = [np.empty(0, np.uint32)]
        skips = self._stored_skips(skip)
        for first, chunks in zip(
            self._firsts, zip(*(self.lists(c).chunks() for c in columns), strict=True), strict=False
        ):
            values, offsets = chunks[0]
            learned = np.logical_and.reduce([mask for mask, _ in chunks]) if self.loss_masks else values != NO_LOSS
            places.append(first_true(learned, offsets, skips[first : first + len(offsets) - 1]).astype(np.uint32))
        return np.concatenate(places)

    def _stored_skips(self, skip: int) -> np.ndarray:
        return np.broadcast_to(skip, self._firsts[-1])

    def _take_chunks(self, chunks: Sequence[pa.RecordBatch]) -> None:
        self._chunks = [chunk for chunk in chunks if chunk.num_rows]
        self._firsts = np.cumsum([0, *map(len, self._chunks)])
        self._lists: dict[str, NumberLists] = {}
        self.id_columns = id_columns(chunks[0].schema.names if chunks else [])
        self.dtype = self.lists(self.id_columns[0]).dtype
        self.lengths = reduce(np.add, (Documents.list_lengths(self, column) for column in self.id_columns))

    def _locate(self, documents: np.ndarray) -> tuple[list[int], list[int]]:
        chunks = self._firsts.searchsorted(documents, "right") - 1
        return chunks.tolist(), (documents - self._firsts[chunks]).tolist()


def first_true(flags: np.ndarray, offsets: np.ndarray, skips: np.ndarray | int = 0) -> np.ndarray:
    """For each row of `flags`, the place of its first True from `skips` on; the row's length if it has none."""
    starts, stops = np.minimum(offsets[:-1] + skips, offsets[1:]), offsets[1:]
    if len(flags):
        rises = np.append(np.flatnonzero(flags[1:] > flags[:-1]) + 1, len(flags))
        starts = np.where(flags.take(starts, mode="clip"), starts, rises[rises.searchsorted(starts)])
    return np.minimum(starts, stops) - offsets[:-1]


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
