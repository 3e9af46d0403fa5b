"""Scoring the documents that the cheaper rules kept, and deciding from the stored scores which of them stay."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.cleanup import replace_earlier
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.fasttext_models import FastTextModel, unload_model
from tokenmill.corpus.cleaning.measuring import Texts, batches_of
from tokenmill.corpus.cleaning.named_files import content_hash
from tokenmill.corpus.cleaning.rewriting import Change, Edit, RewriteFacts, rewrite_step, rewritten
from tokenmill.corpus.selection.drops import DropFacts, DropLog, Drops
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard, drops_of
from tokenmill.corpus.selection.user_functions import UserFunction, describe_failure
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

SCORES_VERSION = 1
SCORE_COLUMN = pa.field("score", pa.float64())
_SCORES_NAME = "scores.bin"
_BATCH_ROWS = 256  # a function may well give all of them to a GPU at once
_BINS = 40
_DIGIT_BITS = 16
_SIGN = np.uint64(1 << 63)

Scorer = FastTextModel | UserFunction


class Ranking(TypedDict):
    """Of all the scores of a source."""

    edges: list[float]
    counts: list[int]
    least: float | None  # the lowest score of the best share, if one is asked for
    ties: list[int]  # for each shard, how many of its documents with just that score belong to the share


@dataclass(frozen=True)
class Cut:
    least: float
    limit: str  # for people
    ties: int | None = None  # how many of the first documents with just the least score stay; None for all


class ScoreFigures(TypedDict):
    """For the report."""

    scorer: str
    edges: list[float]
    counts: list[int]
    least: float | None  # that stays


@dataclass(frozen=True)
class Scored:
    records: dict[int, Record[DropFacts]]  # of scoring, by the shard's position
    kept: list[Shard]  # of those that have a limit
    drops: list[Drops]
    figures: dict[int, ScoreFigures]  # by source


def score_shards(run: Run, sources: Sequence[Source], shards: Sequence[Shard]) -> Scored:
    """`shards` hold what the other rules have left of the sources that have a scorer."""
    records: dict[int, Record[DropFacts]] = {}
    by_scorer: dict[object, list[Texts]] = {}
    for shard in shards:
        source = sources[shard.source]
        known_as = source.score.key if isinstance(source.score, UserFunction) else source.score
        by_scorer.setdefault(known_as, []).append(Texts(shard, bool(source.example_columns)))
    for texts in by_scorer.values():
        scorer = sources[texts[0].shard.source].score
        records |= zip((of.shard.position for of in texts), _run_scorer(run, scorer, texts), strict=True)
    members = {at: list(group) for at, group in groupby(shards, lambda shard: shard.source)}
    steps = [_rank_step(sources[at], [records[shard.position] for shard in own]) for at, own in members.items()]
    figures, cuts = {}, []
    for (at, own), record in zip(members.items(), run.execute(steps), strict=True):
        source, ranking = sources[at], record.facts
        least = ranking["least"] if source.top_score else source.min_score
        figures[at] = ScoreFigures(
            scorer=source.score.name, edges=ranking["edges"], counts=ranking["counts"], least=least
        )
        if least is not None:
            limit = f"top_score={source.top_score:g}, from {least:.4g}" if source.top_score else f"min_score={least:g}"
            ties = ranking["ties"] if source.top_score else [None] * len(own)
            cuts += [(shard, Cut(least, limit, count)) for shard, count in zip(own, ties, strict=True)]
    judged = run.execute([_cut_step(shard, records[shard.position], cut) for shard, cut in cuts])
    kept = [shard.without(record) for (shard, _), record in zip(cuts, judged, strict=True)]
    drops = drops_of(shards, [records[shard.position] for shard in shards]) + drops_of([of for of, _ in cuts], judged)
    return Scored(records, kept, drops, figures)


def _run_scorer(run: Run, scorer: Scorer, shards: Sequence[Texts]) -> list[Record[DropFacts]]:
    if isinstance(scorer, UserFunction):
        steps = [_score_step(texts, scorer, scorer.key) for texts in shards]
        if not scorer.is_cached:
            replace_earlier(run.workspace, "clean", scorer.name, steps)
        return run.execute(steps)
    key = make_key(content_hash(run, scorer.file), scorer.label)
    steps = [_score_step(texts, scorer, key) for texts in shards]
    try:
        return run.execute([replace(step, inputs=(*step.inputs, scorer.file)) for step in steps])
    finally:
        unload_model()


def _score_step(texts: Texts, scorer: Scorer, scorer_key: str) -> Step[DropFacts]:
    key = make_key("score", SCORES_VERSION, texts.key, scorer_key)
    return texts.shard.step(key, partial(_score, texts, scorer), "score", pace=None)  # the model is loaded once


def _score(texts: Texts, scorer: Scorer, context: StepContext) -> DropFacts:
    reader, count = ShardReader(texts.shard), 0
    is_model = isinstance(scorer, FastTextModel)
    opened = scorer.scorer(context.advance) if isinstance(scorer, FastTextModel) else nullcontext(scorer.function())
    with opened as function, context.create(_SCORES_NAME) as file:
        for batch in batches_of(reader, context, _BATCH_ROWS):
            given = texts.prose(batch).to_pylist()
            scores = np.array(function(given)) if is_model else _call(function, scorer.name, given)
            if not (is_number := np.isfinite(scores)).all():
                raise TokenmillError(
                    f"{reader.place(count + int(is_number.argmin()))}: {scorer.name} gave no finite number for it. "
                    "Give every text a score, and a low one to drop it."
                )
            file.write((scores + 0.0).tobytes())  # so that there is one zero
            count += len(batch)
    return reader.save(context)


def _call(function: Callable[[list[str]], Any], name: str, texts: list[str]) -> np.ndarray:
    wanted = len(texts)
    try:
        result = function(texts)
        scores = np.array(result.tolist() if hasattr(result, "tolist") else list(result), np.float64)
        if scores.shape not in ((wanted,), (wanted, 1)):
            raise ValueError(f"it gave {' by '.join(map(str, scores.shape))} numbers for {wanted} texts")
    except (Exception, SystemExit) as error:
        raise TokenmillError(
            f"The scoring function {name} failed with {describe_failure(error)}. It must take a list of texts, and "
            "give a list with one number for each."
        ) from error
    return scores.ravel()


def _rank_step(source: Source, scored: Sequence[Record]) -> Step[Ranking]:
    name, share = source.name, source.top_score
    key = make_key("rank", SCORES_VERSION, [_content(record) for record in scored], share)
    work = partial(_rank, [record.path(_SCORES_NAME) for record in scored], share)
    return Step(f"rank the scores of {name}", key, work, after=tuple(record.key for record in scored))


def _rank(files: Sequence[Path], share: float | None, context: StepContext) -> Ranking:
    """It holds one shard's scores at a time."""

    def scores() -> Iterator[np.ndarray]:
        for file in files:
            context.advance()
            yield np.fromfile(file, np.float64)

    extremes = [value for of in scores() if len(of) for value in (of.min(), of.max())]
    low, high = min(extremes, default=0), max(extremes, default=0)
    margin = max(abs(low), 1) / 2 if np.isclose(low, high, atol=0, rtol=1e-9) else 0
    edges = np.linspace(low - margin, high + margin, _BINS + 1)
    counts = sum((np.histogram(of, edges)[0] for of in scores()), np.zeros(_BINS, np.int64))
    ranking = Ranking(edges=edges.tolist(), counts=counts.tolist(), least=None, ties=[])
    if share and extremes:
        ranking["least"], room = _nth_best(scores, max(round(share * int(counts.sum())), 1))
        for of in scores():
            ranking["ties"].append(min(room, int(np.count_nonzero(of == ranking["least"]))))
            room -= ranking["ties"][-1]
    return ranking


