"""The loaders of a dataset as a LightningDataModule."""

import os
from typing import TYPE_CHECKING, Any

from tokenmill.dataset.documents import find_dataset, split_names
from tokenmill.loader.extras import require
from tokenmill.loader.loader import data_loader

require("lightning", "tokenmill.DataModule")

from lightning.pytorch import LightningDataModule  # noqa: E402

if TYPE_CHECKING:
    from tokenmill.loader.iterable import Loader


class DataModule(LightningDataModule):
    """The train split and, if there is one, the validation split. `options` are those of `data_loader`.

    trainer.fit(model, tokenmill.DataModule("out/dataset", batch_size=32, max_length=1024))
    """

    def __init__(self, dataset_dir: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        self._dataset_dir, self._options = dataset_dir, options

    def train_dataloader(self) -> "Loader":
        return self._loader(split="train")

    def val_dataloader(self) -> "Loader | list[Loader]":
        held_out = "validation" in split_names(find_dataset(self._dataset_dir))
        return self._loader(split="validation", shuffle=False) if held_out else []

    def _loader(self, **fixed: Any) -> "Loader":
        # Under tensor parallelism, fewer ranks share the data than there are processes.
        sharing = self.trainer.distributed_sampler_kwargs if self.trainer else None
        place = {"rank": sharing["rank"], "world_size": sharing["num_replicas"]} if sharing else {}
        return data_loader(self._dataset_dir, **(place | self._options | fixed))
