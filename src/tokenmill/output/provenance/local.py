"""The part of a trace that stays on the machine that ran the job: paths, settings, and where dropped texts lie.

It is noted in the user's default workspace, where `show` and `report` find it by a key that the output names. Texts,
and the whole report that quotes them, are only in the job's workspace.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from tokenmill.core.workspace.files import explain_os_errors, write_atomically
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.store import Workspace, default_workspace
from tokenmill.corpus.selection.drops import Stored
from tokenmill.corpus.selection.shards import RowGroups
from tokenmill.errors import TokenmillError

_LOCAL_FORMAT = 2  # part of the trace's name: after a change, a job has to run again before its texts are shown
_STAGE = "publish"
_TRACE = f"trace-{_LOCAL_FORMAT}.json"
_REPORT, _REPORT_FOLDER = "report.json", "folder.txt"


@dataclass(frozen=True)
class LocalSource:
    settings: dict[str, object] = field(default_factory=dict)  # those that say which rows a file has, unless default
    files: dict[str, SourceFile] = field(default_factory=dict)  # by name; those with dropped rows, to be read again
    has_transform: bool = False


@dataclass(frozen=True)
class LocalTrace:
    sources: list[LocalSource]
    names: dict[int, tuple[str, ...]]  # of the files as they were given, by the place in `Trace.drops`
    texts: dict[int, Stored]  # that steps stored of what they dropped, by the place in `Trace.drops`
    shards: dict[int, tuple[RowGroups, ...]]  # as they were selected, by position; only those with dropped documents


def save_local_trace(workspace: Workspace, local: LocalTrace) -> str:
    """Returns its key. That goes into the output, which must not depend on where the workspace is."""
    content = json.dumps(to_jsonable_python(local))
    key = make_key(_TRACE, content.replace(json.dumps(str(workspace.root))[:-1], '"'))
    _note(workspace, key, _TRACE, content)
    return key


def read_local_trace(key: str | None) -> LocalTrace | None:
    """None on another machine, and after the workspace was emptied."""
    with suppress(OSError, ValueError):
        return TypeAdapter(LocalTrace).validate_python(json.loads(_noted(key, _TRACE)))
    return None


def report_key(out: str) -> str:
    """Each output has one whole report, that of its last run."""
    return make_key(_REPORT, os.path.abspath(out))


def save_report(workspace: Workspace, key: str, report: Mapping[str, object]) -> None:
    folder = _write(workspace, key, _REPORT, json.dumps(report))
    _note(workspace, key, _REPORT_FOLDER, json.dumps(str(folder)))


def report_folder(key: str | None) -> Path | None:
    """Where `save_report` wrote, if that is on this machine."""
    with suppress(OSError, ValueError):
        folder = Path(json.loads(_noted(key, _REPORT_FOLDER)))
        return folder if (folder / _REPORT).is_file() else None
    return None


def _note(workspace: Workspace, key: str, name: str, content: str) -> None:
    """The job's workspace serves if the default one cannot be written."""
    try:
        _write(Workspace.open(), key, name, content)
    except TokenmillError:
        _write(workspace, key, name, content)


def _noted(key: str | None, name: str) -> bytes:
    if not re.fullmatch("[0-9a-f]{32}", str(key)):  # an output may come from anyone
        raise ValueError(key)
    return (default_workspace().expanduser() / _STAGE / str(key) / name).read_bytes()


def _write(workspace: Workspace, key: str, name: str, content: str) -> Path:
    """Into the folder of a step that does nothing, so that it is listed and pruned like any other."""
    folder = workspace.complete(Step(name, key, lambda context: {}, stage=_STAGE)).folder
    with explain_os_errors(workspace.root, "--workspace"):
        write_atomically(folder / name, content.encode())
    return folder
