"""DuckDB over Arrow tables. It never sees a path, so no file name can be taken for a glob or a partition."""

import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa

from tokenmill.core.workspace.steps import on_stop

Node = dict[str, Any]  # of the syntax tree that DuckDB's parser gives

_local = threading.local()


class QueryError(Exception):
    """DuckDB refused a query or a value."""


class OutOfMemory(QueryError):
    """A statement needs more memory for these rows than it was given."""


def query(sql: str, rows: pa.Table | None = None, name: str = "batch") -> pa.Table:
    """Run `sql` over `rows`, as the table `name`. It runs on this thread alone, so that rows keep their order."""
    connection = _connection()
    with _explained():
        try:
            if rows is not None:
                connection.register(name, rows)
            return connection.sql(sql).to_arrow_table()
        finally:
            if rows is not None:
                connection.unregister(name)


def stream(sql: str, rows: pa.Table, name: str, batch_rows: int, memory: int) -> Iterator[pa.RecordBatch]:
    """Like `query`, without holding all the result. Other queries may run meanwhile."""
    with _explained(), closing(_connection().cursor()) as cursor, on_stop(cursor.interrupt):
        if getattr(_local, "memory", None) != memory:
            cursor.execute(f"SET memory_limit = '{memory}B'")
            _local.memory = memory
        cursor.register(name, rows)
        yield from cursor.sql(sql).to_arrow_reader(batch_rows)


def parse(sql: str) -> list[Node]:
    """The syntax tree of each statement. Nothing is run, and anything but SELECT is refused."""
    try:
        parsed = json.loads(query(f"SELECT json_serialize_sql({literal(sql)})")[0][0].as_py())
    except RecursionError:
        raise QueryError("it is nested too deeply") from None
    if parsed["error"]:
        raise QueryError(parsed["error_message"].partition("\n")[0])
    return [statement["node"] for statement in parsed["statements"]]


def unparse(select: Node) -> str:
    tree = {"error": False, "statements": [{"node": select, "named_param_map": []}]}
    return str(query(f"SELECT json_deserialize_sql({literal(json.dumps(tree))})")[0][0].as_py())


def nodes(tree: Any) -> Iterator[Node]:
    """Every node of a syntax tree, parents first."""
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting.extend(reversed(node.values()))
        elif isinstance(node, list):
            waiting.extend(reversed(node))


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def _explained() -> Iterator[None]:
    import duckdb

    try:
        yield
    # A failure in the middle of a streamed result comes from Arrow's reader.
    except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
        message = str(error).strip().partition("\n")[0]
        is_memory = isinstance(error, MemoryError) or message.startswith("Out of Memory") or "bad_alloc" in message
        raise (OutOfMemory if is_memory else QueryError)(message) from None


def _connection() -> Any:
    import duckdb

    if not hasattr(_local, "connection"):
        connection = duckdb.connect(
            config={
                "threads": 1,
                "temp_directory": "",  # it would spill rows into the current folder
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
            }
        )
        connection.execute("SET enable_external_access = false; SET enable_progress_bar = false")
        connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")  # not the machine's
        _local.connection = connection
    return _local.connection
