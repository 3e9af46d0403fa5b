"""Reading a shard's documents: the hot path of counting and tokenizing."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.errors import TokenmillError
from tokenmill.formats import parquet
from tokenmill.formats.inputs import MAX_DOCUMENT_BYTES, explain_damage, too_large
from tokenmill.formats.strings import all_utf8, as_mask, invalid_rows, offsets_of, slices
from tokenmill.selection.shards import RowGroups, Shard
from tokenmill.units import MB

_MOST_BATCH_BYTES = 4 * MB


class ShardReader:
    """Batches with the column `text`, then the kept columns if `keep`. A text is valid UTF-8, never null or empty.

    A batch may be a slice: mind its arrays' `offset`. A step stores `tally` for `reading_counts`.
    """

    def __init__(self, shard: Shard, keep: bool = False) -> None:
        self.shard = shard
        self.kept = shard.kept if keep else pa.schema([])
        self.tally = {"null": 0, "empty": 0}

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self.tally = {"null": 0, "empty": 0}
        mask = self.shard.mask
        chosen = np.isin(np.fromfile(mask.path, np.uint8), mask.roles) if mask else None
        position = 0
        for part in self.shard.parts:
            for batch in self._read(part):
                start, position = position, position + len(batch)
                if chosen is not None and not chosen[start:position].all():
                    batch = batch.filter(as_mask(chosen[start:position]))
                if len(batch):
                    yield from slices(batch, _MOST_BATCH_BYTES)

    def _read(self, part: RowGroups) -> Iterator[pa.RecordBatch]:
        kept = part.kept if self.kept.names else ()
        with explain_damage(part.name), parquet.open_parquet(part.path) as file:
            check_unchanged(part)
            groups = range(file.num_row_groups) if part.row_groups is None else part.row_groups
            row = sum(file.metadata.row_group(index).num_rows for index in range(groups[0])) if groups else 0
            columns = parquet.leaf_columns(file, [(name,) for name in (part.column, *kept)])
            for stored in parquet.batches(file, groups, columns):
                others = [
                    _conform(stored.column(name), field, part) for name, field in zip(kept, self.kept, strict=True)
                ]
                batch = pa.record_batch([stored.column(part.column), *others], names=["text", *self.kept.names])
                yield batch if part.modified_ns is None else self._checked(batch, part, row)
                row += len(batch)

    def _checked(self, batch: pa.RecordBatch, part: RowGroups, first_row: int) -> pa.RecordBatch:
        texts = batch.column(0)
        sizes = np.diff(offsets_of(texts))
        if sizes.max() > MAX_DOCUMENT_BYTES:
            raise too_large(f"{part.name}, row {first_row + int(sizes.argmax()) + 1}", "Split it, or set --max-length.")
        if not all_utf8(texts):
            raise TokenmillError(
                f"{part.name}, row {first_row + invalid_rows(texts)[0] + 1}: it is not valid UTF-8. "
                "Mend it, or pass --on-error skip."
            )
        if sizes.all():
            return batch
        self.tally["null"] += texts.null_count
        self.tally["empty"] += int(np.count_nonzero(sizes == 0)) - texts.null_count
        return batch.filter(as_mask(sizes > 0))


def check_unchanged(part: RowGroups) -> None:
    if part.modified_ns is not None and part.path.stat().st_mtime_ns != part.modified_ns:
        raise TokenmillError(f"{part.name} changed during the run. Run again when it is complete.")


def _conform(values: pa.Array, field: pa.Field, part: RowGroups) -> pa.Array:
    try:
        return values if values.type == field.type else values.cast(field.type)
    except pa.ArrowException:
        raise TokenmillError(
            f'Cannot keep "{field.name}": in {part.name} it holds {values.type}, which does not fit '
            "what the other files hold. Give it one type in all files, or leave it out of --keep."
        ) from None
