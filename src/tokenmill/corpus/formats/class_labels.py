"""The names of a column's classes, in the Arrow metadata from which `datasets` makes a ClassLabel."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from tokenmill.errors import TokenmillError

_KEY = b"huggingface"


def with_classes(schema: pa.Schema, names: Mapping[str, Sequence[str]]) -> pa.Schema:
    """`names` has the classes of some int64 columns. Those that the schema names already are kept."""
    known = json.loads(schema.metadata[_KEY])["info"]["features"] if _KEY in (schema.metadata or {}) else {}
    features = known | {column: {"names": list(classes), "_type": "ClassLabel"} for column, classes in names.items()}
    return schema.with_metadata({_KEY: json.dumps({"info": {"features": features}})}) if features else schema


def classes_in(schema: pa.Schema, names: Iterable[str]) -> tuple[str, ...] | None:
    """Of the field that `names` lead to. None unless it is a ClassLabel."""
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(schema.metadata[_KEY])["info"]["features"]
        for name in names:
            feature = feature[name]
        if feature["_type"] == "ClassLabel":
            return tuple(map(str, feature["names"]))
    return None


def agreed_classes(found: dict[tuple[str, ...], str], column: str) -> tuple[str, ...]:
    """`found` has each list of class names, with a place that uses it."""
    longest = max(found, key=len, default=())
    if other := next((place for names, place in found.items() if names != longest[: len(names)]), None):
        raise TokenmillError(
            f'The numbers in "{column}" stand for other classes in {other} than in {found[longest]}. '
            "Give both the same ClassLabel, or leave the column out."
        )
    return longest
