"""Moved to folder_store.py. This goes with its last importer."""

from collections.abc import Mapping
from pathlib import Path

from tokenmill.core.places.folder_store import FolderStore
from tokenmill.core.places.replacement import Outputs as Outputs
from tokenmill.core.places.replacement import Update


def publish(out: Path, parts: Mapping[str, Outputs]) -> None:
    FolderStore(out).publish(Update(parts))


def published(out: Path) -> dict[str, str]:
    return {name: claim.part for name, claim in FolderStore(out).claims().items()}
