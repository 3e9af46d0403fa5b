"""Loaders in transformers' Trainer, and in TRL's trainers."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.layout import PREFERENCE_COLUMNS
from tokenmill.trainers.loader.data_loader import require

require("torch", "tokenmill.TrainerMixin")

import torch  # noqa: E402
from transformers.trainer_callback import ExportableState, TrainerCallback  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

from tokenmill.tokenizer.saving import keep_as_written  # noqa: E402
from tokenmill.trainers.loader.iterable import Loader, unshared  # noqa: E402
from tokenmill.trainers.loader.leaks import check_model, inner_model, uses_flash_attention  # noqa: E402
from tokenmill.trainers.loader.ranks import sharing_of  # noqa: E402
from tokenmill.trainers.loader.state import Position, check_settings  # noqa: E402


class TrainerMixin:
    """Lets `Trainer` take tokenmill's loaders as its data sets. They set the batch size.

    class MyTrainer(tokenmill.TrainerMixin, transformers.Trainer):
        pass

    MyTrainer(model, args, train_dataset=tokenmill.data_loader("out/dataset", batch_size=32)).train()
    """

    check_packing = True  # False trusts the model to keep packed documents apart

    accelerator: Any
    args: Any
    gather_function: Any
    model: Any
    train_dataset: Any
    eval_dataset: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """TRL's trainers take only a Dataset, and read its first row. So one stands in for each loader meanwhile."""
        self._stand_ins: list[tuple[Any, Loader]] = []
        self._checked_model: Any = None
        if any(base.__module__.startswith("trl.") for base in type(self).__mro__):
            arguments = tuple(_swapped(value, self._stand_in) for value in arguments)
            options = {name: _swapped(value, self._stand_in) for name, value in options.items()}
        given = (*arguments, *options.values())
        if self._stand_ins and any(getattr(value, "precompute_ref_log_probs", False) for value in given):
            raise TokenmillError("A loader's batches hold no reference scores. Set precompute_ref_log_probs=False.")
        self._stock.__init__(*arguments, **options)
        self.train_dataset = _swapped(self.train_dataset, self._stood_for)
        self.eval_dataset = _swapped(self.eval_dataset, self._stood_for)
        keep_as_written(self.processing_class)  # type: ignore[attr-defined]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if any(base.__module__ == "transformers.trainer" for base in cls.__mro__[: cls.__mro__.index(TrainerMixin)]):
            raise TokenmillError(f"Put the mixin first: class {cls.__name__}(tokenmill.TrainerMixin, Trainer).")

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            loader = self._prepared(self.train_dataset)
            if loader.options.pack and getattr(self._parallelism, "cp_size", 1) > 1:
                raise TokenmillError(
                    "Context parallelism drops the attention mask, so packed documents would see each other. "
                    "Leave pack out; batches grouped by length have little padding."
                )
            folder = resume_from_checkpoint
            if folder is True and Path(self.args.output_dir).is_dir():
                folder = get_last_checkpoint(self.args.output_dir)
            if isinstance(folder, str | Path) and not self.args.ignore_data_skip:
                _resume(loader, Path(folder, "trainer_state.json"), self.args.gradient_accumulation_steps)
        return self._stock.train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return self._stock.get_train_dataloader()
        self._stock.remove_callback(TokenmillResumeCheck)
        self._stock.add_callback(TokenmillResumeCheck(**_identity(self._prepared(self.train_dataset))))
        return self.train_dataset

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Loader):
            return self._stock.get_resumed_dataloader(dataloader, num_batches)
        return _Rest(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        chosen = self.eval_dataset if chosen is None else chosen
        return self._prepared(chosen) if isinstance(chosen, Loader) else self._stock.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._prepared(test_dataset)
        return self._stock.get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        return dataloader.counts.rows if isinstance(dataloader, Loader) else self._stock.num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, Loader) and self.accelerator.num_processes > 1:
            # The stock gather needs batches of one size on all ranks, which it gets by repeating rows.
            # The loop puts it back when it ends.
            self.gather_function = partial(self._gather_rows, dataloader.place.rank)
            steps = self.accelerator.gather(torch.tensor([len(dataloader)], device=self.accelerator.device))
            if steps.min() != steps.max():  # the ranks would wait for each other in the last step
                dataloader, self.gather_function = unshared(dataloader), lambda tensors: tensors
        return self._stock.evaluation_loop(dataloader, *arguments, **options)

    def _gather_rows(self, rank: int, tensors: Any) -> Any:
        """Processes that have the same data-parallel `rank` have the same rows, which count once."""
        from accelerate.utils import recursively_apply

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            sizes = self.accelerator.gather(torch.tensor([[rank, len(tensor)]], device=tensor.device)).tolist()
            padded = self.accelerator.gather(self.accelerator.pad_across_processes(tensor.contiguous()))
            parts = {own: part[:size] for part, (own, size) in zip(padded.chunk(len(sizes)), sizes, strict=True)}
            return torch.cat(list(parts.values()))

        return recursively_apply(gather, tensors)

    def _prepared(self, loader: Loader) -> Loader:
        model = inner_model(self.model)
        loader.sharing = sharing_of(model, self._stock.get_tp_size(), self._parallelism)
        if loader.options.pack and self.check_packing and self._checked_model is not self.model:
            check_model(self.model)
            if self.args.n_gpu > 1 and uses_flash_attention(model):
                raise TokenmillError("DataParallel would cut up a packed batch's boundaries. Launch with torchrun.")
            self._checked_model = self.model
        return loader

    def _stand_in(self, value: Any) -> Any:
        if not isinstance(value, Loader):
            return value
        import datasets

        self._stand_ins.append((datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]}), value))
        return self._stand_ins[-1][0]

    def _stood_for(self, value: Any) -> Any:
        return next((loader for stand_in, loader in self._stand_ins if stand_in is value), value)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        """TRL tokenizes here. It is the only private part of TRL that we use. Without it, TRL treats a stand-in as
        the tokenized dataset that it is, or fails for want of a column.
        """
        if isinstance(self._stood_for(dataset), Loader):
            return dataset
        if set(PREFERENCE_COLUMNS) <= set(getattr(dataset, "column_names", None) or ()):
            limit = arguments[1].max_length  # a pair whose prompt fills the row has nothing to learn
            return dataset.filter(lambda ids: len(ids) < limit, input_columns="prompt_ids") if limit else dataset
        return self._stock._prepare_dataset(dataset, *arguments, **options)

    @property
    def _parallelism(self) -> Any:
        return getattr(self.accelerator, "parallelism_config", None)

    @property
    def _stock(self) -> Any:
        return super()


