"""Trains in every framework on two processes, and records what the model saw: python -m tests.loader.two_ranks DIR

DIR/dataset holds `numbered` documents. Each rank writes DIR/rank-N.json.
"""

import json
import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import tokenmill
from tests.loader.samples import numbers, tiny_model

EPOCHS = 3
BATCH_SIZE = 4
MAX_TOKENS = 192


class Watched:
    """A model, and the documents of the batches that it was given."""

    def __init__(self):
        self.model, self.seen = tiny_model("llama"), {"train": [], "validation": []}
        self.model.register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, model, _, batch):
        self.seen["train" if torch.is_grad_enabled() else "validation"].append(numbers(batch))

    def result(self, **more):
        return {**self.seen, "weights": sum(p.double().square().sum().item() for p in self.model.parameters()), **more}


def plain_ddp(loader):
    watched = Watched()
    model = torch.nn.parallel.DistributedDataParallel(watched.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(EPOCHS):
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return watched.result()


def with_accelerate(loader):
    watched, accelerator = Watched(), accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.SGD(watched.model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(watched.model, optimizer, loader)
    for _ in range(EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return watched.result()


def learning_rates(loader, others, epochs, factor):
    """Of each step of accelerate's loop, and the refusal that ended it, if any."""
    accelerator, optimizer = accelerate.Accelerator(cpu=True), torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, epochs * len(loader) * factor)
    optimizer, loader, schedule = accelerator.prepare(optimizer, loader, schedule)
    rates = []
    try:
        for _ in range(epochs):
            for _ in loader:
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                schedule.step()
            list(others)
    except tokenmill.TokenmillError as error:
        return rates, str(error)
    return rates, None


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(data, checkpoint=None, callbacks=(), save_to=None, **limits):
    watched = Watched()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **(limits or {"max_epochs": EPOCHS}),
        **quiet,
    )
    trainer.fit(Module(watched.model), data, ckpt_path=checkpoint)
    if save_to:
        trainer.save_checkpoint(save_to)
    return watched.result()


def lightning_with_resumes(folder, make_data):
    """Resumes from the middle and the end of an epoch, and from where max_steps stopped a run."""
    by_step = ModelCheckpoint(
        folder, "step-{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False
    )
    by_epoch = ModelCheckpoint(folder, "epoch-{step}", save_top_k=-1, auto_insert_metric_name=False)
    whole = with_lightning(make_data(), callbacks=[by_step, by_epoch])
    steps = len(whole["train"]) // EPOCHS
    with_lightning(make_data(), max_steps=steps + 2, save_to=folder / f"stopped-{steps + 2}.ckpt")
    names = ["step-2", f"step-{steps}", f"step-{steps + 1}", f"epoch-{2 * steps}"]
    resumed = {name: with_lightning(make_data(), folder / f"{name}.ckpt") for name in names}
    for name in (f"epoch-{steps}", f"stopped-{steps + 2}"):
        resumed[name] = with_lightning(make_data(), folder / f"{name}.ckpt", max_steps=EPOCHS * steps)
    return whole | {"resumed": resumed}


class Trainer(tokenmill.TrainerMixin, transformers.Trainer):
    pass


def make_trainer(folder, watched, loader, **options):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        save_steps=1,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo",
    )
    return Trainer(watched.model, arguments, train_dataset=loader, **options)


def with_trainer(folder, loader, checkpoint=None):
    watched = Watched()
    make_trainer(folder, watched, loader).train(checkpoint)
    return watched.result()


def trainer_with_resumes(folder, make_loader):
    whole = with_trainer(folder, make_loader())
    steps = len(whole["train"]) // EPOCHS
    updates = -(-steps // 2)
    resumed = {
        f"step-{batches}": with_trainer(folder / "resumed", make_loader(), str(folder / f"checkpoint-{update}"))
        for update, batches in [(1, 2), (updates, steps), (updates + 1, steps + 2)]
    }
    try:
        refusal = with_trainer(folder / "resumed", make_loader(seed=1), str(folder / "checkpoint-1"))
    except tokenmill.TokenmillError as error:
        refusal = str(error)
    return whole | {"resumed": resumed, "refusal": refusal}


def trainer_predictions(folder, loader):
    trainer = make_trainer(folder, Watched(), None, eval_dataset=loader)
    predicted = numbers({"input_ids": trainer.predict(loader).label_ids})
    return {"predicted": predicted, "loss": trainer.evaluate()["eval_loss"]}


def tensor_parallel(folder, loader):
    """The rows that each half of one model gets. accelerate knows tensor parallelism only on GPUs."""
    from transformers.distributed import DistributedConfig

    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None
    accelerate.state.AcceleratorState._reset_state()
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model", distributed_config=DistributedConfig(2))
    given = list(map(numbers, loader(model=model)))
    trainer = Trainer(
        model, transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no"), train_dataset=loader()
    )
    gathered = trainer._gather_rows(trainer.get_train_dataloader().place.rank, torch.arange(3)).tolist()
    return {"model=": given, "trainer": list(map(numbers, trainer.get_train_dataloader())), "gathered": gathered}


def run_rank(rank, folder, early_loaders):
    torch.set_num_threads(1)
    dataset = folder / "dataset"
    torch.distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), timedelta(seconds=240), world_size=2, rank=rank
    )

    def loader(**options):
        return tokenmill.data_loader(dataset, **({"batch_size": BATCH_SIZE} | options))

    results = {"ddp": plain_ddp(early_loaders[0])}
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    results |= {
        "lightning, made early": with_lightning(early_loaders[1]),
        "lightning": lightning_with_resumes(folder / "lightning", loader),
        "data module": lightning_with_resumes(
            folder / "module", lambda: tokenmill.DataModule(dataset, max_tokens=MAX_TOKENS)
        ),
        "accelerate": with_accelerate(loader()),
        "rates": [
            learning_rates(loader(), loader(batch_size=9), epochs, factor)
            for epochs, factor in [(3, 2), (3, 1), (2, 1)]
        ],
        "trainer": trainer_with_resumes(folder / "trainer", loader),
        "predictions": [trainer_predictions(folder, loader(split="validation", batch_size=size)) for size in (1, 3)],
        "tensor parallel": tensor_parallel(folder, loader),
    }
    (folder / f"rank-{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


def main(folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    tiny_model("llama").save_pretrained(folder / "model")  # forking after the imports pays for them once
    early_loaders = [tokenmill.data_loader(folder / "dataset", batch_size=BATCH_SIZE) for _ in range(2)]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, folder, early_loaders), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
