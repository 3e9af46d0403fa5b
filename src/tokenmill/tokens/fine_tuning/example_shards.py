"""Tokenizing examples: the steps, the work of each on its shard, and what follows from all of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.kernels.strings import arrow_numbers
from tokenmill.core.workspace.budget import PYTHON
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import StepContext, check_stop
from tokenmill.corpus.examples.canonical import parse_example
from tokenmill.corpus.examples.values import BadExample, LeftOut
from tokenmill.corpus.formats.class_labels import with_classes
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.errors import TokenmillError
from tokenmill.job import Job, Source
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.words.reference import TooLong
from tokenmill.tokenizer.words.text_batches import too_long
from tokenmill.tokens.dataset.layout import DATASET_FORMAT, PREFERENCE_COLUMNS, TokenInfo, ids_type
from tokenmill.tokens.encoding.document_shards import (
    ShardEncoder,
    TokenizedFacts,
    TokenStream,
    execute_sharing,
    shared,
    token_stream,
)
from tokenmill.tokens.encoding.markers import IdLayout
from tokenmill.tokens.fine_tuning.example_encoder import ExampleEncoder
from tokenmill.tokens.fine_tuning.example_layout import EXAMPLES_VERSION, ExamplePlan, as_trained, plan_examples
from tokenmill.tokens.fine_tuning.kinds import kind_of
from tokenmill.tokens.fine_tuning.labels import settle_labels, survey_labels
from tokenmill.tokens.fine_tuning.lengths import ExampleFigures, LengthFacts, LengthTally, summary_of
from tokenmill.tokens.fine_tuning.loss_masks import TokenMasks
from tokenmill.tokens.fine_tuning.ragged import Ragged
from tokenmill.tokens.fine_tuning.rendering import Rendered, RowReader
from tokenmill.units import MB
from tokenmill.wording import counted, printable

_BATCH_BYTES = 2 * MB  # of text as rendered, which may be far longer than the rows are
_BATCH_ROWS = 1024
_WITH_MASK = ("chat", "completion")  # axolotl takes rows as tokenized only if they have an attention_mask


@dataclass(frozen=True)
class SourceRules:
    """The settings of a shard's source that tokenizing obeys."""

    prefix: str
    stops: bool  # at a bad row
    needs_label: bool  # a test split may have none


class ExampleFacts(TokenizedFacts):
    chats: int
    notices: dict[str, int]  # examples, by what the user is told of them
    lengths: LengthFacts


class _Tools:
    """What all the shards of one job share, in one process."""

    def __init__(self, base: Base, plan: ExamplePlan) -> None:
        self.plan, self.read = plan, RowReader(base, plan)
        self.texts = ShardEncoder(base, plan.bare_layout)
        has_spans = plan.kind in ("chat", "completion")
        self.masks = TokenMasks(base, plan.layout.special_as_text) if has_spans else None
        special = [token["content"] for token in base.spec["added_tokens"] if token["special"]]
        self.special_pattern = "" if plan.layout.special_as_text else "|".join(map(re.escape, special))


class _ShardWork:
    def __init__(self, tools: _Tools, rules: SourceRules, memory: int, shard: Shard, context: StepContext) -> None:
        self._tools, self._rules, self._memory, self._context = tools, rules, memory, context
        self._reader = ShardReader(shard, keep=True)
        self._schema = _schema(tools.plan, shard.kept)
        self._encoder = ExampleEncoder(tools.plan, tools.texts, tools.masks)
        self._chats = 0
        self._notices: Counter[str] = Counter()
        self._lengths = LengthTally()

    def run(self) -> ExampleFacts:
        context, encoder, first = self._context, self._encoder, 0
        with token_stream(self._schema, context) as stream:
            for batch in context.read(self._reader):
                while len(batch):
                    count = self._tokenize(batch.slice(0, _BATCH_ROWS), first, stream)
                    context.advance(count, pc.sum(pc.binary_length(batch.column(0).slice(0, count))).as_py())
                    batch, first = batch.slice(count), first + count
        facts = self._tools.texts.finish(encoder.fast, encoder.fell_back, stream.totals, self._reader, context)
        return {**facts, "chats": self._chats, "notices": dict(+self._notices), "lengths": self._lengths.facts()}

    def _tokenize(self, batch: pa.RecordBatch, first: int, stream: TokenStream) -> int:
        """Takes rows until it has enough text, and writes those that stay. Gives the number that it took."""
        texts = batch.column(0).cast(pa.binary()).to_pylist()
        examples, positions, labels, count = self._read(texts, first)
        if not examples:
            return count
        try:
            columns = self._encoder(examples, self._memory)
        except TooLong as error:
            size, longest = max((sum(map(len, example.texts)), at) for at, example in enumerate(examples))
            raise too_long(self._reader.place(first + positions[longest]), size, error) from None
        arrays = [rows.to_arrow(self._schema.field(name).type) for name, rows in columns.lists.items()]
        if self._tools.plan.kind in _WITH_MASK:
            lengths = columns.lists["input_ids"].lengths
            arrays.append(Ragged(np.ones(lengths.sum(), np.int8), lengths).to_arrow(pa.list_(pa.int8())))
        if planned := self._tools.plan.labels:
            arrays.append(arrow_numbers(np.array(labels, planned.dtype)))
        chosen = np.array(positions)
        taken = batch.slice(0, count) if len(chosen) == count else batch.take(arrow_numbers(chosen))
        written = pa.record_batch([*arrays, *taken.columns[1:]], schema=self._schema)
        if not (stays := ~columns.useless).all():
            lost = chosen[~stays].tolist()
            self._reader.drop([first + at for at in lost], columns.reason, [texts[at].decode() for at in lost])
            written, taken = (rows.take(arrow_numbers(np.flatnonzero(stays))) for rows in (written, taken))
        self._lengths.add(columns, stays, has_target=self._tools.plan.kind == "target")
        self._chats += sum(example.is_chat for example in examples)
        if len(written):
            pattern = self._tools.special_pattern
            special_tokens = pc.sum(pc.count_substring_regex(taken.column(0), pattern)).as_py() if pattern else 0
            stream.write(written, int(columns.lengths[stays].sum()), special_tokens)
        return count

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


