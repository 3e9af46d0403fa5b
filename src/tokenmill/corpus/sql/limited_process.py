"""Running SQL in a process whose memory the system limits.

DuckDB's own limit does not count lists, nor a text while a function builds it. That matters only for the few functions
that can make a value of any size out of a small one, so only statements with those pay for a process.
"""

import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import psutil
import pyarrow as pa

from tokenmill.core.processes import start_module
from tokenmill.core.workspace.steps import on_stop
from tokenmill.corpus.sql import statements

_INFLATING = {
    *("repeat", "lpad", "rpad", "printf", "format", "range", "generate_series", "list_resize", "array_resize"),
    *("list_transform", "list_apply", "array_transform", "array_apply", "apply", "list_reduce", "array_reduce"),
    *("reduce", "list_select", "array_select"),
}
_INSERTING = {"replace": 2, "regexp_replace": 2, "array_to_string": 1}  # the argument that is inserted many times
_SHORT_CHARACTERS = 32

_local = threading.local()


def may_inflate(tree: statements.Node) -> bool:
    calls = [
        (node["function_name"].lower(), node) for node in statements.nodes(tree) if node.get("class") == "FUNCTION"
    ]
    return any(name in _INFLATING or (name in _INSERTING and _inserts_much(name, node)) for name, node in calls)


def _inserts_much(name: str, call: statements.Node) -> bool:
    position = _INSERTING[name] - (call["schema"] not in ("", "main"))  # `text.replace(...)` has one argument less
    return any(
        part.get("class") == "COLUMN_REF" or len(part.get("text", "")) > _SHORT_CHARACTERS
        for part in statements.nodes(call["arguments"][position : position + 1])
    )


def stream_apart(statement: str, rows: pa.Table, name: str, batch_rows: int, memory: int) -> Iterator[pa.RecordBatch]:
    """`statements.stream`, in this thread's process."""
    child = _local.__dict__.pop("child", None) or _Child()
    try:
        with on_stop(child.process.kill):
            _send(child.requests, (statement, _packed(rows), name, batch_rows, memory))
            while isinstance(answer := pickle.load(child.answers), pa.Buffer):
                yield from pa.ipc.open_stream(answer)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        raise statements.OutOfMemory from None  # not every failed allocation becomes an exception
    _local.child = child  # only one that has answered in full is asked again
    if answer:
        raise answer


class _Child:
    def __init__(self) -> None:
        # Other allocators reserve addresses by the gigabyte, which the limit would count.
        variables = {"ARROW_DEFAULT_MEMORY_POOL": "system"}
        self.process = start_module(__name__, variables=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin and self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout
        weakref.finalize(self, _end, self.process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _packed(rows: pa.Table | pa.RecordBatch) -> pa.Buffer:
    """Pickling a slice would send all that it was cut from."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write(rows)
    return sink.getvalue()


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


@contextmanager
def _limited(idle: Any, more: int) -> Iterator[None]:
    if sys.platform != "linux":  # no other system counts mapped memory
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = idle.data + more
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    # A first statement, so that the libraries load without a limit.
    list(statements.stream("FROM rows", pa.table({"first": pa.nulls(1)}), "rows", 1, 1 << 30))
    idle = psutil.Process().memory_info()
    while True:
        statement, rows, name, batch_rows, memory = pickle.load(requests)
        try:
            with _limited(idle, memory + rows.size):
                for batch in statements.stream(
                    statement, pa.ipc.open_stream(rows).read_all(), name, batch_rows, memory
                ):
                    _send(answers, _packed(batch))
            _send(answers, None)
        except (statements.QueryError, MemoryError) as error:
            _send(answers, statements.OutOfMemory() if isinstance(error, MemoryError) else error)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve(sys.stdin.buffer, sys.stdout.buffer)