def _swapped(data: Any, swap: Callable[[Any], Any]) -> Any:
    """Trainer takes a data set, or several by name."""
    return {name: swap(own) for name, own in data.items()} if type(data) is dict else swap(data)


class _Rest:
    """An epoch without its first batches. Trainer says which epoch only after it has asked for this."""

    def __init__(self, loader: Loader, step: int) -> None:
        self._loader, self._step = loader, step

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        self._loader.load_state_dict(self._loader.state_dict() | {"step": self._step})

    def __iter__(self) -> Any:
        return iter(self._loader)


class TokenmillResumeCheck(TrainerCallback, ExportableState):
    """Trainer resumes by counting steps. This keeps, in trainer_state.json, what the count refers to."""

    def __init__(self, **identity: Any) -> None:
        self._identity = identity

    def state(self) -> dict[str, Any]:
        return {"args": self._identity, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self._identity = _identity(train_dataloader)
        state.stateful_callbacks.setdefault(type(self).__name__, self.state())


def _identity(loader: Loader) -> dict[str, Any]:
    state = loader.state_dict()
    return {
        "version": state["format_version"],
        **state["settings"],
        "changes": state["changes"],
        "number of steps": len(loader),
        "number of ranks": loader.place.world_size,
    }


def _resume(loader: Loader, path: Path, accumulated: int) -> None:
    """Load the state that the checkpoint's count of updates stands for. Trainer sets the epoch and the step later."""
    checkpoint = json.loads(path.read_bytes()) if path.is_file() else {}
    saved = (checkpoint.get("stateful_callbacks") or {}).get(TokenmillResumeCheck.__name__, {}).get("args")
    if not saved:
        return

    def position(steps: int) -> Position:
        epoch, updates = divmod(checkpoint["global_step"], -(-steps // accumulated))
        return Position(epoch, updates * accumulated)

    then, ranks = position(saved["number of steps"]), loader.place.world_size
    state = {"format_version": saved["version"], "settings": saved, "changes": saved.get("changes", []), "legs": []}
    loader.resume(state | {"epoch": then.epoch, "step": then.step, "finished": False, "world_size": ranks}, position)
    now = _identity(loader)
    names = ["number of steps"] if len(now["changes"]) == len(state["changes"]) else []
    if now["global batch"].endswith("tokens"):  # only then do the steps depend on the number of ranks
        names.insert(0, "number of ranks")
    check_settings(saved, {name: now[name] for name in names})
