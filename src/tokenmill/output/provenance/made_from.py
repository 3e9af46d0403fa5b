"""inputs.json: the version, the settings and the very files that made an output.

It has nothing that cannot change a result, such as the time or the number of workers, so equal outputs have equal
records. The hashes are those that the run needed anyway, for the keys of its steps.
"""

import json
import os
from collections.abc import Mapping
from typing import NotRequired, TypedDict

from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.sources.fetching import FetchedFiles, source_label
from tokenmill.job import Job, Source
from tokenmill.output.provenance.privacy import shared_settings, shown_settings, without_paths
from tokenmill.settings import RunSettings
from tokenmill.version import VERSION

INPUTS_FORMAT = 1
INPUTS_NAME = "inputs.json"
_WITHOUT_EFFECT = {*RunSettings.model_fields, "shard_size"}


class InputFile(TypedDict):
    name: str
    bytes: int
    split: NotRequired[str]
    hash: NotRequired[str]
    etag: NotRequired[str]


class InputSource(TypedDict):
    name: str
    path: str
    share: float | None
    settings: dict[str, object]  # its own
    files: list[InputFile]


class Inputs(TypedDict):
    format_version: int
    tokenmill_version: str
    command: str
    settings: dict[str, object]
    tokenizer_hash: str | None  # of the tokenizer that the job was given, or that it trained like
    hub_commits: dict[str, str]
    sources: list[InputSource]
    other_files: list[InputFile]  # benchmarks, block lists and models


def inputs_record(
    command: str, job: Job, tokenizer_hash: str | None, fetched: FetchedFiles, hashes: Mapping[SourceFile, str]
) -> bytes:
    sources: list[InputSource] = [
        {
            "name": without_paths(str(source.name)),
            "path": without_paths(source_label(source, position)),
            "share": source.share,
            "settings": _settings(given) if isinstance(given, Source) else {},
            "files": [],
        }
        for position, (given, source) in enumerate(zip(job.sources, fetched.sources, strict=True))
    ]
    for file in fetched.files:
        entry: InputFile = {"name": _name(file), "bytes": file.size, "split": file.split}
        original = fetched.originals.get((file.source, file.relative))
        if original and original.etag:
            entry["etag"] = original.etag
        if original and original.size not in (None, file.size):  # only some of its columns were fetched
            entry["bytes"] = original.size or 0
        elif known := f"xxh3:{file.hash}" if file.hash else hashes.get(file):
            entry["hash"] = known
        sources[file.source]["files"].append(entry)
    others = sorted({(_name(file), file.size, hashes[file]) for file in hashes.keys() - set(fetched.files)})
    record: Inputs = {
        "format_version": INPUTS_FORMAT,
        "tokenmill_version": VERSION,
        "command": command,
        "settings": _settings(job),
        "tokenizer_hash": tokenizer_hash,
        "hub_commits": fetched.hub_commits,
        "sources": sources,
        "other_files": [{"name": name, "bytes": size, "hash": known} for name, size, known in others],
    }
    return json.dumps(record, separators=(",", ":")).encode()


def _settings(settings: Job | Source) -> dict[str, object]:
    shown = shown_settings(settings)
    return shared_settings({name: value for name, value in shown.items() if name not in _WITHOUT_EFFECT})


def _name(file: SourceFile) -> str:
    """Its path within its source, which says nothing about this machine."""
    return file.relative or os.path.basename(file.name)
