"""What the results of the stages add up to: the count of rows, the report and the output folder."""

import posixpath
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128_hexdigest

from tokenmill.provenance.recording import Recorder
from tokenmill.provenance.trace import TOKENIZER_FILE, trace_files
from tokenmill.publishing.destinations import publish
from tokenmill.selection.accounting import RowTotals, totals_by_source
from tokenmill.selection.drops import content_of
from tokenmill.tasks import CorpusResult, Plan, Results
from tokenmill.tasks.download import DownloadResult
from tokenmill.tasks.select import SelectResult
from tokenmill.workspace.inputs import SourceFile
from tokenmill.workspace.publish import Outputs
from tokenmill.workspace.run import Run

if TYPE_CHECKING:
    from tokenmill.report.summary import Report


def check_rows(plan: Plan, results: Results) -> None:
    """Refuse a corpus of which nothing is left, or a source of it that the user named or gave a share."""
    if not results.find(CorpusResult):
        return
    downloaded = results.of(DownloadResult)
    RowTotals.of(results.rows).check_any_kept("The corpus", _files(results))
    for position, totals in enumerate(totals_by_source(results.rows, len(plan.sources))):
        given, source = plan.job.sources[position], plan.sources[position]
        if source.share or (not isinstance(given, str) and given.model_fields_set != {"path"}):
            totals.check_any_kept(f"Source {source.name}", downloaded.labels[position])


def publish_results(run: Run, plan: Plan, results: Results) -> "Report":
    """Write all outputs and the report together."""
    from tokenmill.report.report import build_report, report_outputs

    parts = {part: files for result in results.stages for part, files in result.outputs.items()}
    # What a user dropped, for its licence or its privacy, must not be published on the Hub beside what they kept.
    with_texts = not plan.job.out.startswith("hf://")
    recorder = _recorder(plan, results)
    traced = next(part for part in ("dataset", "shards", "tokenizer") if part in parts)
    trace = replace(recorder.trace, tokenizer_hash=_tokenizer_hash(plan, results, parts))
    parts[traced] = {**trace_files(trace, traced, with_texts), **parts[traced]}
    clusters = run.log.stages["clean"].facts["clusters"] if "clean" in run.log.stages else []
    provenance = recorder.facts(clusters, with_texts)
    report = build_report(run.log, plan.job, _totals(plan, results)) | {"provenance": provenance}
    publish(plan.job.out, parts | {"report": report_outputs(report)}, hub_token=plan.hub_token)
    return report


def _recorder(plan: Plan, results: Results) -> Recorder:
    tokenized = {}
    if plan.tokenizes:
        from tokenmill.tasks.tokenize import TokenizeResult

        tokenized = results.of(TokenizeResult).splits
    fetched, selected = results.of(DownloadResult).fetched, results.of(SelectResult).selected
    return Recorder(fetched.sources, fetched.files, selected, results.corpus, results.rows, tokenized)


def _tokenizer_hash(plan: Plan, results: Results, parts: dict[str, Outputs]) -> str | None:
    """Of the dataset's tokenizer.json, if this run writes one."""
    if not plan.tokenizes:
        return None
    from tokenmill.tasks.tokenize import TokenizeResult

    folder = results.of(TokenizeResult).info.tokenizer_folder
    name = posixpath.normpath(f"dataset/{folder}/{TOKENIZER_FILE}")
    return next((xxh3_128_hexdigest(content_of(files[name])) for files in parts.values() if name in files), None)


def _totals(plan: Plan, results: Results) -> dict[str, dict[str, Any]]:
    by_source = zip(plan.sources, totals_by_source(results.rows, len(plan.sources)), strict=True)
    totals: dict[str, dict[str, Any]] = {
        "select": {
            "files": _files(results),
            "rows": _figures(RowTotals.of(results.rows)),
            "rows_by_source": [{"name": source.name} | _figures(rows) for source, rows in by_source],
        }
    }
    if plan.learns:
        from tokenmill.tasks.evaluate import EvaluateResult

        if quality := results.of(EvaluateResult).quality:
            totals["train"] = {"quality": quality}
    return totals


def _figures(rows: RowTotals) -> dict[str, Any]:
    return {"read": rows.read, "kept": rows.kept, "dropped": rows.dropped}


def source_files(results: Results) -> list[SourceFile]:
    downloaded = results.find(DownloadResult)
    return downloaded.fetched.files if downloaded else []


def _files(results: Results) -> str:
    files = source_files(results)
    return files[0].name if len(files) == 1 else f"{len(files):,} files"
