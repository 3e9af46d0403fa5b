"""Rows of numbers that differ in length, held as two arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.kernels.strings import arrow_numbers, offsets_of_lengths


class Ragged(NamedTuple):
    values: np.ndarray
    lengths: np.ndarray

    @property
    def offsets(self) -> np.ndarray:
        return offsets_of_lengths(self.lengths)

    def filled(self, value: int, dtype: type[np.generic]) -> "Ragged":
        """Rows as long as these, of one value."""
        return Ragged(np.full(len(self.values), value, dtype), self.lengths)

    def lasts(self) -> np.ndarray:
        """Each row's last value, or -1."""
        lasts = np.full(len(self.lengths), -1, np.int64)
        lasts[self.lengths > 0] = self.values[self.offsets[1:][self.lengths > 0] - 1]
        return lasts

    def cut(self, starts: np.ndarray | int, ends: np.ndarray) -> "Ragged":
        """Each row from its start to its end."""
        lengths = ends - starts
        shifts = self.offsets[:-1] + starts - offsets_of_lengths(lengths)[:-1]
        return Ragged(self.values[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)

    def to_arrow(self, list_type: pa.DataType) -> pa.Array:
        values = self.values.astype(str(list_type.value_type), copy=False)
        return pa.LargeListArray.from_arrays(arrow_numbers(self.offsets), arrow_numbers(values)).cast(list_type)


def constant(values: Sequence[int], present: np.ndarray, dtype: np.dtype) -> Ragged:
    """`values` in each row that is `present`, and nothing in the others."""
    return Ragged(np.tile(np.array(values, dtype), int(present.sum())), present * len(values))


def shared_lengths(first: Ragged, second: Ragged) -> np.ndarray:
    """For each row, how many values both begin with."""
    lengths = np.minimum(first.lengths, second.lengths)
    ours, theirs = first.cut(0, lengths), second.cut(0, lengths)
    differences = np.append(np.flatnonzero(ours.values != theirs.values), len(ours.values))
    starts = ours.offsets[:-1]
    return np.minimum(differences[differences.searchsorted(starts)] - starts, lengths)


def side_by_side(parts: Sequence[Ragged]) -> Ragged:
    """Each row of the first part, followed by the same row of the second, and so on."""
    parts = [part for part in parts if len(part.values)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    lengths = np.sum([part.lengths for part in parts], axis=0)
    starts = offsets_of_lengths(lengths)[:-1].astype(np.int64)
    values = np.empty(int(lengths.sum()), parts[0].values.dtype)
    for part in parts:
        values[np.repeat(starts - part.offsets[:-1], part.lengths) + np.arange(len(part.values))] = part.values
        starts += part.lengths
    return Ragged(values, lengths)
