"""DuckDB over Arrow tables. It never sees a path, so no file name can be taken for a glob or a partition."""

import threading
from typing import Any

import pyarrow as pa

_local = threading.local()


class QueryError(Exception):
    """DuckDB refused a query or a value."""


def query(sql: str, rows: pa.Table | None = None) -> pa.Table:
    """Run `sql`, in which the table is called `batch`, on this thread alone, so that rows keep their order."""
    import duckdb

    connection = _connection()
    try:
        if rows is not None:
            connection.register("batch", rows)
        return connection.sql(sql).to_arrow_table()
    except duckdb.Error as error:
        raise QueryError(str(error).strip().partition("\n")[0]) from None
    finally:
        if rows is not None:
            connection.unregister("batch")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _connection() -> Any:
    import duckdb

    if not hasattr(_local, "connection"):
        _local.connection = duckdb.connect(
            config={
                "threads": 1,
                "enable_external_access": False,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
            }
        )
        _local.connection.execute("SET enable_progress_bar = false")
    return _local.connection
