"""Where rows came from: their files, and their numbers in those files.

Selection logs one entry for each row that it read, or one for each document if a query made several of the row.
Entries mostly follow each other in one file, so they are stored as runs: a plain file of any length is one run.
"""

import json
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.selection.drops import KEPT, CompressedBuffer, Drops, content_of, decompressed

_BLOCK_ROWS = 256


class Place(NamedTuple):
    file: str
    row: int  # from 0

    def __str__(self) -> str:
        return f"{self.file}, row {self.row} (counted from 0)"


class RunWriter:
    def __init__(self) -> None:
        self._buffer = CompressedBuffer()
        self._open: list[int] = []  # the last run, which may still grow

    def add(self, file: int, first_row: int, count: int) -> None:
        last = self._open
        if last and last[0] == file and last[1] + last[2] == first_row:
            last[2] += count
        elif count:
            self._close()
            self._open = [file, first_row, count]

    def add_rows(self, files: np.ndarray, rows: np.ndarray) -> None:
        if len(rows):
            starts = np.flatnonzero(np.r_[True, (np.diff(rows) != 1) | (np.diff(files) != 0)])
            runs = np.column_stack((files[starts], rows[starts], np.diff(starts, append=len(rows))))
            self._close()
            self._buffer.write(runs.astype("<i8").tobytes())

    def finish(self) -> bytes | None:
        self._close()
        return self._buffer.finish()

    def _close(self) -> None:
        if self._open:
            self._buffer.write(b"".join(number.to_bytes(8, "little") for number in self._open))
            self._open = []


class Subset:
    """Some of the rows 0, 1, 2 and so on, which finds its n-th member at once. It takes about a bit for each row."""

    def __init__(self, flags: np.ndarray) -> None:
        bits = np.packbits(flags)
        self._bits = np.concatenate((bits, np.zeros(-len(bits) % (_BLOCK_ROWS // 8), np.uint8)))
        self._bits = self._bits.reshape(-1, _BLOCK_ROWS // 8)
        self._before = np.r_[0, np.bitwise_count(self._bits.view(np.uint64)).sum(axis=1, dtype=np.int64).cumsum()]

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        """The members with these numbers."""
        blocks, places = np.unique(self._before.searchsorted(numbers, "right") - 1, return_inverse=True)
        sizes = self._before[blocks + 1] - self._before[blocks]
        members = np.flatnonzero(np.unpackbits(self._bits[blocks]).view(bool))
        found = members[(sizes.cumsum() - sizes - self._before[blocks])[places] + numbers]
        return blocks[places] * _BLOCK_ROWS + found % _BLOCK_ROWS

    def number_of(self, row: int) -> int | None:
        block, place = divmod(row, _BLOCK_ROWS)
        flags = np.unpackbits(self._bits[block])
        return int(self._before[block] + np.count_nonzero(flags[:place])) if flags[place] else None


class Origins:
    """The rows that one step of selection read, opened for looking things up."""

    def __init__(self, drops: Drops) -> None:
        assert drops.log
        self._drops = drops
        self.log = log = drops.log
        runs = log.runs if isinstance(log.runs, tuple) else np.frombuffer(decompressed(log.runs), "<i8")
        self._runs = np.asarray(runs, np.int64).reshape(-1, 3)
        self._starts = np.cumsum(self._runs[:, 2]) - self._runs[:, 2]

    def entries(self, documents: np.ndarray) -> np.ndarray:
        """The entries that gave the step's documents with these numbers."""
        return self._kept[documents] if self._drops.counts else documents

    def positions(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each entry, its file's position and its row."""
        found = self._starts.searchsorted(entries, "right") - 1
        return self._runs[found, 0], self._runs[found, 1] + (entries - self._starts[found]) + self.log.first_row

    def places(self, entries: np.ndarray) -> list[Place]:
        files, rows = self.positions(entries)
        return [Place(self.name(file), row) for file, row in zip(files.tolist(), rows.tolist(), strict=True)]

    def order(self, entries: np.ndarray) -> np.ndarray:
        """What sorts these entries by file and row. A row that a reader left out is logged before its batch."""
        files, rows = self.positions(entries)
        if not self._members and np.all((files[1:] > files[:-1]) | (files[1:] == files[:-1]) & (rows[1:] > rows[:-1])):
            return np.arange(len(entries))
        outer = np.array([*range(len(self.log.files)), *(outer for outer, _ in self._members)])
        return np.lexsort((entries, rows, files, outer[files]))

    def item(self, entry: int) -> int:
        """How many entries before this one came from the same row."""
        count = 16
        while True:
            files, rows = self.positions(np.arange(entry, max(-1, entry - count), -1))
            others = np.flatnonzero((files != files[0]) | (rows != rows[0]))
            if len(others) or count > entry:
                return int(others[0] if len(others) else len(rows)) - 1
            count *= 16

    def name(self, file: int) -> str:
        outer, member = self.member(file)
        return self.log.files[outer] + member

    def member(self, file: int) -> tuple[int, str]:
        """The position in `log.files` of the file or of the archive that holds it, and its path in that archive."""
        return (file, "") if file < len(self.log.files) else self._members[file - len(self.log.files)]

    @cached_property
    def _members(self) -> list[tuple[int, str]]:
        return [(outer, member) for outer, member in json.loads(content_of(self.log.members or b"[]"))]

    @cached_property
    def _kept(self) -> Subset:
        return Subset(self._drops.read_verdicts() == KEPT)
