"""A dataset in the formats of other training programs."""

import os
import re
import warnings
from pathlib import Path

import numpy as np

from tokenmill.dataset.documents import Documents, find_dataset, split_names
from tokenmill.dataset.layout import read_info
from tokenmill.dataset.mixing import Mix, MixSetting, choose_mix, mixed_documents
from tokenmill.dataset.shuffling import permutation
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.export.token_files import LLMC_FILE_TOKENS, LlmC, Megatron, Nanotron, Writer
from tokenmill.loader.options import whole_number
from tokenmill.publishing.destinations import check_out, drafts_folder, local_copy, located, publish

_WRITERS: dict[str, type[Writer]] = {"megatron": Megatron, "nanotron": Nanotron, "llm.c": LlmC}
_OTHER_NAMES = {"datatrove": "nanotron", "llmc": "llm.c"}
DATASET_FORMATS = (*_WRITERS, *_OTHER_NAMES)


def export(
    dataset_dir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str,
    mix: MixSetting = None,
    epoch_tokens: int | str | None = None,
    shuffle: bool = False,
    seed: int = 0,
    add_eos: bool = False,
    file_tokens: int | None = None,
    tokenizer_name: str | None = None,
) -> list[Path | str]:
    """Write each split of a dataset into `out`, and return the files. Both may be folders or addresses.

        tokenmill.export("out/dataset", "out/megatron", format="megatron", shuffle=True, add_eos=True)

    Args:
        format: "megatron", "nanotron" (or "datatrove") or "llm.c".
        mix: Each source's share of the train split's tokens. Default: the shares of the job. False writes each
            document once.
        epoch_tokens: How many tokens to write of the train split. Default: as many as it has.
        shuffle: Shuffle the documents of the train split, by `seed`.
        add_eos: End each document with EOS, unless the dataset does already. For llm.c, EOS always comes before it.
        file_tokens: For llm.c, the most tokens in one file. Default: 100 million.
        tokenizer_name: For nanotron, the Hub id or folder from which it is to load the tokenizer.
    """
    kind = _checked_format(format, file_tokens, tokenizer_name)
    seed = whole_number("seed", seed)
    check_out(out)
    if isinstance(dataset_dir, str | os.PathLike):
        dataset_dir = local_copy(dataset_dir, parts=("dataset", "tokenizer"))
    dataset_dir = find_dataset(dataset_dir)
    if read_info(dataset_dir).kind != "documents":
        warnings.warn(
            f"{dataset_dir} holds examples, and the {kind} format has a place for their input_ids only. "
            "A model that trains on these files gets no labels or loss masks.",
            TokenmillWarning,
            stacklevel=3,
        )
    if kind == "nanotron" and not tokenizer_name:
        tokenizer_name = _loadable_tokenizer(dataset_dir)
    writers = []
    for split in split_names(dataset_dir):
        documents = Documents(dataset_dir, split)
        drawn = choose_mix(documents, mix, epoch_tokens, by_default=True) if split == "train" else None
        if len(documents):  # the readers cannot map an empty file
            writer = _WRITERS[kind](documents, add_eos, file_tokens or LLMC_FILE_TOKENS, tokenizer_name or "")
            writer.order = _order(writer, drawn, seed if shuffle and split == "train" else None)
            writers.append(writer)
    if not writers:
        raise TokenmillError(f"{dataset_dir} has no documents to export. Tokenize some text first.")
    names = [name for writer in writers for name in writer.names()]
    check_out(out, names)
    with drafts_folder(out) as drafts:
        for writer in writers:
            writer.write(drafts)
        publish(out, {f"export {kind}": {name: drafts / name for name in names}})
    return [located(out, name) for name in names]


def _order(writer: Writer, mix: Mix | None, seed: int | None) -> np.ndarray:
    documents = writer.documents
    if mix:
        return mixed_documents(mix, writer.lengths, documents.source_bounds, seed)
    return writer.order if seed is None else permutation(len(documents), seed, "export")


def _checked_format(format: str, file_tokens: int | None, tokenizer_name: str | None) -> str:
    kind = _OTHER_NAMES.get(str(format).lower(), str(format).lower())
    if kind not in _WRITERS:
        raise TokenmillError(f'There is no format "{format}". Choose megatron, nanotron, datatrove or llm.c.')
    for name, value, owner in (("file_tokens", file_tokens, "llm.c"), ("tokenizer_name", tokenizer_name, "nanotron")):
        if value is not None and kind != owner:
            raise TokenmillError(f"{name} applies to the {owner} format only. Leave it out.")
    if file_tokens is not None and whole_number("file_tokens", file_tokens, least=1) >= 2**31:
        raise TokenmillError(f"An llm.c file holds at most {2**31 - 1:,} tokens. Lower file_tokens.")
    return kind


def _loadable_tokenizer(dataset_dir: Path) -> str:
    """nanotron hands this name to `AutoTokenizer`, and sizes the model by what that loads."""
    info = read_info(dataset_dir)
    named = Path(os.path.expanduser(info.tokenizer))
    own = [dataset_dir / info.tokenizer_folder] if info.tokenizer_folder else []
    for folder in (*own, named.parent if named.suffix == ".json" else named, dataset_dir.parent / "tokenizer"):
        if _vocab_size(folder / "tokenizer.json") == info.vocab_size:
            return str(folder.resolve())
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", info.tokenizer):  # not like a Hub id
        warnings.warn(
            f'nanotron will load the tokenizer "{info.tokenizer}", and there is no such folder. '
            "Unless that is its Hub id, export again with --tokenizer-name.",
            TokenmillWarning,
            stacklevel=4,
        )
    return info.tokenizer


def _vocab_size(path: Path) -> int | None:
    from tokenizers import Tokenizer

    try:
        return max(Tokenizer.from_file(str(path)).get_vocab().values()) + 1
    except Exception:  # tokenizers raises nothing narrower
        return None
