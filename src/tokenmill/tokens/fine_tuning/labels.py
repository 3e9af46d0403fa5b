"""The column `label`. Its classes are settled over all shards first, so that every split numbers them alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import pyarrow as pa

from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.examples.canonical import parse_example
from tokenmill.corpus.examples.values import as_text
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.errors import TokenmillError

MOST_CLASSES = 100_000
NO_CLASS = -1  # as `datasets` has it


@dataclass(frozen=True)
class Labels:
    dtype: str  # int64 or float32
    names: tuple[str, ...] | None = None  # of the classes, by number

    @property
    def missing(self) -> float:
        return NO_CLASS if self.dtype == "int64" else math.nan

    def number_of(self, row: Mapping[str, Any]) -> float | None:
        """None if the row has no label."""
        value = _label_of(row)
        return value if value is None or self.names is None else self._numbers[as_text(value)]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names or ())}


class LabelFacts(TypedDict):
    types: list[str]  # as Python names them
    names: list[str]
    numbers: dict[str, int]


def survey_labels(shard: Shard, context: StepContext) -> LabelFacts:
    """The work of a step: which labels a shard has."""
    names: set[str] = set()
    known_numbers: dict[str, int] = {}  # of classes that the source itself has numbered
    types: set[str] = set()
    for batch in context.read(ShardReader(shard)):
        for text in batch.column(0).cast(pa.binary()).to_pylist():
            if (value := _label_of(row := parse_example(text))) is not None:
                types.add(type(value).__name__)
                if len(names) <= MOST_CLASSES:
                    names.add(as_text(value))
                if "label_name" in row:
                    known_numbers[value] = row["label"]
        context.advance(len(batch), batch.column(0).nbytes)
    # Scores are not worth keeping. A shard that has them beside classes is refused.
    return {"types": sorted(types), "names": [] if "float" in types else sorted(names), "numbers": known_numbers}


def settle_labels(surveys: Sequence[LabelFacts]) -> Labels:
    types = {name for survey in surveys for name in survey["types"]}
    if "str" not in types:
        return Labels("float32" if "float" in types else "int64")
    if "float" in types:
        raise TokenmillError(
            "The label column holds both texts and fractions, so it is neither classes nor scores. "
            "Give it one type, or drop the odd rows with --where."
        )
    names = {name for survey in surveys for name in survey["names"]}
    if len(names) > MOST_CLASSES:
        raise TokenmillError(
            f"The label column has over {MOST_CLASSES:,} different values, too many for classes. "
            "If the model is to write that text, use --target or --completion."
        )
    numbered = {pair for survey in surveys for pair in survey["numbers"].items()}
    by_number = {number: name for name, number in numbered}
    if len(by_number) == len(numbered) == len(names):  # the sources have numbered every class, and agree
        return Labels("int64", tuple(by_number.get(number, f"unused {number}") for number in range(max(by_number) + 1)))
    return Labels("int64", tuple(sorted(names)))


def _label_of(row: Mapping[str, Any]) -> Any:
    return row.get("label_name", row.get("label"))
