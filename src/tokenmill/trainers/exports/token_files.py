"""The layouts of Megatron's, nanotron's, llm.c's and OLMo-core's token files. All numbers are little-endian."""

import gzip
import json
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import xxhash

from tokenmill.core.workspace.keys import make_key
from tokenmill.tokens.dataset.stored_split import Documents, eos_to_add
from tokenmill.trainers.exports.writer import Target, Writer

LLMC_FILE_TOKENS = 100_000_000


class TokenWriter(Writer):
    """A document goes out as `before`, its ids without the last `trimmed`, and `after`."""

    kinds = ("documents",)

    def __init__(self, documents: Documents, target: Target) -> None:
        super().__init__(documents, target)
        self.before, self.trimmed, self.after = self.markers(target.add_eos)
        self.added = len(self.before) - self.trimmed + len(self.after)

    @property
    def tokens(self) -> int:
        return sum(int(lengths.sum()) for lengths in self.length_blocks())

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.info.vocab_size <= 2**16 else "<u4")

    def markers(self, add_eos: bool) -> tuple[list[int], int, list[int]]:
        return [], 0, eos_to_add(self.info) if add_eos else []

    def length_blocks(self) -> Iterator[np.ndarray]:
        for documents in self.document_blocks():
            yield self.documents.lengths[documents].astype(np.int64) + self.added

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
        for documents in self.small_blocks():
            lengths = self.documents.lengths[documents].astype(np.int64) - self.trimmed
            parts = self.documents.slices(documents, np.zeros_like(lengths), lengths)
            if self.before or self.after:
                parts = [part for ids in parts for part in (before, ids, after) if len(part)]
            yield np.frombuffer(b"".join(parts), stored).astype(self.dtype, copy=False)

    def write_tokens(self, path: Path) -> None:
        with open(path, "wb") as file:
            for block in self.token_blocks():
                file.write(block.data)


class Megatron(TokenWriter):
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
        start = 0
        for documents in self.document_blocks():
            file.write(np.arange(start, start := start + len(documents), dtype="<i8").data)
        file.write(struct.pack("<q", count))


class Nanotron(TokenWriter):
    """A folder for each split, since nanotron reads every .ds file in the folder that it is given."""

    def names(self) -> list[str]:
        return [f"{self.split}/tokens.ds{suffix}" for suffix in ("", ".index", ".metadata")]

    def write(self, folder: Path) -> None:
        tokens, index, metadata = (folder / name for name in self.names())
        tokens.parent.mkdir()
        self.write_tokens(tokens)
        with open(index, "wb") as file:
            self.write_index(file)
        name = re.sub(r"[|\r\n]", " ", self.target.tokenizer_name)  # these separate the fields
        metadata.write_bytes(f"{name}|{self.dtype.itemsize}\n{self.tokens}\n{_readable(self.tokens)}".encode())

    def write_index(self, file: BinaryIO) -> None:
        for _, ends in self.end_blocks():
            file.write(ends.astype("<u8").data)


class LlmC(TokenWriter):
    """Files of at most `file_tokens`. A document may go on in the next file.

    The files have one size, since llm.c stops at a file too small for one step, as a remainder might be.
    """

    def markers(self, add_eos: bool) -> tuple[list[int], int, list[int]]:
        """One EOS before each document: moved from its end, and not added where BOS is that token."""
        ends_with_eos, eos = not eos_to_add(self.info), self.info.eos_id or 0
        return [] if self.info.prefix_ids[:1] == [eos] else [eos], int(ends_with_eos), []

    def names(self) -> list[str]:
        return [f"{self.split}_{number:06}.bin" for number in range(-(-self.tokens // self.target.file_tokens))]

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


class OlmoCore(TokenWriter):
    """Bare ids in a file named .npy, and beside it each document's start and end, which is read for remote files."""

    @property
    def dtype(self) -> np.dtype:
        """The files do not say it. OLMo-core takes the smallest type that holds the vocabulary."""
        return np.dtype("u1") if self.info.vocab_size <= 2**8 else super().dtype

    def names(self) -> list[str]:
        """OLMo-core caches a file's boundaries by its path and size, which another shuffle would leave as they were."""
        key = make_key(self.documents.fingerprint, self.after, xxhash.xxh3_128_hexdigest(self.order.data))[:16]
        return [f"{self.split}/{key}{suffix}" for suffix in (".npy", ".csv.gz")]

    def write(self, folder: Path) -> None:
        tokens, index = (folder / name for name in self.names())
        tokens.parent.mkdir()
        self.write_tokens(tokens)
        with gzip.GzipFile(index, "wb", compresslevel=1, mtime=0) as file:
            for lengths, ends in self.end_blocks():
                file.write("".join(map("{},{}\n".format, (ends - lengths).tolist(), ends.tolist())).encode())

    @classmethod
    def files(cls, writers: Sequence[Self], folder: Path) -> dict[str, Path | bytes]:
        info = writers[0].info
        tokenizer = {
            "vocab_size": info.vocab_size,
            "eos_token_id": info.eos_id,
            "pad_token_id": info.eos_id if info.pad_id is None else info.pad_id,
            # Given a BOS, it sees an end only where one follows an EOS. GPT-2 has a BOS, and starts no text with it.
            "bos_token_id": info.prefix_ids[0] if info.prefix_ids else None,
        }
        return super().files(writers, folder) | {"olmo_tokenizer.json": json.dumps(tokenizer, indent=1).encode()}


def _readable(tokens: int) -> str:
    """As datatrove writes it: 1.23 MT is 1.23 million tokens."""
    power = min((len(str(tokens)) - 1) // 3, 4)
    return f"{tokens / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}T"
