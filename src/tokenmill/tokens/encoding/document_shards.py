"""Tokenizing one shard into an Arrow stream, and checking a sample of it against `tokenizers`.

A shard of examples uses the same stream, encoders and facts.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
import tokenizers

from tokenmill.core.kernels.strings import Strings, arrow_numbers, offsets_of_lengths, strings_of_texts
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Facts, Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.selection.drops import DropFacts
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.words import WORDS_VERSION
from tokenmill.tokenizer.words.text_batches import for_each_batch
from tokenmill.tokenizer.words.tiers import SplittingFacts
from tokenmill.tokens.dataset.layout import ids_type
from tokenmill.tokens.encoding.encoder import Encoded, FastEncoder, SlowEncoder, Tables, splitting_for_ids
from tokenmill.tokens.encoding.markers import IdLayout
from tokenmill.tokens.encoding.superword_encoder import SuperwordEncoder, SuperwordTables, has_superwords

ENCODING_VERSION = 2  # raise it when anything in this package changes a result
TOKENS_NAME = "tokens.arrow"
_CHECKED_SHARE = 0.0003  # even this shows in the time, since `tokenizers` is so much slower
_LEAST_CHECKED_BYTES = 256

CachingEncoder = FastEncoder | SuperwordEncoder
Encode = Callable[[Strings, int], Encoded]
Settings = TypeVar("Settings")
Tools = TypeVar("Tools")


class TokenTotals(TypedDict):
    documents: int
    tokens: int
    special_tokens_in_text: int


class EncodingFacts(SplittingFacts):
    redone: bool  # by `tokenizers`, since the compiled encoder differed
    cache_resets: int


class TokenizedFacts(EncodingFacts, TokenTotals, DropFacts):
    """Of one shard, of documents or of examples."""


class TokenStream:
    """The file of a shard's rows, and their totals."""

    def __init__(self, stream: pa.RecordBatchStreamWriter, context: StepContext) -> None:
        self._stream, self._context = stream, context
        self.totals = TokenTotals(documents=0, tokens=0, special_tokens_in_text=0)

    def write(self, rows: pa.RecordBatch, tokens: int, special_tokens: int) -> None:
        with self._context.writing():
            self._stream.write_batch(rows)
        self.totals["documents"] += len(rows)
        self.totals["tokens"] += tokens
        self.totals["special_tokens_in_text"] += special_tokens


@contextmanager
def token_stream(schema: pa.Schema, context: StepContext, name: str = TOKENS_NAME) -> Iterator[TokenStream]:
    with context.create(name) as file, pa.ipc.new_stream(file, schema) as stream:
        yield TokenStream(stream, context)


class DocumentStream:
    """Encodes batches of documents into a `TokenStream`, and keeps a sample of their text for the check."""

    def __init__(self, stream: TokenStream, schema: pa.Schema, eos: int | None, encode: Encode, memory: int) -> None:
        self._stream, self._schema, self._eos, self._encode, self._memory = stream, schema, eos, encode, memory
        self.totals = stream.totals
        self.sample: list[str] = []

    @classmethod
    @contextmanager
    def open(
        cls,
        layout: IdLayout,
        kept: pa.Schema,
        encode: Encode,
        memory: int,
        context: StepContext,
        name: str = TOKENS_NAME,
    ) -> Iterator[Self]:
        schema = pa.schema([pa.field("input_ids", ids_type(layout.dtype)), *kept], kept.metadata)
        with token_stream(schema, context, name) as stream:
            yield cls(stream, schema, layout.added_eos, encode, memory)

    def write(self, documents: Strings, batch: pa.RecordBatch) -> None:
        ids, offsets, special_tokens = self._encode(documents, self._memory)
        if self._eos is not None:
            ids, offsets = _ending_with(self._eos, ids, offsets)
        rows = _lists(self._schema[0].type, ids, offsets)
        self._stream.write(pa.record_batch([rows, *batch.columns[1:]], schema=self._schema), len(ids), special_tokens)
        self.sample.append(_sample_of(documents))


