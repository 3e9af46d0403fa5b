"""Turn a shard of documents, or of examples for fine-tuning, into token ids."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tokenmill.core.places.replacement import Outputs
from tokenmill.core.workspace.budget import COMPILED
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.formats.class_labels import with_classes
from tokenmill.corpus.selection.shards import Shard, drops_of
from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.destinations import local_copy, located, published, read_output
from tokenmill.output.report.facts import TokenizeFacts
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.select import DeferredSelection, SelectResult, check_rows, result_of
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.configuration import complete_settings
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokenizer.saving import CONFIG_NAME, TOKENIZER_NAME, tokenizer_files
from tokenmill.tokens.dataset.layout import SourceInfo, TokenInfo, dataset_files
from tokenmill.tokens.dataset.mixing import repeats_warnings, source_figures
from tokenmill.tokens.encoding.document_shards import (
    TOKENS_NAME,
    TokenizedFacts,
    encoding_key,
    execute_sharing,
    tokenize_shard,
)
from tokenmill.tokens.encoding.markers import plan_layout
from tokenmill.tokens.encoding.one_pass import one_pass_steps, shard_records
from tokenmill.tokens.fine_tuning.kinds import kind_of

if TYPE_CHECKING:
    from tokenmill.tokens.fine_tuning.lengths import ExampleFigures


_TOKENIZER, _CONFIG = f"tokenizer/{TOKENIZER_NAME}", f"tokenizer/{CONFIG_NAME}"
_ADDED_BY_JOBS = {"chat_template", "eos_token"}

TokenShards = list[tuple[Shard, Record[TokenizedFacts]]]


@dataclass(frozen=True)
class TokenizeResult(StageResult):
    splits: dict[str, TokenShards]
    info: TokenInfo
    dtype: str
    examples: "ExampleFigures | None" = None

    def facts(self) -> TokenizeFacts:
        records = [record for split in self.splits.values() for _, record in split]
        first = records[0].facts
        facts: TokenizeFacts = {
            "tier": first["tier"],
            "splitter": first["splitter"],
            "tier_reason": first["tier_reason"],
            "documents": _total(records, "documents"),
            "tokens": _total(records, "tokens"),
            "special_tokens_in_text": _total(records, "special_tokens_in_text"),
            "redone_shards": _total(records, "redone"),
            "cache_resets": _total([record for record in records if not record.cached], "cache_resets"),
            "dtype": self.dtype,
            "sources": source_figures(self.info),
        }
        return {**facts, "examples": self.examples} if self.examples else facts


def perform(run: Run, plan: Plan, earlier: Results) -> TokenizeResult:
    base, made_by = _tokenizer(plan, earlier)
    layout, info = plan_layout(base, plan.job)
    records: Sequence[Record[TokenizedFacts]]
    selection, examples = None, None
    if deferred := earlier.find(DeferredSelection):
        passed = execute_sharing(run, one_pass_steps(deferred.planned, base, layout, run.budget))
        selection = result_of(deferred.planned.result(run, passed), earlier)
        check_rows(plan, earlier := earlier.adding(selection))
        by_position, shards = list(shard_records(passed)), earlier.corpus.shards
        records = [by_position[shard.position] for shard in shards]
    else:
        shards, key = _shards_and_key(run, earlier, encoding_key(base, layout))
        if kind_of(plan.sources[0]) == "documents":
            pace = COMPILED.with_tokenizer(base.json)
            work = partial(tokenize_shard, base, layout, run.budget.per_worker_at(pace))
            steps = [s.step(make_key(key, s.key), partial(work, s), after=made_by, pace=pace) for s in shards]
            records = execute_sharing(run, steps)
        else:
            from tokenmill.tokens.fine_tuning.example_shards import tokenize_examples

            job, sources = plan.job, plan.sources
            records, info, base, examples = tokenize_examples(run, job, sources, shards, base, layout, info, key)
    in_order = iter(records)
    splits = {name: [(shard, next(in_order)) for shard in split] for name, split in earlier.corpus.splits.items()}
    folder, parts = ("tokenizer", {}) if plan.learns else _place_tokenizer(run, plan, base)
    info = info.model_copy(
        update={
            "tokenizer": Path(base.name).name if os.path.isabs(base.name) else base.name,
            "tokenizer_folder": os.path.relpath(folder, "dataset").replace(os.sep, "/"),
            "sources": {name: _sources(plan, name, split) for name, split in splits.items()},
        }
    )
    for warning in repeats_warnings(info):
        run.warn(warning)
    stored = dataset_files({name: _token_files(split) for name, split in splits.items()}, info)
    dataset = {**parts.get("dataset", {}), **{f"dataset/{name}": content for name, content in stored.items()}}
    outputs: dict[str, Outputs] = {**parts, "dataset": dataset}
    drops, on_behalf = drops_of(shards, records), [selection] if selection else []
    return TokenizeResult(splits, info, layout.dtype, examples, drops=drops, outputs=outputs, on_behalf=on_behalf)


def _shards_and_key(run: Run, earlier: Results, key: str) -> tuple[list[Shard], str]:
    shards = earlier.corpus.shards
    if classes := _kept_classes(run, earlier):
        return [replace(shard, kept=with_classes(shard.kept, classes)) for shard in shards], make_key(key, classes)
    return shards, key


def _tokenizer(plan: Plan, earlier: Results) -> tuple[Base, tuple[str, ...]]:
    """The tokenizer, and the key of the step that made it, if one did."""
    if not plan.learns:
        return plan.tokenizer, ()
    from tokenmill.tasks.train import TrainResult

    trained = earlier.of(TrainResult)
    return trained.tokenizers[-1], (trained.records[-1].key,)


def _kept_classes(run: Run, earlier: Results) -> dict[str, tuple[str, ...]]:
    """The classes of each kept column that is a ClassLabel in the sources."""
    found = {pair for schema in earlier.of(SelectResult).selected.schemas.values() for pair in schema.class_names}
    classes = dict(sorted(found))
    for column in sorted({column for column, names in found if names != classes[column]}):
        run.warn(f'The sources give different classes to the numbers in "{column}", so it is kept as plain numbers.')
        del classes[column]
    return classes


def _place_tokenizer(run: Run, plan: Plan, base: Base) -> tuple[str, dict[str, dict[str, bytes]]]:
    """The folder of the output that holds the dataset's tokenizer, and the files to write there, by their part.

    A vocabulary that was trained into the output, or that the user saved there, is never replaced.
    """
    out, files = plan.job.out, {f"tokenizer/{name}": content for name, content in tokenizer_files(base).items()}
    names = (_TOKENIZER, _CONFIG, "tokenizer/chat_template.jinja")
    saved, config, template = (read_output(out, name, hub_token=plan.hub_token) for name in names)
    part = published(out, hub_token=plan.hub_token).get(_TOKENIZER) if saved is not None else None
    if part == "dataset" or (saved is None and config is None):
        return "tokenizer", {"dataset": files}
    place, has_same_ids = located(out, "tokenizer"), False
    for there in _readings(plan, saved, config, template):
        has_same_ids |= there.token_ids() == base.token_ids()
        if there.spec == base.spec:
            differing = _markers(there.config).items() ^ _markers(base.config).items()
            if not differing:
                return "tokenizer", {}
            if saved and part and template is None and {name for name, _ in differing} <= _ADDED_BY_JOBS:
                # A part of its own, so that the other files of the training stay. Publishing refuses edited files.
                return "tokenizer", {"tokenizer as trained": files | {_TOKENIZER: saved}}
    if has_same_ids:
        raise TokenmillError(
            f"{place} has the vocabulary of this dataset's tokenizer, but another chat template, special token or "
            "pipeline, so a model could be trained with it by mistake. tokenmill cannot update it without losing "
            "something. Choose another --out, or move that folder away."
        )
    run.warn(f"{place} holds another tokenizer, so the dataset's own is in {located(out, 'dataset/tokenizer')}.")
    return "dataset/tokenizer", {"dataset": {f"dataset/{name}": content for name, content in files.items()}}


def _readings(plan: Plan, saved: bytes | None, config: bytes | None, template: bytes | None) -> Iterator[Base]:
    """The output's tokenizer as it is written and then as it loads, which may fill in fields or rebuild steps."""
    with suppress(ValueError, TypeError, KeyError):  # a damaged tokenizer is mistaken for no other
        settings = dict(json.loads(config or b"{}")) | ({"chat_template": template.decode()} if template else {})
        if (written := Base("", (saved or b"").decode(), complete_settings(settings))).token_ids():
            yield written
    with suppress(TokenmillError):
        yield load_trained(local_copy(f"{os.fspath(plan.job.out).rstrip('/')}/tokenizer", hub_token=plan.hub_token))


