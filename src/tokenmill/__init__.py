"""From a raw text corpus to a trained tokenizer and training-ready tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.core.collector import no_collections
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.version import VERSION

if TYPE_CHECKING:
    from tokenmill.api import extend, prune, run, select, tokenize, train
    from tokenmill.job import Source
    from tokenmill.trainers.embeddings.adapting import adapt_model
    from tokenmill.trainers.exports.dispatch import export
    from tokenmill.trainers.loader.data_loader import data_loader
    from tokenmill.trainers.loader.lightning import DataModule as DataModule
    from tokenmill.trainers.loader.trainer_mixin import TrainerMixin as TrainerMixin

__version__ = VERSION

# DataModule and TrainerMixin are public too, but `from tokenmill import *` must work without PyTorch.
__all__ = [
    "Source",
    "TokenmillError",
    "TokenmillWarning",
    "adapt_model",
    "data_loader",
    "export",
    "extend",
    "prune",
    "run",
    "select",
    "tokenize",
    "train",
]

# Loaded on first use, so that `import tokenmill` and `tokenmill --help` cost nothing.
_HOMES = {
    "DataModule": "trainers.loader.lightning",
    "Source": "job",
    "TrainerMixin": "trainers.loader.trainer_mixin",
    "adapt_model": "trainers.embeddings.adapting",
    "data_loader": "trainers.loader.data_loader",
    "export": "trainers.exports.dispatch",
    "extend": "api",
    "prune": "api",
    "run": "api",
    "select": "api",
    "tokenize": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    with no_collections():
        return getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
