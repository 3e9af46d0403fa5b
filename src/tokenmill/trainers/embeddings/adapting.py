"""`adapt_model`: the embeddings and the head of a model, for its extended or pruned tokenizer."""

import json
import os
import warnings
from copy import deepcopy
from typing import Any

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokenizer.auto import find_model_file
from tokenmill.tokenizer.saving import TOKENIZER_NAME
from tokenmill.trainers.embeddings.changes import IdMender, VocabularyChange, configs_of, read_change, with_parts
from tokenmill.wording import printable

# Many models have spare rows: a few, or more that make their number a multiple of 8.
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
    model's configuration and generation configuration follow their tokens. A model that is refused stays as it was.
    """
    change = read_change(out)
    given = _load(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    model = _unwrapped(given)
    _check_belongs(model, change)
    config = deepcopy(model.config)
    _configure(with_parts(config, *deepcopy(configs_of(model))), change)
    old, new = _outline(model, model.config), _outline(model, config)
    moved = _moved_rows(model, old, new, change)

    # Nothing has changed so far, and nothing can be refused from here on.
    for tensor, rows in moved:
        tensor.data, tensor.grad = rows, None
    _copy_changed_numbers(model, old, new)
    setattr(model, _ADAPTED_TOKENS, change.tokens)
    if lost := _configure(configs_of(model), change):
        warnings.warn(
            f"The model's {' and '.join(sorted(lost))} named a token that was pruned, and is now None.",
            TokenmillWarning,
            stacklevel=2,
        )
    return given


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
        raise TokenmillError(
            f'Cannot load the model "{name}": {_first_line(error)}. Load it yourself, and pass it.'
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _unwrapped(model: Any) -> Any:
    """PEFT and `torch.compile` wrap a model in a module of their own."""
    from transformers import PreTrainedModel

    for module in model.modules() if hasattr(model, "modules") else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TokenmillError(f"A {type(model).__name__} is not a transformers model. Pass one, its folder or its id.")


def _check_belongs(model: Any, change: VocabularyChange) -> None:
    """Refuse a model whose tokenizer is not the one that was changed."""
    rows = getattr(model.config.get_text_config(), "vocab_size", 0)
    known = getattr(model, _ADAPTED_TOKENS, None) or _saved_tokens(model, rows)
    mismatch = f"The model does not match the tokenizer that was {change.verb} in {change.folder}"
    may_be_padded = rows % _PADDING_MULTIPLE == 0 and rows > change.old_size
    is_adapted = known == change.tokens if known else rows == change.size and not may_be_padded
    if is_adapted and change.size != change.old_size:
        raise TokenmillError(f"{mismatch}: it has been adapted to the new one already, or is another model.")
    if not _holds(rows, change):
        raise TokenmillError(
            f"{mismatch}: it has {rows:,} embeddings, and that tokenizer had {change.old_size:,} tokens. "
            "Pass the model that the tokenizer came with."
        )
    for old, new in change.new_ids.items():
        if old in known and new in change.tokens and known[old] != change.tokens[new]:
            raise TokenmillError(
                f'{mismatch}: its id {old} is "{printable(known[old])}", and in that tokenizer it was '
                f'"{printable(change.tokens[new])}". Pass the model that the tokenizer came with.'
            )


def _holds(rows: int, change: VocabularyChange) -> bool:
    """Whether so many rows suit the old tokenizer. Its last added tokens may have none, as in Gemma 3."""
    if rows < change.old_size:
        return all(change.new_ids.get(old) in change.added for old in range(rows, change.old_size))
    return rows - change.old_size <= max(_USUAL_PADDING, _MOST_PADDING_SHARE * rows * (rows % _PADDING_MULTIPLE == 0))


def _saved_tokens(model: Any, rows: int) -> dict[int, str]:
    """The vocabulary of the tokenizer.json that lies with the model, if there is one and it still fits the model."""
    name = str(getattr(model, "name_or_path", ""))
    if not name or not (path := find_model_file(name, TOKENIZER_NAME)):
        return {}
    saved = json.loads(path.read_bytes())
    added = {token["id"]: token["content"] for token in saved.get("added_tokens", [])}
    vocab = saved["model"]["vocab"]
    tokens = {i: t for t, i in vocab.items()} if isinstance(vocab, dict) else dict(enumerate(t for t, _ in vocab))
    return {} if max(tokens.keys() - added.keys(), default=0) >= rows else tokens | added


def _size_settings(configs: list[Any], change: VocabularyChange) -> list[tuple[Any, str]]:
    """The settings that count the tokenizer's tokens. Others count the codes of sound or pictures."""
    return [
        (config, name)
        for config in configs
        for name, value in vars(config).items()
        if name.endswith("n_words") or "vocab_size" in name
        if type(value) is int and _holds(value, change)
    ]


