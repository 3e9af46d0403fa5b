"""The rows of an output folder by number: those of its dataset, or of the Parquet shards that `select` wrote."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.dataset.documents import Documents
from tokenmill.formats.inputs import explain_damage
from tokenmill.selection.reading import as_flags


class Table(Protocol):
    def __len__(self) -> int: ...

    def rows(self, numbers: np.ndarray) -> list[dict[str, Any]]: ...


class TokenTable:
    def __init__(self, dataset_dir: Path, split: str) -> None:
        self._documents = Documents(dataset_dir, split)

    def __len__(self) -> int:
        return len(self._documents)

    def rows(self, numbers: np.ndarray) -> list[dict[str, Any]]:
        names = [*self._documents.id_columns, *self._documents.kept_columns]
        columns = [self._documents.values(name, numbers) for name in names]
        return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


class TextTable:
    def __init__(self, files: Sequence[Path]) -> None:
        self._groups: list[tuple[Path, int]] = []
        sizes = [0]
        for path in files:
            with explain_damage(str(path)):
                metadata = pq.read_metadata(path)
            self._groups += [(path, index) for index in range(metadata.num_row_groups)]
            sizes += [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self._firsts = np.cumsum(sizes)
        self._group = lru_cache(maxsize=4)(self._read_group)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def rows(self, numbers: np.ndarray) -> list[dict[str, Any]]:
        groups = self._firsts.searchsorted(numbers, "right") - 1
        places = zip(groups.tolist(), (numbers - self._firsts[groups]).tolist(), strict=True)
        return [self._group(group).slice(row, 1).to_pylist()[0] for group, row in places]

    def holding(self, text: str) -> Iterator[np.ndarray]:
        """The rising numbers of the rows that hold the text."""
        for group, first in enumerate(self._firsts[:-1]):
            yield first + np.flatnonzero(
                as_flags(pc.match_substring(self._group(group)["text"], text).combine_chunks())
            )

    def _read_group(self, group: int) -> Any:
        path, index = self._groups[group]
        with explain_damage(str(path)), pq.ParquetFile(path) as file:
            return file.read_row_group(index, use_threads=False)
