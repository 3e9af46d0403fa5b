"""The `tokenmill` command. Only the chosen command's module is imported, so that --help answers at once."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from tokenmill.core.collector import no_collections
from tokenmill.errors import TokenmillError, near_miss
from tokenmill.version import VERSION
from tokenmill.wording import printable

INTERRUPTED = 130
INTERRUPTED_MESSAGE = "Interrupted. Finished steps are kept: run the same command to go on."

# Each command's module, which has `add_arguments(parser)` and `main(arguments)`, and its line in the help.
COMMANDS = {
    "run": ("stages", "train a tokenizer on a corpus and tokenize it; with no SOURCE, run the demo"),
    "select": ("stages", "turn sources into Parquet shards of documents"),
    "train": ("stages", "train a new tokenizer"),
    "extend": ("stages", "add tokens to a tokenizer, keeping its ids"),
    "prune": ("stages", "cut a tokenizer down to the tokens that a corpus needs"),
    "tokenize": ("stages", "tokenize a corpus with an existing tokenizer"),
    "export": ("export", "write a dataset or a tokenizer in another program's format"),
    "show": ("show", "print rows with their tokens and where they came from"),
    "compare": ("compare", "set tokenizers side by side on your text"),
    "report": ("report", "show the report of a run"),
    "ui": ("ui", "open the history of runs in Prefect's web interface"),
    "serve": ("serve", "run a job file on a schedule"),
    "cache": ("cache", "list or prune the workspace"),
    "warm": ("warm", "compile every kernel that the install lacks, as for an image"),
}
_EXAMPLES = """\
examples:
  tokenmill run
  tokenmill run corpus/ --like llama3 --vocab-size 32k --out out
  tokenmill tokenize 'new/*.jsonl' --tokenizer out/tokenizer --out out

`tokenmill COMMAND --help` lists a command's options."""


class _StoreOnce(argparse.Action):
    """argparse's own action lets the last value win."""

    is_given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self.is_given and option_string:
            parser.error(f"{option_string} is given twice. Give it once; write a list as a,b")
        self.is_given = True
        setattr(namespace, self.dest, values)


class _SwitchOnce(argparse.BooleanOptionalAction):
    given_as: str | None = None

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self.given_as not in (None, option_string):
            parser.error(f"{self.given_as} and {option_string} are both given. Keep one")
        self.given_as = option_string
        super().__call__(parser, namespace, values, option_string)


class Parser(argparse.ArgumentParser):
    """It parses one command line."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("action", None, _StoreOnce)
        self.register("action", "store", _StoreOnce)
        self.register("action", argparse.BooleanOptionalAction, _SwitchOnce)

    def error(self, message: str):  # type: ignore[no-untyped-def]
        """One line, without the screenful of usage."""
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except TokenmillError as error:
        print("Error:", error, file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `tokenmill cache | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print(INTERRUPTED_MESSAGE, file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)  # a normal exit would wait for threads inside compiled loops


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Without the file and the line of our code, which tell a user nothing."""
    print("Warning:", *map(printable, str(message).split("\n")), file=sys.stderr)


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        return _answer_without_command(argv)
    module_name, summary = COMMANDS[argv[0]]
    with no_collections():
        module = import_module(f"tokenmill.cli.{module_name}")
    parser = Parser(prog=f"tokenmill {argv[0]}", description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False)
    parser.set_defaults(command=argv[0])
    module.add_arguments(parser)
    arguments, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        parser.error(
            _not_known("option", unknown[0].partition("=")[0], re.findall(r"--\w[\w-]*", parser.format_help()))
        )
    return module.main(arguments) or 0


def _answer_without_command(argv: list[str]) -> int:
    listing = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = Parser(
        prog="tokenmill",
        usage="tokenmill COMMAND [options]",
        description=f"From a raw text corpus to a trained tokenizer and training-ready tokens.\n\ncommands:\n{listing}",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    arguments, unknown = parser.parse_known_args(argv[:1])
    if unknown:
        parser.error(_not_known("command", unknown[0], list(COMMANDS)))
    if arguments.version:
        print("tokenmill", VERSION)
    else:
        parser.print_help()
    return 0


def _not_known(kind: str, word: str, known: list[str]) -> str:
    names = {name.lstrip("-"): name for name in known}
    nearest = near_miss(word.lstrip("-"), names)
    return f"there is no {kind} {word}" + (f"; the nearest is {names[nearest]}" if nearest else "")
