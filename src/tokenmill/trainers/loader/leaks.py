"""Whether a model keeps the documents of a packed batch apart.

The check is of the result: each document must get the logits that it has alone. It runs on a miniature of the model,
which has the same class, layers and settings, but is narrow and has random weights. So it costs about a second on the
CPU, leaves the model untouched, and works for one that is sharded or on the meta device.

All that we use of the private parts of transformers' models is here. pyproject.toml caps its version.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tokenmill.errors import TokenmillError
from tokenmill.trainers.loader.collating import boundaries
from tokenmill.trainers.loader.prefetching import as_tensors

_ENDS, _ROW_WIDTHS = (5, 12, 16, 24), (12, 24)  # four documents, in two rows and in one
_MOST_PARAMETERS = 80_000_000
_FLASH_REFERENCE = "tokenmill_flash_reference"
_WRAPPERS = ("peft.", "torch.", "deepspeed.")  # they pass every keyword on

# What a miniature has at most of each setting whose name ends like this.
_MOST = {
    ("vocab_size", "vocab_size_per_layer_input"): 128,
    (
        "intermediate_size",
        "intermediate_size_mlp",
        "ffn_dim",
        "ffn_hidden_size",
        "dim_ff",
        "n_inner",
        "d_ff",
        "dff",
    ): 32,
    ("lora_rank",): 32,
    ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx"): 4096,
    ("chunk_size",): 32,
}
_WIDTHS = (
    "hidden_size",
    "d_model",
    "n_embd",
    "n_embed",
    "emb_dim",
    "embedding_size",
    "embedding_dim",
    "lru_width",
    "word_embed_proj_dim",
    "mamba_d_ssm",
    "attention_hidden_size",
)
_HEADS = ("heads", "n_head", "num_query_groups", "n_groups")
_MAIN_HEADS = ("num_attention_heads", "decoder_attention_heads", "attention_heads", "n_head", "n_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def inner_model(model: Any) -> Any:
    """The transformers model in a wrapper such as DDP or PEFT's. Any other model is returned as it is."""
    if not isinstance(model, torch.nn.Module):
        raise TokenmillError(f"model cannot be a {type(model).__name__}. Give the PyTorch model that gets the batches.")
    return next(filter(_is_of_transformers, model.modules()), model)


def uses_flash_attention(model: Any) -> bool:
    return "flash" in _attention_of(model)


def _attention_of(model: Any) -> str:
    return getattr(getattr(model, "config", None), "_attn_implementation", None) or "eager"


def check_model(model: Any, run_it: bool = True) -> None:
    """Refuse a model in which packed documents would see each other. One that raises on such a batch passes.

    With `run_it`, the model itself is tried where no miniature can stand for it.
    """
    inner, leaks = inner_model(model), None
    with _undisturbed():
        if _is_of_transformers(inner):
            # There is no telling how a configuration that was shrunk fails.
            with suppress(Exception), _flash_stand_in():
                leaks = _leaks(_miniature(inner))
        is_own_wrapper = inner is not model and not type(model).__module__.startswith(_WRAPPERS)
        if run_it and (leaks is None or (is_own_wrapper and not leaks)) and _is_whole(model):
            with suppress(Exception), _evaluating(model):
                leaks = _leaks(model)
    remedy = "Leave pack out; batches grouped by length have little padding."
    if leaks:
        raise TokenmillError(
            f"{type(inner).__name__} does not keep packed documents apart: in a trial, they got other logits than "
            f"they have alone. {remedy}"
        )
    if leaks is None and run_it:
        raise TokenmillError(
            f"Cannot tell whether {type(inner).__name__} keeps packed documents apart: a trial on the keyword "
            f"input_ids gave no logits. {remedy} If you know that it does, leave out data_loader's model, and set "
            "check_packing = False in a Trainer's class."
        )


