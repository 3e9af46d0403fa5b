"""A dataset in the formats of other training programs."""

import os
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokenmill.core.places.addresses import is_hub_id
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.output.publishing.destinations import check_out, drafts_folder, local_copy, located, publish
from tokenmill.tokens.dataset.layout import TokenInfo, read_info
from tokenmill.tokens.dataset.mixing import Mix, MixSetting, PhasesSetting, choose_mix
from tokenmill.tokens.dataset.shuffling import index_type, permutation
from tokenmill.tokens.dataset.stored_split import Documents, find_dataset, split_names
from tokenmill.trainers.exports.example_files import Axolotl, LlamaFactory
from tokenmill.trainers.exports.token_files import LLMC_FILE_TOKENS, LlmC, Megatron, Nanotron, OlmoCore
from tokenmill.trainers.exports.writer import Target, Writer
from tokenmill.trainers.loader.drawing import Draws
from tokenmill.trainers.loader.example_rows import make_rows
from tokenmill.trainers.loader.options import Options, whole_number

WRITERS: dict[str, type[Writer]] = {
    "megatron": Megatron,
    "nanotron": Nanotron,
    "llm.c": LlmC,
    "olmo-core": OlmoCore,
    "axolotl": Axolotl,
    "llama-factory": LlamaFactory,
}
_NEED_EOS = ("llm.c", "olmo-core")
_LOAD_A_TOKENIZER = ("nanotron", "axolotl")
_ROWS = {"documents": "plain documents", "chat": "chats", "completion": "completions", "preference": "preference pairs"}
_DRAWN_AT_ONCE = 1 << 18


def export_dataset(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str],
    kind: str,
    *,
    mix: MixSetting = None,
    epoch_tokens: int | str | None = None,
    phases: PhasesSetting = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    add_eos: bool | None = None,
    file_tokens: int | None = None,
    tokenizer_name: str | None = None,
) -> list[Path | str]:
    """Write each split of a dataset into `out`, and return the files. See `tokenmill.export`."""
    _check_options(kind, file_tokens, tokenizer_name)
    if seed is not None and shuffle is False:
        raise TokenmillError("seed is that of the shuffle, which is turned off. Leave one of them out.")
    if add_eos is False and kind in _NEED_EOS:
        raise TokenmillError(f"{kind} finds the documents by the EOS between them, so that cannot be left out.")
    seed = None if seed is None else whole_number("seed", seed)
    check_out(out)
    dataset_dir = find_dataset(local_copy(dataset, parts=("dataset", "tokenizer")))
    info, splits = read_info(dataset_dir), split_names(dataset_dir)
    _check_rows(dataset_dir, info, kind)
    if add_eos is not None and info.kind != "documents":
        raise TokenmillError("Examples end as they were tokenized. Leave out add_eos, or give it to `tokenize`.")
    if "train" not in splits and (shuffle or any(value is not None for value in (mix, epoch_tokens, phases, seed))):
        raise TokenmillError(f"A mix or a shuffle applies to the train split, and {dataset_dir} has none.")
    if add_eos is None:
        add_eos = info.kind == "documents" and _needs_eos(info, kind)
    if kind in _LOAD_A_TOKENIZER and not tokenizer_name:
        tokenizer_name = _loadable_tokenizer(dataset_dir, kind)
    folder = located(out)
    folder = folder if isinstance(folder, str) else str(folder.absolute())
    target = Target(folder, add_eos, file_tokens or LLMC_FILE_TOKENS, tokenizer_name or "")
    writers, phase_writers = [], []
    for split in splits:
        documents = Documents(dataset_dir, split)
        drawn = choose_mix(documents, mix, epoch_tokens, phases, by_default=True) if split == "train" else None
        if len(documents):  # the readers cannot map an empty file
            writer = WRITERS[kind](documents, target)
            if drawn:
                phase_writers = _draw(writer, drawn, shuffle is not False, seed or 0)
            elif split == "train" and (shuffle or seed is not None):
                writer.order = permutation(len(documents), seed or 0, "export")
            writers.append(writer)
    if not writers:
        raise TokenmillError(f"{dataset_dir} has no documents to export. Tokenize some text first.")
    writers += phase_writers
    check_out(out, [name for writer in writers for name in writer.names()])
    with drafts_folder(out) as drafts:
        for writer in writers:
            writer.write(drafts)
        files = WRITERS[kind].files(writers, drafts)
        # The formats for examples use the same names, so each replaces the other whole, with its settings.
        publish(out, {f"export {kind if info.kind == 'documents' else 'examples'}": files})
    if phase_writers:
        message = (
            f"The train files hold the phases in order. Since {kind} shuffles what it reads, each phase has files of "
            f"its own too: train on {', then '.join(writer.split for writer in phase_writers)}."
        )
        warnings.warn(message, TokenmillWarning, stacklevel=3)
    return [located(out, name) for name in files]


