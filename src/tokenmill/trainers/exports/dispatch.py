"""`tokenmill.export`, which writes a dataset or a tokenizer, as the format says."""

import os
from pathlib import Path
from typing import Any, TypedDict, Unpack

from tokenmill.errors import TokenmillError

_TOKENIZER_FORMATS = ("tiktoken", "sentencepiece", "gguf")


class DatasetOptions(TypedDict, total=False):
    mix: dict[str, float] | str | bool | None
    epoch_tokens: int | str | None
    phases: list[dict[str, object]] | None
    shuffle: bool | None
    seed: int | None
    add_eos: bool | None
    file_tokens: int | None
    tokenizer_name: str | None


def export(
    dataset: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    format: str,
    tokenizer: Any = None,
    **options: Unpack[DatasetOptions],
) -> list[Path | str]:
    """Write a dataset or a tokenizer into the folder `out`, in the format of another program. Returns the files.

        tokenmill.export("out/dataset", "megatron/", format="megatron", shuffle=True)
        tokenmill.export("out/tokenizer", "deploy/", format="gguf")

    Args:
        dataset: The folder OUT/dataset, or its address. A tokenizer may stand in its place.
        tokenizer: A folder, a tokenizer.json, a Hub model id or an object.
        format: For documents, "megatron", "nanotron", "llm.c" or "olmo-core". For chats and completions, "axolotl"
            or "llama-factory", which also takes preference pairs. For a tokenizer, "tiktoken",
            "sentencepiece" or "gguf". A tokenizer that the format cannot hold is refused.
        mix: Each source's share of the train split's tokens. Default: the shares of the job. False writes each
            document once.
        epoch_tokens: How many tokens to write. Default: as many as the train split has.
        phases: Mixes that follow each other, as for `data_loader`. Each phase also gets files of its own.
        shuffle: Shuffle the documents of the train split. Default: if there is a mix or a `seed`.
        seed: The seed of the shuffle.
        add_eos: False leaves out the EOS that ends each document. For llm.c, EOS always comes before it.
        file_tokens: For llm.c, the most tokens in one file. Default: 100 million.
        tokenizer_name: For nanotron and axolotl, the Hub id or folder from which it is to load the tokenizer.
    """
    given = [value for value in (dataset, tokenizer) if value is not None]
    if len(given) != 1 or out is None:
        raise TokenmillError(
            'Name one dataset or tokenizer, and a folder: export("out/tokenizer", "deploy", format=...).'
        )
    if unknown := options.keys() - DatasetOptions.__annotations__.keys():
        raise TypeError(f"export() got an unexpected keyword argument {min(unknown)!r}")
    if (kind := str(format).lower()) in _TOKENIZER_FORMATS:
        from tokenmill.trainers.exports.tokenizer_files.exporting import export_tokenizer

        if name := next((name for name, value in options.items() if value is not None), None):
            raise TokenmillError(f"{name} applies to a dataset, and {format} is a format for tokenizers. Leave it out.")
        return export_tokenizer(given[0], out, kind)

    from tokenmill.trainers.exports.datasets import WRITERS, export_dataset

    if kind not in WRITERS:
        raise TokenmillError(
            f'There is no format "{format}". Choose megatron, nanotron (which is datatrove\'s), llm.c, olmo-core, '
            "axolotl or llama-factory for a dataset, and tiktoken, sentencepiece or gguf for a tokenizer."
        )
    if tokenizer is not None or not isinstance(given[0], str | os.PathLike):
        raise TokenmillError(
            f"{format} is a format for datasets: name the folder that `run` or `tokenize` wrote. For a tokenizer, "
            "choose tiktoken, sentencepiece or gguf."
        )
    return export_dataset(given[0], out, kind, **options)
