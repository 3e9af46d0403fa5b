"""The layouts of Megatron's, nanotron's and llm.c's token files. All numbers are little-endian."""

import copy
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tokenmill.tokens.dataset.shuffling import indices
from tokenmill.tokens.dataset.stored_split import Documents, eos_to_add

LLMC_FILE_TOKENS = 100_000_000
_BLOCK_DOCUMENTS = 1 << 14
_BLOCK_TOKENS = 1 << 20


class Writer(ABC):
    """Writes one split. A document goes out as `before`, its ids without the last `trimmed`, and `after`."""

    def __init__(self, documents: Documents, add_eos: bool, file_tokens: int, tokenizer_name: str) -> None:
        self.documents, self.info, self.split = documents, documents.info, documents.folder.name
        self.file_tokens, self.tokenizer_name = file_tokens, tokenizer_name
        self.before, self.trimmed, self.after = self.markers(add_eos)
        self.added = len(self.before) - self.trimmed + len(self.after)
        self.order = indices(len(documents))  # the documents to write

    def part(self, name: str, documents: slice) -> "Writer":
        """A writer of some of these documents, as a split of their own."""
        other = copy.copy(self)
        other.split, other.order = name, self.order[documents]
        return other

    @property
    def tokens(self) -> int:
        return sum(int(lengths.sum()) for lengths in self.length_blocks())

    @abstractmethod
    def names(self) -> list[str]:
        """The files that `write` makes."""

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.info.vocab_size <= 2**16 else "<u4")

    def markers(self, add_eos: bool) -> tuple[list[int], int, list[int]]:
        return [], 0, eos_to_add(self.info) if add_eos else []

    def length_blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.order), _BLOCK_DOCUMENTS):
            yield self.documents.lengths[self.order[start : start + _BLOCK_DOCUMENTS]].astype(np.int64) + self.added

    def end_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The documents' lengths, and where they end among all tokens."""
        total = 0
        for lengths in self.length_blocks():
            ends = total + np.cumsum(lengths)
            yield lengths, ends
            total = int(ends[-1])

    def token_blocks(self) -> Iterator[np.ndarray]:
        stored = self.documents.dtype
        before, after = np.array(self.before, stored).data, np.array(self.after, stored).data
        for start in range(0, len(self.order), _BLOCK_DOCUMENTS):
            documents = self.order[start : start + _BLOCK_DOCUMENTS]
            lengths = self.documents.lengths[documents].astype(np.int64) - self.trimmed
            slices = self.documents.slices(documents, np.zeros_like(lengths), lengths)
            cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // _BLOCK_TOKENS)) + 1
            for first, stop in pairwise([0, *cuts, len(slices)]):
                parts = slices[first:stop]
                if self.before or self.after:
                    parts = [part for ids in parts for part in (before, ids, after) if len(part)]
                yield np.frombuffer(b"".join(parts), stored).astype(self.dtype, copy=False)

    def write_tokens(self, path: Path) -> None:
        with open(path, "wb") as file:
            for block in self.token_blocks():
                file.write(block.data)


class Megatron(Writer):
    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.info.vocab_size < 65_500 else "<i4")

    def names(self) -> list[str]:
        return [f"{self.split}.bin", f"{self.split}.idx"]

    def write(self, folder: Path) -> None:
        tokens, index = self.names()
        self.write_tokens(folder / tokens)
        with open(folder / index, "wb") as file:
            self.write_index(file)

    def write_index(self, file: BinaryIO) -> None:
        """Each document is one sequence."""
        count, type_code = len(self.order), 8 if self.dtype.itemsize == 2 else 4
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, type_code, count, count + 1))
        for lengths in self.length_blocks():
            file.write(lengths.astype("<i4").data)
        for lengths, ends in self.end_blocks():
            file.write(((ends - lengths) * self.dtype.itemsize).astype("<i8").data)
        for start in range(0, count + 1, _BLOCK_DOCUMENTS):
            file.write(np.arange(start, min(start + _BLOCK_DOCUMENTS, count + 1), dtype="<i8").data)


class Nanotron(Writer):
    """A folder for each split, since nanotron reads every .ds file in the folder that it is given."""

    def names(self) -> list[str]:
        return [f"{self.split}/tokens.ds{suffix}" for suffix in ("", ".index", ".metadata")]

    def write(self, folder: Path) -> None:
        tokens, index, metadata = (folder / name for name in self.names())
        tokens.parent.mkdir()
        self.write_tokens(tokens)
        with open(index, "wb") as file:
            self.write_index(file)
        name = re.sub(r"[|\r\n]", " ", self.tokenizer_name)  # these separate the fields
        metadata.write_bytes(f"{name}|{self.dtype.itemsize}\n{self.tokens}\n{_readable(self.tokens)}".encode())

    def write_index(self, file: BinaryIO) -> None:
        for _, ends in self.end_blocks():
            file.write(ends.astype("<u8").data)


class LlmC(Writer):
    """Files of at most `file_tokens`. A document may go on in the next file.

    The files have one size, since llm.c stops at a file too small for one step, as a remainder might be.
    """

    def markers(self, add_eos: bool) -> tuple[list[int], int, list[int]]:
        """One EOS before each document: moved from its end, and not added where BOS is that token."""
        ends_with_eos, eos = not eos_to_add(self.info), self.info.eos_id or 0
        return [] if self.info.prefix_ids[:1] == [eos] else [eos], int(ends_with_eos), []

    def names(self) -> list[str]:
        return [f"{self.split}_{number:06}.bin" for number in range(-(-self.tokens // self.file_tokens))]

    def write(self, folder: Path) -> None:
        blocks, block, names = self.token_blocks(), np.empty(0, self.dtype), self.names()
        each, over = divmod(self.tokens, len(names))
        for number, name in enumerate(names):
            missing = each + (number < over)
            header = np.zeros(256, "<i4")
            header[:3] = (20240520, 1, missing) if self.dtype.itemsize == 2 else (20240801, 7, missing)
            with open(folder / name, "wb") as file:
                file.write(header.data)
                while missing:
                    block = block if len(block) else next(blocks)
                    part, block = block[:missing], block[missing:]
                    file.write(part.data)
                    missing -= len(part)


def _readable(tokens: int) -> str:
    """As datatrove writes it: 1.23 MT is 1.23 million tokens."""
    power = min((len(str(tokens)) - 1) // 3, 4)
    return f"{tokens / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}T"