def _nth_best(scores: Callable[[], Iterator[np.ndarray]], rank: int) -> tuple[float, int]:
    """That score, and how many of the best `rank` have it. Each pass over the scores settles 16 more of its bits."""
    found = np.uint64(0)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = np.zeros(1 << _DIGIT_BITS, np.int64)
        for of in scores():
            digits = (_best_first(of.view(np.uint64)) ^ found) >> np.uint64(shift)
            counts += np.bincount(digits[digits < len(counts)].astype(np.int64), minlength=len(counts))
        digit = int(np.cumsum(counts).searchsorted(rank))
        found, rank = found | np.uint64(digit << shift), rank - int(counts[:digit].sum())
    return float(_best_first(np.array([found])).view(np.float64)[0]), rank


def _best_first(bits: np.ndarray) -> np.ndarray:
    """The bits of floats as integers that sort the highest first. It is its own inverse."""
    return np.where(bits & _SIGN, bits, bits ^ ~_SIGN)


def _cut_step(shard: Shard, scored: Record, cut: Cut) -> Step[DropFacts]:
    key = make_key("cut", SCORES_VERSION, shard.key, _content(scored), cut.least, cut.limit, cut.ties)
    work = partial(_cut, shard, scored.path(_SCORES_NAME), cut)
    return Step(f"judge the scores of {shard.label}", key, work, after=(scored.key,))


def _cut(shard: Shard, file: Path, cut: Cut, context: StepContext) -> DropFacts:
    values = _by_document(shard, file)
    goes = values < cut.least
    if cut.ties is not None:
        goes[np.flatnonzero(values == cut.least)[cut.ties :]] = True
    log = DropLog({"score": cut.limit})
    log.add(len(values), {"score": goes}, {"score": values})
    return log.save(context)


def with_scores(run: Run, shards: Mapping[int, Shard], scored: Sequence[tuple[Shard, Record]]) -> dict[int, Shard]:
    """The shards by position, with a column for the scores. It is null in those that are not among the `scored`."""
    steps = [
        rewrite_step([of.whole], Edit("add scores to", [of.key, _content(record)], partial(_adding, of, record)))
        for of, record in scored
    ]
    written = {shard.position: record for (shard, _), record in zip(scored, run.execute(steps), strict=True)}

    def widened(shard: Shard) -> Shard:
        others = [field for field in shard.kept if field.name != SCORE_COLUMN.name]
        kept = pa.schema([*others, SCORE_COLUMN], shard.kept.metadata)
        return rewritten(shard, written[shard.position], kept) if shard.position in written else shard.keeping(kept)

    return {position: widened(shard) for position, shard in shards.items()}


def _adding(shard: Shard, scored: Record, _: RewriteFacts) -> Change:
    scores = _by_document(shard, scored.path(_SCORES_NAME))

    def add(batch: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal scores
        column = pa.Array.from_buffers(SCORE_COLUMN.type, len(batch), [None, pa.py_buffer(scores)])
        scores = scores[len(batch) :]
        others = [name for name in batch.schema.names if name != SCORE_COLUMN.name]
        return batch.select(others).append_column(SCORE_COLUMN, column)

    return add


def _by_document(shard: Shard, file: Path) -> np.ndarray:
    """A score for each document of the whole shard, and NaN for those that had been dropped."""
    scores, chosen = np.fromfile(file, np.float64), shard.chosen()
    if chosen is None:
        return scores
    values = np.full(len(chosen), np.nan)
    values[chosen] = scores
    return values


def _content(scored: Record) -> str:
    """A function that runs in every run has a new key each time, and mostly the same scores."""
    return scored.files[_SCORES_NAME].hash
