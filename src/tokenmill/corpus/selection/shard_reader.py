"""Reading a shard's documents: the hot path of counting and tokenizing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.buffers import offsets_of
from tokenmill.core.workspace.source_files import check_unchanged
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.formats import parquet
from tokenmill.corpus.formats.arrays import conform
from tokenmill.corpus.formats.arrow_strings import all_utf8, as_mask, invalid_rows, slices
from tokenmill.corpus.formats.inputs import MAX_DOCUMENT_BYTES, explain_damage, too_large
from tokenmill.corpus.selection.drops import DropFacts, DropLog
from tokenmill.corpus.selection.origins import Origins, Place
from tokenmill.corpus.selection.shards import RowGroups, Shard
from tokenmill.errors import TokenmillError
from tokenmill.units import MB

MOST_BATCH_BYTES = 4 * MB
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
        chosen = self.shard.chosen()
        position = 0
        for part in self.shard.parts:
            for batch in self._read(part):
                start, position = position, position + len(batch)
                if chosen is not None and not chosen[start:position].all():
                    batch = batch.filter(as_mask(chosen[start:position]))
                self._documents = position
                if len(batch):
                    yield from slices(batch, MOST_BATCH_BYTES)

    def drop(
        self,
        numbers: Sequence[int],
        reason: str,
        texts: Sequence[str] | None = None,
        details: Sequence[str] | None = None,
    ) -> None:
        """Note that the step leaves these documents out of its result."""
        documents = self._numbers(np.asarray(numbers, np.int64))
        self._dropped.setdefault(reason, []).extend(documents.tolist())
        for index, text in enumerate(texts or ()):
            self._drops.add_text(int(documents[index]), reason, text, details[index] if details else None)

    def place(self, number: int) -> str:
        """A document's file and row, for a message."""
        origins = Origins(self.shard.selected or self.shard.in_place(self.blanks.finish()))
        return str(origins.places(origins.entries(self.shard.first_document + self._numbers(np.array([number]))))[0])

    def save(self, context: StepContext) -> DropFacts:
        """Store what was left out. Returns facts for the step's record, which `drops_of` reads."""
        self._drops.add(self._documents, {reason: np.array(at, np.int64) for reason, at in self._dropped.items()})
        facts: DropFacts = {"blanks": self.blanks.save_as(context, "blanks")} if self.blanks.counts else {}
        return facts | self._drops.save(context) if self._drops.counts else facts

    def _start(self) -> None:
        self.blanks, self._drops = DropLog(), DropLog()
        self._dropped: dict[str, list[int]] = {}
        self._documents = 0

    def _numbers(self, yielded: np.ndarray) -> np.ndarray:
        """Those that the documents have in the whole shard."""
        return yielded if self._members is None else self._members[yielded]

    @cached_property
    def _members(self) -> np.ndarray | None:
        chosen = self.shard.chosen()
        return None if chosen is None else np.flatnonzero(chosen)

    def _read(self, part: RowGroups) -> Iterator[pa.RecordBatch]:
        kept = part.kept if self.kept.names else ()
        with _opened(part) as file:
            groups = range(file.num_row_groups) if part.row_groups is None else part.row_groups
            row = sum(file.metadata.row_group(index).num_rows for index in range(groups[0])) if groups else 0
            columns = parquet.leaf_columns(file, [(name,) for name in (part.column, *kept) if name is not None])
            for stored in parquet.batches(file, groups, columns):
                others = [_kept(stored, name, field, part) for name, field in zip(kept, self.kept, strict=True)]
                batch = pa.record_batch([stored.column(part.column), *others], names=["text", *self.kept.names])
                yield self._checked(batch, part, row) if part.listed else batch
                row += len(batch)

    def _checked(self, batch: pa.RecordBatch, part: RowGroups, first_row: int) -> pa.RecordBatch:
        texts = batch.column(0)
        sizes = np.diff(offsets_of(texts))
        if sizes.max() > MAX_DOCUMENT_BYTES:
            raise too_large(
                str(Place(part.name, first_row + int(sizes.argmax()))), "Split it, or set --max-characters."
            )
        if not all_utf8(texts):
            place = Place(part.name, first_row + invalid_rows(texts)[0])
            raise TokenmillError(f"{place}: it is not valid UTF-8. Mend it, or pass --on-error skip.")
        if sizes.all():
            self.blanks.add(len(batch))
            return batch
        is_null = as_flags(texts.is_null())
        self.blanks.add(len(batch), {"null": is_null, "empty": sizes == 0})
        return batch.filter(as_mask(sizes > 0))


class TextSeeker:
    """The texts of some row groups by position. It goes on from where it is, so ask in rising order."""

    def __init__(self, parts: Sequence[RowGroups]) -> None:
        self._parts = parts
        self._batches: Iterator[pa.Array] = iter(())
        self._texts: Sequence[pa.Scalar] = ()
        self._first = self._end = 0  # of the batch at hand, and of its row group

    def text(self, row: int, most_bytes: int | None = None) -> str:
        if not self._first <= row < self._end:
            self._batches, self._texts = self._open(row), ()
        while row >= self._first + len(self._texts):
            self._first += len(self._texts)
            self._texts = next(self._batches)
        return str(self._texts[row - self._first].as_buffer()[:most_bytes].to_pybytes(), errors="ignore")

    def _open(self, row: int) -> Iterator[pa.Array]:
        end = 0
        for part in self._parts:
            if part.rows and row >= end + part.rows:
                end += part.rows
                continue
            with _opened(part) as file:
                for group in range(file.num_row_groups) if part.row_groups is None else part.row_groups:
                    start, end = end, end + file.metadata.row_group(group).num_rows
                    if row < end:
                        # A few rows at the start are what the report shows of a source, and not worth a batch.
                        is_few = row - start < _FEW_ROWS
                        self._first, self._end = start, min(end, start + _FEW_ROWS) if is_few else end
                        return _group_texts(part, group, is_few)
        raise TokenmillError(f"{self._parts[0].name} has lost rows. Run the job again.")


def _group_texts(part: RowGroups, group: int, one_by_one: bool) -> Iterator[pa.Array]:
    with _opened(part) as file:
        columns = parquet.leaf_columns(file, [(part.column,)])
        if one_by_one:
            batches = file.reader.iter_batches(1, [group], column_indices=columns, use_threads=False)
        else:
            batches = parquet.batches(file, [group], columns)
        yield from (batch.column(0) for batch in batches)


def as_flags(values: pa.Array) -> np.ndarray:
    """Booleans without nulls. Arrow's own conversion would first import pandas."""
    bits = np.unpackbits(np.frombuffer(values.buffers()[1], np.uint8), bitorder="little")
    return bits[values.offset : values.offset + len(values)].view(bool)


@contextmanager
def _opened(part: RowGroups) -> Iterator[pq.ParquetFile]:
    """A step is held to its files strictly when it ends. This also serves those who only quote a text."""
    check_unchanged([part.listed] if part.listed else [], strictly=False)
    with explain_damage(part.name), parquet.open_parquet(part.path) as file:
        yield file


def _kept(stored: pa.RecordBatch, name: str | None, field: pa.Field, part: RowGroups) -> pa.Array:
    values = pa.nulls(len(stored)) if name is None else stored.column(name)
    try:
        return conform(values, field.type)
    except pa.ArrowException:
        raise TokenmillError(
            f'Cannot keep "{field.name}": in {part.name} it holds {values.type}, which does not fit '
            "what the other files hold. Give it one type in all files, or leave it out of --keep."
        ) from None
