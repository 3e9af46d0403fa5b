"""Print rows of an output folder, kept or dropped, with their tokens and where they came from."""

import argparse

_ROWS_FOR_PEOPLE = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", nargs="?", default="out", help="a run's --out folder or address (default: out)")
    add("--split", help="the split to show (default: train)")
    add("--row", type=_count, metavar="N", help="show the row with this number, counted from 0")
    add("--dropped", nargs="?", const="", metavar="REASON", help="show the rows dropped for this reason, or for any")
    add("--source", metavar="NAME", help="show only this source's rows; --row then counts among them")
    add("--limit", type=_count, metavar="N", help=f"how many rows (default: {_ROWS_FOR_PEOPLE}; all, with --json)")
    add("--full", action="store_true", help="do not shorten long rows")
    add("--json", action="store_true", help="print one JSON object for each row")
    add("--tokenizer", help="decode with this tokenizer, if the folder does not hold its own")


def main(arguments: argparse.Namespace) -> None:
    import sys
    from itertools import islice

    from tokenmill.errors import TokenmillError
    from tokenmill.provenance.outputs import Output
    from tokenmill.provenance.printing import RowPrinter, json_line
    from tokenmill.publishing.destinations import local_copy
    from tokenmill.wording import printable

    if arguments.dropped is not None and arguments.split:
        raise TokenmillError("A dropped row belongs to no split. Remove --split, or choose rows with --source.")
    output = Output(local_copy(arguments.out), arguments.tokenizer)
    split = arguments.split or (output.splits[0] if output.splits and "train" not in output.splits else "train")
    if arguments.dropped is None:
        rows = output.kept(split, arguments.row or 0, arguments.source)
    else:
        reason = arguments.dropped.replace("-", "_").replace(" ", "_") or None
        rows = output.dropped(reason, arguments.row or 0, arguments.source)
    usual_limit = 1 if arguments.row is not None else None if arguments.json else _ROWS_FOR_PEOPLE
    shown = islice(rows, usual_limit if arguments.limit is None else arguments.limit)
    if arguments.json:
        for row in shown:
            print(json_line(output, row))
    else:
        printer = RowPrinter(output, whole=arguments.full or (arguments.row is not None and arguments.limit is None))
        for row in shown:
            printer.print(row)
        printer.print_summary()
    for note in output.notes:
        print(printable(note), file=sys.stderr)


def _count(text: str) -> int:
    if not text.isascii() or not text.isdigit() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)