def _leaks(model: Any) -> bool:
    """Raises if the model cannot be run on single documents."""
    weights = next(model.parameters())
    ids = (torch.arange(_ENDS[-1], device=weights.device) * 7 % _ENDS[-1]) + 3
    plain = {"use_cache": False} if _is_of_transformers(model) else {}
    alone = torch.cat([_logits(model(input_ids=ids[None, a:b], **plain)) for a, b in pairwise((0, *_ENDS))])
    if not alone.isfinite().all() or not alone.std():
        raise ValueError("The logits say nothing.")
    is_exact = weights.dtype in (torch.float32, torch.float64) and weights.device.type == "cpu"
    tolerance = (alone - alone.mean(dim=0)).abs().mean() * (2e-4 if is_exact else 0.1)
    for width in _ROW_WIDTHS:
        batch = as_tensors(boundaries(np.array(_ENDS), width))
        batch = {name: value.to(weights.device) if torch.is_tensor(value) else value for name, value in batch.items()}
        with suppress(Exception):  # hybrid models raise where they lack the kernels, and will do so in training
            if not (_logits(model(input_ids=ids.view(-1, width), **batch)) - alone).abs().mean() <= tolerance:
                return True
    return False


def _logits(output: Any) -> torch.Tensor:
    """One row for each token."""
    logits = output if torch.is_tensor(output) else output["logits"] if "logits" in output else output[0]
    return logits.float().flatten(0, 1)


def _miniature(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    config._attn_implementation = "sdpa" if _attention_of(model) == "sdpa" else "eager"
    config._experts_implementation = "eager"
    if _parameters(type(model), config) > _MOST_PARAMETERS // 16:
        _shrink(config)
        if _parameters(type(model), config) > _MOST_PARAMETERS:
            raise ValueError("The miniature would be too large.")
    with torch.device("cpu"):
        small = type(model)(config).float().eval()
    for weights in small.parameters():  # a layer that starts at zero would hide what goes through it
        if weights.ndim > 1:
            weights.normal_(0, min(weights.shape[-1], small.get_input_embeddings().weight.shape[-1]) ** -0.5 / 2)
        elif not weights.any():
            weights.normal_(0, 0.2)
    if uses_flash_attention(model):
        small.config._attn_implementation = _FLASH_REFERENCE
    return small


def _parameters(kind: Any, config: Any) -> int:
    with torch.device("meta"):
        return sum(weights.numel() for weights in kind(copy.deepcopy(config)).parameters())


def _shrink(config: Any) -> None:
    """The width and the heads shrink by one factor, since many settings depend on the size of a head."""
    values = {name: value for name, value in vars(config).items() if type(value) is int}
    heads = next((values[name] for name in _MAIN_HEADS if name in values), 1)
    width = next((values[name] for name in _WIDTHS if name in values), 0)
    factor = heads // 2 if heads % 2 == 0 else heads if heads > 1 else max(width // 64, 1)
    for name, value in vars(config).items():
        most = next((most for endings, most in _MOST.items() if name.endswith(endings)), None)
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            _shrink(value)
        elif name in _WIDTHS and name in values:
            vars(config)[name] = value // factor
        elif name.endswith(_HEADS) and name in values:
            vars(config)[name] = max(value // factor, 1)
        elif most and name in values:
            vars(config)[name] = min(value, most)
        elif name.endswith("token_id") and name in values:
            vars(config)[name] = value if value < 3 else 0
        elif name.endswith(_EXPERTS) and name in values:
            vars(config)[name] = min(value, 16)


@contextmanager
def _flash_stand_in() -> Iterator[None]:
    """transformers finds an attention function by its name, and has no public way to forget one."""
    from transformers import AttentionInterface

    AttentionInterface.register(_FLASH_REFERENCE, _flash_reference)
    try:
        yield
    finally:
        AttentionInterface._global_mapping.pop(_FLASH_REFERENCE, None)


def _flash_reference(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """FlashAttention needs a GPU. This sees the boundaries that it would see: only those of `cu_seq_lens_q`."""
    rows, heads, width = query.shape[:3]
    key, value = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (key, value))
    seen = torch.ones(width, width, dtype=torch.bool).tril().expand(rows, 1, -1, -1)
    if (edges := options.get("cu_seq_lens_q")) is not None:
        sequences = torch.bucketize(torch.arange(rows * width), edges, right=True).view(rows, 1, width)
        seen = seen & (sequences[..., None] == sequences[..., None, :])
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2).contiguous(), None


def _is_of_transformers(module: Any) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def _is_whole(model: Any) -> bool:
    """Running a sharded model would wait for the other ranks, and might change how it is laid out."""
    sharded = any("FSDP" in type(own).__name__ or "Parallel" in type(own).__name__ for own in model.modules())
    return not sharded and all(
        weights.numel() and not weights.is_meta and not hasattr(weights, "device_mesh")
        for weights in model.parameters()
    )


@contextmanager
def _undisturbed() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
