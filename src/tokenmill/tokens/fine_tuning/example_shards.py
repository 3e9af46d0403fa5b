"""The work of a step: tokenizing one shard of examples into an Arrow stream."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.kernels.strings import arrow_numbers
from tokenmill.core.workspace.steps import StepContext, check_stop
from tokenmill.corpus.examples.canonical import parse_example
from tokenmill.corpus.examples.values import BadExample, LeftOut
from tokenmill.corpus.formats.class_labels import with_classes
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.words.reference import TooLong
from tokenmill.tokenizer.words.text_batches import too_long
from tokenmill.tokens.dataset.layout import PREFERENCE_COLUMNS, ids_type
from tokenmill.tokens.encoding.document_shards import TOKENS_NAME, ShardEncoder
from tokenmill.tokens.fine_tuning.example_encoder import Columns, ExampleEncoder
from tokenmill.tokens.fine_tuning.example_layout import ExamplePlan
from tokenmill.tokens.fine_tuning.lengths import LengthTally
from tokenmill.tokens.fine_tuning.loss_masks import TokenMasks
from tokenmill.tokens.fine_tuning.rendering import Rendered, RowReader
from tokenmill.units import MB
from tokenmill.wording import printable

_BATCH_BYTES = 2 * MB  # of text as rendered, which may be far longer than the rows are
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class SourceRules:
    """The settings of a shard's source that tokenizing obeys."""

    prefix: str
    stops: bool  # at a bad row
    needs_label: bool  # a test split may have none


class _Tools:
    """What all the shards of one job share, in one process."""

    def __init__(self, base: Base, plan: ExamplePlan) -> None:
        self.plan, self.read = plan, RowReader(base, plan)
        self.texts = ShardEncoder(base, plan.bare_layout)
        has_spans = plan.kind in ("chat", "completion")
        self._masks = TokenMasks(base, plan.layout.special_as_text) if has_spans else None
        self._idle: SimpleQueue[ExampleEncoder] = SimpleQueue()
        special = [token["content"] for token in base.spec["added_tokens"] if token["special"]]
        self.special_pattern = "" if plan.layout.special_as_text else "|".join(map(re.escape, special))

    @contextmanager
    def encoder(self) -> Iterator[ExampleEncoder]:
        encoder = None
        with suppress(Empty):
            encoder = self._idle.get_nowait()
        yield (encoder := encoder or ExampleEncoder(self.plan, self.texts, self._masks))
        self._idle.put(encoder)