def _check_rows(dataset_dir: Path, info: TokenInfo, kind: str) -> None:
    if info.kind in (taken := WRITERS[kind].kinds):
        return
    if "documents" in taken:
        problem = f"examples, and the {kind} format has no place for their labels"
    else:
        takes = ", ".join(_ROWS[rows] for rows in taken)
        problem = f"{_ROWS.get(info.kind, 'other examples')}, and the {kind} format is for {takes}"
    others = " or ".join(name for name, writer in WRITERS.items() if info.kind in writer.kinds)
    raise TokenmillError(
        f"{dataset_dir} holds {problem}, so a model would learn something else. "
        + (f"Export it for {others}, train" if others else "Train")
        + " on it with tokenmill.data_loader, or open it with datasets.load_from_disk."
    )


def _needs_eos(info: TokenInfo, kind: str) -> bool:
    """A tokenizer without EOS, such as BERT's, may mark its documents in another way."""
    if kind in _NEED_EOS:
        return True
    if info.eos_id is None and not info.prefix_ids + info.suffix_ids:
        raise TokenmillError(
            f"The tokenizer {info.tokenizer} has no EOS token, so {kind} would see no end between the documents. "
            "Tokenize with one that has, or export them end to end with add_eos=False (--no-add-eos)."
        )
    return info.eos_id is not None


def _draw(writer: Writer, mix: Mix, shuffle: bool, seed: int) -> list[Writer]:
    """Give `writer` the documents of a loader's first epoch. Returns a writer for each phase, if there are several."""
    options = Options(batch_size=1, add_eos=writer.added > 0, shuffle=shuffle, seed=seed)
    rows = make_rows(writer.documents, options)
    drawn = Draws(mix, rows.tokens, rows.source_bounds, options).epoch(0)
    writer.order = np.empty(len(drawn), index_type(len(writer.documents)))
    for start in range(0, len(drawn), _DRAWN_AT_ONCE):
        block = slice(start, min(start + _DRAWN_AT_ONCE, len(drawn)))
        writer.order[block] = rows.documents(drawn[block])
    phases = list(pairwise(drawn.phase_bounds)) if len(mix.phases) > 1 else []
    return [writer.part(f"phase{number}", slice(*span)) for number, span in enumerate(phases, 1)]


def _check_options(kind: str, file_tokens: int | None, tokenizer_name: str | None) -> None:
    given = ("file_tokens", file_tokens, ["llm.c"]), ("tokenizer_name", tokenizer_name, _LOAD_A_TOKENIZER)
    for name, value, owners in given:
        if value is not None and kind not in owners:
            raise TokenmillError(f"{name} applies to the {' or '.join(owners)} format only. Leave it out.")
    if file_tokens is not None and whole_number("file_tokens", file_tokens, least=1) >= 2**31:
        raise TokenmillError(f"An llm.c file holds at most {2**31 - 1:,} tokens. Lower file_tokens.")


def _loadable_tokenizer(dataset_dir: Path, kind: str) -> str:
    """The trainer hands this name to `AutoTokenizer`, and sizes the model by what that loads."""
    info = read_info(dataset_dir)
    named = Path(os.path.expanduser(info.tokenizer))
    own = [dataset_dir / info.tokenizer_folder] if info.tokenizer_folder else []
    for folder in (*own, named.parent if named.suffix == ".json" else named, dataset_dir.parent / "tokenizer"):
        if _vocab_size(folder / "tokenizer.json") == info.vocab_size:
            return str(folder.resolve())
    if not is_hub_id(info.tokenizer) or "/" not in info.tokenizer or named.suffix == ".json":
        warnings.warn(
            f'{kind} will load the tokenizer "{info.tokenizer}", and there is no such folder. '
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
