"""The `query` setting: one SELECT over the table `source`, checked to work row by row.

A query runs on one batch of rows at a time. Whatever needs to see several rows at once (a join, a sort, an aggregate)
would give a result that depends on where the batches end, so it is refused.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

import pyarrow as pa

from tokenmill.corpus.sql import statements as sql
from tokenmill.corpus.sql.conditions import clock_keyword, unsteady_function
from tokenmill.corpus.sql.limited_process import may_inflate
from tokenmill.corpus.sql.statements import Node, QueryError, identifier, nodes
from tokenmill.errors import TokenmillError
from tokenmill.wording import shorten

TABLE = "source"
ROW_NUMBER = "№"  # the column that `numbered_query` carries through the query; its helpers' names start with it too

_EXAMPLE = "Write one SELECT over the table source, like: select content as text from source where license = 'mit'."
_BEFOREHAND = "A query works on one row at a time. Do this step in DuckDB first, and give its result as the source."
_MODIFIERS = {
    "ORDER_MODIFIER": ("it sorts (ORDER BY)", "Remove it: documents keep the source's order, and the loader shuffles."),
    "DISTINCT_MODIFIER": ("it has DISTINCT", "Use --deduplicate, which compares all the rows of all sources."),
}
_FOR_A_SHARE = "For a share of the rows, write a condition like: where hash(text) % 100 < 5."
# Macros that expand to an aggregate. DuckDB lists them as macros only.
_AGGREGATE_MACROS = {"geomean", "geometric_mean", "wavg", "weighted_avg", "json_group_array", "json_group_object"}
_MOST_LISTED = 30


class _Refusal(Exception):
    """What is wrong with a query, and the remedy."""


def query_error(query: str, problem: str, remedy: str) -> TokenmillError:
    shown = shorten(" ".join(query.split()), 160)
    return TokenmillError(f"Cannot use the query `{shown}`: {problem.rstrip('.!')}. {remedy}")


@lru_cache(maxsize=64)
def check_query(query: str) -> None:
    """Refuse a query that does not work row by row, or that names any table or file but `source`."""
    try:
        select = _parsed(query)
        _number_rows(select, {}, None)
        _check_expressions(select)
    except _Refusal as refusal:
        raise query_error(query, *refusal.args) from None


@lru_cache(maxsize=64)
def query_names(query: str) -> tuple[str, ...]:
    """The names in the query that may be top-level columns of the source."""
    select = _parsed(query)
    tables = _source_aliases(select)
    names = []
    for node in nodes(select):
        if node.get("class") == "COLUMN_REF":
            path = node["column_names"]
        elif node.get("class") == "FUNCTION":  # `text.lower()` is parsed as a function in the schema `text`
            path = [name for name in (node.get("catalog"), node.get("schema")) if name and name != "main"]
        elif node.get("class") == "STAR":  # `meta.*` spreads a struct
            path = [node["relation_name"]] if node["relation_name"] else []
        else:
            continue
        names += path[:2] if path and path[0].lower() in tables else path[:1]
    return tuple(dict.fromkeys(names))


def query_columns(query: str, names: Sequence[str]) -> list[str]:
    """Which of a source's top-level columns the query needs. It is at least one, since rows must be counted."""
    mentioned = {name.lower() for name in query_names(query)}
    takes_all, excluded = _wildcards(query, tuple(names))
    needed = [name for name in names if name.lower() in mentioned or (takes_all and name.lower() not in excluded)]
    return needed or list(names[:1])


