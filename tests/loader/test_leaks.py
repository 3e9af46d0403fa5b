"""Packed documents stay apart in a model, or the model is refused."""

import logging
import os
import random
import re
import warnings
from contextlib import suppress
from itertools import pairwise

import datasets
import numpy as np
import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import tokenmill
from tests.loader.samples import tiny_model
from tests.versions import needs
from tokenmill import TokenmillError, data_loader
from tokenmill.trainers.loader.leaks import _miniature

ROWS = datasets.Dataset.from_dict({"input_ids": [list(range(n, 2 * n + 3)) for n in range(3, 10)]})
PACKED = {"batch_size": 3, "max_length": 16, "pack": True}


@torch.no_grad()
def gap(model, batch_size=3):
    """Between the logits of a packed batch and those of its documents alone, as a share of their spread."""
    batch = data_loader(ROWS, **PACKED | {"batch_size": batch_size}).batch(0)
    ids, edges = batch["input_ids"].view(1, -1), batch["cu_seq_lens_q"].unique()
    packed = model(**{name: value for name, value in batch.items() if name != "labels"}).logits.flatten(0, 1)
    alone = torch.cat([model(input_ids=ids[:, a:b], use_cache=False).logits[0] for a, b in pairwise(edges)])
    return float((packed - alone).abs().mean() / (alone - alone.mean(0)).abs().mean())


def is_refused(model):
    try:
        data_loader(ROWS, model=model, **PACKED)
    except TokenmillError as error:
        assert "does not keep packed documents apart" in str(error)
        return True
    return False


def test_the_boundaries_are_those_of_trls_collator():
    batch = data_loader(ROWS, **PACKED).batch(0)
    starts = [[*(row == 0).nonzero().ravel().tolist(), len(row)] for row in batch["position_ids"]]
    rows = [
        {"input_ids": ids.tolist(), "seq_lengths": [b - a for a, b in pairwise(own)]}
        for ids, own in zip(batch["input_ids"], starts, strict=True)
    ]
    assert batch.pop("use_cache") is False
    torch.testing.assert_close(batch, DataCollatorForLanguageModeling(0)(rows))


@needs("transformers", "5.6.1", "FlashAttention fails for every batch")
def test_flash_attention_keeps_the_documents_of_several_rows_apart(monkeypatch):
    """Its two kernels need a GPU, so plain PyTorch stands in for them."""

    def dense(q, k, v, causal=True, softmax_scale=None):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=True, softmax_scale=None):
        return torch.cat([dense(*(x[None, a:b] for x in (q, k, v)))[0] for a, b in pairwise(cu_seqlens_q.unique())])

    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: (dense, varlen, None, None, None))
    for name in ("_loaded_implementation", "_flash_fn", "_flash_varlen_fn", "_process_flash_kwargs_fn"):
        monkeypatch.setattr(flash, name, None)
    model = tiny_model("llama").eval()
    model.config._attn_implementation = "flash_attention_2"
    assert gap(model) < 1e-4
    before = host_state()
    assert not is_refused(model) and host_state() == before


def host_state():
    loggers = {name: logging.getLogger(name).level for name in ("", "transformers", "datasets", "torch")}
    seeds = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    return list(transformers.AttentionInterface()), list(warnings.filters), dict(os.environ), loggers, seeds


@pytest.mark.parametrize(
    ("name", "settings", "leaks"),
    [("llama", {}, False), ("bloom", {}, True), ("jamba", {"num_hidden_layers": 2}, True)],
)
def test_a_large_model_is_judged_without_its_weights(name, settings, leaks):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))
    random_state, config = torch.get_rng_state(), model.config.to_dict()
    assert is_refused(model) == leaks
    assert torch.equal(torch.get_rng_state(), random_state) and model.config.to_dict() == config


class Wrapper(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.model, self._forward = tiny_model("llama"), forward

    def forward(self, **batch):
        return self._forward(self.model, batch)


def test_a_model_of_ones_own_is_tried_as_it_is():
    passing = Wrapper(lambda model, batch: model(**batch))
    assert not is_refused(passing) and passing.model.training
    assert is_refused(Wrapper(lambda model, batch: model(batch["input_ids"])))
    with pytest.raises(TokenmillError, match="Cannot tell whether Linear"):
        data_loader(ROWS, model=torch.nn.Linear(1, 1), **PACKED)
    with pytest.raises(TokenmillError, match="model cannot be a str"):
        data_loader(ROWS, model="gpt2", **PACKED)


class Trainer(tokenmill.TrainerMixin, transformers.Trainer):
    pass


def test_trainers_refuse_packing_for_a_model_that_leaks(tmp_path):
    import lightning

    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=32, hidden_size=16, n_layer=1, n_head=2))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=data_loader(ROWS, **PACKED))
    module = lightning.LightningModule()
    module.model, module.training_step, module.configure_optimizers = model, lambda batch: None, lambda: None
    for work in (
        trainer.train,
        lambda: trainer.evaluate(data_loader(ROWS, **PACKED)),
        lambda: lightning.Trainer(accelerator="cpu", barebones=True).fit(module, tokenmill.DataModule(ROWS, **PACKED)),
    ):
        with pytest.raises(TokenmillError, match="BloomForCausalLM does not keep packed documents apart"):
            work()
    assert Trainer(model, arguments, train_dataset=data_loader(ROWS, batch_size=2)).train().global_step == 1


# What the defaults of an architecture leave open, or the layers that its published models have and its defaults lack.
SETTINGS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 48},
    "xmod": {"default_language": "en_XX"},
}


@torch.no_grad()
def tiny(name):
    """The architecture, narrow and if possible with four layers. None if that does not run."""
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
    for depth in ({"num_hidden_layers": 4}, {}):
        with suppress(Exception):
            config = kind.config_class(**depth, **SETTINGS.get(name, {}))
            config.is_decoder = True
            with torch.device("meta"):
                large = kind(config)
            model = _miniature(large)
            model(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
            return model
    return None


def outcome(model):
    gaps = []
    for batch_size in (3, 1):
        with suppress(ValueError, RuntimeError):
            gaps.append(gap(model, batch_size))
    return "raises" if not gaps else "refused" if max(gaps) > 2e-4 else "apart"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_architecture_keeps_documents_apart_or_raises_or_is_refused(pytestconfig):
    found = {"apart": set(), "raises": set(), "refused": set()}
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        torch.manual_seed(0)
        if model := tiny(name):
            found[result := outcome(model)].add(name)
            assert is_refused(model) == (result == "refused"), name
            if model.config._attn_implementation != "eager":
                model.config._attn_implementation = "eager"
                assert outcome(model) == result, name
    page = (pytestconfig.rootpath / "docs/loading.md").read_text(encoding="utf-8")
    listed = {
        kind: set(re.findall(r"`([\w-]+)`", re.search(rf"\n\| {kind} \|.*", page)[0])) for kind in ("raises", "refused")
    }
    assert listed == {kind: found[kind] for kind in listed}
    assert f"The other {len(found['apart'])} " in page
