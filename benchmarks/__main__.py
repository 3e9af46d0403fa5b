"""Measure suites, prepare their inputs, or write the report: see docs/benchmarks.md."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import results
from benchmarks.contests import Setup, order_for, run_contest
from benchmarks.inputs import Corpora, Unavailable
from benchmarks.measuring import CORPORA, ROOT
from benchmarks.report import suite_tables, write_report
from benchmarks.suites import SUITES, Contest, Entry


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.suites == ["report"]:
        write_report(options.results, options.docs)
        return 0
    if not options.corpora.is_dir():
        raise SystemExit(f"There is no folder {options.corpora}. Fill one with benchmarks/make_corpus.py.")
    corpora = Corpora(options.corpora.absolute())
    if not (chosen := list(_chosen(options))):
        raise SystemExit("Nothing matches --tools and --tasks.")
    if options.prepare:
        for _, contest, entries in chosen:
            for entry in entries:
                order_for(corpora, contest, entry)
        return 0
    slow_runs = options.runs if options.slow_runs is None else options.slow_runs
    succeeded = []
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=corpora.folder) as scratch:
        setup = Setup(
            suite=chosen[0][0],
            corpora=corpora,
            results=options.results,
            scratch=Path(scratch),
            runs=options.runs,
            slow_runs=slow_runs,
            timeout=options.timeout,
            settings=dict(options.set),
            adds_runs=options.add,
        )
        for suite, contest, entries in chosen:
            succeeded.append(run_contest(replace(setup, suite=suite), contest, entries))
    for suite in options.suites:
        print(f"\n{suite_tables(suite, results.load(options.results)['rows'])}")
    return 0 if all(succeeded) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = f"{', '.join(SUITES)}; or report"
    add("suites", nargs="+", choices=[*SUITES, "report"], metavar="SUITE", help=names)
    add("--corpora", type=Path, default=CORPORA, metavar="DIR", help="default: data/corpora")
    add("--corpus", nargs="+", metavar="NAME", help="default: the suite's own")
    add("--tasks", nargs="+", default=["*"], metavar="NAME", help="as in the tables; * works")
    add("--tools", nargs="+", default=["*"], metavar="NAME", help="as in the tables; * works")
    add("--runs", type=int, default=3, metavar="N", help="default: 3")
    add("--slow-runs", type=int, metavar="N", help="runs of slow peers; 0 leaves them out")
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="stop a peer then, and record that")
    add("--set", nargs="+", type=_setting, default=[], metavar="OPTION=VALUE", help="further options for tokenmill")
    add("--add", action="store_true", help="add to the stored runs, in place of replacing them")
    add("--prepare", action="store_true", help="only make the inputs")
    add("--results", type=Path, default=ROOT / "benchmarks/results.json", metavar="FILE")
    add("--docs", type=Path, default=ROOT / "docs", metavar="DIR", help="where the report goes")
    return parser


def _setting(text: str) -> tuple[str, str]:
    option, _, value = text.partition("=")
    if not value:
        raise argparse.ArgumentTypeError(f"write {text} as OPTION=VALUE")
    return option.replace("-", "_"), value


def _chosen(options: argparse.Namespace) -> Iterator[tuple[str, Contest, list[Entry]]]:
    for suite in options.suites:
        if suite == "report":
            raise SystemExit("Run report on its own.")
        contests, corpora = SUITES[suite]
        for contest in (contest for corpus in options.corpus or corpora for contest in contests(corpus)):
            entries = [entry for entry in contest.entries if any(fnmatch(entry.tool, name) for name in options.tools)]
            if entries and any(fnmatch(contest.task, name) for name in options.tasks):
                yield suite, contest, entries


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops its processes and clears up
    try:
        sys.exit(main())
    except Unavailable as reason:
        sys.exit(f"Cannot prepare the inputs: {reason}.")
    except KeyboardInterrupt:
        sys.exit("Stopped. The finished runs are saved.")