@lru_cache(maxsize=64)
def query_schema(query: str, schema: pa.Schema, name: str) -> pa.Schema:
    """The columns that the query gives for a source with `schema`. `name` is the source's or a file's."""
    check_query(query)
    # `Schema.empty_table` would import pandas.
    rows = pa.table({column: pa.nulls(0, schema.field(column).type) for column in query_columns(query, schema.names)})
    try:
        plain = _result_schema(sql.unparse(_without_unread(_parsed(query), rows.column_names)), rows)
    except QueryError as error:
        columns = ", ".join(schema.names[:_MOST_LISTED]) + (", ..." if len(schema) > _MOST_LISTED else "")
        raise query_error(query, f"on {name}, DuckDB says: {error}", f"The source's columns: {columns}.") from None
    if repeated := [column for column in plain.names if plain.names.count(column) > 1]:
        raise query_error(query, f'it gives several columns named "{repeated[0]}"', "Rename one with AS.")
    try:
        numbered_rows = rows.append_column(ROW_NUMBER, pa.nulls(0, pa.int64()))
        numbered = _result_schema(numbered_query(query, tuple(rows.column_names)), numbered_rows)
    except QueryError:
        numbered = pa.schema([])
    if [field.type for field in numbered if not field.name.startswith(ROW_NUMBER)] != plain.types:
        raise query_error(query, "its rows cannot be traced to those of the source", "Name its columns one by one.")
    return plain


@lru_cache(maxsize=64)
def numbered_query(query: str, columns: tuple[str, ...]) -> str:
    """The query, rewritten to hand on the column `ROW_NUMBER` of a source that has this column after `columns`."""
    select = _without_unread(_parsed(query), columns)
    try:
        carried = _number_rows(select, {}, columns)
    except _Refusal as refusal:
        raise query_error(query, *refusal.args) from None
    # An unnest in the FROM clause is run as a join, which mixes up the rows.
    order = f" ORDER BY {', '.join(map(identifier, carried))}" if len(carried) > 1 else ""
    return sql.unparse(select) + order


@lru_cache(maxsize=64)
def functions_of(query: str) -> frozenset[str]:
    return frozenset(node["function_name"].lower() for node in nodes(_parsed(query)) if "function_name" in node)


def query_inflates(query: str) -> bool:
    return may_inflate(_parsed(query))


def unnests_in_from(query: str) -> bool:
    return any(node.get("type") == "JOIN" for node in nodes(_parsed(query)))


def _result_schema(statement: str, rows: pa.Table) -> pa.Schema:
    return sql.query(statement, rows, TABLE).schema


def _parsed(query: str) -> Node:
    """A new tree each time, which the caller may change."""
    try:
        statements = sql.parse(query)
    except QueryError as error:
        problem = "it is not a SELECT" if "Only SELECT" in str(error) else str(error)
        raise query_error(query, problem, _EXAMPLE) from None
    if len(statements) != 1:
        raise query_error(query, f"it holds {len(statements)} statements", _EXAMPLE)
    return statements[0]


def _check_expressions(select: Node) -> None:
    for node in nodes(select):
        if node.get("class") == "WINDOW":
            raise _Refusal(f"{node['function_name']}() is a window function, which looks at other rows", _BEFOREHAND)
        if node.get("class") == "SUBQUERY":
            raise _Refusal("it has a subquery in an expression, which is a join", _BEFOREHAND)
        if node.get("class") == "PARAMETER":
            raise _Refusal("it has a parameter", "Write the value in its place.")
    if function := unsteady_function(select) or clock_keyword(select):
        raise _Refusal(f"{function} differs from run to run", f"Write a fixed value. {_FOR_A_SHARE}")
    for node in nodes(select):
        if node.get("class") == "FUNCTION" and not node["is_operator"] and _is_aggregate(node["function_name"].lower()):
            name = node["function_name"].replace("count_star", "count")
            raise _Refusal(f"{name}() is an aggregate, which looks at other rows", _BEFOREHAND)


def _is_aggregate(function: str) -> bool:
    return function in _AGGREGATE_MACROS or function in _aggregates()


@cache
def _aggregates() -> frozenset[str]:
    listed = sql.query("SELECT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'")
    return frozenset(listed[0].to_pylist())


