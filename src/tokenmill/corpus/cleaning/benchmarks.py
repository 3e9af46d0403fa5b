"""Reading the benchmarks that `decontaminate` names, field by field, into one index."""

import json
import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.matching import LEAST_WORDS
from tokenmill.corpus.formats.columns import ALL_TEXT
from tokenmill.corpus.formats.schemas import is_list, names_in
from tokenmill.corpus.selection.selecting import plan_documents, plan_selection
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.corpus.sources.arguments import listed_sources
from tokenmill.corpus.sources.fetching import download, source_label
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

INDEX_VERSION = 2
_MOST_SEPARATE_FILES = 200  # a source with more files counts as one benchmark


class ItemCounts(TypedDict):
    items: int
    short_items: int  # of which no field can be found


class IndexFacts(TypedDict):
    benchmarks: list[ItemCounts]


@dataclass(frozen=True)
class Benchmarks:
    index: Record[IndexFacts]
    counts: dict[str, ItemCounts]  # by name, in the order of their numbers in the index


class _Benchmark(NamedTuple):
    shards: list[Shard]
    fields: list[tuple[str, ...]]  # each as a kept column and the names inside it; none if the text is the only one


def benchmark_sources(source: Source) -> list[Source]:
    """What `decontaminate` names. The job's own settings do not apply to these, and all their text counts."""
    listed = listed_sources(source.decontaminate) if source.decontaminate else []
    benchmarks = [Source(item) if isinstance(item, str) else item for item in listed]
    return [item if item.column else item.model_copy(update={"column": [ALL_TEXT]}) for item in benchmarks]


def index_benchmarks(run: Run, given: Sequence[Source], hub_token: str | None) -> Benchmarks:
    """Each file is a benchmark with columns of its own, since a folder of them rarely has one schema."""
    fetched = download(run, given, hub_token)
    benchmarks: dict[str, _Benchmark] = {}
    for position, source in enumerate(fetched.sources):
        own = [replace(file, source=0) for file in fetched.files if file.source == position]
        for files in [[file] for file in own] if 0 < len(own) <= _MOST_SEPARATE_FILES and not source.name else [own]:
            place = files[0].relative or files[0].name if len(files) == 1 else source_label(source, position)
            name = source.name or (Path(place).name if os.path.isabs(place) else place)  # the report is shared
            benchmarks[f"{name} ({len(benchmarks) + 1})" if name in benchmarks else name] = _select(run, source, files)
    (index,) = run.execute([_index_step(list(benchmarks.values()), run.budget.per_worker)])
    counts = dict(zip(benchmarks, index.facts["benchmarks"], strict=True))
    for name, of in counts.items():
        if of["short_items"] == of["items"]:
            raise TokenmillError(
                f"{name} has no field of {LEAST_WORDS} words or more, so no document could be matched with it. "
                "Check the file and its `column`, or leave it out."
            )
    return Benchmarks(index, counts)


def _select(run: Run, source: Source, files: Sequence[SourceFile]) -> _Benchmark:
    """Selection joins the fields of a row into one text, so their columns are kept beside that."""
    schemas = plan_selection(run, [source.selection], files)[1]
    paths = schemas[0].choice.texts if schemas and not source.transform else ()
    is_one_text = paths == (("text",),)
    # No kept column may be called "text", but "text[]" names the same one.
    fields = [(f"{top}[]" if top == "text" else top, *inner) for top, *inner in map(names_in, paths) if not is_one_text]
    keeping = source.model_copy(update={"keep": sorted({field[0] for field in fields})})
    return _Benchmark(plan_documents(run, [keeping], files).carry_out(run).shards, fields)


def _index_step(benchmarks: Sequence[_Benchmark], memory: int) -> Step[IndexFacts]:
    shards = [shard for benchmark in benchmarks for shard in benchmark.shards]
    keys = [([shard.key for shard in benchmark.shards], benchmark.fields) for benchmark in benchmarks]
    return Step(
        "index the benchmarks",
        make_key("benchmarks", INDEX_VERSION, unicodedata.unidata_version, keys),
        partial(_index, benchmarks, memory),
        sum(shard.text_bytes for shard in shards),
        after=tuple(key for shard in shards for key in shard.made_by),
        inputs=tuple(file for shard in shards for file in shard.inputs),
    )


def _index(benchmarks: Sequence[_Benchmark], memory: int, context: StepContext) -> IndexFacts:
    from tokenmill.corpus.cleaning.overlap import write_index

    counts = write_index([_fields(each, context) for each in benchmarks], memory, context.folder)
    return {"benchmarks": [ItemCounts(items=items, short_items=items - findable) for items, findable in counts]}


def _fields(benchmark: _Benchmark, context: StepContext) -> Iterator[tuple[pa.Array, np.ndarray, int]]:
    if names := [field[0] for field in benchmark.fields]:  # a CSV file without a header has its first item there
        yield pa.array(names, pa.string()), np.zeros(len(names), np.int64), 0
    for shard in benchmark.shards:
        for batch in context.read(ShardReader(shard, keep=True)):
            items = np.arange(len(batch))
            found = [
                pair for top, *inner in benchmark.fields or [("text",)] for pair in _texts(batch[top], inner, items)
            ]
            if found:
                texts, owners = zip(*found, strict=True)
                yield pa.concat_arrays(texts), np.concatenate(owners), len(batch)
            context.advance(len(batch), batch.column(0).nbytes)


def _texts(values: pa.Array, names: Sequence[str], owners: np.ndarray) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """The texts at a field, each item of a list on its own, with the rows that they are from."""
    if is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        yield from _texts(values.flatten(), names, np.repeat(owners, lengths))
    elif pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            if not names or field.name == names[0]:
                yield from _texts(inner, names[1:], owners)
    else:
        yield (texts := values.cast(pa.string()).fill_null("")), owners
        # A list is JSON text in a CSV file, and in a column that has plain texts in other rows.
        for at in pc.indices_nonzero(pc.starts_with(texts, '["')).to_pylist():
            with suppress(ValueError):
                items = pa.array(map(str, json.loads(texts[at].as_py())), pa.string())
                yield items, np.full(len(items), owners[at])
