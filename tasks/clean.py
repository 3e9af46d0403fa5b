"""Drop documents by domain, language, quality, overlap with benchmarks and score, and sign them for near copies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step
from tokenmill.corpus.cleaning import measuring
from tokenmill.corpus.cleaning.benchmarks import Benchmarks, benchmark_sources, index_benchmarks
from tokenmill.corpus.cleaning.checks import keeps_score, rules_of
from tokenmill.corpus.cleaning.domains import block_list_step
from tokenmill.corpus.cleaning.judging import (
    JudgedFacts,
    Measurement,
    SourceFigures,
    benchmark_figures,
    judge_step,
    source_figures,
)
from tokenmill.corpus.cleaning.measuring import SIZES_NAME, MeasuredFacts, Texts
from tokenmill.corpus.cleaning.quality import quality_steps
from tokenmill.corpus.cleaning.quality.rules import RULES, Thresholds, stop_words_for, thresholds_for
from tokenmill.corpus.cleaning.rewriting import Change, Edit, RewriteFacts, rewrite_step, rewritten
from tokenmill.corpus.cleaning.scores import score_shards, with_scores
from tokenmill.corpus.formats.column_names import URL
from tokenmill.corpus.selection.drops import DropFacts, Drops
from tokenmill.corpus.selection.shards import Corpus, Shard, drops_of
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.output.report.facts import CleanFacts
from tokenmill.tasks import CorpusResult, Plan, Results

_REASONS = ("blocked_domain", "language", *(rule.reason for rule in RULES), "contaminated", "score")
_Facts = TypeVar("_Facts", bound=DropFacts)


@dataclass(frozen=True)
class CleanResult(CorpusResult):
    figures: CleanFacts
    signatures: dict[int, Record[MeasuredFacts]]  # by the shard's position; the split stage finds near copies with them

    def facts(self) -> CleanFacts:
        return self.figures


def perform(run: Run, plan: Plan, earlier: Results) -> CleanResult:
    stage = _Cleaning(run, plan, earlier.corpus.shards)
    stage.look_up_domains()
    stage.measure_texts()
    stage.remove_lines()
    stage.find_benchmarks()
    stage.judge()
    signatures = stage.sign()
    stage.score()
    return CleanResult(stage.figures(), signatures, corpus=Corpus.of(stage.shards.values()), drops=stage.drops)


class _Cleaning:
    """All but scoring looks at every document, so that another threshold finds the measurements stored."""

    def __init__(self, run: Run, plan: Plan, shards: Iterable[Shard]) -> None:
        self._run, self._plan, self._sources = run, plan, plan.sources
        self.shards = {shard.position: shard for shard in sorted(shards, key=lambda shard: shard.position)}
        self.drops: list[Drops] = []
        self._benchmarks = _benchmarks_by_source(run, plan)
        self._measured: dict[int, dict[Measurement, Record[MeasuredFacts]]] = defaultdict(dict)  # by shard
        self._sizes: dict[int, Path] = {}  # of each document as it is now
        self._figures: list[SourceFigures] = []
        self._judged: dict[int, list[JudgedFacts]] = defaultdict(list)  # by source

    def look_up_domains(self) -> None:
        """Afterwards the shards no longer carry the urls that selection kept for this."""
        names = list(dict.fromkeys(source.block_domains for source in self._sources if source.block_domains))
        if not names:
            return
        lists = dict(zip(names, self._run.execute([block_list_step(self._run, name) for name in names]), strict=True))
        steps = {
            shard.position: measuring.domain_step(Texts(_keeping(shard, [URL])), lists[source.block_domains])
            for shard, source in self._with_sources()
            if source.block_domains
        }
        self._note("domains", steps)
        for at, shard in self.shards.items():
            self.shards[at] = _keeping(shard, [name for name in shard.kept.names if name != URL])

    def measure_texts(self) -> None:
        shards = self._with_sources()
        self._note("language", {s.position: measuring.language_step(self._texts(s)) for s, of in shards if of.language})
        steps = {
            shard.position: measuring.quality_step(self._texts(shard), thresholds_for(source), stop_words_for(source))
            for shard, source in shards
            if source.quality
        }
        self._note("quality", steps)

    def remove_lines(self) -> None:
        """An example is judged by what C4's rules would leave of it, and stays whole."""
        steps = {}
        for shard, source in self._with_sources():
            if (key := quality_steps.text_key(thresholds := thresholds_for(source))) and not source.example_columns:
                edit = Edit("remove lines from", key, partial(_removing_lines, thresholds))
                steps[shard.position] = rewrite_step([shard], edit)
        for at, record in self._execute(steps).items():
            self.shards[at] = rewritten(self.shards[at], record)

    def find_benchmarks(self) -> None:
        steps = {
            at: measuring.overlap_step(self._texts(shard), self._benchmarks[shard.source])
            for at, shard in self.shards.items()
            if shard.source in self._benchmarks
        }
        self._note("overlap", steps)

    def judge(self) -> None:
        rules = [rules_of(source) for source in self._sources]
        steps = {
            at: judge_step(self.shards[at], rules[self.shards[at].source], of) for at, of in self._measured.items()
        }
        for at, record in zip(steps, self._run.execute(list(steps.values())), strict=True):
            shard = self.shards[at]
            self.drops += [replace(drops, value_names=self._names(shard)) for drops in drops_of([shard], [record])]
            self.shards[at] = shard.without(record, np.load(self._sizes[at]))
            self._judged[shard.source].append(record.facts)
        for at, source in enumerate(self._sources):
            self._figures.append(source_figures(self._run, source, rules[at], self._judged[at]))

    def sign(self) -> dict[int, Record[MeasuredFacts]]:
        """A source that keeps its own near copies can still hold the original of another's."""
        shards = self.shards.items() if any(source.near_duplicates for source in self._sources) else ()
        return self._execute({at: measuring.signature_step(self._texts(of.whole)) for at, of in shards if of.rows})

    def score(self) -> None:
        shards = [shard for shard, source in self._with_sources() if source.score and shard.rows]
        scored = score_shards(self._run, self._sources, shards)
        self.drops += scored.drops
        self.shards |= {shard.position: shard for shard in scored.kept}
        for at, figures in scored.figures.items():
            self._figures[at]["score"] = figures
        if keeping := [at for at, source in enumerate(self._plan.job.resolved_sources()) if keeps_score(source)]:
            chosen = [(shard, scored.records[shard.position]) for shard in shards if shard.source in keeping]
            self.shards = with_scores(self._run, self.shards, chosen)

    def figures(self) -> CleanFacts:
        benchmarks = benchmark_figures(self._run, self._benchmarks, self._judged)
        return {"reasons": list(_REASONS), "sources": self._figures, "benchmarks": benchmarks}

    def _with_sources(self) -> list[tuple[Shard, Source]]:
        return [(shard, self._sources[shard.source]) for shard in self.shards.values()]

    def _texts(self, shard: Shard) -> Texts:
        return Texts(shard, bool(self._sources[shard.source].example_columns))

    def _execute(self, steps: Mapping[int, Step[_Facts]]) -> dict[int, Record[_Facts]]:
        """Steps that read shards, by the shards' positions."""
        records = self._run.execute(list(steps.values()))
        self.drops += drops_of([self.shards[at] for at in steps], records)
        self._sizes |= {at: record.path(SIZES_NAME) for at, record in zip(steps, records, strict=True)}
        return dict(zip(steps, records, strict=True))

    def _note(self, kind: Measurement, steps: Mapping[int, Step[MeasuredFacts]]) -> None:
        for at, record in self._execute(steps).items():
            self._measured[at][kind] = record

    def _names(self, shard: Shard) -> dict[str, list[str]]:
        """What the numbers stand for that were measured of its dropped documents."""
        names = {}
        if self._sources[shard.source].language:
            from tokenmill.corpus.cleaning.language import language_codes

            names["language"] = language_codes()
        if shard.source in self._benchmarks:
            names["contaminated"] = list(self._benchmarks[shard.source].counts)
        return names


def _keeping(shard: Shard, names: Sequence[str]) -> Shard:
    return shard.keeping(pa.schema([shard.kept.field(name) for name in names], shard.kept.metadata))


def _removing_lines(thresholds: Thresholds, _: RewriteFacts) -> Change:
    edit = quality_steps.start_editing(thresholds)
    return lambda batch: batch.set_column(0, "text", edit(batch.column(0)))


def _benchmarks_by_source(run: Run, plan: Plan) -> dict[int, Benchmarks]:
    """Sources that name the same benchmarks share them, so that an iterator is read only once."""
    indexed: dict[tuple[object, ...], Benchmarks] = {}
    by_source = {}
    for at, source in enumerate(plan.sources):
        if source.decontaminate:
            named = tuple(item if isinstance(item, str) else id(item) for item in source.decontaminate)
            try:
                indexed[named] = indexed.get(named) or index_benchmarks(run, benchmark_sources(source), plan.hub_token)
            except TokenmillError as error:
                raise TokenmillError(f"--decontaminate: {error}") from None
            by_source[at] = indexed[named]
    return by_source
