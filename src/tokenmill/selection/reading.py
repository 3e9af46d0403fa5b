"""Reading a shard's documents: the hot path of counting and tokenizing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.buffers import offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.formats import parquet
from tokenmill.formats.arrays import conform
from tokenmill.formats.inputs import MAX_DOCUMENT_BYTES, explain_damage, too_large
from tokenmill.formats.strings import all_utf8, as_mask, invalid_rows, slices
from tokenmill.selection.drops import DropLog, among
from tokenmill.selection.origins import Origins
from tokenmill.selection.shards import RowGroups, Shard
from tokenmill.units import MB
from tokenmill.workspace.steps import StepContext

_MOST_BATCH_BYTES = 4 * MB
_FEW_ROWS = 8


class ShardReader:
    """Batches with the column `text`, then the kept columns if `keep`. A text is valid UTF-8, never null or empty.

    A batch may be a slice: mind its arrays' `offset`. Documents are numbered from 0 as they are yielded. A step ends
    with `save`, so that the rows which reading or the step left out are counted and can be traced.
    """

    def __init__(self, shard: Shard, keep: bool = False) -> None:
        self.shard = shard
        self.kept = shard.kept if keep else pa.schema([])
        self._start()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self._start()
        chosen = self._chosen()
        position = 0
        for part in self.shard.parts:
            for batch in self._read(part):
                start, position = position, position + len(batch)
                if chosen is not None and not chosen[start:position].all():
                    batch = batch.filter(as_mask(chosen[start:position]))
                if len(batch):
                    self._yielded += len(batch)
                    yield from slices(batch, _MOST_BATCH_BYTES)

    @property
    def tally(self) -> dict[str, int]:
        """The null and empty texts so far. Only a source's own files have any."""
        return {"null": 0, "empty": 0} | self.blanks.counts

    def drop(
        self,
        numbers: Sequence[int],
        reason: str,
        texts: Sequence[str] | None = None,
        details: Sequence[str] | None = None,
    ) -> None:
        """Note that the step leaves these documents out of its result."""
        self._dropped.setdefault(reason, []).extend(numbers)
        for index, text in enumerate(texts or ()):
            self._drops.add_text(int(numbers[index]), reason, text, details[index] if details else None)

    def place(self, number: int) -> str:
        """A document's file and row, for a message."""
        chosen = self._chosen()
        document = number if chosen is None else np.flatnonzero(chosen)[number]
        origins = Origins(self.shard.row_log(self.blanks.finish()))
        return str(origins.places(origins.entries(np.array([self.shard.first_document + document])))[0])

    def save(self, context: StepContext) -> dict[str, Any]:
        """Store what was left out. Returns facts for the step's record."""
        self._drops.add(self._yielded, {reason: np.array(numbers) for reason, numbers in self._dropped.items()})
        logs = {"blanks": self.blanks, "drops": self._drops}
        stored = {name: log.finish().save(context.folder, name) for name, log in logs.items() if log.counts}
        return {"tally": self.tally, "dropped": self._drops.counts} | stored

    def _start(self) -> None:
        self.blanks, self._drops = DropLog(), DropLog()
        self._dropped: dict[str, list[int]] = {}
        self._yielded = 0

    def _chosen(self) -> np.ndarray | None:
        mask = self.shard.mask
        return among(np.fromfile(mask.path, np.uint8), mask.roles) if mask else None

    def _read(self, part: RowGroups) -> Iterator[pa.RecordBatch]:
        kept = part.kept if self.kept.names else ()
        with explain_damage(part.name), parquet.open_parquet(part.path) as file:
            check_unchanged(part)
            groups = range(file.num_row_groups) if part.row_groups is None else part.row_groups
            row = sum(file.metadata.row_group(index).num_rows for index in range(groups[0])) if groups else 0
            columns = parquet.leaf_columns(file, [(name,) for name in (part.column, *kept) if name is not None])
            for stored in parquet.batches(file, groups, columns):
                others = [_kept(stored, name, field, part) for name, field in zip(kept, self.kept, strict=True)]
                batch = pa.record_batch([stored.column(part.column), *others], names=["text", *self.kept.names])
                yield batch if part.modified_ns is None else self._checked(batch, part, row)
                row += len(batch)

    def _checked(self, batch: pa.RecordBatch, part: RowGroups, first_row: int) -> pa.RecordBatch:
        texts = batch.column(0)
        sizes = np.diff(offsets_of(texts))
        if sizes.max() > MAX_DOCUMENT_BYTES:
            raise too_large(
                f"{part.name}, row {first_row + int(sizes.argmax()) + 1}", "Split it, or set --max-characters."
            )
        if not all_utf8(texts):
            raise TokenmillError(
                f"{part.name}, row {first_row + invalid_rows(texts)[0] + 1}: it is not valid UTF-8. "
                "Mend it, or pass --on-error skip."
            )
        if sizes.all():
            self.blanks.add(len(batch))
            return batch
        is_null = as_flags(texts.is_null())
        self.blanks.add(len(batch), {"null": np.flatnonzero(is_null), "empty": np.flatnonzero((sizes == 0) & ~is_null)})
        return batch.filter(as_mask(sizes > 0))


def texts_at(shard: Shard, rows: np.ndarray) -> Iterator[tuple[pa.Array, int]]:
    """The texts at these rising positions of the shard's parts, batch by batch, each with the bytes read for it."""
    first = 0
    for part in shard.parts:
        if part.rows and not _between(rows, first, first + part.rows).size:
            first += part.rows
            continue
        with explain_damage(part.name), parquet.open_parquet(part.path) as file:
            check_unchanged(part)
            columns = parquet.leaf_columns(file, [(part.column,)])
            for group in range(file.num_row_groups) if part.row_groups is None else part.row_groups:
                start, first = first, first + file.metadata.row_group(group).num_rows
                wanted = _between(rows, start, first)
                if not len(wanted):
                    continue
                # A few rows at the start are what the report shows of every source, so they are not worth a batch.
                if wanted[-1] - start < _FEW_ROWS:
                    batches = file.reader.iter_batches(1, [group], column_indices=columns, use_threads=False)
                else:
                    batches = parquet.batches(file, [group], columns)
                for batch in batches:
                    chosen = np.zeros(len(batch), bool)
                    chosen[_between(wanted, start, start + len(batch)) - start] = True
                    yield batch.column(0).filter(as_mask(chosen)), batch.nbytes
                    if (start := start + len(batch)) > wanted[-1]:
                        break


def _between(rows: np.ndarray, start: int, end: int) -> np.ndarray:
    return rows[rows.searchsorted(start) : rows.searchsorted(end)]


def as_flags(values: pa.Array) -> np.ndarray:
    """Booleans without nulls. Arrow's own conversion would first import pandas."""
    bits = np.unpackbits(np.frombuffer(values.buffers()[1], np.uint8), bitorder="little")
    return bits[values.offset : values.offset + len(values)].view(bool)


def check_unchanged(part: RowGroups) -> None:
    if part.modified_ns is not None and part.path.stat().st_mtime_ns != part.modified_ns:
        raise TokenmillError(f"{part.name} changed during the run. Run again when it is complete.")


def _kept(stored: pa.RecordBatch, name: str | None, field: pa.Field, part: RowGroups) -> pa.Array:
    values = pa.nulls(len(stored)) if name is None else stored.column(name)
    try:
        return conform(values, field.type)
    except pa.ArrowException:
        raise TokenmillError(
            f'Cannot keep "{field.name}": in {part.name} it holds {values.type}, which does not fit '
            "what the other files hold. Give it one type in all files, or leave it out of --keep."
        ) from None
