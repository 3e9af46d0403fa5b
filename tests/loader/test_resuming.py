"""Lightning and transformers' Trainer go on at the batch at which they saved a checkpoint."""

import json
import logging

import lightning
import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import tokenmill
from tests.loader.samples import numbered, numbers, tiny_model, write_dataset, write_sources

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


class Recorder(lightning.LightningModule):
    def __init__(self, estimates):
        super().__init__()
        self.layer, self.estimates, self.seen = torch.nn.Linear(1, 1), estimates, []

    def training_step(self, batch):
        self.seen.append(numbers(batch))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(folder, data, estimates=False, checkpoint=None, **limits):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    saved = {"save_top_k": -1, "auto_insert_metric_name": False}
    savers = [ModelCheckpoint(folder, "step-{step}", every_n_train_steps=1, **saved)]
    savers.append(ModelCheckpoint(folder, "epoch-{step}", **saved))
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options = {"enable_checkpointing": False} if checkpoint else {"callbacks": savers}
    trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options, **limits)
    trainer.fit(module := Recorder(estimates), data, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
    return module.seen


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("end", ["max_epochs", "max_steps"])
def test_lightning_resumes_at_the_saved_batch(tmp_path, estimates, validates, limit, end):
    dataset, steps = write_dataset(tmp_path, numbered(10), numbered(2)), limit or 5
    limits = {"limit_train_batches": limit, end: 3 if end == "max_epochs" else 3 * steps}
    make = tokenmill.DataModule if validates else tokenmill.data_loader
    whole = fit(tmp_path, make(dataset, batch_size=2), estimates, **limits)
    assert len(whole) == 3 * steps
    for name in ("step-2", f"step-{steps}", f"step-{steps + 1}", f"epoch-{steps}"):
        resumed = fit(tmp_path, make(dataset, batch_size=2), estimates, name, **limits)
        assert resumed == whole[int(name.split("-")[1]) :], name


@pytest.fixture
def sources(tmp_path):
    return write_sources(tmp_path, {"web": [4] * 40, "code": [4] * 40}, {"web": 0.9, "code": 0.1}, eos_id=80)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("name", ["step-3", "epoch-5"])
def test_lightning_goes_on_under_another_mix_without_a_repeat(tmp_path, sources, name):
    options = {"batch_size": 4, "epoch_tokens": 80}
    before = fit(tmp_path, tokenmill.DataModule(sources, **options), max_epochs=1)[: int(name[-1])]
    after = fit(tmp_path, tokenmill.DataModule(sources, mix="web=0.5,code=0.5", **options), True, name, max_epochs=3)
    assert len(np.unique(before + after)) == 60


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_lightning_sizes_its_schedule_by_the_resumed_run_and_refuses_another_order(tmp_path):
    dataset, options = write_dataset(tmp_path, numbered(12, most=4)), {"batch_size": 1, "max_length": 4, "pack": True}
    whole = fit(tmp_path, tokenmill.data_loader(dataset, add_eos=False, **options), True, max_epochs=2)
    module = Recorder(estimates=True)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=2)
    trainer.fit(module, tokenmill.data_loader(dataset, **options), ckpt_path=tmp_path / "step-2.ckpt")
    assert module.seen == whole[2:] and trainer.estimated_stepping_batches == len(whole)
    with pytest.raises(tokenmill.TokenmillError, match="seed was 0"):
        fit(tmp_path, tokenmill.data_loader(dataset, seed=1, **options), True, "step-2", max_epochs=2)


class Trainer(tokenmill.TrainerMixin, transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        self.seen.append(inputs["input_ids"].tolist())
        return super().compute_loss(model, inputs, **options)


def train(folder, loader, steps, checkpoint=None):
    quiet = {"use_cpu": True, "disable_tqdm": True, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(folder / "run", max_steps=steps, save_steps=2, **quiet)
    trainer = Trainer(tiny_model(), arguments, train_dataset=loader)
    trainer.seen = []
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.seen


@pytest.mark.parametrize("epoch_tokens", [80, 48])
def test_trainer_goes_on_under_another_mix_and_resumes_again(tmp_path, sources, epoch_tokens):
    def annealing():
        return tokenmill.data_loader(sources, batch_size=2, mix="web=0.5,code=0.5", epoch_tokens=epoch_tokens)

    before = train(tmp_path, tokenmill.data_loader(sources, batch_size=2, epoch_tokens=80), 4)
    after = train(tmp_path, annealing(), 12, checkpoint=True)
    assert len(np.unique(before + after)) == 48 and (np.array(after) >= 40).mean() == 0.5
    assert train(tmp_path, annealing(), 12, str(tmp_path / "run/checkpoint-8")) == after[8:]


def test_trainer_resumes_a_packed_run_that_began_without_eos(tmp_path):
    dataset, options = write_dataset(tmp_path, numbered(12)), {"batch_size": 2, "max_length": 16, "pack": True}
    whole = train(tmp_path, tokenmill.data_loader(dataset, add_eos=False, **options), 7)
    path = tmp_path / "run/checkpoint-2/trainer_state.json"
    state = json.loads(path.read_text())
    saved = state["stateful_callbacks"]["TokenmillResumeCheck"]["args"]
    del saved["changes"], saved["number of ranks"]  # as format 1 had it
    saved["version"] = 1
    path.write_text(json.dumps(state))
    assert train(tmp_path, tokenmill.data_loader(dataset, **options), 7, str(path.parent)) == whole[4:]
    with pytest.raises(tokenmill.TokenmillError, match="add_eos was False"):
        train(tmp_path, tokenmill.data_loader(dataset, add_eos=True, **options), 7, str(path.parent))
