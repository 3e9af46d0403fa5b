"""Print rows of an output folder, kept or dropped, with their tokens and where they came from."""

import argparse
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from tokenmill.errors import TokenmillError
from tokenmill.wording import counted, printable

if TYPE_CHECKING:
    from tokenmill.output.provenance.outputs import Output, Row

_ROWS_FOR_PEOPLE = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", nargs="?", default="out", help="a run's --out folder or address (default: out)")
    add("--split", help="the split to show (default: train; all, with --find)")
    add("--find", metavar="TEXT", help="show only the rows that hold this text, however it was tokenized")
    add("--row", type=_count, metavar="N", help="show the row with this number, counted from 0")
    add("--dropped", nargs="?", const="", metavar="REASON", help="show the rows dropped for this reason, or for any")
    add("--source", metavar="NAME", help="show only this source's rows; --row then counts among them")
    add("--limit", type=_count, metavar="N", help=f"how many rows (default: {_ROWS_FOR_PEOPLE}; all, with --json)")
    add("--full", action="store_true", help="do not shorten long rows")
    add("--json", action="store_true", help="print one JSON object for each row")
    add("--tokenizer", help="decode with this tokenizer, if the folder does not hold its own")


def main(arguments: argparse.Namespace) -> None:
    import sys

    from tokenmill.output.provenance.outputs import Output
    from tokenmill.output.provenance.printing import RowPrinter, json_line
    from tokenmill.output.publishing.destinations import local_copy

    if arguments.dropped is not None and arguments.split:
        raise TokenmillError("A dropped row belongs to no split. Remove --split, or choose rows with --source.")
    if arguments.find == "":
        raise TokenmillError("--find needs a text to look for.")
    output = Output(local_copy(arguments.out), arguments.tokenizer)
    rows = _rows(output, arguments)
    usual_limit = 1 if arguments.row is not None else None if arguments.json else _ROWS_FOR_PEOPLE
    shown = islice(rows, usual_limit if arguments.limit is None else arguments.limit)
    if arguments.json:
        for row in shown:
            print(json_line(output, row, with_number=bool(arguments.find)))
    else:
        whole = arguments.full or (arguments.row is not None and arguments.limit is None)
        printer = RowPrinter(output, whole, arguments.find)
        for row in shown:
            printer.print(row)
        printer.print_summary()
    if arguments.find and not arguments.json and next(rows, None):
        output.notes.append("More rows hold that text. Raise --limit, or pass --json for all.")
    for note in output.notes:
        print(printable(note), file=sys.stderr)


def _rows(output: "Output", arguments: argparse.Namespace) -> Iterator["Row"]:
    first, source, wanted = arguments.row or 0, arguments.source, arguments.find
    reason = (arguments.dropped or "").replace("-", "_").replace(" ", "_") or None
    splits = [arguments.split] if arguments.split else output.splits or ["train"]
    if not wanted and arguments.dropped is not None:
        yield from output.dropped(reason, first, source)
    elif not wanted:
        yield from output.kept("train" if "train" in splits else splits[0], first, source)
    else:
        found: Iterator[Row]
        if arguments.dropped is None:
            found = (row for split in splits for row in output.holding(wanted, split, source))
        else:
            found = output.dropped_holding(wanted, reason, source)
        count = 0
        for count, row in enumerate(found, 1):
            if count > first:
                yield row
        output.notes.append(f"{counted(count, 'row')} in all hold{'s' * (count == 1)} that text.")


def _count(text: str) -> int:
    if not text.isascii() or not text.isdigit() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)
