"""Write a dataset for another trainer, or a tokenizer for tiktoken, SentencePiece or llama.cpp."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillWarning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DATASET|TOKENIZER", help="OUT/dataset; or OUT/tokenizer, a tokenizer.json or a Hub model id")
    add(
        "--format",
        required=True,
        help="megatron, nanotron, llm.c, olmo-core, axolotl or llama-factory for a dataset; "
        "tiktoken, sentencepiece or gguf for a tokenizer",
    )
    add("--out", required=True, metavar="DIR", help="the folder for the files")
    add = parser.add_argument_group("for a dataset").add_argument
    add("--mix", metavar="NAME=SHARE,...", help="each source's share of the train split's tokens (default: the job's)")
    add("--epoch-tokens", metavar="N", help="how many tokens to write, like 2B (default: as many as the train split)")
    add(
        "--phase",
        action="append",
        dest="phases",
        type=_phase,
        metavar="N:NAME=SHARE,...",
        help="the tokens and the mix of a phase, like 10B:web=0.3,code=0.7; give one for each phase",
    )
    either = argparse.BooleanOptionalAction
    add("--shuffle", action=either, help="shuffle the documents of the train split (default: for a mix)")
    add("--seed", type=int, metavar="N", help="the seed of the shuffle, which it implies (default: 0)")
    add("--add-eos", action=either, help="end each document with EOS, unless the dataset does already (default: yes)")
    add("--file-tokens", type=int, metavar="N", help="for llm.c: the most tokens in one file (default: 100 million)")
    add("--tokenizer-name", metavar="NAME", help="for nanotron and axolotl: the tokenizer's Hub id or folder")


def _phase(text: str) -> dict[str, str | None]:
    tokens, _, mix = text.partition(":")
    return {"tokens": tokens, "mix": mix or None}


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.trainers.exports.dispatch import DatasetOptions, export
    from tokenmill.units import format_bytes
    from tokenmill.wording import printable

    given = vars(arguments)
    options: dict[str, Any] = {name: given[name] for name in DatasetOptions.__annotations__ if given[name] is not None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TokenmillWarning)
        files = export(arguments.source, arguments.out, format=arguments.format, **options)
    for file in files:
        size = format_bytes(file.stat().st_size) if isinstance(file, Path) else ""
        print(f"{size:>10}  {printable(str(file))}")
    for warning in caught:
        print("Warning:", "\n".join(map(printable, str(warning.message).split("\n"))), file=sys.stderr)
