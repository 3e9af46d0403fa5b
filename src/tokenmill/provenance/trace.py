"""The trace of a run: what is needed to follow any row from its file to the output, and how it is stored.

A row passes three sieves, each of which has one verdict for every row that reaches it:

    rows of the files --selection--> documents --masks--> members of a split --tokenizing--> rows of the output

The trace holds those verdicts, and the rows' origins as runs. It lies in OUT/.provenance/PART/, where trace.json names
its other files by relative names. The folder is hidden so that OUT can still be read as a source or by `datasets`.
"""

import json
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tokenmill.errors import TokenmillError
from tokenmill.selection.drops import Drops, Stored
from tokenmill.selection.origins import RowLog

TRACE_FORMAT = 1
FOLDER = ".provenance"
TOKENIZER_FILE = "tokenizer.json"
_INDEX = "trace.json"
_FILE = "$file"


@dataclass(frozen=True)
class ShardTrace:
    """A shard, before any mask: a stretch of the documents that one log's rows gave."""

    log: int
    first_document: int
    documents: int
    mask: Path | None = None  # one byte for each document; a key of `Trace.reasons` means that it was dropped
    originals: Path | None = None  # for each copy: its document, and the shard and document of its original
    texts: Stored | None = None  # of some documents that the mask dropped


@dataclass(frozen=True)
class SplitPart:
    """What one shard gives to a split."""

    shard: int
    roles: tuple[int, ...] | None  # the mask's bytes that belong to the split; None for all documents
    drops: Drops  # of tokenizing


@dataclass(frozen=True)
class LocalFile:
    """Where a file lay, so that a dropped text that was not stored can be read again."""

    path: str
    size: int
    modified_ns: int | None  # None for a download, which never changes


@dataclass(frozen=True)
class SourceTrace:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)  # those of selection that differ from the defaults
    files: dict[str, LocalFile] = field(default_factory=dict)  # by name; only those with dropped rows
    has_transform: bool = False


@dataclass(frozen=True)
class Trace:
    sources: list[SourceTrace]
    logs: list[RowLog]
    shards: dict[int, ShardTrace]  # by position in the corpus
    splits: dict[str, list[SplitPart]]
    reasons: dict[int, str]  # of the masks
    tokenizer_hash: str | None = None  # of the tokenizer.json that was written with the dataset
    format_version: int = TRACE_FORMAT


def trace_files(trace: Trace, part: str, with_texts: bool = True) -> dict[str, Stored]:
    """The files that store `trace` beside the output `part`. The index comes last.

    Without texts, they hold nothing that the user chose to drop, and do not say where the files lie on this machine.
    """
    files: dict[str, Stored] = {}

    def stored(value: Any) -> Any:
        if not is_dataclass(value):
            raise TypeError(value)
        fields = {name: item for name, item in vars(value).items() if with_texts or name != "texts"}
        if isinstance(value, SourceTrace) and not with_texts:
            del fields["files"]
        for name, item in fields.items():
            if isinstance(item, Path | bytes):
                fields[name] = {_FILE: f"{len(files):05}.{name}"}
                files[fields[name][_FILE]] = item
        return fields

    index = json.dumps(trace, default=stored, separators=(",", ":")).encode()
    return {f"{FOLDER}/{part}/{name}": content for name, content in (files | {_INDEX: index}).items()}


def read_trace(out: Path, part: str) -> Trace | None:
    """None if `out` has none, as when an earlier version of tokenmill wrote it."""
    folder = out / FOLDER / part
    if not (folder / _INDEX).exists():
        return None

    def located(value: dict[str, Any]) -> Any:
        return folder / Path(value[_FILE]).name if list(value) == [_FILE] else value

    try:
        index = json.loads((folder / _INDEX).read_bytes(), object_hook=located)
        if index["format_version"] > TRACE_FORMAT:
            raise TokenmillError(f"{folder} was written by a later tokenmill. Upgrade to read it.")
        return TypeAdapter(Trace).validate_python(index)
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder) from None


def damaged(folder: Path) -> TokenmillError:
    return TokenmillError(f"{folder} is incomplete or damaged. Run the job again to write it: finished work is cached.")
