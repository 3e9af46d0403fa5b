"""The one way to change the text of a shard or to add a column: a step writes the shard anew.

The new file has a row for each document, a null one for those that are dropped. So the documents keep their numbers,
and the splits and the trace stay right.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NotRequired

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.workspace.budget import COMPILED, Pace
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.measuring import SIZES_NAME
from tokenmill.corpus.formats.arrow_strings import as_mask, text_bytes
from tokenmill.corpus.selection.drops import DropFacts
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shard_writer import ShardWriter
from tokenmill.corpus.selection.shards import Shard
from tokenmill.units import TB

REWRITE_VERSION = 1

# Gets the documents in order, batch by batch and with their kept columns, and gives as many.
Change = Callable[[pa.RecordBatch], pa.RecordBatch]


class RewriteFacts(DropFacts):
    files: list[str]  # the one that it wrote, or none if no row was left
    replaced: NotRequired[dict[str, int]]  # by the kind of address, if the edit is `mask`


class Edit(NamedTuple):
    verb: str
    key: object  # all that the change depends on
    start: Callable[[RewriteFacts], Change]  # is given the facts of the step, and may add to them
    pace: Pace = COMPILED


def rewrite_step(views: Sequence[Shard], edit: Edit) -> Step[RewriteFacts]:
    """`views` are of one shard, such as its parts in train and in validation."""
    key = make_key("rewrite", REWRITE_VERSION, [view.key for view in views], edit.verb, edit.key)
    return views[0].step(key, partial(_rewrite, views, edit.start), edit.verb, pace=edit.pace)


def rewritten(shard: Shard, record: Record[RewriteFacts], kept: pa.Schema | None = None) -> Shard:
    """The same documents as that step wrote them. `kept` are its columns, if it changed those."""
    if not record.facts["files"]:  # its rows have turned out to be blank
        return shard
    sizes = np.load(record.path(SIZES_NAME))

    def moved(view: Shard) -> Shard:
        if view.under and view.mask:
            return replace(moved(view.under).masked(view.mask, record.key, sizes), split=view.split)
        whole = replace(view, kept=view.kept if kept is None else kept, text_bytes=int(sizes.sum()))
        return whole.rewritten(record, record.facts["files"][0])

    return replace(moved(shard), split=shard.split)


def _rewrite(views: Sequence[Shard], start: Callable[[RewriteFacts], Change], context: StepContext) -> RewriteFacts:
    facts: RewriteFacts = {"files": []}
    reader, change = ShardReader(views[0].whole, keep=True), start(facts)
    flags = [view.chosen() for view in views]
    chosen = None if any(of is None for of in flags) else np.logical_or.reduce(flags)  # type: ignore[arg-type]
    sizes, done = [np.empty(0, np.uint32)], 0
    with closing(ShardWriter(context, TB)) as writer:
        for batch in context.read(reader):
            documents = batch.set_column(0, "text", batch.column(0).cast(pa.string()))
            if chosen is None or (stays := chosen[done : done + len(batch)]).all():
                documents = change(documents)
            else:
                documents = change(documents.filter(as_mask(stays))).take(_places(stays))
            writer.write(documents.replace_schema_metadata(views[0].kept.metadata))
            sizes.append(np.diff(offsets_of(documents.column(0))).astype(np.uint32))
            done += len(batch)
            context.advance(len(batch), text_bytes(batch.column(0)))
    np.save(context.folder / SIZES_NAME, np.concatenate(sizes))
    return {**facts, **reader.save(context), "files": [file["name"] for file in writer.files]}


def _places(stays: np.ndarray) -> pa.Array:
    """For each row, its place among those that stay, or null."""
    places = np.maximum(np.cumsum(stays, dtype=np.int64) - 1, 0)
    return pa.Array.from_buffers(pa.int64(), len(stays), [as_mask(stays).buffers()[1], pa.py_buffer(places)])