def _configure(configs: list[Any], change: VocabularyChange) -> set[str]:
    """Give the configurations the new size and ids. Returns the settings whose token was pruned."""
    if any("vocab_offset" in vars(config) for config in configs):
        raise TokenmillError("The model takes a range of ids for sound or pictures, so its ids cannot be changed.")
    mender = IdMender(change)
    mender.mend(configs)
    for config, name in _size_settings(configs, change):
        # An extension that fits into the spare rows leaves their number as it is.
        setattr(config, name, change.size if change.verb == "pruned" else max(change.size, getattr(config, name)))
    return mender.lost


def _outline(model: Any, config: Any) -> Any:
    """A model without weights. It has the shapes that `from_pretrained` will expect with this configuration."""
    import torch

    try:
        with torch.device("meta"):
            return type(model)(deepcopy(config))
    except Exception as error:  # a model's own checks raise almost any type
        raise TokenmillError(
            f"Cannot build a {type(model).__name__} from its configuration with the new vocabulary: "
            f"{_first_line(error)}. Adapt the plain transformers model, and check the token ids in its configuration."
        ) from None


def _moved_rows(model: Any, old: Any, new: Any, change: VocabularyChange) -> list[tuple[Any, Any]]:
    """Each tensor that has a row for each token, with its new content. Those grow when the vocabulary does."""
    import torch

    config = deepcopy(model.config)
    for part, name in _size_settings(with_parts(config), change):
        setattr(part, name, 2 * getattr(part, name))
    own, before, after, larger = map(_tensors, (model, old, new, _outline(model, config)))
    head = getattr(model.get_output_embeddings(), "weight", None)
    inputs = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)} - {id(head)}
    moved: dict[int, tuple[Any, Any]] = {}  # by the tensor's identity, so that tied ones stay tied
    for name, outlined in before.items():
        axes = [axis for axis, length in enumerate(outlined.shape) if length != larger[name].shape[axis]]
        if not axes or id(tensor := own.get(name)) in moved:
            continue
        if tensor is None or len(axes) > 1 or not _is_plain(tensor, outlined):
            raise TokenmillError(
                f"The model's {name} is quantized, offloaded, sharded or replaced, so its rows cannot be moved. "
                "Load the model in full and adapt it first."
            )
        [axis], share = axes, 1.0 if id(tensor) in inputs else _HEAD_SHARE
        rows = _new_rows(tensor.detach().movedim(axis, 0), after[name].shape[axis], change, share)
        moved[id(tensor)] = tensor, rows.movedim(0, axis).contiguous()
    if not moved:
        raise TokenmillError(f"A {type(model).__name__} has no rows for tokens. Pass the whole language model.")
    return list(moved.values())


def _tensors(model: Any) -> dict[str, Any]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _is_plain(tensor: Any, outlined: Any) -> bool:
    import torch

    is_whole = type(tensor.data) is torch.Tensor and not tensor.is_meta and tensor.shape == outlined.shape
    return is_whole and tensor.is_floating_point() == outlined.is_floating_point()


def _new_rows(old: Any, count: int, change: VocabularyChange, share: float) -> Any:
    """A token that had no row gets the mean of all rows. A table of integers has no means."""
    has_means = old.is_floating_point()
    centre = old[: change.old_size].mean(dim=0).float() if has_means else old[0]
    new = old.new_empty((count, *old.shape[1:]))
    new[:] = centre
    kept = {before: after for before, after in change.new_ids.items() if before < len(old)}
    if change.verb == "extended":  # training has made the spare rows unlikely
        kept |= {spare: spare for spare in range(change.size, len(old))}
    new[list(kept.values())] = old[list(kept)]
    for token_id, parts in change.parts.items():
        if parts := [part for part in parts if part < len(old)]:
            new[token_id] = centre.lerp(old[parts].float().mean(dim=0), share) if has_means else old[parts[0]]
    return new


def _copy_changed_numbers(model: Any, old: Any, new: Any) -> None:
    """Modules keep their own copies of sizes and ids, such as `out_features` and `padding_idx`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in new.named_modules(remove_duplicate=False):
        before = vars(old.get_submodule(name))
        for attribute, value in vars(module).items():
            if name in modules and type(before.get(attribute)) is int and before[attribute] != value:
                setattr(modules[name], attribute, value)
