"""Write a tokenized dataset for Megatron, nanotron or llm.c."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="the folder OUT/dataset that `run` or `tokenize` wrote")
    add("--format", required=True, help="megatron, nanotron (or datatrove), or llm.c")
    add("--out", required=True, metavar="DIR", help="the folder for the files")
    add("--shuffle", action="store_true", help="shuffle the documents of the train split")
    add("--seed", type=int, metavar="N", help="the seed of the shuffle, which it implies (default: 0)")
    add("--add-eos", action="store_true", help="end each document with EOS, unless the dataset does already")
    add("--file-tokens", type=int, metavar="N", help="for llm.c: the most tokens in one file (default: 100 million)")
    add("--tokenizer-name", metavar="NAME", help="for nanotron: the Hub id or folder to load the tokenizer from")


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.export.datasets import export
    from tokenmill.units import format_bytes

    files = export(
        arguments.dataset,
        arguments.out,
        format=arguments.format,
        shuffle=arguments.shuffle or arguments.seed is not None,
        seed=arguments.seed or 0,
        add_eos=arguments.add_eos,
        file_tokens=arguments.file_tokens,
        tokenizer_name=arguments.tokenizer_name,
    )
    for file in files:
        print(f"{format_bytes(file.stat().st_size):>10}  {file}")
