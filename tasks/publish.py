"""Write the output: the results of the stages, their trace and the report."""

import posixpath
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from tokenmill.core.places.replacement import Outputs
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.selection.drops import RowTotals, content_of, totals_by_source
from tokenmill.corpus.selection.selecting import shard_outputs
from tokenmill.output.provenance.local import report_key, save_local_trace, save_report
from tokenmill.output.provenance.made_from import INPUTS_NAME, inputs_record
from tokenmill.output.provenance.recording import Recorder
from tokenmill.output.provenance.trace import FOLDER, TOKENIZER_FILE, trace_files
from tokenmill.output.publishing.destinations import publish, with_lasting_names
from tokenmill.output.report.facts import Quality, RowFigures, RunRows
from tokenmill.output.report.report_json import build_report, report_outputs
from tokenmill.output.report.schema import Report
from tokenmill.tasks import Plan, Results, StageResult
from tokenmill.tasks.download import DownloadResult
from tokenmill.tasks.select import SelectResult, check_rows, described_files

if TYPE_CHECKING:
    from tokenmill.corpus.splits.copies import CopyCluster


@dataclass(frozen=True)
class PublishResult(StageResult):
    report: Report  # whole, for this machine. The output has only what may be shared


def perform(run: Run, plan: Plan, earlier: Results) -> PublishResult:
    own = StageResult()
    if not plan.base:
        files, blanks = shard_outputs(run, earlier.corpus)
        own = StageResult(drops=blanks, outputs={"shards": files})
    results = Results((*earlier.stages, own))
    check_rows(plan, results)
    parts = {part: files for result in results.stages for part, files in result.outputs.items()}
    parts = with_lasting_names(plan.job.out, parts, hub_token=plan.hub_token)
    shards = {part: parts[part] for part in own.outputs}
    traced = next(part for part in ("dataset", "shards", "tokenizer") if part in parts)
    fetched, selected = results.of(DownloadResult).fetched, results.of(SelectResult).selected
    recorder = Recorder(fetched.sources, fetched.files, selected, results.corpus, results.drops)
    key = None if plan.is_trial else save_local_trace(run.workspace, recorder.local)
    trace = replace(recorder.trace, tokenizer_hash=_tokenizer_hash(plan, results, parts), local_key=key)
    made_from = inputs_record(plan.kind.name, plan.job, plan.base.key if plan.base else None, fetched, run.log.hashes)
    parts[traced] = {f"{FOLDER}/{traced}/{INPUTS_NAME}": made_from, **trace_files(trace, traced), **parts[traced]}
    provenance = recorder.facts(_clusters(plan, results))
    provenance["local_key"] = report_key(plan.job.out)
    report: Report | None = None

    def report_files() -> Outputs:
        """Called when all else is in place, so the report has the time that this took."""
        nonlocal report
        run.log.stages["publish"].lap()
        report = build_report(run.log, plan.job, _run_rows(plan, results), _quality(plan, results))
        report["provenance"] = provenance
        if not plan.is_trial:
            save_report(run.workspace, provenance["local_key"], report)
        return report_outputs(report, has_rows=traced != "tokenizer")

    publish(plan.job.out, parts, report=report_files, sources=fetched.files, warn=run.warn, hub_token=plan.hub_token)
    assert report, "publishing asks for the report"
    return PublishResult(report, drops=own.drops, outputs=shards)


def _clusters(plan: Plan, results: Results) -> list["CopyCluster"]:
    if not plan.splits:
        return []
    from tokenmill.tasks.split import SplitResult

    return results.of(SplitResult).clusters


def _tokenizer_hash(plan: Plan, results: Results, parts: dict[str, Outputs]) -> str | None:
    """Of the dataset's tokenizer.json, if this run writes one."""
    if not plan.tokenizes:
        return None
    from tokenmill.tasks.tokenize import TokenizeResult

    folder = results.of(TokenizeResult).info.tokenizer_folder
    name = posixpath.normpath(f"dataset/{folder}/{TOKENIZER_FILE}")
    return next((xxh3_128_hexdigest(content_of(files[name])) for files in parts.values() if name in files), None)


def _run_rows(plan: Plan, results: Results) -> RunRows:
    drops = results.drops
    by_source = zip(plan.sources, totals_by_source(drops, len(plan.sources)), strict=True)
    return {
        **results.of(SelectResult).facts(),  # the steps of `tokenize` may have read the rows
        "files": described_files(results),
        "rows": _figures(RowTotals.of(drops)),
        "rows_by_source": [{"name": str(source.name), **_figures(rows)} for source, rows in by_source],
    }


def _quality(plan: Plan, results: Results) -> Quality | None:
    if not plan.learns:
        return None
    from tokenmill.tasks.evaluate import EvaluateResult

    evaluated = results.find(EvaluateResult)  # the trial that checks the disk leaves that stage out
    return evaluated.quality if evaluated else None


def _figures(rows: RowTotals) -> RowFigures:
    return {"read": rows.read, "kept": rows.kept, "dropped": rows.dropped}
