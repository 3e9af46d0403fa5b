"""Loaders in transformers' Trainer."""

from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.loader.loader import require

require("torch", "tokenmill.TrainerMixin")

import torch  # noqa: E402
from transformers.trainer_callback import ExportableState, TrainerCallback  # noqa: E402

from tokenmill.loader.iterable import Loader, unshared  # noqa: E402
from tokenmill.loader.state import check_settings  # noqa: E402


class TrainerMixin:
    """Lets `Trainer` take tokenmill's loaders as its data sets. They set the batch size.

    class MyTrainer(tokenmill.TrainerMixin, transformers.Trainer):
        pass

    MyTrainer(model, args, train_dataset=tokenmill.data_loader("out/dataset", batch_size=32)).train()
    """

    accelerator: Any
    train_dataset: Any
    eval_dataset: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if any(base.__module__ == "transformers.trainer" for base in cls.__mro__[: cls.__mro__.index(TrainerMixin)]):
            raise TokenmillError(f"Put the mixin first: class {cls.__name__}(tokenmill.TrainerMixin, Trainer).")

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return self._stock.get_train_dataloader()
        self._stock.remove_callback(TokenmillResumeCheck)
        self._stock.add_callback(TokenmillResumeCheck(**_identity(self.train_dataset)))
        return self.train_dataset

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Loader):
            return self._stock.get_resumed_dataloader(dataloader, num_batches)
        return _Rest(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        chosen = self.eval_dataset if chosen is None else chosen
        return chosen if isinstance(chosen, Loader) else self._stock.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else self._stock.get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        return dataloader.counts.rows if isinstance(dataloader, Loader) else self._stock.num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, Loader) and self.accelerator.num_processes > 1:
            # The stock gather needs batches of one size on all ranks, which it gets by repeating rows.
            # The loop puts it back when it ends.
            self.gather_function = self._gather_rows
            steps = self.accelerator.gather(torch.tensor([len(dataloader)], device=self.accelerator.device))
            if steps.min() != steps.max():  # the ranks would wait for each other in the last step
                dataloader, self.gather_function = unshared(dataloader), lambda tensors: tensors
        return self._stock.evaluation_loop(dataloader, *arguments, **options)

    def _gather_rows(self, tensors: Any) -> Any:
        from accelerate.utils import recursively_apply

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            sizes = self.accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
            padded = self.accelerator.gather(self.accelerator.pad_across_processes(tensor.contiguous()))
            return torch.cat([part[:size] for part, size in zip(padded.chunk(len(sizes)), sizes, strict=True)])

        return recursively_apply(gather, tensors)

    @property
    def _stock(self) -> Any:
        return super()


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
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        if not args.ignore_data_skip:
            check_settings(saved["args"], self._identity)


def _identity(loader: Loader) -> dict[str, Any]:
    state = loader.state_dict()
    identity = {"version": state["format_version"], **state["settings"], "number of steps": len(loader)}
    if identity["global batch"].endswith("tokens"):  # only then do the steps depend on the number of ranks
        identity["number of ranks"] = loader.place.world_size
    return identity