def _check_clauses(select: Node) -> None:
    if select["type"] != "SELECT_NODE":
        raise _Refusal("it combines several SELECTs", "Give each as a source of its own, with its own query.")
    if select["group_expressions"] or select["having"] or select["aggregate_handling"] != "STANDARD_HANDLING":
        raise _Refusal("it aggregates (GROUP BY)", _BEFOREHAND)
    if select["qualify"]:
        raise _Refusal("it has QUALIFY, which looks at other rows", _BEFOREHAND)
    if select["sample"]:
        raise _Refusal("it draws a sample", _FOR_A_SHARE)
    for modifier in select["modifiers"]:
        raise _Refusal(*_MODIFIERS.get(modifier["type"], ("it has LIMIT or OFFSET", _FOR_A_SHARE)))


def _number_rows(select: Node, named: dict[str, list[str]], columns: tuple[str, ...] | None) -> list[str]:
    """Check a SELECT, and make it hand on the columns that tell where each row came from. Returns their names.

    `named` has those columns for each table that a WITH has defined. `columns` are the source's, if they are known.
    """
    _check_clauses(select)
    named = dict(named)
    for entry in select["cte_map"]["map"]:
        inner = entry["value"].get("query_node") or entry["value"]["query"]["node"]
        named[entry["key"].lower()] = _number_rows(inner, named, columns)
    hidden: dict[str, list[str]] = {}
    carried = _number_table(select["from_table"], named, columns, hidden)
    base = _leftmost(select["from_table"])
    for node in list(nodes([select["select_list"], select["where_clause"]])):
        if node.get("class") == "STAR":
            _hide_from_star(node, hidden)
        elif columns is not None and (table := _whole_row(node, hidden, columns)):
            if base.get("table_name", "").lower() != TABLE or table != _alias(base) or TABLE in named:
                raise _Refusal(f"it uses the whole row of {table} as one value", "Name its columns.")
            fields = ", ".join(f"{identifier(name)} := {identifier(table)}.{identifier(name)}" for name in columns)
            alias = node["alias"] or (table if any(node is item for item in select["select_list"]) else "")
            node.clear()
            node.update(_expression(f"struct_pack({fields})"), alias=alias)
    names = [ROW_NUMBER + str(position or "") for position in range(len(carried))]
    select["select_list"] += [
        _expression(identifier(column)) | {"alias": name} for column, name in zip(carried, names, strict=True)
    ]
    return names


def _number_table(
    table: Node, named: dict[str, list[str]], columns: tuple[str, ...] | None, hidden: dict[str, list[str]]
) -> list[str]:
    """The columns of a FROM clause that place a row. `hidden` is filled with those that we added, by table."""
    if table.get("sample"):
        raise _Refusal("it draws a sample", _FOR_A_SHARE)
    if table["type"] == "JOIN":
        if not _is_unnest(table["right"]) or table["join_type"] not in ("INNER", "LEFT") or table["using_columns"]:
            raise _Refusal("it has a join", _BEFOREHAND)
        if table["ref_type"] not in ("CROSS", "REGULAR"):
            raise _Refusal("it has a join", _BEFOREHAND)
        carried = _number_table(table["left"], named, columns, hidden)
        return [*carried, _number_unnest(table["right"], f"{ROW_NUMBER}{len(carried)}", hidden)]
    if table["type"] == "SUBQUERY":
        carried = _number_rows(table["subquery"]["node"], named, columns)
    elif table["type"] == "BASE_TABLE" and not table["schema_name"] and table["table_name"].lower() in (TABLE, *named):
        carried = named.get(table["table_name"].lower(), [ROW_NUMBER])
    elif table["type"] == "EMPTY":
        raise _Refusal(f"it has no FROM {TABLE}", _EXAMPLE)
    else:
        read = table.get("table_name") or (table.get("function") or {}).get("function_name") or "another table"
        raise _Refusal(f"it reads {read}, and a query can read only the table {TABLE}", _EXAMPLE)
    hidden[_alias(table)] = carried
    return carried


