"""What accelerate and both Lightning packages expect of a loader, in one process."""

import warnings
from importlib import import_module
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

import tokenmill
from tests.loader.samples import numbered, numbers, tiny_model, write_dataset
from tokenmill.trainers.loader.hooks import checkpointed_state


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path, numbered(20), numbered(6, seed=1))


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def synced(accelerator, loader, inside=()):
    flags = []
    for _ in loader:
        list(inside)
        with accelerator.accumulate():
            flags.append(accelerator.sync_gradients)
    return flags


def test_accumulate_steps_at_the_end_of_each_epoch(dataset, accelerator):
    loader = accelerator.prepare(tokenmill.data_loader(dataset, batch_size=4))
    validation = tokenmill.data_loader(dataset, split="validation", batch_size=4)
    assert synced(accelerator, loader) == synced(accelerator, loader, validation) == [False, False, True, False, True]
    assert synced(accelerator, accelerator.skip_first_batches(loader, 3)) == [False, True]
    next(iter(loader))
    assert not accelerator.gradient_state.in_dataloader


def test_an_accelerate_without_the_private_parts_still_gets_every_batch(dataset, accelerator, monkeypatch):
    monkeypatch.delattr(accelerate.state.GradientState, "_add_dataloader")
    assert synced(accelerator, tokenmill.data_loader(dataset, batch_size=4)) == [False, False, True, False, False]


def test_a_lightning_without_the_private_parts_is_refused_only_when_it_resumes():
    trainer = SimpleNamespace(fit_loop=SimpleNamespace(), ckpt_path=None)
    assert checkpointed_state(trainer, loader=None) is None
    trainer.ckpt_path = "last.ckpt"
    with pytest.raises(tokenmill.TokenmillError, match="batches could be repeated"):
        checkpointed_state(trainer, loader=None)


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("skipped", [0, 2, 5])
def test_skip_first_batches_gives_the_rest_of_the_epoch(dataset, accelerator, skipped, restored):
    whole, loader = (tokenmill.data_loader(dataset, batch_size=4) for _ in range(2))
    epochs = [[numbers(batch) for batch in whole] for _ in range(3)]
    loader.set_epoch(1)
    if restored:  # as after accelerator.load_state: the batches must not be skipped twice
        loader.load_state_dict(loader.state_dict() | {"step": skipped})
    rest = accelerator.skip_first_batches(loader, skipped)
    assert len(rest) == 5 - skipped
    assert [numbers(batch) for batch in rest] == epochs[1][skipped:]
    assert [numbers(batch) for batch in loader] == epochs[2]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_lightning_package_takes_the_data_module_and_keeps_the_models_hooks(dataset, package):
    lightning, seen = import_module(package), {True: [], False: []}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_model()

        def on_after_batch_transfer(self, batch, index):
            seen[self.training] += numbers(batch)
            return batch

        def training_step(self, batch):
            return self.model(**batch).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, **quiet)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(overridden.*both|both.*overridden|IterableDataset)")
        trainer.fit(Module(), tokenmill.DataModule(dataset, batch_size=4))
    assert sorted(seen[True][:20]) == sorted(seen[True][20:]) == list(range(20)) and seen[True][:20] != seen[True][20:]
    assert seen[False] == list(range(6)) * 2


@pytest.mark.parametrize(
    ("model_sizes", "accelerate_sizes", "ranks"),
    [
        ({}, {"cp_size": 2, "tp_size": 2}, [0, 0, 0, 0, 1, 1, 1, 1]),
        ({}, {"cp_size": 2}, [0, 0, 1, 1, 2, 2, 3, 3]),
        ({"pp_size": 2}, {}, [0, 1, 2, 3, 0, 1, 2, 3]),
        ({"pp_size": 2, "tp_size": 2}, {}, [0, 0, 1, 1, 0, 0, 1, 1]),
    ],
)
def test_trainer_finds_the_data_parallel_rank(dataset, tmp_path, monkeypatch, model_sizes, accelerate_sizes, ranks):
    class Trainer(tokenmill.TrainerMixin, transformers.Trainer):
        pass

    model, arguments = tiny_model(), transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = Trainer(
        model, arguments, train_dataset=tokenmill.data_loader(dataset, batch_size=1, max_length=9, pack=True)
    )
    trainer.check_packing, model.config.distributed_config = False, DistributedConfig()
    vars(model.config.distributed_config).update(model_sizes)
    monkeypatch.setattr(accelerate.Accelerator, "parallelism_config", accelerate.ParallelismConfig(**accelerate_sizes))
    monkeypatch.setenv("WORLD_SIZE", "8")
    for process, rank in enumerate(ranks):
        monkeypatch.setenv("RANK", str(process))
        assert trainer.get_train_dataloader().place == (rank, max(ranks) + 1)
    if accelerate_sizes:
        with pytest.raises(tokenmill.TokenmillError, match="Context parallelism drops the attention mask"):
            trainer.train()


@pytest.mark.parametrize("make", [tokenmill.data_loader, tokenmill.DataModule])
def test_under_lightning_the_strategy_tells_the_rank(dataset, monkeypatch, make):
    import lightning

    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"num_replicas": 2, "rank": 1})
    module, seen = lightning.LightningModule(), []
    module.training_step, module.configure_optimizers = lambda batch: seen.append(numbers(batch)), lambda: None
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=1)
    trainer.fit(module, make(dataset, batch_size=2))
    assert seen == list(map(numbers, tokenmill.data_loader(dataset, batch_size=2, rank=1, world_size=2)))
