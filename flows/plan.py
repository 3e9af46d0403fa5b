"""All that is settled, and all that can be refused, before a flow starts. It needs neither Prefect nor a server."""

import os
from typing import Any

from tokenmill.core.workspace.budget import plan_budget
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.selection.selecting import check_selection
from tokenmill.corpus.selection.user_functions import JobFunctions
from tokenmill.corpus.sources.arguments import is_local
from tokenmill.corpus.sources.folders import local_listing
from tokenmill.errors import TokenmillError
from tokenmill.flows.room import find_sources_that_fit
from tokenmill.job import Job, Source
from tokenmill.job_kinds import KINDS, JobKind, idle_settings
from tokenmill.learning.counting.weights import check_weights
from tokenmill.output.publishing.destinations import check_out
from tokenmill.settings import CleanSettings, names_function
from tokenmill.tasks import Plan
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.loading import load_base, load_trained
from tokenmill.tokens.fine_tuning.kinds import check_examples
from tokenmill.units import MB

PREFECT_BYTES = 100 * MB  # what importing Prefect and running a flow add to this process

_REPORT = ("report.json", "report.html")
_TOKENIZER = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
_DATASET = ("dataset/dataset_dict.json", "dataset/train/state.json")
_SHARDS = ("part-00000.parquet",)


def make_plan(
    flow: str,
    job: Job,
    reserved: int = PREFECT_BYTES,
    *,
    like: Any = None,
    tokenizer: Any = None,
    saves: bool = True,
    hub_token: str | None = None,
    is_trial: bool = False,
) -> Plan:
    """`reserved` is the runner's memory. `like` and `tokenizer` are objects given beside the job."""
    tokenizer = job.tokenizer if tokenizer is None else tokenizer
    kind = KINDS[flow].for_job(job, tokenizer is not None)
    _check_settings(kind, job, tokenizer is not None)
    _refuse_idle(kind, job if like is None else job.model_copy(update={"like": like}))
    learns = bool(kind.learns)
    sources = _checked_sources(job)
    notices = _notices(sources)
    check_examples(job, sources, learns)
    if saves:
        names = _REPORT + _TOKENIZER * learns + _DATASET * kind.tokenizes + _SHARDS * kind.writes_shards
        check_out(job.out, names, hub_token=hub_token, may_write=not is_trial)
    budget = plan_budget(None if job.on_cluster else job.memory, job.workers, reserved)
    workspace = Workspace.open(job.workspace, job.verify)
    sources, benchmarks = _with_cleaning(sources, None if job.on_cluster else budget.working, hub_token)
    for source in sources + benchmarks:
        if isinstance(path := source.path, str) and is_local(path) and "${" not in path and not os.path.exists(path):
            local_listing(path)  # refuses all but a glob that finds something
    base = _base(kind, job, job.like if like is None else like, tokenizer)
    return Plan(kind, job, sources, workspace, budget, base, saves, notices, hub_token, find_sources_that_fit, is_trial)


def _check_settings(kind: JobKind, job: Job, has_tokenizer: bool) -> None:
    if not job.sources:
        raise TokenmillError("There is no source. Give a file, a folder, a glob, a URL or a Hub data set id.")
    if kind.learns == "extend" and not job.new_tokens:
        raise TokenmillError("Say how many tokens to add, like --new-tokens 8000.")
    if kind.learns == "prune" and ("vocab_size" not in job.model_fields_set or len(job.vocab_size) > 1):
        raise TokenmillError("Give the one size to prune to, like --vocab-size 24000.")
    if kind.needs_tokenizer and not has_tokenizer:
        raise TokenmillError("Say which tokenizer, with --tokenizer: a Hub model id, a folder or a tokenizer.json.")
    if job.on_cluster:
        from tokenmill.runners.clusters import check_cluster_settings

        check_cluster_settings(job)


def _refuse_idle(kind: JobKind, job: Job) -> None:
    given: list[Job | Source] = [job, *(source for source in job.sources if isinstance(source, Source))]
    for settings in given:
        for name, cause in idle_settings(kind, job, settings).items():
            owner = "The" if settings is job else "A source's"
            raise TokenmillError(f"{owner} setting {name} has no effect {cause}. Remove it.")


def _checked_sources(job: Job) -> list[Source]:
    check_weights(job.weights, len(job.sources))
    sources = job.resolved_sources()
    functions = JobFunctions()
    for position, (given, source) in enumerate(zip(job.sources, sources, strict=True)):
        try:
            sources[position] = _with_functions(source, functions)
            check_selection(sources[position])
        except TokenmillError as error:
            if isinstance(given, str) or given.model_fields_set == {"path"}:
                raise
            raise TokenmillError(f"Source {source.name}: {error}") from None
    return sources


def _with_functions(source: Source, functions: JobFunctions) -> Source:
    """The source with its functions loaded, and those of its benchmarks."""
    loaded: dict[str, Any] = {
        name: functions.load(value, source.code_version) for name, value in _functions(source).items()
    }
    if source.decontaminate:
        loaded["decontaminate"] = [
            _with_functions(item, functions) if isinstance(item, Source) else item for item in source.decontaminate
        ]
    return source.model_copy(update=loaded)


def _functions(source: Source) -> dict[str, Any]:
    scorers = source.changed(lambda marks: marks.path == "scorer")
    return source.changed(lambda marks: marks.path == "function") | {
        name: value for name, value in scorers.items() if names_function(value)
    }


def _notices(sources: list[Source]) -> list[str]:
    functions = [function for source in sources for function in _functions(source).values()]
    return [
        f"The function {name} runs again in every run. To reuse its results, set code_version, like --code-version 1, "
        "and raise that whenever something outside its own file changes them."
        for name in {function.name: None for function in functions if not function.is_cached}
    ]


def _with_cleaning(
    sources: list[Source], memory: int | None, hub_token: str | None
) -> tuple[list[Source], list[Source]]:
    """The sources as cleaning needs them, and those that `decontaminate` names."""
    if not any(source.model_fields_set & set(CleanSettings.model_fields) for source in sources):
        return sources, []
    from tokenmill.corpus.cleaning.benchmarks import benchmark_sources
    from tokenmill.corpus.cleaning.checks import prepare_cleaning

    benchmarks = [benchmark for source in sources for benchmark in benchmark_sources(source)]
    return prepare_cleaning(sources, memory, hub_token), benchmarks


def _base(kind: JobKind, job: Job, like: Any, tokenizer: Any) -> Base | None:
    if not kind.learns:
        return load_trained(tokenizer) if kind.tokenizes else None
    base = load_trained(tokenizer) if kind.needs_tokenizer else load_base(like)
    from tokenmill.learning.preparing import prepare_base

    base = prepare_base(base, job, pruning=kind.learns == "prune")
    if job.superwords:
        from tokenmill.learning.superwords.training import check_superwords

        check_superwords(base, min(job.vocab_size), job.superwords)
    return base
