"""The `where` condition: checked to be about one row alone, so that shards cannot change its result."""

from functools import lru_cache
from typing import Any

from tokenmill.corpus.sql.limited_process import may_inflate
from tokenmill.corpus.sql.statements import Node, QueryError, nodes, parse
from tokenmill.errors import TokenmillError

# The cache would keep the first result of these for ever.
_UNSTEADY = {"random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "now", "today", "nextval", "ago"}
_UNSTEADY_PREFIXES = ("current_", "get_current_", "transaction_timestamp", "txid_current")
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_ACROSS_ROWS = {"SUBQUERY", "WINDOW", "STAR"}
_EXAMPLE = "Write a SQL condition on one row, like lang = 'en' AND score > 0.5."


def condition_error(where: str, problem: str, remedy: str = _EXAMPLE) -> TokenmillError:
    return TokenmillError(f"Cannot use --where {' '.join(where.split())}: {problem.rstrip('.')}. {remedy}")


@lru_cache(maxsize=16)
def named_columns(where: str) -> tuple[str, ...]:
    """The top-level columns that the condition names."""
    condition = _condition(where)
    if any(node.get("class") in _ACROSS_ROWS for node in nodes(condition)):
        raise condition_error(where, "it looks at more than one row")
    if function := unsteady_function(condition):
        raise condition_error(where, f"{function}() differs from run to run (for a share, use --sample)")
    lambdas = [node for node in nodes(condition) if node.get("class") == "LAMBDA"]
    parameters = {name for node in lambdas if not _is_json_arrow(node) for name in _references(node["lhs"])}
    return tuple(dict.fromkeys(name for name in _references(condition) if name not in parameters))


def condition_inflates(where: str) -> bool:
    return may_inflate(_condition(where))


def unsteady_function(tree: Node) -> str | None:
    """The first function in `tree` whose result depends on chance or on the time."""
    for node in nodes(tree):
        name = node.get("function_name", "").lower()
        if name in _UNSTEADY or name.startswith(_UNSTEADY_PREFIXES):
            return str(name)
    return None


def clock_keyword(tree: Node) -> str | None:
    """The first word like `current_date`, which the parser takes for a column."""
    return next((name for name in _references(tree) if name.lower() in _CLOCKS), None)


def _is_json_arrow(node: Node) -> bool:
    """The parser takes `meta -> 'key'` for a lambda."""
    return node.get("syntax_type") != "LAMBDA_KEYWORD" and not _references(node["expr"])


def _condition(where: str) -> Any:
    statement = _statement(where)
    condition = statement.pop("where_clause", None)
    plain = _statement("true")
    del plain["where_clause"]
    if statement != plain or _statement(f"(\n{where}\n)")["where_clause"] is None:
        raise condition_error(where, "it is more than a condition")
    return condition


def _statement(where: str) -> Node:
    try:
        statements = parse(f"SELECT 1 WHERE {where}")
    except QueryError as error:
        raise condition_error(where, str(error)) from None
    return statements[0] if len(statements) == 1 else {}


def _references(tree: Any) -> list[str]:
    return [node["column_names"][0] for node in nodes(tree) if node.get("class") == "COLUMN_REF"]