def _number_unnest(table: Node, name: str, hidden: dict[str, list[str]]) -> str:
    """The column with each item's position in its list."""
    aliases = table["column_name_alias"]
    if table["with_ordinality"] == "WITH_ORDINALITY":
        return str(aliases[1]) if len(aliases) > 1 else "ordinality"
    table.update(with_ordinality="WITH_ORDINALITY", column_name_alias=[*(aliases[:1] or ["unnest"]), name])
    table["alias"] = table["alias"] or "unnest"
    hidden[_alias(table)] = [name]
    return name


def _hide_from_star(star: Node, hidden: dict[str, list[str]]) -> None:
    table = star["relation_name"].lower()
    if pattern := star["expr"]:
        text = (pattern.get("literal") or {}).get("text")
        if pattern["class"] == "LAMBDA" or (text is not None and _matches(text, ROW_NUMBER)):
            raise _Refusal("its COLUMNS pattern could match any column", "Write COLUMNS(*), or name the columns.")
    else:
        star["exclude_list"] += hidden.get(table, []) if table else [name for own in hidden.values() for name in own]


def _matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.search(pattern, name))
    except re.error:
        return False  # DuckDB will say what is wrong with it


def _whole_row(node: Node, hidden: dict[str, list[str]], columns: Sequence[str]) -> str | None:
    """The table that `node` names as a value, as `source` in `to_json(source)`."""
    if node.get("class") != "COLUMN_REF" or len(node["column_names"]) != 1:
        return None
    name = node["column_names"][0].lower()
    is_table = hidden.get(name, [""])[0] == ROW_NUMBER and name not in map(str.lower, columns)
    return name if is_table else None


@lru_cache(maxsize=64)
def _wildcards(query: str, names: tuple[str, ...]) -> tuple[bool, frozenset[str]]:
    """Whether the query takes columns without naming them, and which ones it excludes wherever it does."""
    select = _parsed(query)
    tables = _source_aliases(select)
    exclusions: list[set[str]] = []
    for part in nodes(select):
        if part.get("type") != "SELECT_NODE" or _leftmost(part["from_table"]).get("table_name", "").lower() != TABLE:
            continue
        if _leftmost(part["from_table"])["column_name_alias"]:
            exclusions.append(set())
        for node in nodes([part["select_list"], part["where_clause"]]):
            if node.get("class") == "STAR" and node["relation_name"].lower() in ("", *tables):
                exclusions.append({name.lower() for name in node["exclude_list"]})
            elif node.get("class") == "POSITIONAL_REFERENCE" or _whole_row(
                node, {table: [ROW_NUMBER] for table in tables}, names
            ):
                exclusions.append(set())
    return bool(exclusions), frozenset(set.intersection(*exclusions) if exclusions else ())


def _without_unread(select: Node, columns: Sequence[str]) -> Node:
    """`* EXCLUDE (html)` does not read `html`, and DuckDB refuses to exclude a column that is not there."""
    read = {name.lower() for name in columns}
    for part in nodes(select):
        if part.get("type") == "SELECT_NODE" and part["from_table"].get("table_name", "").lower() == TABLE:
            for star in (node for node in nodes(part["select_list"]) if node.get("class") == "STAR"):
                if star["relation_name"].lower() in ("", _alias(part["from_table"])):
                    star["exclude_list"] = [name for name in star["exclude_list"] if name.lower() in read]
    return select


def _source_aliases(select: Node) -> set[str]:
    return {_alias(node) for node in nodes(select) if node.get("table_name", "").lower() == TABLE}


def _alias(table: Node) -> str:
    return str(table["alias"] or table.get("table_name", "")).lower()


def _leftmost(table: Node) -> Node:
    return _leftmost(table["left"]) if table["type"] == "JOIN" else table


def _is_unnest(table: Node) -> bool:
    return table["type"] == "TABLE_FUNCTION" and table["function"].get("function_name", "").lower() == "unnest"


def _expression(text: str) -> Node:
    expression: Node = sql.parse(f"SELECT {text}")[0]["select_list"][0]
    return expression
