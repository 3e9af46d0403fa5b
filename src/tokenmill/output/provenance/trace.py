"""The trace of a run: what is needed to follow any row from its file to the output, and how it is stored.

It is the list of the run's `Drops`, with what each shard gives to each split. It lies in OUT/.provenance/PART/, where
trace.json names its other files by relative names. The folder is hidden so that OUT can still be read as a source or
by `datasets`. An output is shared, so the trace holds no text, no setting and no absolute path: local.py has those.
"""

import json
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tokenmill.core.places.manifests import content_hash
from tokenmill.corpus.selection.drops import Drops, Stored
from tokenmill.corpus.selection.shards import Mask
from tokenmill.errors import TokenmillError

TRACE_FORMAT = 2
FOLDER = ".provenance"
TOKENIZER_FILE = "tokenizer.json"
_INDEX = "trace.json"
_FILE = "$file"

Index = dict[str, Any]  # trace.json or an object in it, of any format and not yet checked


@dataclass(frozen=True)
class ShardTrace:
    """A shard as it was selected: a stretch of the rows that one step of selection kept."""

    selected: int  # that step's place in `Trace.drops`
    first_document: int
    documents: int


@dataclass(frozen=True)
class SplitPart:
    """What one shard gives to a split: the documents of the mask that no step has dropped."""

    shard: int
    rows: int
    mask: Mask | None = None


@dataclass(frozen=True)
class Trace:
    sources: list[str]
    drops: list[Drops]  # selection's come first, in the order of the files
    shards: dict[int, ShardTrace]  # by position in the corpus
    splits: dict[str, list[SplitPart]]
    tokenizer_hash: str | None = None  # of the tokenizer.json that was written with the dataset
    local_key: str | None = None  # under which the machine that ran the job has the rest
    format_version: int = TRACE_FORMAT


def trace_files(trace: Trace, part: str) -> dict[str, Stored]:
    """The files that store `trace` beside the output `part`. The index comes last.

    They are named by their content, so that a new source file changes no other's.
    """
    names: dict[Stored, str] = {}

    def stored(value: Any) -> Any:
        if not is_dataclass(value):
            raise TypeError(value)
        fields = {name: item for name, item in vars(value).items() if item not in (None, {}) and name != "texts"}
        for name, item in fields.items():
            if isinstance(item, Path | bytes):
                fields[name] = {_FILE: names.setdefault(item, f"{content_hash(item)}.{name}")}
        return fields

    index = json.dumps(trace, default=stored, separators=(",", ":")).encode()
    return {f"{FOLDER}/{part}/{name}": content for content, name in (names | {index: _INDEX}).items()}


def read_index(folder: Path) -> Index | None:
    """The trace in this folder as JSON values, with the paths of its files. None if there is none."""
    if not (folder / _INDEX).exists():
        return None

    def located(value: Index) -> Any:
        return folder / Path(value[_FILE]).name if list(value) == [_FILE] else value

    index: Index = json.loads((folder / _INDEX).read_bytes(), object_hook=located)
    if index["format_version"] > TRACE_FORMAT:
        raise TokenmillError(f"{folder} was written by a later tokenmill. Upgrade to read it.")
    return index


def parse_trace(index: Index) -> Trace:
    return TypeAdapter(Trace).validate_python(index)
