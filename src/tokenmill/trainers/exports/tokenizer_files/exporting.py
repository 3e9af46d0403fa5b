"""Exporting a tokenizer: choosing the format, refusing what does not fit, and saying where the ids differ."""

import os
import warnings
from importlib import import_module
from typing import Any, NamedTuple

from tokenmill.core.places.addresses import Location, is_address
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.output.publishing.destinations import check_out, local_copy, located, publish
from tokenmill.tokenizer.loading import load_trained
from tokenmill.trainers.exports.tokenizer_files.fitting import Misfit


class _Format(NamedTuple):
    module: str  # its `convert` makes the files
    runtime: str
    presets: str  # those that it holds


TOKENIZER_FORMATS = {
    "tiktoken": _Format("tiktoken_file", "tiktoken", "gpt2, llama3, o200k or multilingual"),
    "sentencepiece": _Format("sentencepiece_file", "SentencePiece", "gemma"),
    "gguf": _Format("gguf_file", "llama.cpp", "gpt2, llama3 or gemma"),
}


def export_tokenizer(tokenizer: Any, out: Location, format: str) -> list[Any]:
    """`format` is a key of `TOKENIZER_FORMATS`."""
    module, runtime, presets = TOKENIZER_FORMATS[format]
    check_out(out)
    base = load_trained(local_copy(tokenizer, parts=("tokenizer",)) if _is_output(tokenizer) else tokenizer)
    try:
        exported = import_module(f"{__package__}.{module}").convert(base)
    except Misfit as misfit:
        raise TokenmillError(
            f"{runtime} cannot hold {base.name} exactly: {misfit}. A tokenizer that is trained with the preset "
            f"{presets} would work (--like)."
        ) from None
    publish(out, {f"export {format}": exported.files})
    if exported.differences:
        listed = "".join(f"\n- {difference}" for difference in exported.differences)
        warnings.warn(f"{runtime} gives the ids of {base.name}, except on:{listed}", TokenmillWarning, stacklevel=3)
    return [located(out, name) for name in exported.files]


def _is_output(tokenizer: Any) -> bool:
    """A folder or an address, rather than a Hub id, a file or an object."""
    return isinstance(tokenizer, str | os.PathLike) and (is_address(tokenizer) or os.path.isdir(tokenizer))
