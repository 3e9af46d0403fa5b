"""Showing transcripts in Prefect: as flow runs with their tasks, logs and artifacts, at the times of the work.

A flow has a relay on a thread. For commands it is a process, `python -m tokenmill.flows.relay MODE FOLDER`, so that
they never wait for Prefect to load. In the mode `history`, it stays beside tokenmill's own server and takes every
transcript that appears. In the mode `once`, it takes one command's to the user's server.
"""

import gc
import logging
import os
import shutil
import signal
import sqlite3
import sys
import threading
import time
from collections import deque
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast
from uuid import UUID

if __name__ == "__main__":
    gc.disable()  # the imports leave little garbage, and looking for it takes a fifth of their time

from filelock import FileLock, Timeout
from httpx import HTTPError, HTTPStatusError
from prefect import Flow, get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext, SyncClientContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.logging.handlers import APILogWorker

from tokenmill.core.processes import when_parent_lets_go
from tokenmill.core.workspace.threads import DaemonPool
from tokenmill.errors import TokenmillError
from tokenmill.runners.dead_runs import DIED, RunLock
from tokenmill.runners.environment import reach_loopback_directly
from tokenmill.runners.prefect_tasks import PrefectTasks, final_state
from tokenmill.runners.server import check_answers, history_folder
from tokenmill.runners.transcripts import (
    READ_SECONDS,
    TRANSCRIPT_FORMAT,
    Answer,
    Entry,
    LastLook,
    Logged,
    Progressed,
    Reported,
    RunBegan,
    RunEnded,
    TaskBegan,
    TaskEnded,
    Transcript,
    relay_lock,
)

_LOOK_SECONDS = 3  # between two questions whether the run is to go on
_LIST_SECONDS = 0.1
_SEND_SECONDS = 20
_STORE_SECONDS = 3  # that a server is given to store the last tasks
_relay: ContextVar["Relay | None"] = ContextVar("relay", default=None)


class Relay:
    """Takes one transcript to the flow run in which `follow` is called."""

    def __init__(self, transcript: Transcript) -> None:
        self.transcript, self.answer, self.tasks = transcript, Answer(), PrefectTasks()
        self.state: State | None = None  # on the server, at the last look
        self.now = 0.0  # when the entry in hand was written
        self._unread: deque[Entry] = deque()
        self._bar: UUID | None = None
        self._looked = time.monotonic()

    def follow(self) -> RunEnded:
        flow_run = cast(FlowRun, flow_context().flow_run)
        self.tell(run_id=str(flow_run.id))
        with self.tasks:
            while not isinstance(entry := self.next_entry(), RunEnded):
                if self.answer.stop != "deleted":
                    self._show(entry)
            self.tasks.end_all("Crashed" if entry.state == "Crashed" else "Cancelled", entry.message, entry.at)
        if self._bar and entry.state == "Completed":
            self._show(Progressed(100, "Finished"))
        if flow_run.deployment_id:  # a Pause that has come too late must not fail it either
            self.look()
        return entry

    def tell(self, **news: Any) -> None:
        if (answer := replace(self.answer, **news)) != self.answer:
            self.answer = answer
            with suppress(OSError):
                self.transcript.give(answer)

    def next_entry(self) -> Entry:
        while not self._unread:
            if self.answer.run_id and time.monotonic() - self._looked > _LOOK_SECONDS:
                self.look()
            is_alive = self.transcript.is_being_written()  # asked first, or its last words could be missed
            entries = self.transcript.new_entries()
            newest = [entry for entry in entries if isinstance(entry, Progressed)][-1:]
            self._unread += (entry for entry in entries if not isinstance(entry, Progressed) or entry in newest)
            if not entries and not is_alive:
                return RunEnded("Crashed", DIED, at=self.now)
            if not entries:
                time.sleep(READ_SECONDS)
        self.now = max(self.now, self._unread[0].at)
        return self._unread.popleft()

    def look(self) -> None:
        """Prefect acts on Cancel only for the runs that it has started itself, so a run has to ask."""
        client, run_id = cast(SyncPrefectClient, flow_context().client), UUID(self.answer.run_id)
        try:
            state = self.state = cast(State, client.read_flow_run(run_id).state)
            if state.is_paused() and state.state_details.pause_timeout:  # at which the server would fail the run
                details = state.state_details.model_copy(update={"pause_timeout": None})
                lasting: State = State(type=state.type, name=state.name, state_details=details)
                client.set_flow_run_state(run_id, lasting, force=True)
        except ObjectNotFound:
            self.tell(stop="deleted", is_paused=False)
        except Exception:
            pass  # a server that is busy or gone must not stop the work
        else:
            if state.is_cancelling() or state.is_cancelled():
                self.tell(stop="cancelled", is_paused=False)
            elif state.is_paused() and state.state_details.pause_reschedule:  # Resume will start another process
                self.tell(stop="suspended", is_paused=False)
            else:
                self.tell(is_paused=state.is_paused())
        self._looked = time.monotonic()

    def _show(self, entry: Entry) -> None:
        with suppress(HTTPError, ObjectNotFound):  # an artifact is not worth the rest
            match entry:
                case TaskBegan():
                    self.tasks.begin(entry)
                case TaskEnded():
                    self.tasks.end(entry)
                case Logged():
                    get_run_logger().log(entry.level, "%s", entry.message)
                case Progressed() if self._bar:
                    update_progress_artifact(self._bar, entry.percent, entry.text)
                case Progressed():
                    self._bar = cast(UUID, create_progress_artifact(entry.percent, "progress", entry.text))
                case Reported():
                    create_markdown_artifact(entry.markdown, key=entry.key, description=entry.description)
                case LastLook():
                    self.look()
                    self.tell(has_looked=True)


