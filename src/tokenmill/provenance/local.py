"""The part of a trace that stays on the machine that ran the job: paths, settings, and where dropped texts lie.

It is kept in the job's workspace and in the user's default one, where `show` and `report` find it by the key that the
output names. Texts, and the whole report that quotes them, are only in the job's.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from tokenmill.errors import TokenmillError
from tokenmill.selection.drops import Stored
from tokenmill.selection.shards import RowGroups
from tokenmill.workspace.files import explain_os_errors, write_atomically
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.steps import Step, StepContext
from tokenmill.workspace.store import Workspace, default_workspace

_LOCAL_FORMAT = 1  # part of the trace's name: after a change, a job has to run again before its texts are shown
_STAGE = "publish"
_TRACE = f"trace-{_LOCAL_FORMAT}.json"
_REPORT = "report.json"


@dataclass(frozen=True)
class LocalFile:
    """Where a file lay, so that a dropped text can be read again."""

    path: str
    size: int
    modified_ns: int | None  # None for a download, which never changes


@dataclass(frozen=True)
class LocalSource:
    settings: dict[str, Any] = field(default_factory=dict)  # those of selection that differ from the defaults
    files: dict[str, LocalFile] = field(default_factory=dict)  # by name; only those with dropped rows
    has_transform: bool = False


@dataclass(frozen=True)
class LocalTrace:
    sources: list[LocalSource]
    names: dict[int, tuple[str, ...]]  # of the files as they were given, by the place in `Trace.drops`
    texts: dict[int, Stored]  # that steps stored of what they dropped, by the place in `Trace.drops`
    shards: dict[int, tuple[RowGroups, ...]]  # as they were selected, by position; only those with dropped documents
    workspace: str = ""  # the job's


def save_local_trace(workspace: Workspace, local: LocalTrace, out: str) -> str:
    """Returns its key."""
    content = json.dumps(to_jsonable_python(replace(local, workspace=str(workspace.root))))
    key = make_key(_TRACE, content, out, str(Path.cwd()))
    step = Step("trace", key, partial(_write, content), stage=_STAGE)
    workspace.complete(step)
    with suppress(TokenmillError):  # a home that cannot be written to must not stop the run
        Workspace.open().complete(step)
    return key


def _write(content: str, context: StepContext) -> dict[str, Any]:
    (context.folder / _TRACE).write_text(content)
    return {}


def read_local_trace(key: str | None) -> LocalTrace | None:
    """None on another machine, and after the workspace was emptied."""
    if key and re.fullmatch("[0-9a-f]{32}", key):
        with suppress(OSError, ValueError):
            content = (default_workspace().expanduser() / _STAGE / key / _TRACE).read_bytes()
            return TypeAdapter(LocalTrace).validate_python(json.loads(content))
    return None


def save_report(workspace: Workspace, key: str, report: dict[str, Any]) -> None:
    with explain_os_errors(workspace.root, "--workspace"):
        write_atomically(workspace.root / _STAGE / key / _REPORT, json.dumps(report).encode())


def report_folder(key: str | None) -> Path | None:
    """Where `save_report` wrote, if that is on this machine."""
    local = read_local_trace(key)
    folder = Path(local.workspace, _STAGE, key) if local and key else None
    return folder if folder and (folder / _REPORT).is_file() else None
