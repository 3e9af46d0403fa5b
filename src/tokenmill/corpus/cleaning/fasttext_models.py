"""A fastText model as a scorer: finding its file, checking it, and asking the process that holds it."""

import mmap
import os
import re
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection

from tokenmill.core.places.addresses import split_hub_path
from tokenmill.core.processes import start_module
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.threads import POLL_SECONDS
from tokenmill.corpus.cleaning.named_files import named_file
from tokenmill.errors import TokenmillError
from tokenmill.units import format_bytes
from tokenmill.wording import install_extra

_ENDINGS = (".bin", ".ftz")
_MAGIC, _NEWEST_FORMAT, _SUPERVISED, _CENTROIDS = 793712314, 12, 3, 256
_PREFIX = "__label__"
_MOST_LISTED = 20


@dataclass(frozen=True)
class FastTextModel:
    file: SourceFile
    label: str  # as the model spells it

    @property
    def name(self) -> str:
        return self.file.path.name

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def scorer(self, still_working: Callable[[], None]) -> Iterator[Callable[[list[str]], list[float]]]:
        """Each has a process of its own."""

        def score(texts: list[str]) -> list[float]:
            connection.send(texts)
            while not connection.poll(POLL_SECONDS):
                still_working()
            return connection.recv()  # type: ignore[no-any-return]

        try:
            with _worker.connect(self) as connection:
                yield score
        except (EOFError, ConnectionError):
            _worker.stop()
            raise TokenmillError(
                f"fastText ended while it ran {self.file.name}. Check that the model fits the machine's memory, and "
                "that fasttext.load_model opens it."
            ) from None


def find_model(setting: str, label: str | None, memory: int | None, hub_token: str | None) -> FastTextModel:
    """`setting` is a file, or a model on the Hub as OWNER/NAME or OWNER/NAME/FILE."""
    if not find_spec("fasttext"):
        raise TokenmillError(f"A fastText model needs fasttext. {install_extra('score')}")
    hub = split_hub_path(setting)
    is_path = not hub or hub[0].endswith(_ENDINGS) or os.path.exists(setting.partition("/")[0] + "/.")
    file = named_file(_from_hub(*hub, hub_token) if hub and not is_path else setting, "--score")
    if memory and file.size > memory:
        raise TokenmillError(
            f"{setting} takes {format_bytes(file.size)}, and the run has {format_bytes(memory)} for data. "
            "Raise --memory, or use a quantized model."
        )
    labels = _labels_of(file)
    if found := [name for name in labels if label is not None and name in (label, _PREFIX + label)]:
        return FastTextModel(file, found[0])
    listed = ", ".join(name.removeprefix(_PREFIX) for name in labels[:_MOST_LISTED])
    more = f" and {len(labels) - _MOST_LISTED:,} more" if len(labels) > _MOST_LISTED else ""
    problem = f'{setting} has no label "{label}"' if label else f"Say which label of {setting} is the score"
    raise TokenmillError(f"{problem}. Give --score-label one of: {listed}{more}.")


def unload_model() -> None:
    _worker.stop()


def _from_hub(model: str, name: str, token: str | None) -> str:
    from huggingface_hub import HfApi

    hub = HfApi(token=token)
    try:
        if not name:
            try:
                names = hub.list_repo_files(model)
            except Exception:  # without a network, what was downloaded before will do
                names = os.listdir(hub.snapshot_download(model, local_files_only=True))
            name = _only_model(model, [name for name in names if name.endswith(_ENDINGS)])
        return hub.hf_hub_download(model, name)
    except TokenmillError:
        raise
    except Exception:  # the Hub's client raises errors of many kinds
        raise TokenmillError(
            f"--score: {model}{f'/{name}' if name else ''} is no file here, and the Hub does not give it. Check the "
            "name and the network. For a private model, set HF_TOKEN."
        ) from None


def _only_model(model: str, names: list[str]) -> str:
    if len(names) == 1 or "model.bin" in names:
        return "model.bin" if "model.bin" in names else names[0]
    if not names:
        raise TokenmillError(f"{model} holds no fastText model. For another kind, give --score a function.")
    raise TokenmillError(f"{model} holds several models: {', '.join(names)}. Name one, like {model}/{names[0]}.")


def _labels_of(file: SourceFile) -> list[str]:
    """Without loading the model. fastText takes a file that is cut for a whole one, or never stops reading it."""
    with open(file.path, "rb") as stream:
        if stream.read(4) != _MAGIC.to_bytes(4, "little"):
            raise TokenmillError(
                f"{file.name} is not a fastText model. Give --score a .bin or .ftz file that fastText saved, or a "
                "function, like edu.py:score."
            )
        with (
            suppress(ValueError, OverflowError, struct.error),
            mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            _, version, *arguments, words, labels, pruned = _unpack(data, "2i12i8x4x2i8xq")
            if version > _NEWEST_FORMAT or arguments[7] != _SUPERVISED:
                raise TokenmillError(f"{file.name} is no classifier that fastText can run. Give a supervised model.")
            _entries(data, words)
            names = re.findall(rb"(?s)([^\0]*)\0.{9}", data[data.tell() : _entries(data, labels)])
            data.seek(8 * max(pruned, 0), os.SEEK_CUR)
            (is_quantized,) = _unpack(data, "?")
            _skip_matrix(data, is_quantized)
            _skip_matrix(data, _unpack(data, "?")[0] and is_quantized)
            return [name.decode() for name in names]
    raise TokenmillError(f"{file.name} is cut short or damaged. Download or save the model again.")


def _unpack(data: mmap.mmap, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))


def _entries(data: mmap.mmap, count: int) -> int:
    """Go past that many entries of the dictionary, each a word, its count and its type. Returns where they end."""
    if not (found := re.compile(rb"(?s)(?:[^\0]*+\0.{9}){%d}+" % count).match(data, data.tell())):
        raise ValueError
    data.seek(found.end())
    return data.tell()


def _skip_matrix(data: mmap.mmap, is_quantized: int) -> None:
    """Seeking past the end of the file raises ValueError."""
    if not is_quantized:
        rows, columns = _unpack(data, "2q")
        data.seek(4 * rows * columns, os.SEEK_CUR)
        return
    has_norms, rows, codes = _unpack(data, "?q8xi")
    for size in (codes, rows)[: 1 + has_norms]:
        data.seek(size, os.SEEK_CUR)
        data.seek(4 * _CENTROIDS * _unpack(data, "i12x")[0], os.SEEK_CUR)


class _Worker:
    """The process with the model that was asked for last. It also ends when this process does."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[FastTextModel, socket.socket, subprocess.Popen[bytes]] | None = None

    def connect(self, model: FastTextModel) -> Connection:
        ours, theirs = socket.socketpair()
        with self._lock, ours, theirs:
            if not self._running or self._running[0] != model:
                self.stop()
                self._running = self._start(model)
            socket.send_fds(self._running[1], [b"+"], [theirs.fileno()])
            ours.setblocking(True)  # whatever default the host program has set
            theirs.setblocking(True)
            return Connection(ours.detach())

    def stop(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running:
            running[1].close()
            with suppress(subprocess.TimeoutExpired):
                running[2].wait(1)
            running[2].kill()  # it is still loading, or serves another job, whose copies go on without it
            running[2].wait()

    @staticmethod
    def _start(model: FastTextModel) -> tuple[FastTextModel, socket.socket, subprocess.Popen[bytes]]:
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            process = start_module(
                "tokenmill.corpus.cleaning.fasttext_worker",
                *(model.file.path, model.label, theirs.fileno()),
                variables={"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is the run's to handle
            )
        return model, ours, process


_worker = _Worker()