def flow_context() -> FlowRunContext:
    return cast(FlowRunContext, FlowRunContext.get())


def add_tags(tags: list[str]) -> None:
    flow_run = cast(FlowRun, flow_context().flow_run)
    flow_context().client.update_flow_run(flow_run.id, tags=list(dict.fromkeys(flow_run.tags + tags)))


class _CommandFlow(Flow[..., State]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """They are JSON already. Prefect's own way has to import FastAPI."""
        return parameters


def _run_flow(relay: Relay, is_history: bool) -> None:
    """The flow run of a command."""
    if not isinstance(began := relay.next_entry(), RunBegan):
        return
    if began.format_version > TRANSCRIPT_FORMAT:
        raise TokenmillError(f"{relay.transcript.path} is from a later tokenmill. It stays there for that one.")
    locks: list[RunLock] = []
    endings: list[RunEnded] = []

    def command(job: dict[str, Any]) -> State:
        run_id = str(cast(FlowRun, flow_context().flow_run).id)
        if is_history:
            _set_times(run_id, began.at)
        else:
            with suppress(OSError):  # for the case that the machine restarts
                locks.append(RunLock(history_folder(), run_id))
        add_tags(began.tags)
        endings.append(ended := relay.follow())
        if relay.answer.stop == "deleted":
            raise Abort("The run was deleted.")
        return final_state(ended.state, ended.message)

    name = f"tokenmill-{began.flow}"
    options: dict[str, Any] = {"validate_parameters": False, "persist_result": False, "retries": 0}
    _relay.set(relay)
    state = None
    with suppress(Abort, Pause, ObjectNotFound):
        flow = _CommandFlow(command, name=name, flow_run_name=lambda: began.name, **options)
        state = flow(began.settings, return_state=True)
    if endings and relay.answer.stop != "deleted":
        [ended], run_id = endings, cast(str, relay.answer.run_id)
        if not state or state.name != ended.state:  # a Cancel or a Pause has come too late
            with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                client.set_flow_run_state(UUID(run_id), final_state(ended.state, ended.message), force=True)
        if is_history:
            _set_times(run_id, began.at, ended.at)
    elif not endings and state:
        raise TokenmillError(f"Prefect could not start the flow: {state.message}")
    for lock in locks:
        lock.release()


def _set_times(run_id: str, began: float, ended: float | None = None) -> None:
    """Prefect's API stamps a flow run with the time at which it hears of it. Our own database can be put right.

    If a later Prefect has other tables, the flow run keeps those stamps. Its tasks and logs have the true times anyway.
    """
    times = {"began": began, "ended": ended or began, "duration": (ended or began) - began}
    values = {name: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S.%f}" for name, at in times.items()}
    changes = ["flow_run SET created = :began, start_time = :began, expected_start_time = :began WHERE id = :id"]
    if ended:
        changes += [
            "flow_run SET end_time = :ended, state_timestamp = :ended, total_run_time = :duration WHERE id = :id",
            "flow_run_state SET timestamp = :ended WHERE id = (SELECT state_id FROM flow_run WHERE id = :id)",
            "artifact SET created = min(created, :ended) WHERE flow_run_id = :id",
        ]
    else:  # no two states of a run may have the same time
        values["before"] = f"{datetime.fromtimestamp(began - 0.001, UTC):%Y-%m-%d %H:%M:%S.%f}"
        changes.append(
            "flow_run_state SET timestamp = CASE type WHEN 'PENDING' THEN :before ELSE :began END "
            "WHERE flow_run_id = :id AND type IN ('PENDING', 'RUNNING')"
        )
    path = f"{(history_folder() / 'prefect.db').as_uri()}?mode=rw"
    with suppress(sqlite3.Error), closing(sqlite3.connect(path, _SEND_SECONDS, uri=True)) as database, database:
        for change in changes:
            database.execute(f"UPDATE {change}", values | {"id": run_id})


def _at_the_time_of_the_work(record: logging.LogRecord) -> bool:
    if relay := _relay.get():
        record.created = relay.now = relay.now + 2e-6  # which keeps the lines in their order
    return True


def _relay_once(folder: Path) -> None:
    from prefect.settings import get_current_settings

    [transcript] = Transcript.all_in(folder)
    relay = Relay(transcript)
    try:
        check_answers(str(get_current_settings().api.url))
        with SyncClientContext.get_or_create():  # one client for all, since each would load the certificates anew
            _run_flow(relay, is_history=False)
            EventsWorker.drain_all(timeout=_SEND_SECONDS)
            APILogWorker.drain_all(timeout=_SEND_SECONDS)
            _is_stored_within(_STORE_SECONDS, relay)
    except HTTPStatusError as error:
        relay.tell(fault=f"The Prefect server answered with status {error.response.status_code}; its log may say why.")
    except Exception as error:
        relay.tell(fault=str(error) if isinstance(error, TokenmillError) else "The Prefect server stopped answering.")
    relay.tell(is_done=True)
    sys.stdin.buffer.read()  # the command has read the answer, or is dead
    shutil.rmtree(folder, ignore_errors=True)


def _relay_history(folder: Path) -> None:
    """Runs that are over take turns, so that the latest artifact of each key is the latest run's."""
    if not os.read(0, 1):  # a line says that the server is ready
        return
    when_parent_lets_go(lambda: os._exit(0))
    earlier, seen = DaemonPool(1, "relay"), set[Path]()
    lock = FileLock(relay_lock(folder))
    with suppress(Timeout):  # of two servers that were started at once, one gets the runs
        lock.acquire(timeout=1)
    print("ready", flush=True)
    with lock:
        while True:
            for transcript in Transcript.all_in(folder):
                if transcript.path in seen:
                    continue
                seen.add(transcript.path)
                if transcript.is_being_written():
                    threading.Thread(target=_add_to_history, args=(transcript,), daemon=True).start()
                else:
                    earlier.submit(_add_to_history, transcript)
            time.sleep(_LIST_SECONDS)


def _add_to_history(transcript: Transcript) -> None:
    """The transcript stays until the server has all of it. If it does not get that far, the next start tries again."""
    relay = Relay(transcript)
    try:
        if (answer := transcript.answer()) and answer.run_id:
            with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                client.delete_flow_run(UUID(answer.run_id))
        _run_flow(relay, is_history=True)
        is_stored = _is_stored_within(_STORE_SECONDS, relay)
    except Exception:
        logging.getLogger(__name__).exception("%s is kept for the next start", transcript.path)
        relay.tell(has_looked=True, is_done=True)
        return
    relay.tell(is_done=True)
    if is_stored or _is_stored_within(_SEND_SECONDS, relay):
        transcript.delete()


def _is_stored_within(seconds: float, relay: Relay) -> bool:
    """A server stores task runs in its own time, and loses those that it has not when it stops."""
    if not relay.answer.run_id or relay.answer.stop == "deleted":
        return True
    ended = {
        "flow_runs": {"id": {"any_": [relay.answer.run_id]}},
        "task_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED", "CRASHED"]}}},
    }
    deadline = time.monotonic() + seconds
    with suppress(HTTPError), get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json=ended).json() >= len(relay.tasks):
                return True
            time.sleep(_LIST_SECONDS)
    return False


def _main(mode: str, folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to the run too, whose end is to be told
    gc.freeze()
    gc.enable()
    reach_loopback_directly()
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_at_the_time_of_the_work)
    if mode == "history":
        _relay_history(Path(folder))
    else:
        _relay_once(Path(folder))
    os._exit(0)  # Python would wait for the tasks of runs that go on


if __name__ == "__main__":
    _main(*sys.argv[1:])
