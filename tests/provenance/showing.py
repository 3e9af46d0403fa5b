"""Running jobs and `tokenmill show`, for tests."""

import argparse
import io
import json
from contextlib import redirect_stdout

import tokenmill
from tokenmill.cli import show as command


def printed(out, *options):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    with redirect_stdout(io.StringIO()) as output:
        command.main(parser.parse_args([str(out), *map(str, options)]))
    return output.getvalue()


def shown(out, *options):
    return [json.loads(line) for line in printed(out, "--json", *options).splitlines()]


def select(source, out, **options):
    return tokenmill.select(source, out, progress=False, **options)


def run(source, out, **options):
    return tokenmill.run(source, out, progress=False, vocab_size=300, **options)


def places(rows):
    """Each row as its file's last name, its number and its text."""
    return [(row["file"].rpartition("/")[2], row["row"], row["text"]) for row in rows]