class ShardEncoder:
    """What all the shards of one tokenizer share, in one process."""

    def __init__(self, base: Base, layout: IdLayout) -> None:
        self.layout, self.splitting = layout, splitting_for_ids(base, layout)
        self.slow = SlowEncoder(base, layout)
        self._facts, self._idle = self.splitting.facts, SimpleQueue[CachingEncoder]()
        self._new_encoder: Callable[[], CachingEncoder | None] = lambda: None
        if has_superwords(base, layout):  # its words are too long to repeat, so it caches their parts
            self._facts = {"tier": 1, "splitter": "SuperBPE", "tier_reason": None}
            self._new_encoder = partial(SuperwordEncoder, SuperwordTables(base, layout))
        elif self.splitting.family:
            self._new_encoder = partial(FastEncoder, Tables(base, layout, self.splitting))

    def fast(self) -> CachingEncoder | None:
        """For one thread, until `release`."""
        with suppress(Empty):
            return self._idle.get_nowait()
        return self._new_encoder()

    def differs(self, fast: CachingEncoder | None, texts: list[str], memory: int) -> bool:
        """Whether `fast` gives other ids for these texts than `tokenizers` does."""
        sample = strings_of_texts(texts)
        return bool(fast and texts and not _same(fast(sample, memory), self.slow(sample, memory)))

    def release(self, fast: CachingEncoder | None, differed: bool, label: str, context: StepContext) -> EncodingFacts:
        """`fast` stays warm for the next step, unless it differed from `tokenizers`."""
        resets = 0
        if differed:
            context.warn(
                f"{label}: the compiled encoder and `tokenizers` differ on a sample, so `tokenizers` took its place. "
                "This is a fault in tokenmill: please report it."
            )
        elif fast:
            resets, fast.cache_resets = fast.cache_resets, 0
            self._idle.put(fast)
        return {**self._facts, "redone": differed, "cache_resets": resets}

    def finish(
        self,
        fast: CachingEncoder | None,
        differed: bool,
        totals: TokenTotals,
        reader: ShardReader,
        context: StepContext,
    ) -> TokenizedFacts:
        return {**self.release(fast, differed, reader.shard.label, context), **totals, **reader.save(context)}

    def __call__(self, shard: Shard, memory: int, context: StepContext) -> TokenizedFacts:
        fast, reader = self.fast(), ShardReader(shard, keep=True)
        stream = self._write(reader, fast or self.slow, memory, context)
        if differed := self.differs(fast, stream.sample, memory):
            context.advance(-context.timing.rows, -context.timing.bytes)
            stream = self._write(reader, self.slow, memory, context)
        return self.finish(fast, differed, stream.totals, reader, context)

    def _write(self, reader: ShardReader, encode: Encode, memory: int, context: StepContext) -> DocumentStream:
        with DocumentStream.open(self.layout, reader.kept, encode, memory, context) as stream:
            for_each_batch(reader, context, stream.write)
        return stream


def _lists(kind: pa.DataType, ids: np.ndarray, offsets: np.ndarray) -> pa.Array:
    if pa.types.is_large_list(kind):
        return pa.LargeListArray.from_arrays(arrow_numbers(offsets), arrow_numbers(ids))
    return pa.ListArray.from_arrays(arrow_numbers(offsets.astype(np.int32)), arrow_numbers(ids))


def _sample_of(documents: Strings) -> str:
    """From the start of the middle document on. Where it passes that one's end, the two run together."""
    start = int(documents.offsets[documents.size // 2])
    size = max(_LEAST_CHECKED_BYTES, int(len(documents.data) * _CHECKED_SHARE))
    return documents.data[start : start + size].tobytes().decode(errors="ignore")


def _same(first: Encoded, second: Encoded) -> bool:
    return np.array_equal(first.ids, second.ids) and np.array_equal(first.offsets, second.offsets)


def _ending_with(eos: int, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A document whose text ends with the token does not get a second one."""
    ends, lengths = offsets[1:], np.diff(offsets)
    lacking = lengths == 0
    lacking[~lacking] = ids[ends[~lacking] - 1] != eos
    return np.insert(ids, ends[lacking], eos), offsets_of_lengths(lengths + lacking)


_shared: dict[Hashable, Any] = {}
_sharing = threading.Lock()


def shared(make: Callable[[Base, Settings], Tools], base: Base, settings: Settings, key: Hashable) -> Tools:
    """What the shards of a job share. The process keeps one. A task that still has an earlier one goes on with it."""
    with _sharing:
        if (base.key, key) not in _shared:
            _shared.clear()
            _shared[base.key, key] = make(base, settings)
        return _shared[base.key, key]


def execute_sharing(run: Run, steps: list[Step[Facts]]) -> list[Record[Facts]]:
    """Execute steps that use `shared`, and free its memory."""
    try:
        return run.execute(steps)
    finally:
        with _sharing:
            _shared.clear()


def encoding_key(base: Base, layout: IdLayout) -> str:
    return make_key(ENCODING_VERSION, WORDS_VERSION, tokenizers.__version__, base.key, astuple(layout))


def tokenize_shard(base: Base, layout: IdLayout, memory: int, shard: Shard, context: StepContext) -> TokenizedFacts:
    return shared(ShardEncoder, base, layout, layout)(shard, memory, context)