def _schema(plan: ExamplePlan, kept: pa.Schema) -> pa.Schema:
    names = PREFERENCE_COLUMNS if plan.kind == "preference" else ["input_ids"]
    fields = [pa.field(name, ids_type(plan.layout.dtype)) for name in names]
    if plan.has_loss and plan.kind != "preference":
        # TRL packs only columns whose offsets are of one type.
        lists = pa.large_list if pa.types.is_large_list(fields[0].type) else pa.list_
        fields.append(pa.field("labels", lists(pa.int64() if plan.layout.dtype == "int64" else pa.int32())))
    if plan.kind in _WITH_MASK:
        fields.append(pa.field("attention_mask", pa.list_(pa.int8())))
    if plan.has_token_types:
        fields.append(pa.field("token_type_ids", pa.list_(pa.int8())))
    if plan.labels:
        fields.append(pa.field("label", pa.type_for_alias(plan.labels.dtype)))
    schema = pa.schema([*fields, *kept], kept.metadata)
    return with_classes(schema, {"label": plan.labels.names}) if plan.labels and plan.labels.names else schema


def _tokenize_shard(
    base: Base, plan: ExamplePlan, rules: SourceRules, memory: int, shard: Shard, context: StepContext
) -> ExampleFacts:
    return _ShardWork(shared(_Tools, base, plan, plan.key), rules, memory, shard, context).run()


def tokenize_examples(
    run: Run,
    job: Job,
    sources: Sequence[Source],
    shards: list[Shard],
    base: Base,
    layout: IdLayout,
    info: TokenInfo,
    key: str,
) -> tuple[Sequence[Record[TokenizedFacts]], TokenInfo, Base, ExampleFigures]:
    """The shards' records, what the loader must know of the examples, the tokenizer to save, and their figures."""
    kinds = {kind_of(source) for source in sources}
    plan = plan_examples("chat" if "chat" in kinds else kinds.pop(), base, layout, job, info.eos_id)
    if sources[0].label:
        surveys = [
            s.step(make_key("labels", EXAMPLES_VERSION, s.key), partial(survey_labels, s), "labels of", pace=PYTHON)
            for s in shards
        ]
        plan = replace(plan, labels=settle_labels([record.facts for record in run.execute(surveys)]))
    steps, pace = [], PYTHON.with_tokenizer(base.json)
    for shard in shards:
        source = sources[shard.source]
        rules = SourceRules(source.prefix or "", source.on_error == "stop", shard.split == "train")
        work = partial(_tokenize_shard, base, plan, rules, run.budget.per_worker_at(pace), shard)
        steps.append(shard.step(make_key(key, plan.key, astuple(rules), shard.key), work, pace=pace))
    records = execute_sharing(run, steps)
    facts = [record.facts for record in records]
    count, has_chats = sum(own["documents"] for own in facts), any(own["chats"] for own in facts)
    if not has_chats and count and (job.chat_template_kwargs or job.loss == "last"):
        option = "--chat-template-kwargs" if job.chat_template_kwargs else "--loss last"
        raise TokenmillError(f"{option} has no effect on plain texts. Remove it, or pass --chat-template FILE.")
    saved = as_trained(base, plan) if has_chats else base
    for notice in _notices(base, saved, facts):
        run.warn(notice)
    kind = "chat" if has_chats and plan.kind == "completion" else plan.kind
    names = list(plan.labels.names or ()) if plan.labels else []
    prefix, suffix = ([], []) if kind in ("chat", "preference") else plan.outer_markers
    update: dict[str, object] = {"kind": kind, "label_names": names or None, "prefix_ids": prefix, "suffix_ids": suffix}
    update |= {"format_version": DATASET_FORMAT} if kind == "preference" else {}
    update |= {} if saved is base else {"eos_id": base.token_ids().get(saved.config.get("eos_token", ""))}
    lengths = summary_of([own["lengths"] for own in facts], plan.has_loss)
    figures: ExampleFigures = {
        "kind": kind,
        "count": count,
        "classes": len(names),
        "class_names": names[:50],
        **lengths,
    }
    return records, info.model_copy(update=update), saved, figures


def _notices(given: Base, saved: Base, shard_facts: Sequence[ExampleFacts]) -> Iterator[str]:
    """What is right, but was not asked for."""
    if count := sum(facts["notices"].get("earlier_reasoning", 0) for facts in shard_facts):
        yield (
            f"In {counted(count, 'example')}, the chat template leaves out the reasoning of earlier turns, as it does "
            "when the model is used. To learn that reasoning too, give each such turn a row that ends with it."
        )
    if (eos := saved.config.get("eos_token")) != given.config.get("eos_token"):
        yield f"The model learns to end its turn with {eos}, so that is the EOS token of the saved tokenizer."
