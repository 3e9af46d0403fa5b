"""Modules that take long to import, and that many runs never use although they import the code that names them."""

from importlib import import_module
from typing import Any


class LateModule:
    """Imports the module when something of it is first asked for. `importlib`'s lazy loader is not safe on threads."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that look through a module's globals ask for these
            raise AttributeError(name)
        return getattr(import_module(self._name), name)


pc: Any = LateModule("pyarrow.compute")
yaml: Any = LateModule("yaml")
