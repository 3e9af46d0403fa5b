"""What every format for a dataset does: it takes one split's rows in an order, and writes them as files."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from tokenmill.tokens.dataset.layout import RowKind
from tokenmill.tokens.dataset.shuffling import indices
from tokenmill.tokens.dataset.stored_split import Documents

_BLOCK_DOCUMENTS = 1 << 14
_BLOCK_TOKENS = 1 << 20


@dataclass(frozen=True)
class Target:
    """What the writers of one export share."""

    folder: str  # where the trainer will find the files: an absolute path or an address
    add_eos: bool
    file_tokens: int
    tokenizer_name: str


class Writer(ABC):
    kinds: ClassVar[Sequence[RowKind]]  # the rows that the format has a place for
    added = 0  # tokens, to each row

    def __init__(self, documents: Documents, target: Target) -> None:
        self.documents, self.info, self.split, self.target = documents, documents.info, documents.folder.name, target
        self.order = indices(len(documents))  # the rows to write

    def part(self, name: str, documents: slice) -> Self:
        """A writer of some of these rows, as a split of their own."""
        other = copy.copy(self)
        other.split, other.order = name, self.order[documents]
        return other

    @abstractmethod
    def names(self) -> list[str]:
        """The files that `write` makes."""

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    @classmethod
    def files(cls, writers: Sequence[Self], folder: Path) -> dict[str, Path | bytes]:
        """The whole export, once each of `writers` has written into `folder`."""
        return {name: folder / name for writer in writers for name in writer.names()}

    def document_blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.order), _BLOCK_DOCUMENTS):
            yield self.order[start : start + _BLOCK_DOCUMENTS]

    def small_blocks(self) -> Iterator[np.ndarray]:
        """The rows to write, in runs whose tokens fit in memory."""
        for documents in self.document_blocks():
            ends = np.cumsum(self.documents.lengths[documents], dtype=np.int64)
            cuts = np.flatnonzero(np.diff(ends // _BLOCK_TOKENS)) + 1
            for first, stop in pairwise([0, *cuts, len(documents)]):
                yield documents[first:stop]
