"""Measure the new tokenizers on a sample of each source."""

from dataclasses import dataclass
from functools import partial

from tokenmill.core.workspace.run import Run
from tokenmill.errors import TokenmillError
from tokenmill.output.report.evaluation import RUN_SAMPLE_BYTES, measure_quality
from tokenmill.output.report.facts import Quality
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.download import DownloadResult
from tokenmill.tasks.train import TrainResult


@dataclass(frozen=True)
class EvaluateResult(StageResult):
    quality: Quality | None


def perform(run: Run, plan: Plan, earlier: Results) -> EvaluateResult:
    corpus, trained = earlier.corpus, earlier.of(TrainResult)
    measure = partial(
        measure_quality,
        run,
        earlier.of(DownloadResult).labels,
        trained.tokenizers,
        RUN_SAMPLE_BYTES,
        after=tuple(record.key for record in trained.records),
    )
    try:
        quality = measure(corpus.splits.get("validation", []), held_out=True) or measure(
            corpus.training, held_out=False
        )
    except TokenmillError as error:  # the tokenizers are trained, and worth having
        run.warn(f"The report has no tokenizer quality.\n{error}")
        quality = None
    return EvaluateResult(quality)
