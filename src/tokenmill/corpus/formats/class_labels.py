"""The names of a column's classes, in the Arrow metadata from which `datasets` makes a ClassLabel."""

import json
from collections.abc import Mapping, Sequence

import pyarrow as pa

_KEY = b"huggingface"


def with_classes(schema: pa.Schema, names: Mapping[str, Sequence[str]]) -> pa.Schema:
    """`names` has the classes of some int64 columns. Those that the schema names already are kept."""
    known = json.loads(schema.metadata[_KEY])["info"]["features"] if _KEY in (schema.metadata or {}) else {}
    features = known | {column: {"names": list(classes), "_type": "ClassLabel"} for column, classes in names.items()}
    return schema.with_metadata({_KEY: json.dumps({"info": {"features": features}})}) if features else schema
