"""`adapt_model`: the embeddings and the head of a model, for its extended or pruned tokenizer."""

import json
import os
import warnings
from typing import Any

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.models.changes import VocabularyChange, read_change
from tokenmill.models.special_ids import IdMender
from tokenmill.tokenizer.auto import find_model_file
from tokenmill.tokenizer.saving import TOKENIZER_NAME
from tokenmill.wording import printable

# Many models have spare rows, which make their number a multiple of 8 or more.
_PADDING_MULTIPLE, _USUAL_PADDING, _MOST_PADDING_SHARE = 8, 128, 0.03
# At the plain mean of their parts, thousands of new tokens together take a fifth of the probability from the old ones.
# So their rows in the head go only this share of the way from the mean of all rows, which the model finds unlikely.
_HEAD_SHARE = 0.7
_ADAPTED_TOKENS = "_tokenmill_tokens"  # an attribute of a model: the tokenizer that it was adapted to in this process


def adapt_model(model: Any, out: str | os.PathLike[str]) -> Any:
    """Fit a transformers model to the tokenizer that `extend` or `prune` wrote to `out`. Returns the model.

        tokenizer = tokenmill.prune("corpus/", "HuggingFaceTB/SmolLM2-135M", vocab_size=24000, out="out")
        model = tokenmill.adapt_model(AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M"), "out")

    The model is changed in place; a Hub id or a folder is loaded first. A token that stays keeps its rows in the
    embeddings and the head, and a new token starts from the mean of the rows of its parts. The token ids in the
    model's configuration and generation configuration follow their tokens.
    """
    change = read_change(out)
    model = _load(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    rows = _checked_rows(model, change)
    # An extension that fits into the spare rows leaves their number as it is.
    _move_rows(model, change, rows, change.size if change.verb == "pruned" else max(change.size, rows))
    setattr(model, _ADAPTED_TOKENS, change.tokens)
    return model


def _load(name: str) -> Any:
    import transformers

    name = os.path.expanduser(name)
    try:
        if not transformers.is_torch_available():
            raise ImportError("it needs PyTorch: `pip install torch`")
        architectures = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).architectures
        kind = getattr(transformers, architectures[0]) if architectures else transformers.AutoModel
        return kind.from_pretrained(name)
    except Exception as error:  # a bad file or id surfaces as almost any type
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TokenmillError(f'Cannot load the model "{name}": {cause}. Load it yourself, and pass it.') from None


def _checked_rows(model: Any, change: VocabularyChange) -> int:
    """The number of rows in the embeddings, if the model belongs to the tokenizer that was changed."""
    if not hasattr(model, "resize_token_embeddings"):
        raise TokenmillError(f"A {type(model).__name__} is not a transformers model. Pass one, its folder or its id.")
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    for layer in filter(None, (embeddings, head)):
        weight = getattr(layer, "weight", None)
        if weight is None or weight.is_meta or not weight.is_floating_point() or weight.dim() != 2:
            raise TokenmillError(
                "The model's embeddings or head are quantized, offloaded or sharded, so their rows cannot be moved. "
                "Load the model in full, adapt it, and quantize it afterwards."
            )
    rows, known = len(embeddings.weight), getattr(model, _ADAPTED_TOKENS, None)
    mismatch = f"The model does not match the tokenizer that was {change.verb} in {change.folder}"
    if known == change.tokens or change.old_size != change.size == rows and not _holds(rows, change.old_size):
        raise TokenmillError(f"{mismatch}: it has been adapted to the new one already, or is another model.")
    if not _holds(rows, change.old_size):
        raise TokenmillError(
            f"{mismatch}: it has {rows:,} embeddings, and that tokenizer had {change.old_size:,} tokens. "
            "Pass the model that the tokenizer came with."
        )
    known = known or _saved_tokens(model, rows)
    for old, new in change.new_ids.items():
        if old in known and new in change.tokens and known[old] != change.tokens[new]:
            raise TokenmillError(
                f'{mismatch}: its id {old} is "{printable(known[old])}", and in that tokenizer it was '
                f'"{printable(change.tokens[new])}". Pass the model that the tokenizer came with.'
            )
    return rows


def _holds(rows: int, size: int) -> bool:
    most_spare = max(_USUAL_PADDING, _MOST_PADDING_SHARE * rows) if rows % _PADDING_MULTIPLE == 0 else 0
    return 0 <= rows - size <= most_spare


def _saved_tokens(model: Any, rows: int) -> dict[int, str]:
    """The vocabulary of the tokenizer.json that lies with the model, if there is one and it still fits the model."""
    name = str(getattr(model, "name_or_path", ""))
    if not name or not (path := find_model_file(name, TOKENIZER_NAME)):
        return {}
    vocab = json.loads(path.read_bytes())["model"]["vocab"]
    if len(vocab) > rows:
        return {}
    return {i: token for token, i in vocab.items()} if isinstance(vocab, dict) else dict(enumerate(t for t, _ in vocab))


def _move_rows(model: Any, change: VocabularyChange, old_rows: int, rows: int) -> None:
    """transformers knows which tensors have a row for each token, so it resizes them. Then we fill those it changed."""
    import torch

    before = {name: tensor.detach() for name, tensor in _tensors(model).items()}
    padded = {
        name: module.padding_idx for name, module in model.named_modules() if getattr(module, "padding_idx", None)
    }
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    model.resize_token_embeddings(rows + (rows == old_rows), mean_resizing=False)
    resized = [
        name for name, tensor in _tensors(model).items() if name in before and tensor.shape != before[name].shape
    ]
    if rows == old_rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    after, head = _tensors(model), model.get_output_embeddings()
    inputs = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    inputs_only = {id(weight) for weight in inputs if weight is not getattr(head, "weight", None)}
    with torch.no_grad():
        for name in resized:
            axis = list(before[name].shape).index(old_rows)
            share = 1.0 if id(after[name]) in inputs_only else _HEAD_SHARE
            _fill(after[name].movedim(axis, 0), before[name].movedim(axis, 0), change, share)
    for name in filter(after.__contains__, frozen):
        after[name].requires_grad_(False)
    mender = IdMender(change)
    mender.mend(model)
    for name, old in padded.items():
        model.get_submodule(name).padding_idx = mender.new_id(old)
    if mender.lost:
        warnings.warn(
            f"The model's {' and '.join(sorted(mender.lost))} named a token that was pruned, and is now None.",
            TokenmillWarning,
            stacklevel=3,
        )


def _tensors(model: Any) -> dict[str, Any]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _fill(new: Any, old: Any, change: VocabularyChange, share: float) -> None:
    new[list(change.new_ids.values())] = old[list(change.new_ids)]
    centre = old[: change.old_size].mean(dim=0).float()
    for token_id, parts in change.parts.items():
        new[token_id] = centre.lerp(old[parts].float().mean(dim=0), share) if parts else centre
