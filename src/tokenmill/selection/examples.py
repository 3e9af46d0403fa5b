"""An example (a chat, a pair, a labelled text) as one JSON object, which stands in a shard where a document would.

So splits, shares, copies and provenance need not know about examples. The tokenize stage parses and checks them.
"""

import json
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

_MAIN_ROLES = ("chat", "prompt", "text")


def example_texts(columns: Mapping[str, pa.Array], label_names: Sequence[str] = ()) -> pa.Array:
    """`columns` maps each role to its values as JSON text. A row without its chat, prompt or text gives null.

    `label_names` are the classes of a label that the source has numbered.
    """
    values = {role: _without_json_nulls(columns[role].cast(pa.string())) for role in sorted(columns)}
    if label_names and "label" in values:
        numbers = pc.index_in(values["label"], pa.array(map(str, range(len(label_names))), pa.string()))
        values["label_name"] = pa.array(map(json.dumps, label_names), pa.string()).take(numbers)
        values["label"] = pc.if_else(numbers.is_valid(), values["label"], None)  # `datasets` writes -1 for no class
    main = next(role for role in _MAIN_ROLES if role in values)
    # A missing value leaves no trace, so that a row equals its copy in a source that lacks the column.
    others = [_join(f',"{role}":', value).fill_null("") for role, value in values.items() if role != main]
    return _join(f'{{"{main}":', values[main], *others, "}")


def _join(*parts: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _without_json_nulls(values: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(values, "null"), None, values)
