"""Print a run's table of stages again, and open its page, with the examples that only this machine has."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", nargs="?", default="out", help="the run's --out folder (default: out)")
    parser.add_argument("--no-open", action="store_true", help="print the table only")


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.errors import TokenmillError
    from tokenmill.output.publishing.destinations import local_copy
    from tokenmill.output.report.browser import read_report, show_page, whole_report
    from tokenmill.output.report.terminal import print_dropped, print_report, print_warnings

    given = local_copy(arguments.out, parts=("report",))
    folder = given.parent if given.name in ("report.json", "report.html") else given
    report = read_report(folder)
    report, page = whole_report(report) or (report, folder / "report.html")
    print_report(report)
    print_dropped(report)
    print_warnings(report)
    if page.is_file():
        show_page(page, in_browser=not arguments.no_open)
    elif not arguments.no_open:
        raise TokenmillError(f"{page} is missing. Run the job again to write it: finished work is cached.")
