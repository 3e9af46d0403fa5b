"""From a raw text corpus to a trained tokenizer and training-ready tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.memory import importing

if TYPE_CHECKING:
    from tokenmill.api import extend, prune, run, select, tokenize, train
    from tokenmill.export.dispatch import export
    from tokenmill.job import Source
    from tokenmill.loader.lightning import DataModule as DataModule
    from tokenmill.loader.loader import data_loader
    from tokenmill.loader.trainer import TrainerMixin as TrainerMixin
    from tokenmill.models.adapting import adapt_model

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

# Importing a subpackage binds its name here, once. Doing so now keeps it from hiding the function `export` later.
import_module("tokenmill.export")
del globals()["export"]

# Loaded on first use, so that `import tokenmill` and `tokenmill --help` cost nothing.
_HOMES = {
    "DataModule": "loader.lightning",
    "Source": "job",
    "TrainerMixin": "loader.trainer",
    "adapt_model": "models.adapting",
    "data_loader": "loader.loader",
    "export": "export.dispatch",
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
    with importing():
        return getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