def _markers(settings: Mapping[str, object]) -> dict[str, str]:
    """What a tokenizer's settings add to a text: its special tokens by role, and its chat template."""
    added = (name for name, value in settings.items() if value and name.endswith(("_token", "chat_template")))
    return {name: json.dumps(settings[name], sort_keys=True) for name in added}


def _sources(plan: Plan, split: str, shards: TokenShards) -> list[SourceInfo]:
    infos = []
    for position, members in groupby(shards, lambda member: member[0].source):
        source, records = plan.sources[position], [record for _, record in members]
        rows, tokens = _total(records, "documents"), _total(records, "tokens")
        share = source.share if split == "train" else None
        infos.append(SourceInfo(name=str(source.name), rows=rows, tokens=tokens, share=share))
    return infos


def _token_files(shards: TokenShards) -> list[tuple[Path, str]]:
    """An empty split keeps one file, for its columns."""
    records = [record for _, record in shards if record.facts["documents"]] or [shards[0][1]]
    return [
        (record.path(name), file.hash)
        for record in records
        for name, file in record.files.items()
        if name.endswith(TOKENS_NAME)
    ]


def _total(
    records: list[Record[TokenizedFacts]],
    fact: Literal["documents", "tokens", "special_tokens_in_text", "redone", "cache_resets"],
) -> int:
    return sum(record.facts[fact] for record in records)
