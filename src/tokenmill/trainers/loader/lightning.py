"""The loaders of a dataset as a LightningDataModule, for both `lightning` and `pytorch_lightning`."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tokenmill.trainers.loader.data_loader import data_loader, require
from tokenmill.trainers.loader.opening import resolve_dataset, splits_of

# The two packages are copies of each other, and each Trainer takes only instances of its own class.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
if not _PACKAGES or not find_spec("torch"):
    require("lightning", "tokenmill.DataModule")
_BASES = [import_module(name).LightningDataModule for name in _PACKAGES]

if TYPE_CHECKING:
    from tokenmill.trainers.loader.iterable import Loader


class DataModule(*_BASES):  # type: ignore[misc]
    """The splits of a dataset, as Lightning asks for them. `options` are those of `data_loader`.

    trainer.fit(model, tokenmill.DataModule("out/dataset", batch_size=32, max_length=1024))
    """

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__()
        self._dataset, self._options = dataset, options

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        """A Trainer takes any hook that is not its own package's for one that we overrode, and calls it in place of
        the model's. So each hook that nobody overrode becomes that of the Trainer's package.
        """
        self._trainer = trainer
        for package, base in zip(_PACKAGES, _BASES, strict=True):
            if len(_BASES) > 1 and isinstance(trainer, import_module(package).Trainer):
                for name, hook in inspect.getmembers(base, inspect.isfunction):
                    is_stock = getattr(type(self), name) is getattr(_BASES[0], name, None)
                    if is_stock and not name.startswith("_") and name != "load_from_checkpoint":
                        setattr(self, name, hook.__get__(self))

    def train_dataloader(self) -> "Loader":
        return self._loader(split="train")

    def val_dataloader(self) -> "Loader | list[Loader]":
        return self._held_out("validation")

    def test_dataloader(self) -> "Loader | list[Loader]":
        return self._held_out("test")

    def _held_out(self, split: str) -> "Loader | list[Loader]":
        """Each row once, in order, whatever the training mix is."""
        if split not in splits_of(resolve_dataset(self._dataset)):
            return []
        return self._loader(split=split, shuffle=None, mix=None, epoch_tokens=None, phases=None)

    def _loader(self, **fixed: Any) -> "Loader":
        # Under tensor parallelism, fewer ranks share the data than there are processes.
        sharing = self.trainer.distributed_sampler_kwargs if self.trainer else None
        place = {"rank": sharing["rank"], "world_size": sharing["num_replicas"]} if sharing else {}
        return data_loader(self._dataset, **(place | self._options | fixed))
