"""One module for each stage, named after it. flows/chain.py has their order.

A module's `perform(run, plan, earlier)` plans the stage's steps, has the run execute them, and returns a frozen
`StageResult`. Its docstring describes its tasks in Prefect.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from tokenmill.core.places.replacement import Outputs
    from tokenmill.core.workspace.budget import Budget
    from tokenmill.core.workspace.run import Run
    from tokenmill.core.workspace.store import Workspace
    from tokenmill.corpus.selection.drops import Drops
    from tokenmill.corpus.selection.shards import Corpus
    from tokenmill.corpus.sources.fetching import FoundSource
    from tokenmill.job import Job, Source
    from tokenmill.job_kinds import JobKind
    from tokenmill.tokenizer.base import Base


@dataclass(frozen=True)
class Plan:
    """All that is settled before the first stage."""

    kind: JobKind
    job: Job
    sources: list[Source]  # with their names and all their settings
    workspace: Workspace
    budget: Budget
    base: Base | None  # None for `select`
    saves: bool = True  # whether it writes to `job.out`
    warnings: Sequence[str] = ()
    hub_token: str | None = field(default=None, repr=False)
    find_sources: Callable[[Run, Plan], list[FoundSource]] | None = None  # in place of plainly looking them up
    is_trial: bool = False  # it runs for an estimate, and leaves nothing behind
    is_sample: bool = False  # it reads only a part of the sources, so some may give no row
    is_uneven: bool = False  # in the sources that this is a sample of, one file would keep most workers waiting

    @property
    def learns(self) -> bool:
        return self.kind.learns is not None

    @property
    def tokenizes(self) -> bool:
        return self.kind.tokenizes

    @property
    def tokenizer(self) -> Base:
        assert self.base, "this flow has no tokenizer"
        return self.base

    @property
    def cleans(self) -> bool:
        return any(source.cleans for source in self.sources)

    @property
    def splits(self) -> bool:
        """Whether it looks for copies, or draws a validation split or a sample."""
        return any(own.deduplicate or own.near_duplicates or own.validation or own.sample < 1 for own in self.sources)

    @property
    def masks(self) -> bool:
        return any(source.mask for source in self.sources)

    @property
    def only_tokenizes(self) -> bool:
        """Whether no stage but `tokenize` reads the documents."""
        return self.tokenizes and not (self.learns or self.cleans or self.splits or self.masks)


@dataclass(frozen=True, kw_only=True)
class StageResult:
    on_behalf: Sequence[StageResult] = ()  # the results of earlier stages that left their steps to this one
    drops: Sequence[Drops] = ()
    outputs: Mapping[str, Outputs] = field(default_factory=dict)  # each part of the output folder that it replaces

    def facts(self) -> Mapping[str, object]:
        """JSON values for the report, which has a type for each stage's."""
        return {}


@dataclass(frozen=True, kw_only=True)
class CorpusResult(StageResult):
    """The result of a stage that decides which documents there are."""

    corpus: Corpus


Result = TypeVar("Result", bound=StageResult)


@dataclass(frozen=True)
class Results:
    """Of the stages so far, in their order."""

    stages: tuple[StageResult, ...] = ()

    def adding(self, result: StageResult) -> Results:
        return Results((*self.stages, *result.on_behalf, result))

    def find(self, kind: type[Result]) -> Result | None:
        """The latest result of this type."""
        return next((result for result in reversed(self.stages) if isinstance(result, kind)), None)

    def of(self, kind: type[Result]) -> Result:
        result = self.find(kind)
        assert result, f"no stage has given a {kind.__name__}"
        return result

    @property
    def corpus(self) -> Corpus:
        return self.of(CorpusResult).corpus

    @property
    def drops(self) -> list[Drops]:
        """All steps that read a shard in place meet the same null and empty texts, which count once."""
        found = [drops for result in self.stages for drops in result.drops]
        distinct = {
            drops.shard if drops.log and drops.shard is not None else ~at: drops for at, drops in enumerate(found)
        }
        return list(distinct.values())