class _ShardWork:
    def __init__(self, tools: _Tools, rules: SourceRules, memory: int, shard: Shard, context: StepContext) -> None:
        self._tools, self._rules, self._memory, self._context = tools, rules, memory, context
        self._reader = ShardReader(shard, keep=True)
        self._schema = _schema(tools.plan, shard.kept)
        self._totals = Counter(dict.fromkeys(("documents", "tokens", "special_tokens_in_text", "chats"), 0))
        self._notices: Counter[str] = Counter()
        self._lengths = LengthTally()

    def run(self, encoder: ExampleEncoder) -> dict[str, Any]:
        context, first = self._context, 0
        with context.create(TOKENS_NAME) as file, pa.ipc.new_stream(file, self._schema) as stream:
            for batch in context.read(self._reader):
                while len(batch):
                    count, written = self._tokenize(batch.slice(0, _BATCH_ROWS), first, encoder)
                    if written:
                        with context.writing():
                            stream.write_batch(written)
                    context.advance(count, pc.sum(pc.binary_length(batch.column(0).slice(0, count))).as_py())
                    batch, first = batch.slice(count), first + count
        if encoder.fell_back:
            context.warn(
                f"{self._reader.shard.label}: the compiled encoder and `tokenizers` differ on a sample, so "
                "`tokenizers` did the rest. This is a fault in tokenmill: please report it."
            )
        facts = self._tools.texts.splitting.facts | {"redone": encoder.fell_back, "cache_resets": 0, **self._totals}
        return facts | {"notices": dict(+self._notices), "lengths": self._lengths.facts()} | self._reader.save(context)

    def _tokenize(
        self, batch: pa.RecordBatch, first: int, encoder: ExampleEncoder
    ) -> tuple[int, pa.RecordBatch | None]:
        """Takes rows until it has enough text. Gives their number, and the dataset's rows for those that stay."""
        texts = batch.column(0).cast(pa.binary()).to_pylist()
        examples, positions, labels, count = self._read(texts, first)
        if not examples:
            return count, None
        try:
            columns = encoder(examples, self._memory)
        except TooLong as error:
            size, longest = max((sum(map(len, example.texts)), at) for at, example in enumerate(examples))
            raise too_long(self._reader.place(first + positions[longest]), size, error) from None
        arrays = [rows.to_arrow(self._schema.field(name).type) for name, rows in columns.lists.items()]
        if planned := self._tools.plan.labels:
            arrays.append(arrow_numbers(np.array(labels, planned.dtype)))
        chosen = np.array(positions)
        taken = batch.slice(0, count) if len(chosen) == count else batch.take(arrow_numbers(chosen))
        written = pa.record_batch([*arrays, *taken.columns[1:]], schema=self._schema)
        if not (stays := ~columns.useless).all():
            lost = chosen[~stays].tolist()
            self._reader.drop([first + at for at in lost], columns.reason, [texts[at].decode() for at in lost])
            written, taken = (rows.take(arrow_numbers(np.flatnonzero(stays))) for rows in (written, taken))
        self._count(columns, stays, taken.column(0), sum(example.is_chat for example in examples))
        return count, written

    def _read(self, texts: list[bytes], first: int) -> tuple[list[Rendered], list[int], list[float], int]:
        """The examples, their positions and their labels, and how many rows were read for them."""
        read, planned, prefix, notices = self._tools.read, self._tools.plan.labels, self._rules.prefix, self._notices
        examples, positions, labels, size = [], [], [], 0
        for position, text in enumerate(texts):
            check_stop()
            row = parse_example(text)
            try:
                example = read(row, prefix, notices)
                if planned:
                    if (label := planned.number_of(row)) is None and self._rules.needs_label:
                        raise LeftOut("null")
                    labels.append(planned.missing if label is None else label)
            except BadExample as error:
                self._refuse(first + position, text.decode(), str(error))
            except LeftOut as reason:
                self._reader.drop([first + position], str(reason), [text.decode()])
            else:
                examples.append(example)
                positions.append(position)
                size += sum(map(len, example.texts))
                if size > _BATCH_BYTES:
                    break
        return examples, positions, labels, position + 1

    def _refuse(self, number: int, text: str, cause: str) -> None:
        if self._rules.stops:
            raise TokenmillError(f"{self._reader.place(number)}: {printable(cause)}. Mend it, or pass --on-error skip.")
        self._reader.drop([number], "malformed", [text], [cause])

    def _count(self, columns: Columns, stays: np.ndarray, texts: pa.Array, chats: int) -> None:
        self._lengths.add(columns, stays, has_target=self._tools.plan.kind == "target")
        self._totals.update(documents=len(texts), tokens=int(columns.lengths[stays].sum()), chats=chats)
        if pattern := self._tools.special_pattern:
            self._totals["special_tokens_in_text"] += pc.sum(pc.count_substring_regex(texts, pattern)).as_py() or 0


def _schema(plan: ExamplePlan, kept: pa.Schema) -> pa.Schema:
    names = PREFERENCE_COLUMNS if plan.kind == "preference" else ["input_ids"]
    fields = [pa.field(name, ids_type(plan.layout.dtype)) for name in names]
    if plan.has_loss and plan.kind != "preference":
        fields.append(pa.field("labels", pa.list_(pa.int64() if plan.layout.dtype == "int64" else pa.int32())))
    if plan.has_token_types:
        fields.append(pa.field("token_type_ids", pa.list_(pa.int8())))
    if plan.labels:
        fields.append(pa.field("label", pa.type_for_alias(plan.labels.dtype)))
    schema = pa.schema([*fields, *kept], kept.metadata)
    return with_classes(schema, {"label": plan.labels.names}) if plan.labels and plan.labels.names else schema


_shared: dict[tuple[str, str], _Tools] = {}
_sharing = threading.Lock()


def tokenize_examples(
    base: Base, plan: ExamplePlan, rules: SourceRules, memory: int, shard: Shard, context: StepContext
) -> dict[str, Any]:
    with _sharing:
        if (key := (base.key, plan.key)) not in _shared:
            _shared.clear()
            _shared[key] = _Tools(base, plan)
        tools = _shared[key]
    with tools.encoder() as encoder:
        return _ShardWork(tools, rules, memory, shard, context).run(encoder)


def release_tools() -> None:
    with _sharing:
        _shared.clear()
