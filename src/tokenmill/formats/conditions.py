"""The `where` condition: checked to be about one row alone, so that shards cannot change its result."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.formats.sql import literal, query

_UNSTEADY = {"random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "now", "today", "nextval"}
_ACROSS_ROWS = {"SUBQUERY", "WINDOW", "STAR"}


def condition_error(where: str, problem: str) -> TokenmillError:
    return TokenmillError(
        f"Cannot use --where {where}: {problem.rstrip('.')}. "
        "Write a SQL condition on one row, like lang = 'en' AND score > 0.5."
    )


@lru_cache(maxsize=16)
def named_columns(where: str) -> tuple[str, ...]:
    """The top-level columns that the condition names."""
    nodes = list(_nodes(_parse(where)))
    for node in nodes:
        if node.get("class") in _ACROSS_ROWS:
            raise condition_error(where, "it looks at more than one row")
        if node.get("function_name") in _UNSTEADY:
            raise condition_error(
                where, f"{node['function_name']}() differs from run to run (for a share, use --sample)"
            )
    parameters = {name for node in nodes if node.get("class") == "LAMBDA" for name in _references(node["lhs"])}
    return tuple(dict.fromkeys(name for name in _references(nodes[0]) if name not in parameters))


def _parse(where: str) -> Any:
    statement = _statement(where)
    condition = statement.pop("where_clause", None)
    plain = _statement("true")
    del plain["where_clause"]
    if statement != plain or _statement(f"(\n{where}\n)")["where_clause"] is None:
        raise condition_error(where, "it is more than a condition")
    return condition


def _statement(where: str) -> Any:
    parsed = json.loads(query(f"SELECT json_serialize_sql({literal('SELECT 1 WHERE ' + where)})")[0][0].as_py())
    if parsed["error"]:
        raise condition_error(where, parsed["error_message"])
    return parsed["statements"][0]["node"] if len(parsed["statements"]) == 1 else {}


def _references(tree: Any) -> list[str]:
    return [node["column_names"][0] for node in _nodes(tree) if node.get("class") == "COLUMN_REF"]


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)
